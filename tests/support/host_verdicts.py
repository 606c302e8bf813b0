"""Runs inside ComfyUI: the keys that its loader ignores, against those that `check` lists."""

import gc
import gzip
import json
import math
import tempfile
from itertools import product
from pathlib import Path
from unittest.mock import patch

import comfy.lora
import comfy.utils
import folder_paths
import host_families
import host_models
import torch
from layouts import filled, thinned
from spoiled import spoiled

from lora_spectra import LoraError, check
from lora_spectra.lora.core.spelling import Manifest
from lora_spectra.lora.files.checkpoints import read_model
from lora_spectra.lora.files.loaders import judge, readings

STEM = "lora_unet_double_blocks_0_img_attn_proj"
PIECE = "transformer_blocks.0.attn.to_q"
PAIR = ("lora_B.weight", "lora_A.weight")
# Stems with the endings of their keys. Most have one fault.
CASES = [
    (STEM, ("lora_B.mine.weight", "lora_A.mine.weight")),
    (STEM, ("lora_B.default.weight", "lora_A.default.weight")),
    (STEM, ("lora_down.weight",)),
    (STEM, (*PAIR, "lora_B.bias")),
    (STEM, (*PAIR, "lora_magnitude_vector")),
    (STEM, (*PAIR, "diff_b", "scalar")),
    (STEM, ("b_norm",)),
    (f"transformer.{PIECE}", (*PAIR, "diff_b")),
    (f"transformer.{PIECE}", PAIR),
    (f"base_model.model.{PIECE}", PAIR),
    ("transformer.double_blocks.0.img_attn.proj", PAIR),
    ("lycoris_transformer_blocks_0_attn_to_add_out", PAIR),
    ("diffusion_model._orig_mod.txt_in", PAIR),
    ("diffusion_model.double_blocks.0.img_attn_proj", PAIR),
    ("lora_te2_text_model_encoder_layers_0_mlp_fc1", PAIR),
    ("text_encoder.encoder.layers.0.mlp.fc1", PAIR),
]


def _flux_file(stem, endings):
    """With enough layers that load to show the model."""
    shapes = {
        "lora_unet_txt_in.lora_up.weight": (3072, 1),
        "lora_unet_txt_in.lora_down.weight": (1, 4096),
    }
    for block, side in product((0, 18), ("img", "txt")):
        for name, out in (("mod_lin", 18432), ("mlp_0", 12288)):
            good = f"lora_unet_double_blocks_{block}_{side}_{name}"
            shapes |= {f"{good}.lora_up.weight": (out, 1), f"{good}.lora_down.weight": (1, 3072)}
    for ending in endings:
        factor = (3072, 1) if "lora_B" in ending else (1, 3072)
        shapes[f"{stem}.{ending}"] = factor if ending.endswith("weight") else (3072,)
    return shapes


def _ignored(shapes, model):
    """The keys that ComfyUI logs as not loaded, and biases whose patch names no weight."""
    parts = host_models.denoiser(model), host_models.text_encoders(model)
    key_map, weights = (one | other for one, other in zip(*parts, strict=True))
    tensors = {key: torch.ones(()).expand(shape) for key, shape in shapes.items()}
    with patch.object(comfy.lora.logging, "warning") as warning:
        patches = host_models.load_lora(tensors, key_map)
    ignored = {call.args[0].rpartition(" ")[2] for call in warning.call_args_list}
    lost = any((x if isinstance(x, str) else x[0]) not in weights for x in patches)
    return ignored | {key for key in tensors if lost and key.endswith("diff_b")}


def verdicts(data, layouts):
    """For each file: keys that only one side says are ignored, our verdict, and ComfyUI's."""
    files = {f"{stem} {endings}": ("Flux", _flux_file(stem, endings)) for stem, endings in CASES}
    for name, model in layouts.items():
        stored = gzip.decompress(Path(data, "layouts", f"{name}.json.gz").read_bytes())
        files[name] = model, json.loads(stored)["tensors"]
    results = {}
    for name, (model, shapes) in files.items():
        theirs = _ignored(shapes, model)
        shapes = {key: tuple(shape) for key, shape in shapes.items()}
        alphas = {key.removesuffix(".alpha"): 1.0 for key in shapes if key.endswith(".alpha")}
        ours = judge(readings(Manifest(shapes, alphas, {})), "comfyui").verdict()
        results[name] = sorted(theirs ^ {*ours["ignored"]})[:4], ours["loads"], not theirs
    return results


def _really_loads(path, key_map, shapes):
    """Whether ComfyUI lists the file, opens it, and has a weight that fits each of its tensors."""
    if path.suffix not in folder_paths.folder_names_and_paths["loras"][1]:
        return False
    with patch.object(comfy.lora.logging, "warning") as warning:
        try:
            patches = host_models.load_lora(comfy.utils.load_torch_file(str(path)), key_map)
        except Exception:
            return False
    for target, found in patches.items():
        key, rows = (target, None) if isinstance(target, str) else target[:2]
        if key not in shapes:
            return False
        height = rows[2] if rows else shapes[key][0]
        factors = found[1] if isinstance(found, tuple) else found.weights[:2]
        width = factors[-1][0].numel()
        if (len(factors[0]), width) != (height, math.prod(shapes[key][1:])):
            return False
    return bool(patches) and not warning.called


def spoiled_files(data, layouts, count=24):
    """For each spoiled file, our verdict without and with the model's shapes, and ComfyUI's."""
    results = {}
    for number, (name, model) in enumerate(layouts.items()):
        parts = host_models.denoiser(model), host_models.text_encoders(model)
        key_map, shapes = (one | other for one, other in zip(*parts, strict=True))
        weights = {
            k: torch.ones(()).expand(x) for k, x in parts[0][1].items() if "diffusion_model" in k
        }
        checkpoint = read_model(weights)
        tensors = thinned(filled(Path(data), name, by=1, rank=1))
        has_encoders = any(key.startswith(("lora_te", "text_enc")) for key in tensors)
        with tempfile.TemporaryDirectory() as folder:
            for seed in range(number * count, (number + 1) * count):
                path = spoiled(tensors, folder, seed)
                ours = [_loads(path, None), None if has_encoders else _loads(path, checkpoint)]
                results[f"{name} {path.name}"] = ours, _really_loads(path, key_map, shapes)
                path.unlink()
    return results


def _loads(path, model):
    try:
        return check(path, "comfyui", model=model)["loaders"]["comfyui"]["loads"]
    except LoraError:
        return False


def with_classes(data, layouts, to_spoil):
    """All in one process, which builds each model once."""
    gc.disable()  # it would walk through all models again and again
    spoilt = spoiled_files(data, {name: layouts[name] for name in to_spoil})
    return {"classes": host_families.run(), "files": verdicts(data, layouts), "spoiled": spoilt}
