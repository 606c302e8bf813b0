"""A checkpoint in a GGUF file, through the optional `gguf` package."""

import math
import struct
from collections import Counter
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
_UINT32, _INT32, _STRING, _ARRAY = 4, 5, 8, 9
_ALIGNMENT = 32  # unless the file states another
_FILE_TYPE = "general.file_type"
_TRUE_SHAPE = "comfy.gguf.orig_shape."
ROW = 256  # the length of the rows into which ComfyUI-GGUF reshapes a tensor
_LONGEST_LIST = 2**22  # The largest vocabularies have a tenth as many tokens.


@dataclass(frozen=True)
class GgufContainer(Container):
    """A GGUF file. Its `metadata` is empty here: a copy takes over the header's bytes."""

    alignment: int
    # By key, where a tensor's entry in the header ends: with its type and its offset.
    entry_ends: Mapping[str, int]
    widths: Mapping[str, int]  # by key, the length of a stored row, which holds whole blocks
    file_type_at: int | None  # where the header states the type of most values, if it does

    def read(self, key: str, device: torch.device) -> Tensor:
        """A quantised tensor is returned as its flat bytes."""
        start, stop, kind, _ = self.slots[key]
        is_plain = isinstance(kind, torch.dtype)
        return super().read(key, device) if is_plain else self.read_bytes(start, stop, device)

    def _rearranged(self, tensors: Outline, metadata: Mapping[str, str]) -> FileLayout:
        kinds = {key: kind for key, (kind, _) in tensors.items()}
        header, slots, end = bytearray(self._header()), {}, self.header_size
        for key, slot in self.slots.items():
            number, block, block_bytes = type_of(kinds[key])
            entry = self.entry_ends[key] - _TYPE_AND_OFFSET.size
            _TYPE_AND_OFFSET.pack_into(header, entry, number, end - self.header_size)
            size = math.prod(slot.shape) // block * block_bytes
            slots[key] = Slot(end, end + size, kinds[key], slot.shape)
            end += size + -size % self.alignment
        values: Counter[StoredType] = Counter()
        for slot in slots.values():
            values[slot.kind] += math.prod(slot.shape)
        main = max(values, key=values.__getitem__)
        if self.file_type_at and any(x.kind != kinds[k] == main for k, x in self.slots.items()):
            struct.pack_into("<I", header, self.file_type_at, _file_type(main))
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
    fields, file_type_at = {}, None
    for _ in range(field_count):
        name, start = reader.text().decode(), reader.position
        fields[name] = reader.value()
        if name == _FILE_TYPE and reader.position - start == 8:  # four bytes of type, and a number
            file_type_at = start + 4
    entries, entry_ends = [], {}
    for _ in range(tensor_count):
        key = reader.text().decode()
        sizes = np.frombuffer(reader.take(8 * min(reader.number("I"), 9)), "<u8").tolist()
        kind = package().GGMLQuantizationType(reader.number("I")).name
        entries.append((reader.number(), key, kind, sizes))
        entry_ends[key] = reader.position

    alignment = int(fields.get("general.alignment", _ALIGNMENT))
    if not 0 < alignment <= 2**20:
        raise ValueError(f"its alignment is {alignment}")
    data_start = end = reader.position + -reader.position % alignment
    slots: dict[str, Slot] = {}
    for offset, key, kind, sizes in sorted(entries, key=lambda x: (x[0], math.prod(x[3]))):
        _, block, block_bytes = type_of(kind)
        start, values = data_start + offset, math.prod(sizes)
        # Each tensor must follow the one before, with only padding between them.
        if key in slots or not end <= start < end + alignment or start % alignment:
            raise ValueError(f"{key} does not follow the tensor before it")
        end = start + values // block * block_bytes
        # GGUF lists sizes last to first. ComfyUI-GGUF reshapes some tensors, and notes their shape.
        shape = tuple(map(int, fields.get(_TRUE_SHAPE + key, sizes[::-1])))
        is_whole = len(sizes) <= 8 and not values % block and all(n >= 0 for n in shape)
        if not is_whole or math.prod(shape) != values:
            raise ValueError(f"{key} has an impossible shape")
        slots[key] = Slot(start, end, PLAIN_TYPES.get(kind, kind), shape)
    if size < end or not reader.has_only_zeros_from(end):
        raise ValueError(f"it has {size:,} bytes where its header says {end:,}")
    widths = {key: (*sizes, 1)[0] for _, key, _, sizes in entries}
    return GgufContainer(
        source, slots, {}, data_start, size, alignment, entry_ends, widths, file_type_at
    )


def new_gguf(
    tensors: Outline, names: Mapping[str, str], texts: Mapping[str, str], main_type: str
) -> FileLayout:
    """A new file with these tensors, under these `names` by key, and with `texts` as metadata."""
    fields = {name: struct.pack("<I", _STRING) + _text(text) for name, text in texts.items()}
    fields["general.quantization_version"] = struct.pack("<II", _UINT32, 2)
    fields[_FILE_TYPE] = struct.pack("<II", _UINT32, _file_type(main_type))
    entries, spans, end = [], {}, 0
    for key, (kind, shape) in tensors.items():
        number, block, block_bytes = type_of(kind)
        sizes, values = shape or (1,), math.prod(shape)
        if sizes[-1] % block:  # ComfyUI-GGUF gives such a tensor its shape back.
            stated = struct.pack(f"<IIQ{len(shape)}i", _ARRAY, _INT32, len(shape), *shape)
            fields[_TRUE_SHAPE + names[key]], sizes = stated, (values // ROW, ROW)
        entry = struct.pack(f"<I{len(sizes)}Q", len(sizes), *sizes[::-1])
        entries.append(_text(names[key]) + entry + _TYPE_AND_OFFSET.pack(number, end))
        size = values // block * block_bytes
        spans[key], end = (end, end + size), end + size + -size % _ALIGNMENT
    header = MAGIC + struct.pack("<IQQ", 3, len(entries), len(fields))
    header += b"".join([*(_text(name) + value for name, value in fields.items()), *entries])
    start = len(header := header + bytes(-len(header) % _ALIGNMENT))
    slots = {key: Slot(start + a, start + b, *tensors[key]) for key, (a, b) in spans.items()}
    return FileLayout(header, slots, start + end)


def _file_type(main: StoredType) -> int:
    """The number for a file that is mostly of this type. Of the mixes, S is the purest."""
    known, name = package().LlamaFileType.__members__, _NAMES.get(main, main)
    return next(
        known[x] for x in (f"MOSTLY_{name}", f"MOSTLY_{name}_S", f"ALL_{name}") if x in known
    )


def _text(text: str) -> bytes:
    data = text.encode(errors="replace")
    return struct.pack("<Q", len(data)) + data


def type_of(kind: StoredType) -> tuple[Any, int, int]:
    """A type's number in a file, and how many values and bytes one block of it has."""
    number = package().GGMLQuantizationType[_NAMES.get(kind, kind)]
    return number, *package().GGML_QUANT_SIZES[number]


def package() -> Any:
    try:
        return import_module("gguf")
    except ImportError as error:
        raise LoraError("a GGUF file needs the gguf package: pip install gguf") from error
