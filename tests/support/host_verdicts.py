"""Runs inside ComfyUI: the keys that its loader ignores, against those that `check` lists."""

import gc
import gzip
import json
from itertools import product
from pathlib import Path
from unittest.mock import patch

import comfy.lora
import host_families
import host_models
import torch

from lora_spectra.lora.core.spelling import Manifest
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
    ("lycoris_x_embedder", PAIR),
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


def with_classes(data, layouts):
    """Both in one process, which builds each model once."""
    gc.disable()  # it would walk through all models again and again
    return {"classes": host_families.run(), "files": verdicts(data, layouts)}
