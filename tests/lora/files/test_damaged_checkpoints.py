"""A damaged header or index gives a clear error quickly, or the same tensors as before."""

import json
import struct
from pathlib import Path

import pytest
import torch
from damage import capped, damaged
from needs import missing
from planted import randn
from safetensors.torch import save_file

from lora_spectra import LoraError
from lora_spectra.lora.files.checkpoints import Weights, quantised

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def values(path):
    weights = Weights.open(path, "")
    return [weights.read(key, CPU).flatten().tolist() for key in weights.keys]


@pytest.fixture
def gguf_file():
    try:
        import gguf
    except ImportError:
        missing("the gguf package")
    writer, q8 = gguf.GGUFWriter("a.gguf", "flux"), gguf.GGMLQuantizationType.Q8_0
    writer.add_array("tokens", ["é", "b"])
    writer.add_array("comfy.gguf.orig_shape.b.weight", [16, 16])
    writer.add_tensor("a.weight", randn(0, 8, 8).numpy())
    writer.add_tensor("b.weight", gguf.quantize(randn(1, 4, 64).numpy(), q8), raw_dtype=q8)
    writer.add_tensor("c.weight", randn(2, 8, 16).half().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return Path("a.gguf").read_bytes(), gguf.GGUFReader("a.gguf").data_offset


def test_a_damaged_gguf_header(gguf_file):
    (data, header_size), wanted, refused = gguf_file, values("a.gguf"), 0
    assert wanted[0] == randn(0, 64).tolist()
    with capped():
        for seed in range(600):
            Path("b.gguf").write_bytes(damaged(data[:header_size], seed) + data[header_size:])
            try:
                # A change to a name or to the metadata cannot be noticed, and moves no value.
                assert values("b.gguf") == wanted, seed
            except LoraError as error:
                assert error.file == "b.gguf"
                refused += 1
    assert 300 < refused < 600


def test_a_gguf_list_as_long_as_a_large_file_is_not_walked(gguf_file):
    field = struct.pack("<Q", 1) + b"x" + struct.pack("<IIQ", 9, 8, 2**24)
    with open("b.gguf", "wb") as file:
        file.write(b"GGUF" + struct.pack("<IQQ", 3, 0, 1) + field)
        file.truncate(2**28)
    with capped(2), pytest.raises(LoraError, match="damaged"):
        values("b.gguf")


def test_a_damaged_index_of_shards():
    places = {}
    for n in (1, 2):
        tensors = {f"blocks.{n}.{x}.weight": randn(n, 4, 4) for x in "ab"}
        save_file(tensors, name := f"model-0000{n}-of-00002.safetensors")
        places |= dict.fromkeys(tensors, name)
    index = Path("model.safetensors.index.json")
    index.write_text(text := json.dumps({"metadata": {}, "weight_map": places}))
    wanted, texts = values(index), [damaged(text.encode(), seed) for seed in range(400)]
    odd = [{}, {"a": "\0"}, {"a": "../x"}, {"a": 1}, {"a": []}, {"a": "\ud800"}, {"a": ".."}, []]
    texts += [b"[" * 10**6, *(json.dumps({"weight_map": x}).encode() for x in odd)]
    with capped():
        for text in texts:
            index.write_bytes(text)
            try:
                assert values(index) == wanted, text
            except LoraError as error:
                assert error.file


def test_the_settings_of_int8_layers_are_parsed_once(monkeypatch):
    names, calls, loads = [f"blocks.{n}.proj" for n in range(20)], [], json.loads
    tensors = {f"{x}.weight": torch.ones(4, 4, dtype=torch.int8) for x in names}
    tensors |= {f"{x}.weight_scale": torch.tensor(0.5) for x in names}
    stated = json.dumps({"layers": {x: {"format": "int8_tensorwise"} for x in names}})
    save_file(tensors, "a.safetensors", {"_quantization_metadata": stated})
    monkeypatch.setattr(quantised.json, "loads", lambda x, **rest: calls.append(x) or loads(x))
    assert values("a.safetensors") == [[0.5] * 16] * 20 and calls.count(stated) == 1
