"""Runs inside ComfyUI: which layers of each of its model classes a new format would quantise."""

import math
from pathlib import Path

import comfy.model_detection
import comfy.ops
import host_models
import torch

from lora_spectra import LoraError
from lora_spectra.lora.files.checkpoints import Weights
from lora_spectra.lora.files.checkpoints.formats import TARGETS
from lora_spectra.lora.files.checkpoints.formats.format import Format
from lora_spectra.lora.files.header import encode_header, lay_out
from lora_spectra.lora.operations.bake.conversion import Conversion


def _opened(shapes):
    """A checkpoint whose data is a hole in its file."""
    entries = lay_out({key: ("BF16", shape) for key, shape in shapes.items()})
    with Path("model.safetensors").open("wb") as file:
        size = file.write(encode_header(entries, {}))
        file.truncate(size + max(x.stop for x in entries.values()))
    return Weights.open("model.safetensors", "")


def _detected(shapes):
    tensors = {key: torch.empty(shape, device="meta") for key, shape in shapes.items()}
    return str(comfy.model_detection.detect_unet_config(tensors, ""))


def plan(name):
    model = host_models.build(name).diffusion_model
    shapes = {key: tuple(x.shape) for key, x in model.state_dict().items()}
    base, result = _opened(shapes), {}
    for dtype in ("nvfp4", "q8_0"):
        try:
            conversion = Conversion.of(base, TARGETS[dtype], None)
        except LoraError as error:
            result[dtype] = {"refused": error.code or error.cause}
            continue
        kinds = {key: conversion.kind_of(key, shapes[key], torch.bfloat16) for key in shapes}
        keys = [key for key, kind in kinds.items() if isinstance(kind, Format)]
        ops = comfy.ops.disable_weight_init
        able = ops.Linear if dtype == "nvfp4" else (ops.Linear, ops.Conv2d)
        modules = {key: model.get_submodule(key.rpartition(".")[0]) for key in keys}
        packed = {key: (shapes[key][0], shapes[key][1] // 2) for key in keys if dtype == "nvfp4"}
        sizes = {key: math.prod(shape) for key, shape in shapes.items()}
        result[dtype] = {
            "architecture": conversion.architecture,
            "share": sum(sizes[key] for key in keys) / sum(sizes.values()),
            "unable": [
                k for k, x in modules.items() if not isinstance(x, able) or k[-7:] != ".weight"
            ],
            "missing": sorted(shapes.keys() - conversion.names.keys()),
            "is_detected": _detected(shapes | packed) == _detected(shapes),
        }
    return result


def plans(names):
    return {name: plan(name) for name in names}
