"""The tensors of a checkpoint on disk, in one file or in several."""

import json
import os
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from ...core.errors import LoraError, in_file
from ..pickles import read_pickle
from ..reader import Source, open_file
from .container import Container, safetensors_container
from .gguf_container import MAGIC, gguf_container

Fetch = Callable[[torch.device], Tensor]

_SHARD = re.compile(r"(.*-)(\d{1,5})(-of-(\d{1,5})\..+)")


class Stored(NamedTuple):
    tensors: dict[str, Fetch]  # how to read each
    containers: list[Container]  # its files, but for those that torch wrote
    size: int  # in bytes

    def shape_of(self, key: str) -> tuple[int, ...]:
        """Reads no values from a file."""
        slot = next((file.slots[key] for file in self.containers if key in file.slots), None)
        return tuple((slot or self.tensors[key](torch.device("meta"))).shape)


def stored_tensors(path: Path) -> Stored:
    """Of a file, a folder or an index of shards."""
    tensors: dict[str, Fetch] = {}
    containers, size = [], 0
    for shard in shard_paths(path):
        with in_file(shard.name):
            found: dict[str, Fetch]
            if container := open_container(shard):
                found = {key: partial(container.read, key) for key in container.slots}
                containers.append(container)
            else:
                found = {key: x.to for key, x in read_pickle(shard, mapped=True).tensors.items()}
            if twice := tensors.keys() & found.keys():
                raise LoraError(f"{min(twice)} is in another shard too")
            tensors |= found
            size += shard.stat().st_size
    return Stored(tensors, containers, size)


def open_container(path: Path) -> Container | None:
    """None for a file that torch wrote."""
    if path.is_file():
        with path.open("rb") as file:
            if file.read(len(MAGIC)) == MAGIC:
                return gguf_container(Source(path, os.fstat(file.fileno())))
    source, header = open_file(path)
    return header and safetensors_container(source, header)


def shard_paths(path: Path) -> list[Path]:
    """The files of the checkpoint that this file, folder or index is, or is a part of."""
    if path.is_dir():
        sets = {tuple(shard_paths(file)) for file in _weight_files(path)}
        if len(sets) != 1:
            what = "several checkpoints: name one" if sets else "no checkpoint of its own"
            raise LoraError(f"it is a folder with {what}")
        return list(sets.pop())
    if path.suffix.lower() == ".json":
        try:
            names = sorted(set(json.loads(path.read_bytes())["weight_map"].values()))
            return [path.with_name(name) for name in names]
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            raise LoraError("it is no index of shards in its own folder") from error
    if match := _SHARD.fullmatch(path.name):
        numbers = (str(n + 1).zfill(len(match[2])) for n in range(int(match[4])))
        return [path.with_name(match[1] + number + match[3]) for number in numbers]
    return [path]


def _weight_files(folder: Path) -> list[Path]:
    files = sorted(folder.iterdir())
    for ending in (".safetensors.index.json", ".safetensors", ".index.json", "model.bin"):
        if found := [file for file in files if file.name.lower().endswith(ending)]:
            return found
    return []
