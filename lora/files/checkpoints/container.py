"""One safetensors file of a checkpoint: where each tensor lies, now and in a changed copy."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ...core.errors import in_file
from ..header import CODES, Entry, Header, encode_header
from ..reader import Source, typed

# How a tensor is stored: as a dtype, or in one of GGUF's types of block, such as "Q8_0".
Kind = torch.dtype | str


class Slot(NamedTuple):
    start: int  # in bytes, from the start of the file
    stop: int
    kind: Kind
    shape: tuple[int, ...]


class Outline(NamedTuple):
    """A file that is yet to be filled."""

    header: bytes
    slots: Mapping[str, Slot]
    size: int


@dataclass(frozen=True)
class Container:
    source: Source
    slots: Mapping[str, Slot]
    metadata: Mapping[str, str]
    header_size: int
    size: int

    def read(self, key: str, device: torch.device) -> Tensor:
        start, stop, kind, shape = self.slots[key]
        assert isinstance(kind, torch.dtype)
        return typed(self.read_bytes(start, stop, device), Entry(0, stop - start, kind, shape))

    def read_bytes(self, start: int, stop: int, device: torch.device) -> Tensor:
        with in_file(self.source.path.name):
            return self.source.read(start, stop - start, device)

    def outline(self, kinds: Mapping[str, Kind], metadata: Mapping[str, str]) -> Outline:
        """A copy that has these tensors, each stored as this kind, and this metadata."""
        if kinds == {key: x.kind for key, x in self.slots.items()} and metadata == self.metadata:
            return Outline(self._header(), self.slots, self.size)
        return self._rearranged(kinds, metadata)

    def _header(self) -> bytes:
        return self.read_bytes(0, self.header_size, torch.device("cpu")).numpy().tobytes()

    def _rearranged(self, kinds: Mapping[str, Kind], metadata: Mapping[str, str]) -> Outline:
        entries, end = {}, 0
        for dtype in CODES:
            for key in (key for key, kind in kinds.items() if kind == dtype):
                shape = self.slots[key].shape
                size = math.prod(shape) * dtype.itemsize
                entries[key] = Entry(end, end := end + size, dtype, shape)
        header = encode_header(entries, metadata)
        return Outline(header, _slots(entries, len(header)), len(header) + end)


def safetensors_container(source: Source, header: Header) -> Container:
    slots = _slots(header.entries, header.size)
    return Container(source, slots, header.metadata, header.size, header.size + header.data_size)


def _slots(entries: Mapping[str, Entry], offset: int) -> dict[str, Slot]:
    return {
        k: Slot(offset + x.start, offset + x.stop, x.dtype, x.shape) for k, x in entries.items()
    }
