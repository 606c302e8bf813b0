"""Runs inside ComfyUI: it quantises a tiny Flux and reads our results, with its own code."""

import json
from pathlib import Path

import comfy.ops
import comfy.sd
import torch
from comfy.ldm.flux.model import Flux
from comfy.quant_ops import QUANT_ALGOS, QuantizedTensor
from layouts import error, only_delta, pair, randn
from safetensors.torch import load_file, save_file

import lora_spectra as ls
from lora_spectra.lora.files.loading import from_state_dict
from lora_spectra.nodes.host.weights import PatchedWeights

LAYERS = ["double_blocks.0.img_attn.qkv", "single_blocks.0.linear2"]
TARGETS = {"nvfp4": "nvfp4", "mxfp8": "mxfp8", "int8_tensorwise": "int8"}
TARGETS |= {"float8_e4m3fn": "fp8_scaled"}


def write_flux(path):
    sizes = {"in_channels": 16, "out_channels": 16, "vec_in_dim": 16, "context_in_dim": 32}
    sizes |= {"hidden_size": 256, "mlp_ratio": 4.0, "num_heads": 2, "axes_dim": [16, 56, 56]}
    sizes |= {"depth": 1, "depth_single_blocks": 1, "theta": 10000, "patch_size": 2}
    options = {"qkv_bias": True, "guidance_embed": True, "txt_ids_dims": []}
    flux = Flux(**sizes, **options, operations=comfy.ops.disable_weight_init, dtype=torch.float32)
    weights = enumerate(flux.state_dict().items())
    save_file({key: (0.02 * randn(i, *x.shape)).bfloat16() for i, (key, x) in weights}, path)


def quantised(weight, kind):
    """By comfy-kitchen's own quantiser, with the settings that ComfyUI would save."""
    options = {"convrot": True, "per_channel": True} if kind == "int8_tensorwise" else {}
    options |= {"scale": "recalculate"} if kind.startswith("float8") else {}
    layout = QUANT_ALGOS[kind]["comfy_tensor_layout"]
    settings = {"format": kind, **({"convrot": True} if "convrot" in options else {})}
    return QuantizedTensor.from_float(weight.float(), layout, **options), settings


def write_quantised(path, kind):
    tensors = load_file("float.safetensors")
    for name in LAYERS:
        weight, settings = quantised(tensors[f"{name}.weight"], kind)
        tensors |= {k: x.contiguous() for k, x in weight.state_dict(f"{name}.weight").items()}
        tensors[f"{name}.comfy_quant"] = torch.tensor([*json.dumps(settings).encode()]).byte()
    save_file(tensors, path)


def patcher_of(path):
    return comfy.sd.load_diffusion_model(path, model_options={"dtype": torch.float32})


def loaded(path):
    """The layers' weights in one row, and their formats. The model must also run."""
    model = patcher_of(path).model.diffusion_model
    inputs = randn(0, 1, 16, 4, 4), torch.ones(1), randn(1, 1, 4, 32), randn(2, 1, 16)
    with torch.no_grad():
        assert model(*inputs, guidance=torch.ones(1)).isfinite().all()
    modules = [model.get_submodule(name) for name in LAYERS]
    weights = torch.cat([x.weight.dequantize().double().flatten() for x in modules])
    return weights, {getattr(x, "quant_format", None) for x in modules}


def lora_of(size):
    """A LoRA whose entries are about this large, and its change in one row."""
    base = load_file("float.safetensors")
    pairs = [
        pair(f"diffusion_model.{name}", base[f"{name}.weight"].shape, alpha=size * 2**0.5)
        for name in LAYERS
    ]
    lora = from_state_dict({key: x for each in pairs for key, x in each.items()})
    return lora, torch.cat([only_delta(each).flatten() for each in pairs])


def measured(report, before, after, change):
    survived = float(((after - before) * change).sum() / change.square().sum())
    layers = [x for x in report["layers"] if x["norm"]]
    stated = sum((x["error"] * x["norm"]) ** 2 for x in layers) ** 0.5 / report["norm"]
    return {
        "survived": [survived, report["survived"]],
        "error": [error(after - before, change), stated],
        "noise_over_format": report["noise_over_format"],
        "warnings": report["warnings"],
    }


def kept(kind):
    """Bakes into ComfyUI's file: changes under, at and far over the noise of its format."""
    write_quantised(base := f"{kind}.safetensors", kind)
    before, floats = loaded(base)[0], loaded("float.safetensors")[0]
    noise, results = float((before - floats).std()), []
    for size in (0.2, 1, 30):
        lora, change = lora_of(size * noise)
        report = ls.bake(base, [lora], out := f"{kind}-{size}.safetensors")
        after, kinds = loaded(out)
        assert kinds == {kind} and Path(out).stat().st_size == Path(base).stat().st_size
        ratio = float((after - before - change).std()) / noise
        results.append(measured(report, before, after, change) | {"over_comfyui": ratio})
    ls.bake("float.safetensors", [lora], "tuned.safetensors", dtype=torch.float32, force=True)
    files = base, "tuned.safetensors"
    models = [PatchedWeights(patcher_of(x), None) for x in files]
    found = [ls.extract(*x, rank=32) for x in (files, models)]
    ranks = [[x.rank for x in lora.layers.values()] for lora, _ in found]
    return {"bakes": results, "ranks": ranks, "noise": [report["noise"] for _, report in found]}


def made(kind):
    """Bakes into the float model. `over_comfyui` is the error over that of its quantiser."""
    lora, change = lora_of(2e-3)
    out = f"new-{kind}.safetensors"
    report = ls.bake("float.safetensors", [lora], out, dtype=TARGETS[kind])
    (after, kinds), before = loaded(out), loaded("float.safetensors")[0]
    assert kinds == {kind}
    shapes = [x.shape for x in lora.layers.values()]
    exact = (before + change).split([m * n for m, n in shapes])
    theirs = [
        quantised(x.view(s), kind)[0].dequantize() for x, s in zip(exact, shapes, strict=True)
    ]
    theirs = torch.cat([x.flatten() for x in theirs])
    ratio = float((after - before - change).norm() / (theirs - before - change).norm())
    return measured(report, before, after, change) | {"over_comfyui": ratio}


def every_format():
    write_flux("float.safetensors")
    return {"kept": {x: kept(x) for x in QUANT_ALGOS}, "made": {x: made(x) for x in TARGETS}}
