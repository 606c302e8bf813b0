"""PEFT's folders and diffusers' files, against PEFT and diffusers themselves."""

import copy
import importlib
import json
import shutil
from dataclasses import replace

import pytest
import torch
from layouts import deltas, error, every_kind, only_delta, pair, peft_pair
from needs import missing
from safetensors.torch import load_file, save_file

from lora_spectra import merge
from lora_spectra.cli import main
from lora_spectra.lora.core.errors import LoraError
from lora_spectra.lora.files.loading import from_state_dict, load
from lora_spectra.lora.files.publishing import published
from lora_spectra.lora.operations.resize import resize
from lora_spectra.lora.operations.save import save, to_state_dict

STEM = "base_model.model.blocks.0.q"


def library(name):
    try:
        return importlib.import_module(name)
    except ImportError:
        missing(name)


@pytest.fixture
def folder(tmp_path):
    def write(config):
        save_file(peft_pair(STEM, rank=4), tmp_path / "adapter_model.safetensors")
        text = config if isinstance(config, bytes) else json.dumps({"r": 4, **config}).encode()
        (tmp_path / "adapter_config.json").write_bytes(text)
        return tmp_path

    return write


def scale(path):
    (layer,) = load(path).layers.values()
    return layer.scale


def test_gpt2_resized_at_full_rank_gives_the_originals_logits(data, tmp_path):
    peft, transformers = library("peft"), library("transformers")
    source = data / "real" / "gpt2-peft"
    save(resize(load(source), rank=8)[0], tmp_path / "out")
    torch.manual_seed(0)
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=500)).eval()
    tokens = torch.arange(12)[None]
    with torch.no_grad():
        plain = model(tokens).logits
        model = peft.PeftModel.from_pretrained(model, source)
        original = model(tokens).logits
        ours = peft.PeftModel.from_pretrained(model.unload(), tmp_path / "out")(tokens).logits
    assert error(plain, original) > 0.01
    assert error(ours, original) < 1e-5


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.conv = torch.nn.Embedding(9, 12), torch.nn.Conv2d(6, 6, 3)
        self.q, self.head = torch.nn.Linear(12, 10), torch.nn.Linear(10, 3)
        blocks = ({x: torch.nn.Linear(12, 12) for x in "qk"} for _ in range(2))
        self.blocks = torch.nn.ModuleList(map(torch.nn.ModuleDict, blocks))


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (
            "Lora",
            {
                "lora_alpha": 6,
                "rank_pattern": {"^q": 2},
                "alpha_pattern": {"1.k": 1, r"0\.[qk]": 9},
            },
        ),
        ("Lora", {"lora_alpha": 6, "use_rslora": True, "rank_pattern": {"k": 3}}),
        ("Lora", {"lora_alpha": 6, "use_dora": True}),
        ("Lora", {"lora_alpha": 6, "lora_bias": True}),
        ("Lora", {"lora_alpha": 6, "target_modules": ["embed", "q"], "modules_to_save": ["head"]}),
        ("LoHa", {"alpha": 6, "r": 2, "target_modules": ["q", "k"]}),
        ("LoKr", {"alpha": 6, "r": 1, "target_modules": ["q", "k"]}),
        ("LoKr", {"alpha": 6, "r": 4}),
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_a_folder_means_to_us_and_back_to_peft_what_it_meant(tmp_path, kind, options):
    peft = library("peft")
    torch.manual_seed(0)
    base = Net()
    config = getattr(peft, f"{kind}Config")(
        **{"r": 4, "target_modules": ["q", "k", "conv"]} | options
    )
    model = peft.get_peft_model(copy.deepcopy(base), config)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data.normal_()
    model.save_pretrained(
        tmp_path / "in", safe_serialization=kind == "Lora", save_embedding_layers=False
    )
    expected = model.merge_and_unload().state_dict()

    lora = load(tmp_path / "in")
    for name, layer in lora.layers.items():
        change = (expected[f"{name}.weight"] - base.state_dict()[f"{name}.weight"]).flatten(1)
        assert layer.magnitude is not None or error(layer.dense(), change) < 1e-5
    layers = {name: layer.low_rank() for name, layer in lora.layers.items()}
    save(replace(lora, layers=layers), tmp_path / "out")
    found = peft.PeftModel.from_pretrained(base, tmp_path / "out").merge_and_unload().state_dict()
    assert all(error(found[key], weight) < 1e-5 for key, weight in expected.items())


