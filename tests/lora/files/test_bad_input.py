"""Bad input gets a short error with the file, the layer and the cause."""

import json
import os
import pickle
import random
import re
import zipfile

import pytest
import safetensors.torch
import torch
from layouts import deltas, every_kind, pair, randn

from lora_spectra.lora.core.errors import LoraError
from lora_spectra.lora.files import limits
from lora_spectra.lora.files.loading import from_state_dict, load
from lora_spectra.lora.operations.save import to_state_dict

GOOD = safetensors.torch.save(pair("lora_unet_a", alpha=1))
LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n"


def with_header(fields, data=b""):
    text = json.dumps(fields).encode()
    return len(text).to_bytes(8, "little") + text + data


def entry(shape, start, stop, dtype="F32"):
    return {"dtype": dtype, "shape": shape, "data_offsets": [start, stop]}


def refusal(path, content=None):
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(LoraError) as caught:
        load(path)
    assert caught.value.file == path.name and len(str(caught.value)) < 300
    return str(caught.value)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (GOOD[:5], "cut off"),
        (GOOD[:50], "cut off"),
        (GOOD[:-1], "cut off"),
        (GOOD + b"\0\n", "damaged"),
        (b"\n<!DOCTYPE html><html>Please log in</html>", "web page"),
        (b'{"error":"Unauthorized"}', "JSON"),
        (LFS, "Git LFS pointer"),
        (b"GGUF\3\0\0\0" + bytes(64), "GGUF"),
        (bytes(4096), "neither"),
        (b"PK\3\4" + bytes(64), "damaged"),
        ((2**31).to_bytes(8, "little") + b"{}", "limit"),
        (with_header({}), "no tensors"),
        (with_header({"__metadata__": {"a": 1}}), "metadata"),
        (with_header({"a": entry([2**40], 0, 2**42)}), "cut off"),
        (with_header({"a": entry([2**40, 2**40, 0], 0, 0)}), "damaged at a"),
        (with_header({"a": entry([-1, -1], 0, 4)}, bytes(4)), "damaged at a"),
        (with_header({"a": entry([2], 0, 4)}, bytes(4)), "damaged at a"),
        (with_header({"a": entry([1], 0, 4), "b": entry([1], 0, 4)}, bytes(4)), "damaged"),
        (with_header({"a": entry([2], 0, 1, "F4")}, bytes(1)), "stored as F4"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_is_no_safetensors_file(tmp_path, content, cause):
    assert cause in refusal(tmp_path / "bad.safetensors", content)


def test_paths_that_are_no_lora(tmp_path):
    assert re.search("No such file|not find|not found", refusal(tmp_path / "absent.safetensors"))
    assert "folder with no adapter_model" in refusal(tmp_path)
    if hasattr(os, "mkfifo"):
        os.mkfifo(tmp_path / "pipe")
        assert "not a regular file" in refusal(tmp_path / "pipe")


def test_a_full_checkpoint_is_refused_before_it_is_read(tmp_path):
    path, size = tmp_path / "model.safetensors", 2**36
    header = with_header({"blocks.0.mlp.up.weight": entry([size // 4], 0, size)})
    with path.open("wb") as file:
        file.write(header)
        file.truncate(len(header) + size)  # a hole, which takes no room
    assert "full checkpoint" in refusal(path)


def test_a_list_with_no_names(data):
    assert "no names" in refusal(data / "real" / "sd2-positional.pt")


class _Runs:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.parametrize("write", [torch.save, lambda x, p: p.write_bytes(pickle.dumps(x, 2))])
def test_a_pickle_that_wants_to_run_code(tmp_path, write):
    write(pair("a") | {"x": _Runs(tmp_path / "ran")}, tmp_path / "bad.ckpt")
    assert "wants to run code" in refusal(tmp_path / "bad.ckpt")
    assert not (tmp_path / "ran").exists()


def test_a_pickle_that_expands(tmp_path):
    huge = torch.zeros(1).expand(2**20, 2**10)
    torch.save({"a.lora_up.weight": huge, "a.lora_down.weight": huge.T}, tmp_path / "a.pt")
    assert "expands" in refusal(tmp_path / "a.pt")
    with zipfile.ZipFile(tmp_path / "b.pt", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as file:
        file.writestr("archive/data/0", bytes(2**26 + 1))
    assert "expands" in refusal(tmp_path / "b.pt")


def parts(**shapes):
    return {f"a.{key.replace('__', '.')}": randn(0, *shape) for key, shape in shapes.items()}


@pytest.mark.parametrize(
    ("tensors", "cause"),
    [
        (parts(lora_up__weight=(4, 2)), "half of a pair"),
        (parts(lora_A__weight=(2, 4)), "half of a pair"),
        (parts(hada_w1_a=(4, 2), hada_w1_b=(2, 4), hada_w2_a=(4, 2)), "no hada_w2_b"),
        (parts(lokr_w1=(2, 2)), "half of a pair"),
        (parts(lora_up__weight=(4, 2), lora_down__weight=(3, 4)), r"ranks differ.*4, 2.*3, 4"),
        (parts(lora_up__weight=(4,), lora_down__weight=(1, 4)), "no matrix"),
        (parts(hada_w1_a=(4, 2), hada_w1_b=(2, 4), hada_w2_a=(5, 2), hada_w2_b=(2, 4)), "halves"),
        (pair("a") | parts(diff=(12, 8)), "only one would apply"),
        (pair("a") | parts(lora_B__weight=(12, 2)), "same part"),
        (pair("a") | parts(dora_scale=(5, 1)), "DoRA magnitude"),
        (pair("a") | parts(alpha=(2,)), "not one number"),
        (pair("a", alpha=float("inf")), "alpha is inf"),
        (pair("b") | parts(alpha=()), "no factors"),
        (pair("b") | parts(dora_scale=(4, 1)), "no factors"),
        (pair("a") | parts(lora_E=(2, 1)), "lora_E .* cannot be read"),
        (pair("a") | parts(lora_up__scale_weight=()), "cannot be read"),
        ({key: x.to(torch.int8) for key, x in pair("a").items()}, "quantised"),
        ({key: x.double() * 1e60 for key, x in pair("a").items()}, "too large"),
        (parts(oft_blocks=(2, 4, 4), alpha=()), "OFT"),
        (parts(boft_R=(1, 2, 4, 4)), "BOFT"),
        (parts(a1__weight=(2, 4), a2__weight=(4, 2), b1__weight=(2, 4)), "GLoRA"),
        (pair("a", (1, 1), limits.RANK + 1), "limit is 8,192"),
        (parts(lokr_w1=(256, 256), lokr_w2=(256, 256)), "expands to 4,294,967,296"),
        (
            parts(hada_w1_a=(2**16, 1), hada_w1_b=(1, 2**16))
            | parts(hada_w2_a=(2**16, 1), hada_w2_b=(1, 2**16)),
            "expands",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_layer(tensors, cause):
    with pytest.raises(LoraError, match=f"^bad.safetensors: layer a: .*{cause}"):
        from_state_dict(tensors, name="bad.safetensors")


def test_two_names_for_one_weight():
    tensors = pair("lora_unet_double_blocks_0_img_mlp_0") | pair(
        "diffusion_model.double_blocks.0.img_mlp.0"
    )
    with pytest.raises(LoraError, match="same weight"):
        from_state_dict(tensors)


def test_too_many_tensors(tmp_path):
    fields = {f"{n}.diff": entry([0], 0, 0) for n in range(limits.TENSORS + 1)}
    assert "limit is 100,000" in refusal(tmp_path / "a.safetensors", with_header(fields))


def test_too_long_a_key(tmp_path):
    content = safetensors.torch.save(pair("a." * limits.KEY_LENGTH))
    assert "limit of 1,000" in refusal(tmp_path / "a.safetensors", content)


def test_an_infinite_alpha_that_is_ignored_is_no_error():
    tensors = parts(lokr_w1=(2, 2), lokr_w2=(3, 3)) | {"a.alpha": torch.tensor(float("inf"))}
    assert torch.equal(deltas(to_state_dict(from_state_dict(tensors)))["a"], deltas(tensors)["a"])


@pytest.mark.parametrize("suffix", ["safetensors", "pt"])
def test_a_damaged_file_is_read_or_refused_and_nothing_else(tmp_path, suffix):
    path, chance = tmp_path / f"a.{suffix}", random.Random(0)
    tensors = dict(list(every_kind().items())[:18])
    torch.save(tensors, path) if suffix == "pt" else safetensors.torch.save_file(tensors, path)
    whole, refused = path.read_bytes(), 0
    for _ in range(400):
        damaged = bytearray(whole)
        for _ in range(chance.choice([1, 1, 3])):
            damaged[chance.randrange(1800)] = chance.choice(b'0123456789-.,"[]{}eF\0\xff')
        path.write_bytes(damaged[: chance.choice([None, None, chance.randrange(len(whole))])])
        try:
            to_state_dict(load(path))
        except LoraError as error:
            assert error.file == path.name
            refused += 1
    assert 200 < refused < 400


def test_any_shapes_are_read_rightly_or_refused():
    chance, good, read = random.Random(0), every_kind(), 0
    for _ in range(1500):
        stem = chance.choice(list(good)).split(".")[1]
        tensors = {key: x for key, x in good.items() if key.split(".")[1] == stem}
        key = chance.choice([*tensors, f"diffusion_model.{stem}.dora_scale"])
        shape = [chance.choice([0, 1, 2, 3, 4, 12]) for _ in range(chance.randrange(5))]
        tensors[key] = randn(0, *shape)
        try:
            lora = from_state_dict(tensors)
        except LoraError:
            continue
        again = from_state_dict(to_state_dict(lora))
        for name, layer in lora.layers.items():
            assert torch.allclose(again.layers[name].dense(), layer.dense(), atol=1e-4)
            exact = layer.low_rank().dense()
            assert exact.shape == layer.shape and torch.allclose(exact, layer.dense(), atol=1e-4)
            read += 1
    assert read > 50
