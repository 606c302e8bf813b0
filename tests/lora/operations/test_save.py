"""A save is whole or absent, repeatable, and honest about its rounding."""

import os
import random
import signal
import subprocess
import sys
from dataclasses import replace

import planted
import pytest
import torch
from layouts import deltas, error, every_kind, pair, randn
from safetensors.torch import load_file

from lora_spectra.lora.core.errors import LoraError
from lora_spectra.lora.core.layers import map_factors
from lora_spectra.lora.families import DIALECTS
from lora_spectra.lora.files import safetensors
from lora_spectra.lora.files.loading import from_state_dict, load
from lora_spectra.lora.operations.resize import resize
from lora_spectra.lora.operations.save import save, to_state_dict
from lora_spectra.lora.runtime import devices
from lora_spectra.lora.runtime.dtypes import DTYPES


@pytest.fixture
def lora():
    return from_state_dict(every_kind(), metadata={"b": "1", "a": "2", "c": "3"})


@pytest.fixture
def old(tmp_path):
    path = tmp_path / "out.safetensors"
    path.write_bytes(b"the old file")
    return path


def assert_untouched(old):
    assert old.read_bytes() == b"the old file"
    assert list(old.parent.iterdir()) == [old]


def test_replacing_needs_force(lora, old):
    with pytest.raises(LoraError, match="force=True"):
        save(lora, old)
    assert_untouched(old)
    assert save(lora, old, force=True)["bytes"] == old.stat().st_size


@pytest.mark.parametrize(
    "name", ["out.pt", "out.v2", "a\0.safetensors", "x" * 300 + ".safetensors"]
)
def test_names_that_cannot_be_written(lora, tmp_path, name):
    with pytest.raises(LoraError):
        save(lora, tmp_path / name)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "name", ["new folder/a b.SAFETENSORS", "ねこ.safetensors", "x" * 243 + ".safetensors"]
)
def test_names_that_can(lora, tmp_path, name):
    save(lora, tmp_path / name)
    assert load(tmp_path / name).layers.keys() == lora.layers.keys()


def test_a_dtype_given_as_text_is_told_its_name(lora, tmp_path):
    with pytest.raises(LoraError, match=r"torch\.float16, .* not 'fp16'"):
        save(lora, tmp_path / "a.safetensors", dtype="fp16")


def test_a_cancelled_save_leaves_the_old_file(lora, old):
    def cancel(done, total):
        if 2 * done > total:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        save(lora, old, force=True, progress=cancel)
    assert_untouched(old)


def test_a_full_disk_leaves_the_old_file(lora, old):
    resource = pytest.importorskip("resource")
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (6000, before[1]))
    try:
        with pytest.raises(LoraError, match=r"out.safetensors: File too large"):
            save(lora, old, force=True)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert_untouched(old)


@pytest.mark.skipif(os.name != "posix", reason="needs SIGKILL")
def test_a_kill_leaves_the_old_file(old):
    script = """
import os, signal, sys, torch
from lora_spectra.lora.files import safetensors
from lora_spectra.lora.files.loading import from_state_dict
from lora_spectra.lora.operations.save import save
lora = from_state_dict({"a.diff": torch.ones(64, 64)})
save(lora, sys.argv[1], force=True, progress=lambda *_: os.kill(os.getpid(), signal.SIGKILL))
"""
    assert (
        subprocess.run([sys.executable, "-c", script, old], cwd=old.parent).returncode
        == -signal.SIGKILL
    )
    assert old.read_bytes() == b"the old file"
    assert sorted(path.suffix for path in old.parent.iterdir()) == [".partial", ".safetensors"]


@pytest.mark.parametrize("dtype", [torch.float16, torch.float8_e4m3fn, torch.float8_e5m2])
@pytest.mark.parametrize("stem", ["plain", "loha", "dense", "bias"])
def test_an_overflow_is_an_error_that_names_the_layer(old, dtype, stem):
    tensors = every_kind() | {"diffusion_model.bias.diff_b": randn(0, 4)}
    tensors |= {key: x * 1e7 for key, x in tensors.items() if f".{stem}." in key}
    with pytest.raises(LoraError, match=f"out.safetensors: .*{stem}.* overflows fp"):
        save(from_state_dict(tensors), old, dtype=dtype, force=True)
    assert_untouched(old)


