"""Files as people have them."""

import os
import shutil
import sys
from pathlib import Path

import pytest
import torch
from layouts import deltas, error, every_kind, only_delta, pair, randn
from safetensors.torch import load_file, save_file

from lora_spectra.lora.core.errors import LoraError
from lora_spectra.lora.files import safetensors
from lora_spectra.lora.files.header import read_header
from lora_spectra.lora.files.loading import load
from lora_spectra.lora.operations.save import save, to_state_dict
from lora_spectra.lora.runtime import transfer


def assert_equal(found, expected):
    assert found.keys() == expected.keys()
    assert all(torch.equal(found[key].cpu(), expected[key]) for key in expected)


def test_the_real_files_come_back_as_they_are(data, device):
    path = data / "real" / "sd15-a.safetensors"
    assert_equal(to_state_dict(load(path, device=device)), load_file(path))
    path = data / "real" / "sd15-b.bin"
    assert_equal(to_state_dict(load(path)), torch.load(path, "cpu", weights_only=True))


@pytest.mark.parametrize(
    "name",
    ["a b.safetensors", "ねこ 😺.SAFETENSORS", "wrong.pt", "[x]*" if os.name == "posix" else "[x]"],
)
def test_any_name_is_read(tmp_path, name):
    save_file(pair("a"), tmp_path / "plain")
    lora = load((tmp_path / "plain").rename(tmp_path / name))
    assert lora.name == name
    assert_equal(to_state_dict(lora), pair("a"))


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("wrap", [dict, lambda x: {"state_dict": x, "epoch": 3, "optimizer": {}}])
def test_torch_files(tmp_path, zipped, wrap):
    tensors = {key: torch.nn.Parameter(x) for key, x in pair("a").items()} | {"a.alpha": 6}
    torch.save(wrap(tensors), tmp_path / "a.CKPT", _use_new_zipfile_serialization=zipped)
    found = only_delta(to_state_dict(load(tmp_path / "a.CKPT")))
    assert error(found, 3 * only_delta(pair("a"))) < 1e-6


def test_tensors_beside_a_state_dict_are_named(tmp_path):
    optimiser = {"state": {0: {"exp_avg": torch.ones(3)}}}
    others = {"text_encoder": pair("b"), "embedding": torch.ones(3), "optimizer": optimiser}
    torch.save({"model": pair("a"), "epoch": 3, **others}, tmp_path / "a.pt")
    (note,) = load(tmp_path / "a.pt").notes
    assert "under text_encoder, embedding, which" in note


def test_a_file_of_many_chunks_and_dtypes(tmp_path, monkeypatch, device):
    monkeypatch.setattr(transfer, "_BLOCK_BYTES", 96)
    tensors = {key: x.half() for key, x in every_kind().items()} | {"flags": randn(0, 3) > 0}
    tensors |= {key: x.float() for key, x in tensors.items() if key.endswith("alpha")}
    save_file(tensors, tmp_path / "a.safetensors")
    lora = load(tmp_path / "a.safetensors", device=device)
    after = deltas({k: x.cpu() for k, x in to_state_dict(lora, dtype=torch.float32).items()})
    assert all(error(after[stem], delta) < 1e-6 for stem, delta in deltas(tensors).items())
    assert lora.dtype == torch.float16 and lora.carried["flags"].device.type == device.type


def test_tensors_at_odd_offsets(tmp_path):
    header = b'{"n":{"dtype":"U8","shape":[1],"data_offsets":[0,1]},'
    header += b'"a.diff":{"dtype":"F32","shape":[2],"data_offsets":[1,9]}}'
    values = b"\7" + torch.tensor([1.5, -2.0]).numpy().tobytes()
    (tmp_path / "a").write_bytes(len(header).to_bytes(8, "little") + header + values)
    assert load(tmp_path / "a").vectors["a.weight"].tolist() == [1.5, -2.0]


@pytest.mark.parametrize("name", ["sd15-a.safetensors", "sd15-b.bin"])
def test_nothing_of_the_file_is_held(data, tmp_path, name):
    path = Path(shutil.copyfile(data / "real" / name, tmp_path / name))
    lora = load(path)
    if sys.platform == "linux":
        assert str(path) not in Path("/proc/self/maps").read_text()
        assert path not in [link.resolve() for link in Path("/proc/self/fd").iterdir()]
    os.truncate(path, 0)
    assert_equal(to_state_dict(lora), to_state_dict(load(data / "real" / name)))


def test_a_file_that_is_replaced_while_it_is_read(tmp_path):
    save_file(pair("a"), tmp_path / "a.safetensors")
    header = read_header(tmp_path / "a.safetensors")
    save_file(pair("a", seed=1), tmp_path / "b.safetensors")
    os.replace(tmp_path / "b.safetensors", tmp_path / "a.safetensors")
    with pytest.raises(LoraError, match="changed while"):
        safetensors.read_tensors(header, torch.device("cpu"))


def test_in_inference_mode_as_a_node_runs(data, tmp_path, device):
    path = data / "real" / "sd15-a.safetensors"
    with torch.inference_mode():
        save(load(path, device=device), tmp_path / "a.safetensors")
    assert_equal(load_file(tmp_path / "a.safetensors"), load_file(path))


def test_a_layer_of_rank_zero_is_left_out(tmp_path):
    save_file(pair("a") | pair("b", rank=0, alpha=1), tmp_path / "a.safetensors")
    assert list(load(tmp_path / "a.safetensors").layers) == ["a"]


@pytest.mark.parametrize("scalar", [1, -0.5])
def test_a_scalar_is_part_of_its_layers_change(tmp_path, scalar):
    tensors = pair("a", alpha=1)
    lora = load(tensors | {"a.scalar": torch.tensor(scalar)})
    [layer], wanted = lora.layers.values(), scalar * only_delta(tensors)
    assert not lora.carried and error(layer.dense(), wanted) < 1e-6
    assert any(x.code == "scalar_applied" for x in lora.messages) == (scalar != 1)
    save(lora, path := tmp_path / "out.safetensors")
    assert load_file(path).keys() == tensors.keys()
    assert error(only_delta(load_file(path)), wanted) < 1e-6


def test_files_that_differ_only_in_a_scalar_have_two_hashes():
    a, b = (load(pair("a") | {"a.scalar": torch.tensor(x)}) for x in (1.0, 0.5))
    assert a.read_as.hash != b.read_as.hash
