"""Seeded ways to spoil a LoRA file: a prefix, a width, a stray key, and the container."""

import random
import re
from pathlib import Path

import torch
from safetensors.torch import save_file

_PREFIXES = ["", "unet.", "transformer.", "diffusion_model.", "base_model.model.", "model."]
_PREFIXES += ["lora_unet_", "lora_unet__", "lycoris_", "lora_transformer_"]
_START = re.compile(r"(?:unet|transformer|diffusion_model)\.|lora_unet_|")
_ENDINGS = ["diff_b", "lora_B.bias", "scalar", "weight", "extra"]
_SUFFIXES = [".safetensors", ".sft", ".pt", ".bin", ".ckpt", ".lora"]


def _stem(key):
    return re.sub(r"(\.lora_(up|down|A|B)\.weight|\.alpha)$", "", key)


def _prefix(tensors, draw):
    stems = sorted({_stem(key) for key in tensors if not key.startswith(("lora_te", "text_enc"))})
    chosen, prefix = stems if draw.random() < 0.6 else [draw.choice(stems)], draw.choice(_PREFIXES)

    def moved(key):
        path = _stem(key)[_START.match(key).end() :]
        path = path.replace(".", "_") if prefix.endswith("_") else path
        return prefix + path + key[len(_stem(key)) :]

    return {moved(key) if _stem(key) in chosen else key: x for key, x in tensors.items()}


def _width(tensors, draw):
    """Of one factor, or of all that have its shape."""
    first = draw.choice(sorted(key for key, x in tensors.items() if x.ndim > 1))
    keys = [key for key, x in tensors.items() if x.shape == tensors[first].shape]
    shape, axis = list(tensors[first].shape), int("lora_down" in first or "lora_A" in first)
    shape[axis] += draw.choice([1, 8, 3 * shape[axis] + 8])
    return tensors | dict.fromkeys(draw.choice([keys, [first]]), torch.ones(shape))


def _stray(tensors, draw):
    stem = _stem(up := draw.choice(sorted(x for x in tensors if re.search("lora_(up|B)", x))))
    if draw.random() < 0.5:
        ending = draw.choice(_ENDINGS)
        return tensors | {
            f"{stem}.{ending}": torch.ones(() if ending == "scalar" else len(tensors[up]))
        }
    other = draw.choice([re.sub(r"(?<=[._])\d+", "77", stem, count=1), stem + "_more"])
    return tensors | {other + k[len(stem) :]: x for k, x in tensors.items() if _stem(k) == stem}


def spoiled(tensors, folder, seed):
    """Writes a file that is spoiled in the way that the seed stands for. It may still load."""
    draw, path = random.Random(seed), Path(folder, f"{seed}.safetensors")
    if seed % 4 < 3:
        tensors = (_prefix, _width, _stray)[seed % 4](tensors, draw)
    else:
        path = path.with_suffix(draw.choice(_SUFFIXES))
    tensors = {key: x.contiguous().clone() for key, x in tensors.items()}
    form = draw.choice(["plain", "padded", "torch", "state_dict", "model"]) if seed % 4 == 3 else ""
    if form in ("torch", "state_dict", "model"):
        torch.save(tensors if form == "torch" else {form: tensors, "step": 5}, path)
    else:
        save_file(tensors, path)
        with path.open("ab") as file:
            file.write(bytes(8 * (form == "padded")))
    return path
