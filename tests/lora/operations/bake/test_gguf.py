"""Baking into GGUF files, and extracting from them. The gguf package writes and reads them here."""

import numpy as np
import pytest
import torch
from layouts import error, only_delta, pair, randn
from needs import missing

from lora_spectra import LoraError, bake, extract
from lora_spectra.lora.files.loading import from_state_dict
from lora_spectra.lora.operations.save import to_state_dict

KEY, SHAPE = "stack.0.a.weight", (256, 512)


@pytest.fixture
def gguf(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    try:
        import gguf
    except ImportError:
        missing("the gguf package")
    return gguf


def write(gguf, name, shape=SHAPE):
    """The weight of this type, between two others. One that the package cannot make is random."""
    kind, writer = gguf.GGMLQuantizationType[name], gguf.GGUFWriter("base.gguf", "flux")
    try:
        data = gguf.quantize(randn(0, *SHAPE).numpy(), kind)
    except NotImplementedError:
        size = gguf.quant_shape_to_byte_shape(SHAPE, kind)
        data = np.random.RandomState(0).randint(0, 32, size, np.uint8)  # so its scales are finite
    writer.add_array("tags", ["é", "b"])
    if shape != SHAPE:
        writer.add_array(f"comfy.gguf.orig_shape.{KEY}", shape)
    writer.add_tensor("stack.0.b.bias", randn(1, 5).numpy())
    writer.add_tensor(KEY, data, raw_dtype=kind)
    writer.add_tensor("stack.1.b.weight", randn(2, 5, 3).half().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def read(gguf, path):
    """The weight's type and values, and all else."""
    reader = gguf.GGUFReader(path)
    first, weight, last = reader.tensors
    rest = [
        {k: x.contents() for k, x in reader.fields.items()},
        first.data.tobytes(),
        last.data.tobytes(),
    ]
    values = gguf.dequantize(weight.data, weight.tensor_type)
    return weight.tensor_type.name, torch.from_numpy(values.astype(np.float64)), rest


def baked(gguf, size, shape=SHAPE, **options):
    """The new type and the report, once that is known to be true."""
    tensors = pair("diffusion_model.stack.0.a", shape, alpha=size * 2**0.5)
    report = bake("base.gguf", [from_state_dict(tensors)], "out.gguf", force=True, **options)
    (_, before, rest), (name, after, same) = read(gguf, "base.gguf"), read(gguf, "out.gguf")
    change = only_delta(tensors).view(SHAPE)
    assert same == rest
    assert report["error"] == pytest.approx(error(after - before, change), rel=2e-3, abs=1e-5)
    survived = ((after - before) * change).sum() / change.square().sum()
    assert report["survived"] == pytest.approx(float(survived), abs=2e-3)
    return name, report


@pytest.mark.parametrize(
    ("name", "step"),
    [
        ("Q8_0", 0.02),
        ("Q5_0", 0.15),
        ("Q5_1", 0.14),
        ("Q4_0", 0.3),
        ("Q4_1", 0.28),
        ("BF16", 0.004),
    ],
)
def test_a_small_change_survives_and_a_large_one_is_as_near_as_the_package_gets(
    gguf, device, name, step
):
    write(gguf, name)
    kind, report = baked(gguf, step / 10, device=device)
    assert kind == name and report["survived"] == pytest.approx(1, abs=0.05)
    assert report["noise"] < 3.2  # √(step / change)

    report = baked(gguf, 30, device=device)[1]
    kind, tensors = gguf.GGMLQuantizationType[name], pair("a", SHAPE, alpha=30 * 2**0.5)
    exact = read(gguf, "base.gguf")[1] + only_delta(tensors)
    nearest = torch.from_numpy(gguf.dequantize(gguf.quantize(exact.float().numpy(), kind), kind))
    assert report["error"] < 1.3 * (exact - nearest).norm() / only_delta(tensors).norm()


@pytest.mark.parametrize("name", ["Q2_K", "Q4_K", "Q6_K"])
def test_a_k_quant_is_written_as_q8_0_and_the_report_says_so(gguf, name):
    write(gguf, name)
    kind, report = baked(gguf, float(read(gguf, "base.gguf")[1].std()) / 4)
    assert kind == report["layers"][0]["dtype"] == "Q8_0" and report["error"] < 0.06
    assert f"in {name} are written as Q8_0" in report["notes"][0]


def test_a_type_that_only_the_package_writes_is_rounded_to_nearest_with_a_warning(gguf):
    write(gguf, "TQ2_0")
    kind, report = baked(gguf, 0.01)
    assert kind == "TQ2_0" and "coarse" in report["warnings"][0]


def test_a_reshaped_convolution_and_a_dtype(gguf):
    write(gguf, "Q4_0", (64, 128, 4, 4))
    kind, report = baked(gguf, 0.1, (64, 128, 4, 4), dtype=torch.float16)
    assert kind == "F16" and report["error"] < 0.01


def test_other_types_are_refused_by_name(gguf, tmp_path):
    write(gguf, "IQ4_XS")
    with pytest.raises(LoraError, match=rf"base\.gguf: layer {KEY}: its type IQ4_XS cannot be"):
        baked(gguf, 1)
    with pytest.raises(LoraError, match="cannot hold fp8"):
        baked(gguf, 1, dtype=torch.float8_e4m3fn)
    assert [x.name for x in tmp_path.iterdir()] == ["base.gguf"]


def test_extraction_gives_the_lora_back(gguf):
    write(gguf, "Q8_0")
    report = baked(gguf, 0.01)[1]
    lora, found = extract("base.gguf", "out.gguf", rank=2)
    wanted = only_delta(pair("a", SHAPE, alpha=0.01 * 2**0.5))
    # Most of the noise lies outside any two components.
    assert error(only_delta(to_state_dict(lora)), wanted) < 0.15 * report["noise"]
    assert lora.dtype == torch.float16 and "integers" in found["warnings"][0]
