import json
from base64 import b64decode, b64encode
from dataclasses import replace
from io import BytesIO

import pytest
import tiny_loras
import torch

from lora_spectra import LoraError, load, merge, reweight, save
from lora_spectra.cli import main
from lora_spectra.lora.files.loading import from_state_dict
from lora_spectra.lora.files.preview import PREVIEW_BYTES
from lora_spectra.lora.files.publishing import published

PNG = b"\x89PNG\r\n\x1a\n" + bytes(8)
PRIVATE = {
    "ss_dataset_dirs": '{"10_secret": {"n_repeats": 10}}',
    "ss_tag_frequency": '{"10_secret": {"secret tag": 3}}',
    "ss_sd_model_name": "/home/secret/model.safetensors",
    "ss_network_args": json.dumps({"preset": "C:\\secret\\preset.toml"}),
    "another_trainers_config": "secret",
    "modelspec.tags": "secret",
    "modelspec.title": "secret_run_3",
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
    assert "modelspec.thumbnail" in metadata and "secret" not in str(metadata)


def image_with_secrets(kind):
    pil = pytest.importorskip("PIL.Image")
    from PIL.PngImagePlugin import PngInfo

    noise = torch.randint(256, (40, 40, 3), generator=torch.Generator().manual_seed(0)).byte()
    file, exif, texts = BytesIO(), pil.Exif(), PngInfo()
    exif[0x010F] = "workflow: secret"
    texts.add_text("prompt", "secret")
    texts.add_itxt("workflow", "secret")
    hidden = {"exif": exif, "pnginfo": texts, "comment": "secret", "xmp": b"<secret/>"}
    pil.fromarray(noise.numpy()).save(file, kind, progressive=True, **hidden)
    return file.getvalue() + b"secret trailer", lambda data: pil.open(BytesIO(data)).tobytes()


@pytest.mark.parametrize("kind", ["png", "jpeg", "webp"])
def test_a_preview_keeps_its_pixels_and_loses_its_prompt(kind):
    image, pixels = image_with_secrets(kind)
    stored = {"modelspec.thumbnail": f"data:image/{kind};base64,{b64encode(image).decode()}"}
    stripped = published(replace(LORA, metadata=stored), strip_training=True)
    for lora in (published(LORA, preview=image), stripped):
        clean = b64decode(lora.metadata["modelspec.thumbnail"].partition(",")[2])
        assert image.count(b"secret") > 2 and b"secret" not in clean
        assert pixels(clean) == pixels(image)


def test_stripping_keeps_the_trigger_word_of_the_tags_and_no_preview_that_it_cannot_clean():
    tags = {"ss_tag_frequency": '{"10_secret": {"ohwx": 9, "secret": 2}}'}
    lora = replace(LORA, metadata=tags | {"modelspec.thumbnail": "data:image/svg+xml,secret"})
    assert published(lora, strip_training=True).metadata == {"modelspec.trigger_phrase": "ohwx"}


@pytest.mark.parametrize(
    ("counts", "images", "kept"),
    [
        ({"Jane at 12 Elm Street": 1, "Jane asleep": 1}, None, None),
        ({"jane doe": 6, "beach": 5}, 40, None),
        ({"ohwx": 39, "jane doe": 6}, 40, "ohwx"),
        ({"ohwx": 1}, None, "ohwx"),
    ],
)
def test_no_caption_is_stored_that_is_not_a_trigger_word(counts, images, kept):
    fields = {"ss_tag_frequency": counts, "ss_dataset_dirs": {"img_count": images}}
    lora = replace(LORA, metadata={k: json.dumps({"5_x": x}) for k, x in fields.items()})
    for result in (published(lora, strip_training=True), merge([lora, lora])[0]):
        assert result.metadata.get("modelspec.trigger_phrase") == kept


def test_modelspec_is_declared_only_with_the_fields_that_it_requires():
    version = "modelspec.sai_model_spec"
    required = {"modelspec.architecture": "flux-1-dev/lora", "modelspec.implementation": "x"}
    assert version not in published(LORA, title="Ink").metadata
    complete = published(replace(LORA, metadata=required), title="Ink")
    assert version in complete.metadata
    assert version not in published(complete, strip_training=True).metadata


def test_a_merge_is_a_new_work_that_credits_its_inputs(tmp_path):
    first = replace(LORA, name="a", metadata=PRIVATE | PUBLIC | {"ss_epoch": "3"})
    theirs = {
        "modelspec.author": "Bob",
        "modelspec.license": "CC-BY-NC",
        "modelspec.thumbnail": "x",
    }
    second = replace(LORA, name="b", metadata=theirs | {"ss_tag_frequency": '{"x": {"fox": 1}}'})
    assert merge([first, second], [1, -1])[0].metadata["modelspec.trigger_phrase"] == "ink"
    merged, report = merge([first, second])
    [told] = (x["text"] for x in report["messages"] if x["code"] == "triggers_from_tags")
    assert told.startswith("b states no") and told.endswith(": fox.")
    assert merged.metadata == {"modelspec.trigger_phrase": "ink, fox", "ss_network_dim": "8"}

    save(merge([merged, second])[0], tmp_path / "again.safetensors")
    again, bob = load(tmp_path / "again.safetensors"), {"author": "Bob", "license": "CC-BY-NC"}
    assert again.recipe[1]["credits"] == [{"input": "a", "author": "me"}, {"input": "b", **bob}]
    stripped = published(again, strip_training=True)
    assert stripped.recipe == ({"command": "credits", "credits": [{"author": "me"}, bob]},)


def test_a_saved_file_does_not_name_the_folders_that_a_node_gave_its_inputs(tmp_path):
    first, second = (replace(LORA, name=f"{x}/ink.safetensors") for x in ("clients", "drafts"))
    merged, report = merge([first, reweight(second, strength_model=2)])
    save(merged, tmp_path / "a.safetensors")
    assert report["inputs"] == [first.name, second.name]
    assert not any(x in (tmp_path / "a.safetensors").read_bytes() for x in (b"clients", b"drafts"))


def test_no_header_is_written_that_could_not_be_read(tmp_path, monkeypatch):
    monkeypatch.setattr("lora_spectra.lora.files.limits.HEADER_BYTES", 10_000)
    with pytest.raises(LoraError, match=r"a\.safetensors: its header would have"):
        save(published(LORA, title="x" * 10_000), tmp_path / "a.safetensors")
    assert not list(tmp_path.iterdir())
