"""One safetensors file of a checkpoint: where each tensor lies, now and in a changed copy."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ...core.errors import in_file
from ..header import Header, TensorEntry, encode_header, lay_out
from ..safetensors import CODES, TORCH_DTYPES, OpenedFile, as_dtype

# How a tensor is stored: as a dtype, or in one of GGUF's types of block, such as "Q8_0".
StoredType = torch.dtype | str


class Slot(NamedTuple):
    start: int  # in bytes, from the start of the file
    stop: int
    kind: StoredType
    shape: tuple[int, ...]


class FileLayout(NamedTuple):
    """A file that is yet to be filled."""

    header: bytes
    slots: Mapping[str, Slot]
    size: int


@dataclass(frozen=True)
class Container:
    source: OpenedFile
    slots: Mapping[str, Slot]
    metadata: Mapping[str, str]
    header_size: int
    size: int

    def read(self, key: str, device: torch.device) -> Tensor:
        start, stop, kind, shape = self.slots[key]
        assert isinstance(kind, torch.dtype)
        return as_dtype(self.read_bytes(start, stop, device), kind).view(shape)

    def read_bytes(self, start: int, stop: int, device: torch.device) -> Tensor:
        with in_file(self.source.path.name):
            return self.source.read(start, stop - start, device)

    def outline(self, kinds: Mapping[str, StoredType], metadata: Mapping[str, str]) -> FileLayout:
        """A copy that has these tensors, each stored as this kind, and this metadata."""
        if kinds == {key: x.kind for key, x in self.slots.items()} and metadata == self.metadata:
            return FileLayout(self._header(), self.slots, self.size)
        return self._rearranged(kinds, metadata)

    def _header(self) -> bytes:
        return self.read_bytes(0, self.header_size, torch.device("cpu")).numpy().tobytes()

    def _rearranged(
        self, kinds: Mapping[str, StoredType], metadata: Mapping[str, str]
    ) -> FileLayout:
        entries = lay_out({key: (CODES[x], self.slots[key].shape) for key, x in kinds.items()})
        header = encode_header(entries, metadata)
        slots = _slots(entries, len(header))
        return FileLayout(header, slots, max((x.stop for x in slots.values()), default=len(header)))


def safetensors_container(header: Header) -> Container:
    source, slots = OpenedFile(header.path, header.status), _slots(header.entries, header.size)
    return Container(source, slots, header.metadata, header.size, header.size + header.data_size)


def _slots(entries: Mapping[str, TensorEntry], offset: int) -> dict[str, Slot]:
    return {
        key: Slot(offset + start, offset + stop, TORCH_DTYPES[dtype], shape)
        for key, (start, stop, dtype, shape) in entries.items()
    }
