"""Baking and quantising a whole model at once. tests/comfyui/test_formats.py loads the results."""

import json

import numpy as np
import pytest
import torch
from layouts import error, only_delta, pair, randn
from needs import missing
from safetensors.torch import load_file, save_file

from lora_spectra import LoraError, bake, extract
from lora_spectra.lora.files.checkpoints import Weights
from lora_spectra.lora.files.checkpoints.formats import TARGETS
from lora_spectra.lora.files.loading import from_state_dict
from lora_spectra.lora.runtime.devices import CPU

CHANGED, UNCHANGED = "double_blocks.0.img_attn.qkv.weight", "single_blocks.0.linear2.weight"
SHAPES = {
    CHANGED: (768, 256),
    UNCHANGED: (256, 1280),
    "double_blocks.0.img_attn.qkv.bias": (768,),
    "double_blocks.0.img_attn.norm.key_norm.scale": (128,),
    "double_blocks.0.img_mlp.2.weight": (256, 40),
    "double_blocks.0.table": (1, 6, 256),
    "img_in.weight": (256, 256),
    "patches.weight": (16, 16, 2, 2, 2),
    "marker": (0,),
}
MODEL = {k: (0.02 * randn(i, *x)).bfloat16() for i, (k, x) in enumerate(SHAPES.items())}
LORA = pair(f"diffusion_model.{CHANGED.removesuffix('.weight')}", (768, 256), alpha=4e-3)
# Relative errors on normal values, from ggml_quantize_chunk of llama.cpp's ggml 0.12.0.
LLAMA_CPP = {"q4_k": 0.0713, "q5_k": 0.0361, "q6_k": 0.0177, "q8_0": 0.00535}


@pytest.fixture
def gguf():
    try:
        import gguf
    except ImportError:
        missing("the gguf package")
    return gguf


@pytest.fixture
def baked(tmp_path, monkeypatch, device):
    monkeypatch.chdir(tmp_path)

    def baked(dtype, model=MODEL, lora=LORA, out=None, **options):
        save_file(model, "base.safetensors", {"config": "{}"})
        out = out or ("out.gguf" if dtype in LLAMA_CPP else "out.safetensors")
        options |= {"dtype": dtype, "device": device, "force": True}
        return bake("base.safetensors", [from_state_dict(lora)], out, **options)

    return baked


def read(gguf, path="out.gguf"):
    """The fields, and each tensor's type and values."""
    reader, kinds, values = gguf.GGUFReader(path), {}, {}
    for x in reader.tensors:
        kinds[x.name] = x.tensor_type.name
        values[x.name] = torch.from_numpy(gguf.dequantize(x.data, x.tensor_type).astype(np.float64))
    return {k: x.contents() for k, x in reader.fields.items()}, kinds, values


@pytest.mark.parametrize("dtype", LLAMA_CPP)
def test_a_gguf_file_is_as_near_as_llama_cpps_and_keeps_the_ends_wide(gguf, baked, dtype):
    report = baked(dtype)
    fields, kinds, values = read(gguf)
    assert (fields["general.architecture"], fields["config"]) == ("flux", "{}")
    wide = {"img_in.weight": "BF16", "double_blocks.0.img_mlp.2.weight": "BF16"}
    quantised = dict.fromkeys([CHANGED, UNCHANGED], dtype.upper())
    assert kinds == dict.fromkeys(MODEL, "F32") | wide | quantised
    exact = {key: x.double() for key, x in MODEL.items()}
    exact[CHANGED] += (change := only_delta(LORA))
    for key, x in exact.items():
        if key in quantised:
            assert error(values[key], x) < 1.05 * LLAMA_CPP[dtype]
        else:
            assert torch.equal(values[key], x)
    missed = torch.cat([(values[key] - exact[key]).flatten() for key in quantised])
    assert report["error"] == pytest.approx(float(missed.norm() / change.norm()), rel=1e-3)
    assert report["survived"] == pytest.approx(1, abs=0.02)
    assert report["noise_over_format"] == pytest.approx(1, abs=0.05)
    assert [(x["code"], x["level"]) for x in report["messages"]] == [("unfit_shapes", "note")]


