"""The tensors of a checkpoint on disk, in one file or in several."""

import json
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from ...core.errors import LoraError, in_file
from ..header import Entry
from ..pickles import read_pickle
from ..reader import Source, open_file, typed

Fetch = Callable[[torch.device], Tensor]

_SHARD = re.compile(r"(.*-)(\d{1,5})(-of-(\d{1,5})\..+)")


def stored_tensors(path: Path) -> tuple[dict[str, Fetch], int]:
    """How to read each tensor of a file, a folder or an index of shards; and their bytes."""
    tensors: dict[str, Fetch] = {}
    size = 0
    for shard in shard_paths(path):
        with in_file(shard.name):
            found = _one_file(shard)
            if twice := tensors.keys() & found.keys():
                raise LoraError(f"{min(twice)} is in another shard too")
            tensors |= found
            size += shard.stat().st_size
    return tensors, size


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


def _one_file(path: Path) -> dict[str, Fetch]:
    source, header = open_file(path)
    if header is None:
        return {key: tensor.to for key, tensor in read_pickle(path, mapped=True)[0].items()}
    return {key: partial(_read, source, header.size, x) for key, x in header.entries.items()}


def _read(source: Source, offset: int, entry: Entry, device: torch.device) -> Tensor:
    size = entry.stop - entry.start
    with in_file(source.path.name):
        data = source.read(offset + entry.start, size, device)
    return typed(data, entry._replace(start=0, stop=size))
