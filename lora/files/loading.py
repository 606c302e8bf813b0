"""From a path to a LoRA."""

import os
from pathlib import Path
from typing import Any

import torch

from ..core.arguments import check_path
from ..core.errors import LoraError, in_file
from ..core.notes import note
from ..core.spelling import Manifest
from ..core.value import Lora
from ..runtime.devices import CPU, Device, memory_budget, named_device
from ..runtime.dtypes import all_finite
from . import peft
from .header import Header
from .keys import check_ranks, sort_keys
from .parsing import parse
from .pickles import read_pickle
from .reader import open_file, read_tensors

Config = dict[str, Any]


def load(path: str | os.PathLike[str], *, device: Device = None) -> Lora:
    """The LoRA in a safetensors file, a torch file or a PEFT folder.

    The tensors are on the CPU, or on `device` if they fit there with room to work. The file is
    closed on return, and may be replaced or deleted.
    """
    check_path(path)
    with in_file(name := _given_name(path)):
        weights, config = peft.files_read(Path(os.path.abspath(path)))
        return load_files(weights, config, config.parent.name if config else name, device)


def load_files(path: Path, config_path: Path | None, name: str, device: Device = None) -> Lora:
    """The LoRA called `name` in a weights file and any PEFT configuration, whatever their names."""
    with in_file(name):
        config = peft.read_config(config_path) if config_path else None
        source, header = open_file(path)
        notes = []
        if header is None:
            tensors, metadata, beside = read_pickle(path)
            keys, runs = sort_keys(tensors.keys()), list(tensors.values())
            manifest = Manifest({key: x.shape for key, x in tensors.items()}, {}, metadata, config)
            if beside:
                listed = ", ".join(beside)
                text = f"Beside its weights it has tensors under {listed}, which are left out."
                notes.append(note("other_tensors", text))
        else:
            keys, manifest = sort_keys(header.entries.keys()), _of_header(header, config)
            check_ranks(keys, manifest.shapes)
            tensors, runs = read_tensors(source, header, _roomy(device, header.data_size))
            if header.padding:
                text = f"It has {header.padding:,} zero bytes after its last tensor."
                notes.append(note("padding", text))
        lora = parse(tensors, keys, name, manifest, all_finite(runs))
        # A difference of two equal models is a LoRA that changes nothing.
        if not tensors and not lora.recipe:
            raise LoraError("it holds no tensors")
    return lora.with_notes(*notes)


def read_manifest(path: str | os.PathLike[str]) -> tuple[str, Manifest]:
    """A LoRA's name, and its manifest from its header and the few bytes of its alphas."""
    with in_file(_given_name(path)):
        path, name, config = _located(path)
        source, header = open_file(path)
        if header is None:
            tensors, metadata, _ = read_pickle(path, mapped=True)
            manifest = Manifest({key: x.shape for key, x in tensors.items()}, {}, metadata, config)
        else:
            manifest, tensors = _of_header(header, config), _small_tensors(source.path, header)
        if not manifest.shapes:
            raise LoraError("it holds no tensors")
        alphas = {
            key.removesuffix(".alpha"): float(x.double())
            for key, x in tensors.items()
            if key.endswith(".alpha") and x.numel() == 1 and not x.is_complex()
        }
        return name, manifest._replace(alphas=alphas)


def _of_header(header: Header, config: Config | None) -> Manifest:
    shapes = {key: entry.shape for key, entry in header.entries.items()}
    return Manifest(shapes, {}, header.metadata, config, header.padding)


def _small_tensors(path: Path, header: Header) -> dict[str, torch.Tensor]:
    """Those of one value."""
    tensors = {}
    with path.open("rb", buffering=0) as file:
        for key, (start, stop, dtype, _) in header.entries.items():
            if stop - start == dtype.itemsize:
                file.seek(header.size + start)
                tensors[key] = torch.frombuffer(bytearray(file.read(stop - start)), dtype=dtype)
    return tensors


def _given_name(given: str | os.PathLike[str]) -> str:
    path = Path(os.path.abspath(given))
    return path.parent.name if path.name == peft.CONFIG else path.name


def _located(given: str | os.PathLike[str]) -> tuple[Path, str, Config | None]:
    """The file with the weights, the LoRA's name, and its configuration if it is PEFT's."""
    path = Path(os.path.abspath(given))
    weights, config = peft.files_read(path)
    if config:
        return weights, config.parent.name, peft.read_config(config)
    return weights, _given_name(path), None


def _roomy(device: Device, size: int) -> torch.device:
    place = CPU if device is None or device == "auto" else named_device(device)
    return place if place.type == "cuda" and size <= memory_budget(place) else CPU