def _flux(diffusers):
    return diffusers.FluxTransformer2DModel(
        **{"num_layers": 1, "num_single_layers": 1, "attention_head_dim": 8, "in_channels": 4},
        **{"num_attention_heads": 2, "joint_attention_dim": 8, "pooled_projection_dim": 8},
    )


def _unet(diffusers):
    return diffusers.UNet2DConditionModel(
        block_out_channels=(8, 8, 8, 8),
        norm_num_groups=4,
        cross_attention_dim=8,
        attention_head_dim=2,
    )


def _wan(diffusers):
    return diffusers.WanTransformer3DModel(
        num_attention_heads=2, attention_head_dim=12, text_dim=8, ffn_dim=16, num_layers=2
    )


@pytest.mark.parametrize(
    ("build", "pipeline", "prefix"),
    [
        (_flux, "Flux", "transformer"),
        (_unet, "StableDiffusion", "unet"),
        (_wan, "Wan", "transformer"),
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_diffusers_applies_our_file_at_mixed_ranks(tmp_path, build, pipeline, prefix):
    diffusers = library("diffusers")
    library("peft")
    model, tensors, changes = build(diffusers), {}, {}
    before = copy.deepcopy(model.state_dict())
    for key, weight in before.items():
        if weight.ndim in (2, 4) and key.endswith(".weight") and (build != _wan or "blocks" in key):
            seed = len(changes)
            layer = pair(
                f"lycoris_{key[:-7].replace('.', '_')}", weight.shape, 1 + seed % 3, seed, 5
            )
            tensors, changes[key] = tensors | layer, only_delta(layer)
    native = from_state_dict(to_state_dict(from_state_dict(tensors), dialect="comfy"))
    save(native, tmp_path / "a.safetensors", dialect="diffusers")

    loader = getattr(diffusers.loaders, f"{pipeline}LoraLoaderMixin")
    state, *_, metadata = loader.lora_state_dict(
        tmp_path / "a.safetensors", return_lora_metadata=True
    )
    model.load_lora_adapter(state, prefix=prefix, metadata=metadata)
    model.fuse_lora()
    model.unload_lora()
    for key, change in changes.items():
        assert error((model.state_dict()[key] - before[key]).flatten(1), change) < 1e-4, key


@pytest.mark.parametrize("edit", [{"lora_alpha": 8}, {"r": 2}])
def test_a_configuration_that_was_edited_after_saving_is_pointed_out(folder, edit):
    out = folder({"lora_alpha": 6}) / "out"
    save(load(out.parent), out)
    assert load(out).notes == ()
    config = out / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | edit))
    assert scale(out) == 1 and "another scale" in load(out).notes[0]


def test_the_folder_its_weights_and_its_config_all_open_it(data):
    source = data / "real" / "gpt2-peft"
    for path in (source, source / "adapter_model.safetensors", source / "adapter_config.json"):
        lora = load(path)
        assert lora.name == "gpt2-peft" and "adapter_config.json" in lora.notes[0]
        assert {layer.scale for layer in lora.layers.values()} == {4}


