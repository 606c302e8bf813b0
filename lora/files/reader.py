"""Reading a safetensors file's tensors into one buffer, which owes nothing to the file after."""

import os
import stat
from functools import lru_cache
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..core.errors import LoraError
from ..runtime.transfer import empty_bytes, fill
from .header import Entry, Header, is_pickle, read_header


class Source:
    """A file as it was when its header was read."""

    def __init__(self, path: Path, status: os.stat_result) -> None:
        self.path, self._identity = path, _identity(status)

    def read(self, offset: int, size: int, device: torch.device) -> Tensor:
        """These bytes, as a flat tensor. Several threads read them, a block each."""
        buffer = empty_bytes(size, device)
        fill(buffer, lambda block, start: self._fill(block.numpy(), offset + start))
        return buffer.to(device)

    def _fill(self, target: Any, offset: int) -> None:
        with self.path.open("rb") as file:
            file.seek(offset)
            count = file.readinto(target)
            if count != len(target) or _identity(os.fstat(file.fileno())) != self._identity:
                raise LoraError("it changed while it was being read", file=self.path.name)


def open_file(path: Path) -> tuple[Source, Header | None]:
    """The file and its header; a torch file has none. Its content decides, not its extension."""
    if not stat.S_ISREG(path.stat().st_mode):
        raise LoraError("it is not a regular file")
    with path.open("rb") as file:
        source = Source(path, os.fstat(file.fileno()))
        return source, None if is_pickle(file.read(16)) else read_header(file)


def read_tensors(
    source: Source, header: Header, device: torch.device
) -> tuple[dict[str, Tensor], list[Tensor]]:
    """The tensors, and the same values as a few flat runs, for checks that look at them all."""
    buffer = source.read(header.size, header.data_size, device)
    tensors: dict[str, Tensor] = {}
    runs = []
    for dtype, group in groupby(header.entries.items(), lambda item: item[1].dtype):
        entries = list(group)
        first, last = entries[0][1].start, entries[-1][1].stop
        run = typed(buffer, Entry(first, last, dtype, (-1,)))
        runs.append(run)
        size, view = dtype.itemsize, run.as_strided
        origin = run.storage_offset() - first // size
        for key, (start, _, _, shape) in entries:
            tensors[key] = view(shape, _strides(shape), origin + start // size)
    return tensors, runs


def typed(buffer: Tensor, entry: Entry) -> Tensor:
    """The entry's bytes of a buffer as its tensor."""
    if entry.start == entry.stop:
        return buffer.new_empty([max(n, 0) for n in entry.shape], dtype=entry.dtype)
    data = buffer[entry.start : entry.stop]
    aligned = data.clone() if entry.start % entry.dtype.itemsize else data
    return aligned.view(entry.dtype).view(entry.shape)


@lru_cache(1024)
def _strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return torch.empty(shape, device="meta").stride()


def _identity(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_ino, status.st_size, status.st_mtime_ns