def test_a_gguf_file_gets_another_type(gguf, baked):
    baked("q8_0")
    bake("out.gguf", [from_state_dict(LORA)], "small.gguf", [-1], dtype="q4_k")
    fields, kinds, values = read(gguf, "small.gguf")
    assert read(gguf)[0]["general.file_type"] == gguf.LlamaFileType.MOSTLY_Q8_0
    assert fields["general.file_type"] == gguf.LlamaFileType.MOSTLY_Q4_K_S
    assert kinds == {k: x.replace("Q8_0", "Q4_K") for k, x in read(gguf)[1].items()}
    assert error(values[CHANGED], MODEL[CHANGED].double()) < 1.05 * LLAMA_CPP["q4_k"]


def test_a_checkpoint_of_stable_diffusion_gives_its_reshaped_unet(gguf, baked):
    conv, first = "input_blocks.1.0.in_layers.2.weight", "input_blocks.0.0.weight"
    unet = {conv: randn(0, 32, 32, 3, 3).half(), first: randn(1, 64, 4, 3, 3).half()}
    encoder = "cond_stage_model.transformer.text_model.encoder.layers.0.mlp.fc1.weight"
    model = {f"model.diffusion_model.{key}": x for key, x in unet.items()}
    model |= {"first_stage_model.conv.weight": randn(2, 4, 4), encoder: randn(3, 12, 8)}
    lora = pair(f"diffusion_model.{conv.removesuffix('.weight')}", (32, 32, 3, 3))
    report = baked("q6_k", model, lora, architecture="sd1")
    fields, kinds, values = read(gguf)
    assert kinds == {conv: "Q6_K", first: "F16"}
    assert fields[f"comfy.gguf.orig_shape.{conv}"] == [32, 32, 3, 3]
    assert error(values[conv].view(32, -1), unet[conv].flatten(1) + only_delta(lora)) < 0.02
    assert "2 other tensors are not in it" in report["notes"][-1]
    lora |= pair("lora_te_text_model_encoder_layers_0_mlp_fc1")
    with pytest.raises(LoraError, match=r"only the diffusion model.*strength_clip=0"):
        baked("q6_k", model, lora, architecture="sd1")


def test_shards_become_one_file_and_a_format_replaces_another(baked, tmp_path):
    (folder := tmp_path / "shards").mkdir()
    for number, keys in enumerate([[UNCHANGED], MODEL.keys() - {UNCHANGED}], 1):
        save_file({k: MODEL[k] for k in keys}, folder / f"m-0000{number}-of-00002.safetensors")
    loras = [from_state_dict(LORA)]
    bake(folder / "m-00001-of-00002.safetensors", loras, "nvfp4.safetensors", dtype="nvfp4")
    bake("nvfp4.safetensors", loras, "int8.safetensors", dtype="int8")
    out, modules = load_file("int8.safetensors"), [x[:-6] for x in (CHANGED, UNCHANGED)]
    modules.append("double_blocks.0.img_mlp.2.")
    added = {x + name for x in modules for name in ("weight_scale", "comfy_quant")}
    assert out.keys() == MODEL.keys() | added
    stated = [json.loads(out[f"{x}comfy_quant"].numpy().tobytes()) for x in modules]
    assert [x.get("convrot", False) for x in stated] == [True, True, False]
    assert torch.equal(out["img_in.weight"], MODEL["img_in.weight"])


@pytest.mark.parametrize("dtype", TARGETS)
def test_extraction_stops_at_the_noise_floor_of_each(gguf, baked, dtype):
    report = baked(dtype)
    lora, found = extract("base.safetensors", report["output"], rank=64)
    (layer,) = lora.layers.values()
    assert layer.rank == 2 and "noise floor" in found["warnings"][0]
    assert error(layer.dense(), only_delta(LORA)) < 0.12 * report["noise"]
    noise = report["noise"] / (1 + report["noise"] ** 2) ** 0.5
    assert found["noise"] == pytest.approx(noise, rel=0.15)


