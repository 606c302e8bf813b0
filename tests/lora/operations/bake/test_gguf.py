"""Baking into GGUF files, and extracting from them. The gguf package writes and reads them here."""

from pathlib import Path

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


def write_k_quant(gguf, name):
    """Gives its mean step. The package has no quantiser for these, so a large change makes one."""
    write(gguf, name)
    size = 1e3 * float(read(gguf, "base.gguf")[1].std())
    tensors = {"diffusion_model.stack.0.a.diff": size * randn(5, *SHAPE)}
    bake("base.gguf", [from_state_dict(tensors)], "new.gguf")
    Path("new.gguf").replace("base.gguf")
    return size * 4 / 2 ** int(name[1])


@pytest.mark.parametrize("name", ["Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K"])
def test_a_k_quant_keeps_its_format_and_a_change_of_any_size(gguf, device, name):
    step = write_k_quant(gguf, name)
    for size, most_noise in ((0.03, 0.7), (0.3, 1.55), (3, 1.1)):
        kind, report = baked(gguf, size * step, device=device)
        assert kind == report["layers"][0]["dtype"] == name and not report["warnings"]
        assert report["bytes"] == Path("base.gguf").stat().st_size
        assert report["survived"] == pytest.approx(1, abs=0.025 if size > 1 else 0.04)
        assert report["noise_over_format"] < most_noise
        assert size < 0.3 or [x["code"] for x in report["messages"]] == ["rounded_twice"]


@pytest.mark.parametrize("name", ["Q2_K", "Q4_K", "Q6_K", "Q4_0", "Q5_1", "Q8_0"])
def test_values_move_only_where_the_change_needs_it(gguf, name):
    """Every value of the upper rows moves outwards, also those at the ends of their grids."""
    step = write_k_quant(gguf, name) if "K" in name else write(gguf, name) or 4 / 2 ** int(name[1])
    before = read(gguf, "base.gguf")[1]
    change = 0.05 * step * before.sign() * (torch.arange(256) < 128)[:, None]
    lora = from_state_dict({"diffusion_model.stack.0.a.diff": change.float()})
    bake("base.gguf", [lora], "out.gguf")
    gained = read(gguf, "out.gguf")[1] - before
    assert not gained[128:].any()
    ends = before.view(-1, 32).abs().argmax(1, keepdim=True)
    at_ends = (gained * change.sign()).view(-1, 32).gather(1, ends)[:2048]
    assert float(at_ends.mean()) == pytest.approx(0.05 * step, rel=0.25)


@pytest.mark.parametrize("name", ["Q4_K", "Q6_K"])
def test_a_new_outlier_makes_only_its_own_group_coarser(gguf, name):
    step, change = write_k_quant(gguf, name), torch.zeros(SHAPE)
    change[:, 0] = 40 * step * randn(3, 256).sign()
    bake("base.gguf", [from_state_dict({"diffusion_model.stack.0.a.diff": change})], "out.gguf")
    missed = read(gguf, "out.gguf")[1] - read(gguf, "base.gguf")[1] - change
    assert missed[:, 32:256].std() < 0.4 * step and missed[:, 0].std() < 2 * step


def test_a_type_that_only_the_package_writes_is_rounded_to_nearest_with_a_warning(gguf):
    write(gguf, "TQ2_0")
    kind, report = baked(gguf, 0.01)
    assert kind == "TQ2_0" and "Only 0% of the change survived" in report["warnings"][0]


def test_a_reshaped_convolution_and_a_dtype(gguf):
    write(gguf, "Q4_0", (64, 128, 4, 4))
    kind, report = baked(gguf, 0.1, (64, 128, 4, 4), dtype=torch.float16)
    assert kind == "F16" and report["error"] < 0.01


def test_other_types_are_refused_by_name(gguf, tmp_path):
    write(gguf, "IQ4_XS")
    with pytest.raises(LoraError, match=rf"base\.gguf: layer {KEY}: its type IQ4_XS.*float"):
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
    assert lora.dtype == torch.float16 and found["noise"] > 0.3
