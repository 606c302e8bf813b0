"""A checkpoint in a GGUF file, through the optional `gguf` package."""

import math
import struct
from collections.abc import Mapping
from dataclasses import dataclass
from importlib import import_module
from typing import Any, BinaryIO

import numpy as np
import torch
from torch import Tensor

from ...core.errors import LoraError
from .. import limits
from ..safetensors import OpenedFile
from .container import Container, FileLayout, Outline, Slot, StoredType

MAGIC = b"GGUF"
# The types that are not quantised.
PLAIN_TYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
}
_NAMES: dict[StoredType, str] = {dtype: name for name, dtype in PLAIN_TYPES.items()}
_TYPE_AND_OFFSET = struct.Struct("<IQ")
# The types of metadata values. Numbers have the codes of Python's `struct`.
_NUMBERS = dict(zip((*range(8), 10, 11, 12), "BbHhIif?Qqd", strict=True))
_STRING, _ARRAY = 8, 9
_LONGEST_LIST = 2**22  # The largest vocabularies have a tenth as many tokens.


@dataclass(frozen=True)
class GgufContainer(Container):
    """A GGUF file. Its `metadata` is empty here: a copy takes over the header's bytes."""

    alignment: int
    # By key, where a tensor's entry in the header ends: with its type and its offset.
    entry_ends: Mapping[str, int]

    def read(self, key: str, device: torch.device) -> Tensor:
        """A quantised tensor is returned in float32."""
        start, stop, kind, shape = self.slots[key]
        if isinstance(kind, torch.dtype):
            return super().read(key, device)
        try:
            values = unpacked(self.read_bytes(start, stop, torch.device("cpu")), kind)
        except NotImplementedError as error:
            raise LoraError(f"its type {kind} cannot be read", layer=key) from error
        return values.view(shape).to(device)

    def _rearranged(self, tensors: Outline, metadata: Mapping[str, str]) -> FileLayout:
        kinds = {key: kind for key, (kind, _) in tensors.items()}
        header, slots, end = bytearray(self._header()), {}, self.header_size
        for key, slot in self.slots.items():
            number, block, block_bytes = _type(kinds[key])
            entry = self.entry_ends[key] - _TYPE_AND_OFFSET.size
            _TYPE_AND_OFFSET.pack_into(header, entry, number, end - self.header_size)
            size = math.prod(slot.shape) // block * block_bytes
            slots[key] = Slot(end, end + size, kinds[key], slot.shape)
            end += size + -size % self.alignment
        return FileLayout(bytes(header), slots, end)


class _HeaderReader:
    """Reads the values of a GGUF header in turn, and checks each length before it uses it.

    The package's own reader trusts those lengths, so one changed bit can keep it busy for hours.
    """

    def __init__(self, file: BinaryIO, size: int) -> None:
        self._file, self._end, self.position = file, min(size, limits.HEADER_BYTES), 0

    def take(self, size: int) -> bytes:
        self.position += size
        if self.position > self._end:
            raise ValueError("a length in its header is too large")
        return self._file.read(size)

    def number(self, code: str = "Q") -> Any:
        return struct.unpack(f"<{code}", self.take(struct.calcsize(code)))[0]

    def count(self, most: int) -> int:
        if (count := self.number()) > most:
            raise ValueError(f"its header has a list of {count:,} items")
        return count

    def has_only_zeros_from(self, position: int) -> bool:
        self._file.seek(position)
        return not self._file.read(limits.PADDING_BYTES).strip(b"\0")

    def text(self) -> bytes:
        return self.take(self.number())

    def value(self) -> Any:
        """A metadata value: a number, a string, or a list of either."""
        kind = self.number("I")
        if kind != _ARRAY:
            return self.text() if kind == _STRING else self.number(_NUMBERS[kind])
        kind, count = self.number("I"), self.count(_LONGEST_LIST)
        if kind == _STRING:
            return [self.text() for _ in range(count)]
        code = _NUMBERS[kind]
        return np.frombuffer(self.take(count * struct.calcsize(code)), f"<{code}")


