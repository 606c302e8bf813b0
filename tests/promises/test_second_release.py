"""What release 0.2.0 saved. Its workflow is opened in `tests/comfyui/test_controls.py`."""

import gzip
from pathlib import Path
from unittest.mock import patch

import pytest
import tiny_loras

import lora_spectra as ls

HERE = Path(__file__).parent


def write_library(folder):
    """The two files that the index knows: one LoRA under two trigger words."""
    stored = (HERE / "saved-0.1.0.safetensors").read_bytes()
    folder.mkdir()
    for word in ("ink", "oak"):
        (folder / f"{word}.safetensors").write_bytes(stored.replace(b'"ink"', f'"{word}"'.encode()))


def test_its_index_opens_and_spares_the_work(tmp_path):
    write_library(folder := tmp_path / "loras")
    index = tmp_path / "index.sqlite"
    index.write_bytes(gzip.decompress((HERE / "index-0.2.0.sqlite.gz").read_bytes()))
    with patch("torch.linalg.eigvalsh") as torchs, patch("numpy.linalg.eigh") as numpys:
        report = ls.scan(folder, index=index, device="cpu")
    assert not (torchs.called or numpys.called or report["failed"])
    assert report["duplicates"] == [["ink.safetensors", "oak.safetensors"]]
    deltas = tiny_loras.deltas(folder / "ink.safetensors").values()
    norm = sum(float(x.square().sum()) for x in deltas) ** 0.5
    for entry, word in zip(report["files"], ("ink", "oak"), strict=True):
        assert (entry["rank"], entry["dtype"], entry["triggers"]) == (2, "fp16", [word])
        assert entry["norm"] == pytest.approx(norm, rel=1e-5)
