import json
import random
from dataclasses import replace

import planted
import pytest
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import lora_spectra as ls
from lora_spectra.cli import main
from lora_spectra.lora.files.calibration_file import kept_path

FIELD = "lora_spectra_calibration"


@pytest.fixture
def kept(tmp_path, monkeypatch):
    """Two calibrated LoRAs, each in a file with its calibration beside it."""
    monkeypatch.chdir(tmp_path)
    loras = []
    for seed, name in enumerate(("a.safetensors", "b.safetensors")):
        ls.save(planted.lora(seed), name)
        loras.append(planted.calibrated(ls.load(name), seed))
        ls.save_calibration(loras[-1], f"{name}.calibration")
    return loras


def test_commands_give_what_the_calibration_gave_in_memory(kept):
    assert not main(
        ["merge", "a.safetensors", "b.safetensors", "--method", "fit", "-o", "m.safetensors"]
    )
    assert planted.gap(ls.load("m.safetensors"), ls.merge(kept, method="fit")[0]) < 1e-6
    assert not main(
        ["resize", "a.safetensors", "--calibrated", "--rank", "2", "-o", "r.safetensors"]
    )
    assert planted.gap(ls.load("r.safetensors"), ls.resize(kept[0], rank=2)[0]) < 1e-6
    plain = ls.resize(replace(kept[0], calibration=()), rank=2)[0]
    assert planted.gap(ls.load("r.safetensors"), plain) > 0.01


def test_it_follows_a_renamed_file_and_is_refused_for_another(kept, tmp_path):
    (tmp_path / "a.safetensors").rename("new.safetensors")
    assert ls.load_calibration(ls.load("new.safetensors"), "a.safetensors.calibration").calibration
    for other in (kept[1], ls.resize(kept[0], rank=2)[0]):
        with pytest.raises(ls.LoraError, match=r"another LoRA, which was named a\.safetensors"):
            ls.load_calibration(other, "a.safetensors.calibration")
    with pytest.raises(ls.LoraError, match="no saved calibration"):
        ls.load_calibration(kept[0], "missing")


def test_a_peft_folder_has_it_beside_its_weights_and_does_not_pass_it_on(tmp_path):
    ls.save(planted.lora(0), tmp_path / "peft")
    lora = planted.calibrated(ls.load(tmp_path / "peft" / "adapter_model.safetensors"), 0)
    ls.save_calibration(lora, kept_path(lora))
    folder, out = str(tmp_path / "peft"), tmp_path / "small"
    assert not main(["resize", folder, "--calibrated", "--rank", "2", "-o", str(out)])
    assert len(list(out.iterdir())) == 2
    with pytest.raises(ls.LoraError, match="straight from Load LoRA"):
        kept_path(ls.resize(lora, rank=2)[0])


def test_it_replaces_only_a_calibration(kept, tmp_path):
    ls.save_calibration(kept[0], "b.safetensors.calibration")
    before = (tmp_path / "b.safetensors").read_bytes()
    with pytest.raises(ls.LoraError, match="exists"):
        ls.save_calibration(kept[0], "b.safetensors")
    assert (tmp_path / "b.safetensors").read_bytes() == before


def test_a_later_format_and_any_damage_get_a_clear_error(kept, tmp_path):
    path = tmp_path / "a.safetensors.calibration"
    with safe_open(path, "pt") as file:
        about = json.loads(file.metadata()[FIELD])
    save_file(load_file(path), "later", {FIELD: json.dumps(about | {"format": 2})})
    with pytest.raises(ls.LoraError, match="later release"):
        ls.load_calibration(kept[0], "later")
    whole, draw = path.read_bytes(), random.Random(0)
    for size in draw.sample(range(len(whole)), 20):
        (tmp_path / "cut").write_bytes(whole[:size])
        with pytest.raises(ls.LoraError, match="cut: it is damaged"):
            ls.load_calibration(kept[0], "cut")