def gguf_container(source: OpenedFile) -> GgufContainer:
    """Reads the header of a GGUF file, and checks that it describes the rest of the file."""
    size = source.path.stat().st_size
    with source.path.open("rb") as file:
        try:
            return _parse(source, _HeaderReader(file, size), size)
        except LoraError:
            raise
        except (ValueError, KeyError, TypeError, OverflowError, struct.error) as error:
            raise LoraError(f"it is a damaged or cut-off GGUF file ({error})") from error


def _parse(source: OpenedFile, reader: _HeaderReader, size: int) -> GgufContainer:
    reader.take(len(MAGIC))
    if reader.number("I") not in (2, 3):
        raise LoraError("only little-endian GGUF files of version 2 or 3 can be read")
    tensor_count, field_count = reader.count(limits.TENSORS), reader.count(limits.TENSORS)
    fields = {reader.text().decode(): reader.value() for _ in range(field_count)}
    entries, entry_ends = [], {}
    for _ in range(tensor_count):
        key = reader.text().decode()
        sizes = np.frombuffer(reader.take(8 * min(reader.number("I"), 9)), "<u8").tolist()
        kind = _package().GGMLQuantizationType(reader.number("I")).name
        entries.append((reader.number(), key, kind, sizes))
        entry_ends[key] = reader.position

    alignment = int(fields.get("general.alignment", 32))
    if not 0 < alignment <= 2**20:
        raise ValueError(f"its alignment is {alignment}")
    data_start = end = reader.position + -reader.position % alignment
    slots: dict[str, Slot] = {}
    for offset, key, kind, sizes in sorted(entries):
        _, block, block_bytes = _type(kind)
        start, values = data_start + offset, math.prod(sizes)
        # Each tensor must follow the one before, with only padding between them.
        if key in slots or not end <= start < end + alignment or start % alignment:
            raise ValueError(f"{key} does not follow the tensor before it")
        end = start + values // block * block_bytes
        # GGUF lists sizes last to first. ComfyUI-GGUF reshapes some tensors, and notes their shape.
        shape = tuple(map(int, fields.get(f"comfy.gguf.orig_shape.{key}", sizes[::-1])))
        is_whole = len(sizes) <= 8 and not values % block and all(n > 0 for n in shape)
        if not is_whole or math.prod(shape) != values:
            raise ValueError(f"{key} has an impossible shape")
        slots[key] = Slot(start, end, PLAIN_TYPES.get(kind, kind), shape)
    if size < end or not reader.has_only_zeros_from(end):
        raise ValueError(f"it has {size:,} bytes where its header says {end:,}")
    return GgufContainer(source, slots, {}, data_start, size, alignment, entry_ends)


def unpacked(data: Tensor, kind: str) -> Tensor:
    """The values of some whole blocks, flat and in float32."""
    number, _, block_bytes = _type(kind)
    # The package takes sixteen rows at a time, so long rows spare it steps of Python.
    rows = data.view(-1, block_bytes * math.gcd(data.numel() // block_bytes, 256))
    return torch.from_numpy(_package().dequantize(rows.numpy(), number)).view(-1)


def packed(values: Tensor, kind: str) -> Tensor:
    """The package's own blocks of these values, which it rounds to nearest."""
    number, block, _ = _type(kind)
    return torch.from_numpy(_package().quantize(values.reshape(-1, block).numpy(), number))


def _type(kind: StoredType) -> tuple[Any, int, int]:
    """A type's number in a file, and how many values and bytes one block of it has."""
    number = _package().GGMLQuantizationType[_NAMES.get(kind, kind)]
    return number, *_package().GGML_QUANT_SIZES[number]


def _package() -> Any:
    try:
        return import_module("gguf")
    except ImportError as error:
        raise LoraError("reading a GGUF file needs the gguf package: pip install gguf") from error
