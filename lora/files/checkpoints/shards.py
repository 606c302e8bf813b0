"""The tensors of a checkpoint on disk, in one file or in several."""

import json
import os
import re
import stat
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from ...core.errors import LoraError, in_file
from .. import limits
from ..header import read_header
from ..pickles import read_pickle
from ..safetensors import OpenedFile
from .container import Container, safetensors_container
from .gguf_container import MAGIC, gguf_container
from .model_folder import components

Fetch = Callable[[torch.device], Tensor]

# Such as model-00001-of-00004.safetensors.
_SHARD = re.compile(r"(.*-)(\d{1,5})(-of-(\d{1,5})\..+)")
_VARIANT = re.compile(r"(?:diffusion_pytorch_)?model\.(?:fp16|bf16|fp32|non_ema|ema)[.-].*")


class Stored(NamedTuple):
    """A checkpoint whose headers have been read."""

    tensors: dict[str, Fetch]  # how to read each
    containers: list[Container]  # its files, except those that torch wrote
    size: int  # in bytes

    def shape_of(self, key: str) -> tuple[int, ...]:
        """A tensor's shape, without reading its values."""
        slot = next((file.slots[key] for file in self.containers if key in file.slots), None)
        return tuple((slot or self.tensors[key](torch.device("meta"))).shape)


def stored_tensors(path: Path) -> Stored:
    """Opens a checkpoint, given a file, a folder or an index of shards.

    In a pipeline's folder, each key gets the name of its model's folder and a slash before it.
    """
    tensors: dict[str, Fetch] = {}
    containers, size = [], 0
    parts = {f"{x.name}/": x for x in components(path)} or {"": path}
    shards = {shard: prefix for prefix, part in parts.items() for shard in shard_paths(part)}
    for shard, prefix in shards.items():
        with in_file(prefix + shard.name):
            in_shard: dict[str, Fetch]
            if container := open_container(shard):
                container = container.under(prefix) if prefix else container
                in_shard = {key: partial(container.read, key) for key in container.slots}
                containers.append(container)
            else:
                pickled = read_pickle(shard, mapped=True).tensors
                in_shard = {prefix + key: x.to for key, x in pickled.items()}
            if twice := tensors.keys() & in_shard.keys():
                raise LoraError(f"{min(twice)} is in another shard too")
            tensors |= in_shard
            size += shard.stat().st_size
    return Stored(tensors, containers, size)


def open_container(path: Path) -> Container | None:
    """Reads the header of a safetensors or GGUF file. Returns None for a torch file."""
    if path.is_file():
        with path.open("rb") as file:
            if file.read(len(MAGIC)) == MAGIC:
                return gguf_container(OpenedFile(path, os.fstat(file.fileno())))
    header = read_header(path)
    return header and safetensors_container(header)


def shard_paths(path: Path) -> list[Path]:
    """All files of a checkpoint, given its folder, its index, or any one of its files."""
    if path.is_dir():
        checkpoints = {tuple(shard_paths(file)) for file in _weight_files(path)}
        if len(checkpoints) != 1:
            what = "several checkpoints: name one" if checkpoints else "no checkpoint of its own"
            raise LoraError(f"it is a folder with {what}")
        return list(checkpoints.pop())
    if path.suffix.lower() == ".json":
        return _listed_shards(path)
    if match := _SHARD.fullmatch(path.name):
        start, number, end, count = match.groups()
        numbers = range(1, max(int(count), 1) + 1)
        return [path.with_name(f"{start}{n:0{len(number)}}{end}") for n in numbers]
    return [path]


def _listed_shards(index: Path) -> list[Path]:
    if not stat.S_ISREG(index.stat().st_mode) or index.stat().st_size > limits.HEADER_BYTES:
        raise LoraError(
            f"an index of shards must be a file of at most {limits.HEADER_BYTES:,} bytes"
        )
    try:
        names = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
        if not names or any(b"\0" in os.fsencode(name) for name in names):
            raise ValueError("it names no files")
        return [index.with_name(name) for name in names]
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise LoraError("it is no index of shards in its own folder") from error


def _weight_files(folder: Path) -> list[Path]:
    """The files of the most preferred kind that the folder has."""
    files = sorted(folder.iterdir())
    for ending in (".safetensors.index.json", ".safetensors", ".index.json", "model.bin"):
        if matches := [file for file in files if file.name.lower().endswith(ending)]:
            # Loaders take a variant, such as model.fp16.safetensors, only on request.
            return [file for file in matches if not _VARIANT.fullmatch(file.name)] or matches
    return []