DIFFUSERS = {
    "transformer_blocks.0.attn.to_q.weight": randn(0, 96, 96),
    "single_transformer_blocks.0.proj_out.weight": randn(0, 96, 480),
}
UNKNOWN = {"blocks.0.a.weight": randn(0, 12, 256), "head.weight": randn(0, 12, 8)}


@pytest.mark.parametrize(
    ("dtype", "options", "cause"),
    [
        ("q3_k", {}, "dtype must be one of .*q4_k"),
        ("q4_k", {"out": "out.safetensors"}, r"must end in \.gguf"),
        ("nvfp4", {"out": "folder"}, r"must end in \.safetensors"),
        (None, {"out": "out.gguf"}, "give a dtype such as q4_k"),
        ("nvfp4", {"architecture": "flux"}, "only for a new GGUF file"),
        ("q4_k", {"model": UNKNOWN}, 'architecture="flux"'),
        ("nvfp4", {"model": UNKNOWN}, "no block .* int8 suit more"),
        ("int8", {"model": DIFFUSERS}, "diffusers' names"),
        ("int8", {"model": MODEL | {"img_in.qweight": torch.ones(1)}}, "GPTQ"),
        ("q8_0", {"model": MODEL | {"mask": torch.ones(2).bool()}}, "mask: .* cannot hold"),
        *((x, {"model": MODEL | {UNCHANGED: MODEL[UNCHANGED] / 0}}, "NaN") for x in TARGETS),
    ],
)
def test_what_cannot_be_quantised_leaves_no_file(gguf, baked, tmp_path, dtype, options, cause):
    with pytest.raises(LoraError, match=cause):
        baked(dtype, **options)
    assert [x.name for x in tmp_path.iterdir()] == ["base.safetensors"]


@pytest.mark.parametrize("dtype", TARGETS)
def test_a_layer_of_zeros_stays_zero_and_can_be_changed(gguf, baked, dtype):
    stem = f"diffusion_model.{UNCHANGED.removesuffix('.weight')}"
    first = baked(dtype, MODEL | {UNCHANGED: 0 * MODEL[UNCHANGED]})
    assert first["layers"][-1]["name"] == UNCHANGED and not first["layers"][-1]["noise_over_format"]
    lora = from_state_dict(pair(stem, SHAPES[UNCHANGED]))
    assert bake(first["output"], [lora], f"second.{first['output']}")["error"] < 0.12


@pytest.mark.parametrize("dtype", ["int8", "nvfp4", "q6_k"])
def test_a_dora_acts_on_the_true_values_of_a_rotated_or_packed_weight(gguf, baked, dtype):
    name, stem = baked(dtype)["output"], f"diffusion_model.{CHANGED.removesuffix('.weight')}"
    magnitude = 0.5 + randn(3, 1, 256).abs()
    bake(name, [from_state_dict(LORA | {f"{stem}.dora_scale": magnitude})], f"dora.{name}")
    before, after = (
        Weights.open(x, "").read(CHANGED, CPU).double() for x in (name, f"dora.{name}")
    )
    moved = before + only_delta(LORA)
    most = {"int8": 0.015, "nvfp4": 0.14, "q6_k": 0.03}[dtype]  # 1.5 times the format's error
    assert error(after, moved * magnitude / moved.norm(dim=0)) < most


def test_padding_is_not_taken_for_a_wider_weight(baked):
    baked("nvfp4")
    narrow, stem = MODEL[UNCHANGED][:, :1275].clone(), UNCHANGED.removesuffix(".weight")
    with pytest.raises(LoraError, match="256×1275 in the first, 256×1280 in the second"):
        extract(MODEL | {UNCHANGED: narrow}, "out.safetensors", rank=2)
    lora = from_state_dict(pair(f"diffusion_model.{stem}", narrow.shape))
    with pytest.raises(LoraError, match="nvfp4 has padded the weight"):
        bake("out.safetensors", [lora], "second.safetensors")