def test_weights_away_from_their_config_say_that_the_scale_is_assumed(data, tmp_path):
    lora = load(shutil.copy(data / "real" / "gpt2-peft" / "adapter_model.safetensors", tmp_path))
    assert "1 is assumed" in lora.notes[0]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_as_windows_saves_it(folder, encoding):
    text = '{\r\n  "r": 4,\r\n  "lora_alpha": 10.0,\r\n  "note": "é"\r\n}\r\n'
    assert scale(folder(text.encode(encoding))) == 2.5


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (b"", "no valid JSON"),
        (b'{"r": 4, "lora_alpha": 8,}', "no valid JSON"),
        (b'{"lora_alpha": 8, "lora_alpha": 4}', "two values"),
        (b"[]", "no JSON object"),
        ({}, "no lora_alpha"),
        ({"lora_alpha": "8"}, "not a finite number"),
        ({"lora_alpha": float("nan")}, "not a finite number"),
        ({"lora_alpha": 8, "r": 16}, "rank is 4 where adapter_config.json says 16"),
        ({"lora_alpha": 8, "use_rslora": "false"}, "not true or false"),
        ({"lora_alpha": 8, "alpha_pattern": {"(": 1}}, "no valid pattern"),
        ({"lora_alpha": 8, "alpha_pattern": {"(.*)*x": 1}}, "too intricate"),
        ({"lora_alpha": 8, "peft_type": "OFT"}, "OFT"),
        ({"lora_alpha": 8, "init_lora_weights": "pissa_niter_4"}, "changed base weights"),
    ],
)
def test_a_config_that_leaves_the_scale_in_doubt(folder, config, cause):
    with pytest.raises(LoraError, match=cause):
        load(folder(config))


def test_saving_over_a_folders_weights_never_applies_the_scale_twice(folder):
    path = folder({"lora_alpha": 12})
    expected = 3 * only_delta(peft_pair(STEM, rank=4))
    stale = (path / "adapter_config.json").read_bytes()
    save(load(path), path / "adapter_model.safetensors", force=True)
    assert error(only_delta(load_file(path / "adapter_model.safetensors")), expected) < 1e-6
    assert json.loads((path / "adapter_config.json").read_text())["lora_alpha"] == 4
    (path / "adapter_config.json").write_bytes(stale)  # as a kill between the two files leaves it
    assert scale(path) == 1


@pytest.mark.parametrize(
    ("tensors", "cause"), [(every_kind(), "no plain LoRA"), (pair("lora_unet_a_b"), "not known")]
)
def test_what_no_folder_can_hold(tmp_path, tensors, cause):
    with pytest.raises(LoraError, match=cause):
        save(from_state_dict(tensors), tmp_path / "out")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("limit", ["--energy 0.6", "--max-error 0.5", "--size-mb 0.008"])
def test_a_folder_has_one_rank_and_keeps_its_limit(tmp_path, capsys, limit):
    tensors = {}
    for n in range(3):
        tensors |= peft_pair(f"base_model.model.blocks.{n}.q", (64, 48), 2 + 5 * n, n)
    save_file(tensors, source := tmp_path / "a.safetensors")
    out = tmp_path / "out"
    assert main(["resize", str(source), "-o", str(out), *limit.split()]) == 0
    config = json.loads((out / "adapter_config.json").read_text())
    found = load_file(out / "adapter_model.safetensors")
    assert {len(x) for key, x in found.items() if "lora_A" in key} == {config["r"]}
    assert not config["rank_pattern"] and not config["alpha_pattern"]
    changes = [torch.stack([*deltas(x).values()]) for x in (found, tensors)]
    assert "error" not in limit or 0.35 < error(*changes) <= 0.5
    assert "size" not in limit or 6600 < sum(x.stat().st_size for x in out.iterdir()) <= 8000


def test_the_other_files_of_a_folder_go_along(folder):
    source = folder({"lora_alpha": 6})
    for name in ("tokenizer.json", "README.md", "optimizer.pt", "trainer_state.json", ".hidden"):
        (source / name).write_text(name)

    def others(lora, name):
        report = save(lora, source / name, force=True)
        files = (x for x in (source / name).iterdir() if not x.name.startswith("adapter"))
        return {x.name: x.read_text() for x in files}, report["warnings"]

    lora, both = load(source), {name: name for name in ("tokenizer.json", "README.md")}
    assert others(resize(lora, rank=1)[0], "out") == others(lora, "out") == (both, [])
    for private in (published(lora, strip_training=True), merge([lora, lora])[0]):
        assert [*others(private, "shared")[0]] == ["tokenizer.json"]
    (source / "out" / "README.md").write_text("mine")
    files, (warning,) = others(lora, "out")
    assert files["README.md"] == "mine" and "README.md" in warning
