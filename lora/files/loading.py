"""From a path to a LoRA."""

import os
from dataclasses import replace
from pathlib import Path

import torch

from ..core.dtypes import all_finite
from ..core.errors import LoraError, in_file
from ..core.value import Lora
from ..runtime.devices import CPU, Device, memory_budget, named_device
from . import peft
from .keys import sort_keys
from .parsing import parse
from .pickles import read_pickle
from .reader import open_file, read_tensors


def load(path: str | os.PathLike[str], *, device: Device = None) -> Lora:
    """The LoRA in a safetensors file, a torch file or a PEFT folder.

    The tensors are on the CPU, or on `device` if they fit there with room to work. The file is
    closed on return, and may be replaced or deleted.
    """
    path = Path(os.path.abspath(path))
    if path.name == peft.CONFIG:
        path = path.parent
    name = path.name
    with in_file(name):
        if path.is_dir():
            path = _weights_in(path)
        config = None
        if path.stem.lower() == peft.WEIGHTS and (path.parent / peft.CONFIG).exists():
            name = path.parent.name
            config = peft.read_config(path.parent / peft.CONFIG)
        source, header = open_file(path)
        beside: list[str] = []
        if header is None:
            tensors, metadata, beside = read_pickle(path)
            keys, runs = sort_keys(tensors.keys()), list(tensors.values())
        else:
            keys, metadata = sort_keys(header.entries.keys()), header.metadata
            tensors, runs = read_tensors(source, header, _roomy(device, header.data_size))
        lora = parse(tensors, keys, name, metadata, config, all_finite(runs))
        # A difference of two equal models is a LoRA that changes nothing.
        if not tensors and not lora.recipe:
            raise LoraError("it holds no tensors")
    if beside:
        note = f"Beside its weights it has tensors under {', '.join(beside)}, which are left out."
        return replace(lora, notes=(*lora.notes, note))
    return lora


def _weights_in(folder: Path) -> Path:
    for name in (f"{peft.WEIGHTS}.safetensors", f"{peft.WEIGHTS}.bin"):
        if (folder / name).exists():
            return folder / name
    raise LoraError(f"it is a folder with no {peft.WEIGHTS}.safetensors or {peft.WEIGHTS}.bin")


def _roomy(device: Device, size: int) -> torch.device:
    place = CPU if device is None or device == "auto" else named_device(device)
    return place if place.type == "cuda" and size <= memory_budget(place) else CPU