def test_the_same_lora_gives_the_same_bytes_however_it_is_chunked(lora, tmp_path, monkeypatch):
    save(lora, tmp_path / "a.safetensors", dtype=torch.float16)
    monkeypatch.setattr(safetensors, "_CHUNK", 100)
    monkeypatch.setattr(devices, "memory_budget", lambda device: 1)
    backwards = replace(lora, layers=dict(reversed(lora.layers.items())))
    save(backwards, tmp_path / "b.safetensors", dtype=torch.float16)
    save(load(tmp_path / "a.safetensors"), tmp_path / "c.safetensors")
    assert len({path.read_bytes() for path in tmp_path.iterdir()}) == 1


def test_the_input_never_changes(tmp_path):
    tensors = every_kind()
    for dtype in DTYPES.values():
        save(from_state_dict(tensors), tmp_path / "a.safetensors", dtype=dtype, force=True)
    assert all(torch.equal(x, tensors[key]) for key, x in every_kind().items())


def test_a_rank_that_the_dtype_cannot_hold_has_an_exact_alpha():
    lora = from_state_dict(pair("a", (300, 300), 257, alpha=257))
    assert to_state_dict(lora, dtype=torch.bfloat16)["a.alpha"].item() == 257


@pytest.mark.parametrize("seed", range(24))
def test_a_round_trip_loses_what_it_reports(seed, tmp_path, device):
    chance = random.Random(seed)
    tensors = every_kind() if seed % 2 else {}
    for n in range(chance.randint(1, 6)):
        shape = [
            chance.randint(1, 40),
            chance.randint(1, 40),
            *chance.choice([(), (), (3, 3), (1, 1)]),
        ]
        layer = pair(
            f"diffusion_model.{n}.x", shape, chance.randint(1, 20), seed + n, chance.uniform(-9, 9)
        )
        tensors |= {key: x * 10 ** chance.uniform(-3, 1) for key, x in layer.items()}
    source, target = (chance.choice(list(DTYPES.values())[:n]) for n in (3, 5))
    tensors = {key: x.to(source) for key, x in tensors.items()}
    lora = from_state_dict(tensors)
    lora = replace(
        lora, layers={k: map_factors(x, lambda t: t.to(device)) for k, x in lora.layers.items()}
    )
    saved = save(
        lora, tmp_path / "a.safetensors", dtype=target, dialect=chance.choice(DIALECTS[1:])
    )

    before, after = deltas(tensors), deltas(load_file(saved["output"]))
    assert after.keys() == before.keys()
    for layer in saved["layers"]:
        stem = f"diffusion_model.{layer['name']}"
        assert layer["error"] == pytest.approx(error(after[stem], before[stem]), rel=1e-2, abs=1e-6)
    whole = error(*(torch.cat([x[stem].flatten() for stem in before]) for x in (after, before)))
    assert saved["error"] == pytest.approx(whole, rel=1e-2, abs=1e-6)
    assert whole < max(1e-6, torch.finfo(target).eps) or target.itemsize == 1


def test_a_save_says_when_it_is_over_the_size_that_was_asked_for(data, tmp_path):
    small, _ = resize(load(data / "real" / "sd15-a.safetensors"), size_mb=1, dtype=torch.float16)
    assert save(small, tmp_path / "same.safetensors")["warnings"] == []
    for name, dtype in (("folder", None), ("wider.safetensors", torch.float32)):
        saved = save(small, tmp_path / name, dtype=dtype)
        assert saved["bytes"] > 1e6
        assert "over the 1 MB" in saved["warnings"][0]


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_factors_that_are_still_being_trained(tmp_path, dtype):
    lora = planted.lora(1)
    live = planted.changed(lora, lambda x: replace(x, up=torch.nn.Parameter(x.up)))
    paths = [tmp_path / f"{name}.safetensors" for name in "ab"]
    for x, path in zip((lora, live), paths, strict=True):
        save(x, path, dtype=dtype)
    assert paths[0].read_bytes() == paths[1].read_bytes()
