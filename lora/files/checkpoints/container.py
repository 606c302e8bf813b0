"""One safetensors file of a checkpoint: where each tensor lies, now and in a changed copy."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from ...core.errors import LoraError, in_file
from ..header import DTYPES, Header, TensorEntry, encode_header, lay_out
from ..safetensors import CODES, TORCH_DTYPES, OpenedFile, as_dtype

# How a tensor is stored: as a dtype, or else under its format's name for the type. That is one of
# GGUF's types of block, such as "Q8_0", or a rare type of safetensors, such as "F8_E8M0".
StoredType = torch.dtype | str
Outline = Mapping[str, tuple[StoredType, tuple[int, ...]]]  # each tensor's type and shape, by key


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
    # In a pipeline, the name of its folder and a slash stand before each key, but not in the file.
    prefix: str = field(default="", kw_only=True)

    @property
    def folder(self) -> Path:
        return self.source.path.parent

    def under(self, prefix: str) -> "Container":
        return replace(self, slots={prefix + k: x for k, x in self.slots.items()}, prefix=prefix)

    def read(self, key: str, device: torch.device) -> Tensor:
        start, stop, kind, shape = self.slots[key]
        dtype = getattr(torch, DTYPES[kind].name, None) if isinstance(kind, str) else kind
        dtype = torch.uint8 if kind == "F8_E8M0" else dtype  # Only newer torch has that dtype.
        if dtype is None:
            raise LoraError(f"it is stored as {kind}, which cannot be read", layer=key)
        return as_dtype(self.read_bytes(start, stop, device), dtype).view(shape)

    def read_bytes(self, start: int, stop: int, device: torch.device) -> Tensor:
        with in_file(self.source.path.name):
            return self.source.read(start, stop - start, device)

    def outline(self, tensors: Outline, metadata: Mapping[str, str]) -> FileLayout:
        """A copy that has these tensors and this metadata."""
        own = {key: (slot.kind, slot.shape) for key, slot in self.slots.items()}
        if tensors == own and metadata == self.metadata:
            return FileLayout(self._header(), self.slots, self.size)
        return self._rearranged(tensors, metadata)

    def _header(self) -> bytes:
        return self.read_bytes(0, self.header_size, torch.device("cpu")).numpy().tobytes()

    def _rearranged(self, tensors: Outline, metadata: Mapping[str, str]) -> FileLayout:
        entries = lay_out({k: (_code(x), shape) for k, (x, shape) in tensors.items()})
        own_keys = {key.removeprefix(self.prefix): entry for key, entry in entries.items()}
        header = encode_header(own_keys, metadata)
        slots = _slots(entries, len(header))
        return FileLayout(header, slots, max((x.stop for x in slots.values()), default=len(header)))


def safetensors_container(header: Header) -> Container:
    source, slots = OpenedFile(header.path, header.status), _slots(header.entries, header.size)
    return Container(source, slots, header.metadata, header.size, header.size + header.data_size)


def _code(kind: StoredType) -> str:
    return kind if isinstance(kind, str) else CODES[kind]


def _slots(entries: Mapping[str, TensorEntry], offset: int) -> dict[str, Slot]:
    return {
        key: Slot(offset + start, offset + stop, TORCH_DTYPES.get(dtype, dtype), shape)
        for key, (start, stop, dtype, shape) in entries.items()
    }
