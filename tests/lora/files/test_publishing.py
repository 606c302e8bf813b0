import json
from base64 import b64decode
from dataclasses import replace

import pytest
import tiny_loras

from lora_spectra import LoraError, load, reweight, save
from lora_spectra.cli import main
from lora_spectra.lora.files import from_state_dict
from lora_spectra.lora.files.publishing import PREVIEW_BYTES, published

PNG = b"\x89PNG\r\n\x1a\n" + bytes(8)
PRIVATE = {
    "ss_dataset_dirs": '{"10_secret": {"n_repeats": 10}}',
    "ss_tag_frequency": '{"10_secret": {"secret tag": 3}}',
    "ss_sd_model_name": "/home/secret/model.safetensors",
    "ss_network_args": json.dumps({"preset": "C:\\secret\\preset.toml"}),
    "another_trainers_config": "secret",
    "modelspec.tags": "secret",
}
PUBLIC = {"modelspec.author": "me", "modelspec.trigger_phrase": "ink", "ss_network_dim": "8"}
LORA = replace(from_state_dict(tiny_loras.tensors(0)), metadata=PRIVATE | PUBLIC)


def test_what_is_given_is_stored_and_the_rest_stays(tmp_path):
    save(published(LORA, title=" 墨 ", preview=PNG), tmp_path / "a.safetensors")
    metadata = load(tmp_path / "a.safetensors").metadata
    assert metadata.items() >= (PRIVATE | PUBLIC | {"modelspec.title": "墨"}).items()
    assert b64decode(metadata["modelspec.thumbnail"].removeprefix("data:image/png;base64,")) == PNG


@pytest.mark.parametrize("name", ["a.safetensors", "folder"])
def test_stripping_leaves_nothing_private_in_any_file(tmp_path, name):
    peft = {"base_model.model.layers.0.q_proj": (8, 8)}
    lora = replace(from_state_dict(tiny_loras.tensors(0, peft)), metadata=PRIVATE | PUBLIC)
    config = {"base_model_name_or_path": "/home/secret/base"}
    lora = replace(lora, spelling=replace(lora.spelling, adapter_config=config))
    lora = replace(reweight(lora, strength_model=2), recipe=({"inputs": ["secret.safetensors"]},))
    save(published(lora, strip_training=True), tmp_path / name)
    assert not any(b"secret" in x.read_bytes() for x in tmp_path.rglob("*") if x.is_file())
    assert load(tmp_path / name).metadata.items() >= PUBLIC.items()


@pytest.mark.parametrize(
    ("preview", "words"),
    [(b"<svg>", "PNG, JPEG or WebP"), (PNG + bytes(PREVIEW_BYTES), "2 MB")],
    ids=["kind", "size"],
)
def test_a_preview_that_will_not_do(preview, words):
    with pytest.raises(LoraError, match=words):
        published(LORA, preview=preview)


def test_convert_publishes(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    save(LORA, "a.safetensors")
    (tmp_path / "p.png").write_bytes(PNG)
    command = ["convert", "a.safetensors", "-o", "b.safetensors", "--title", "Ink"]
    assert main([*command, "--preview", "absent.png"]) == 1
    assert "absent.png" in capsys.readouterr().err
    assert not main([*command, "--preview", "p.png", "--triggers", "a", "b c", "--strip-training"])
    metadata = load("b.safetensors").metadata
    assert (metadata["modelspec.title"], metadata["modelspec.trigger_phrase"]) == ("Ink", "a, b c")
    assert "modelspec.thumbnail" in metadata and not metadata.keys() & PRIVATE.keys()
