"""Runs inside ComfyUI: a small change to each of its model classes, through every verb that writes.

A checkpoint has a seeded choice of the model's weights, at shrunk widths. ComfyUI's own key map and
patch code say what each file does to it.
"""

import gc
import math
import random
import re
import tempfile
from pathlib import Path

import host_models
import torch
from host_patches import base_weight, changes_of
from layouts import SHRINK, randn, shrunk
from safetensors.torch import load_file, save_file

import lora_spectra as ls
from lora_spectra.lora.families import DIALECTS
from lora_spectra.nodes.host.dora import host_meaning

MOST_VALUES = 2**18  # Some widths cannot be shrunk, and those weights would take too long.
MODULES = 12  # of each model, beside those that ComfyUI's key map splits or reorders


def _small_model(name):
    """The key map with its offsets shrunk, and the shapes of the weights that are used."""
    key_map, shapes = host_models.denoiser(name)
    usable = {
        re.sub(r"\d+", "#", key): key
        for key, shape in shapes.items()
        if key.startswith("diffusion_model.")
        and not key.endswith((".bias", ".num_batches_tracked"))
        and 0 < math.prod(shrunk(shape)) <= MOST_VALUES
    }
    keys = [*usable.values()]
    in_parts = {target[0] for target in key_map.values() if not isinstance(target, str)}
    chosen = {*random.Random(0).sample(keys, min(MODULES, len(keys))), *in_parts.intersection(keys)}
    chosen |= {key.removesuffix(".weight") + ".bias" for key in chosen}
    small = {key: shrunk(shape) for key, shape in shapes.items() if key in chosen}
    small_map = {}
    for stem, target in key_map.items():
        key, rows, *function = (target, None) if isinstance(target, str) else target
        if key in small:
            factor = SHRINK if small[key][:1] != list(shapes[key][:1]) else 1
            rows = rows and tuple(n // factor for n in rows)
            small_map[stem] = target if isinstance(target, str) else (key, rows, *function)
    return small_map, small


def _change(seed, shape):
    """Of rank 3, so that a limit of 2 loses some of it."""
    height, width = (*shape, 1)[0], math.prod(shape[1:])
    return 0.05 * (randn(seed, height, 3) @ randn(seed + 1, 3, width)).reshape(shape)


def _norm(changes):
    return math.hypot(*(float(x.norm()) for x in changes.values()))


def _sum(*terms):
    keys = {key for _, changes in terms for key in changes}
    return {key: sum(weight * x[key] for weight, x in terms if key in x) for key in keys}


def _faults(key_map, shapes, folder):
    """By step, how far the true error is from the reported one."""
    base = {f"model.{key}": base_weight(*shape).clone() for key, shape in shapes.items()}
    wanted = {key: _change(n, shape) for n, (key, shape) in enumerate(shapes.items())}
    save_file(base, checkpoint := folder / "base.safetensors")
    gaps = {}

    def written(step, lora, report, meant, **options):
        """Saves the LoRA, and holds what ComfyUI and `bake` make of that file to the report."""
        ls.save(lora, path := folder / f"{step}.safetensors", force=True, **options)
        # diffusers' format gives every layer a bias, which is zero where the model has none.
        tensors = {key: x for key, x in load_file(path).items() if x.any()}
        found, lora = changes_of(tensors, key_map, shapes), ls.load(path)
        # The error of a LoRA is that of its layers. Its biases and norms are exact.
        norm = math.hypot(*(x["norm"] for x in report["layers"])) if report else _norm(meant)
        error = _norm(_sum((1, found), (-1, meant))) / norm
        gaps[step] = abs(error - (report["error"] if report else 0))
        baked(step, lora, found)
        return lora, found

    def baked(step, lora, patched):
        out = folder / "baked.safetensors"
        ls.bake(checkpoint, [lora], out, dora=host_meaning(), force=True)
        gained = {key.removeprefix("model."): x - base[key] for key, x in load_file(out).items()}
        gaps[f"{step} baked"] = _norm(_sum((1, gained), (-1, patched))) / _norm(patched)

    tuned = {key: x + wanted[key.removeprefix("model.")] for key, x in base.items()}
    first, of_first = written("extract", *ls.extract(checkpoint, tuned, rank=2), wanted)
    second, of_second = written("resize", *ls.resize(first, rank=1), of_first, dialect="kohya")
    for dialect in DIALECTS[1:]:
        result = ls.convert(ls.convert(first, dialect), loader="comfyui", model=checkpoint)
        converted, _ = written(f"convert to {dialect}", result, None, of_first)
        if dialect == "diffusers":
            merged = ls.merge([second, converted], [-0.4, 0.7], rank=2)
            written("merge", *merged, _sum((-0.4, of_second), (0.7, of_first)))

    dora = load_file(folder / "extract.safetensors")
    for key, up in [*dora.items()]:
        if key.endswith(".lora_up.weight"):
            magnitude = 1 + randn(0, len(up), *[1] * (up.ndim - 1)).abs()
            dora[key.replace(".lora_up.weight", ".dora_scale")] = magnitude
    save_file(dora, path := folder / "dora.safetensors")
    baked("dora", ls.load(path), changes_of(dora, key_map, shapes))
    return {step: gap for step, gap in gaps.items() if not gap < 1e-4}


def run(names=None):
    """For each class, the steps that went wrong."""
    gc.disable()  # It would walk through all models again and again.
    results, seen = {}, {}
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        for name in names or host_models.NAMES:
            key_map, shapes = _small_model(name)
            if (same := repr([*key_map, *shapes])) not in seen:
                try:
                    seen[same] = _faults(key_map, shapes, Path(folder))
                except Exception as error:
                    seen[same] = {"refused": repr(error)}
            results[name] = seen[same]
    return results
