"""A checkpoint in a GGUF file, through the optional `gguf` package."""

import math
import struct
from collections.abc import Mapping
from dataclasses import dataclass
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from ...core.errors import LoraError
from ..reader import Source
from .container import Container, Kind, Outline, Slot

MAGIC = b"GGUF"
# The types that are no blocks.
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
_NAMES: dict[Kind, str] = {dtype: name for name, dtype in PLAIN_TYPES.items()}
_TYPE_AND_OFFSET = struct.Struct("<IQ")


@dataclass(frozen=True)
class GgufContainer(Container):
    """Its metadata is of many types, and stays in its header unread."""

    alignment: int
    # By key, where a tensor's entry in the header ends: with its type and its offset.
    entry_ends: Mapping[str, int]

    def read(self, key: str, device: torch.device) -> Tensor:
        """A tensor of blocks comes in float32."""
        start, stop, kind, shape = self.slots[key]
        if isinstance(kind, torch.dtype):
            return super().read(key, device)
        try:
            values = unpacked(self.read_bytes(start, stop, torch.device("cpu")), kind)
        except NotImplementedError as error:
            raise LoraError(f"its type {kind} cannot be read", layer=key) from error
        return values.view(shape).to(device)

    def _rearranged(self, kinds: Mapping[str, Kind], metadata: Mapping[str, str]) -> Outline:
        header, slots, end = bytearray(self._header()), {}, self.header_size
        for key, slot in self.slots.items():
            number, block, block_bytes = _type(kinds[key])
            entry = self.entry_ends[key] - _TYPE_AND_OFFSET.size
            _TYPE_AND_OFFSET.pack_into(header, entry, number, end - self.header_size)
            size = math.prod(slot.shape) // block * block_bytes
            slots[key] = Slot(end, end + size, kinds[key], slot.shape)
            end += size + -size % self.alignment
        return Outline(bytes(header), slots, end)


def gguf_container(source: Source) -> GgufContainer:
    package = _package()
    try:
        reader = package.GGUFReader(source.path)
    except Exception as error:  # damage shows as almost any exception of the reader
        raise LoraError(f"it is a damaged or cut-off GGUF file ({error})") from error
    if reader.byte_order != "I":
        raise LoraError("it is a big-endian GGUF file")
    slots, entry_ends = {}, {}
    for x in reader.tensors:
        # GGUF lists sizes last to first. One converter reshapes some, and notes the true shape.
        noted = reader.get_field(f"comfy.gguf.orig_shape.{x.name}")
        shape = tuple(map(int, noted.contents() if noted else reversed(x.shape)))
        if math.prod(shape) != x.n_elements:
            raise LoraError(
                f"its noted shape {shape} is not of {x.n_elements} values", layer=x.name
            )
        kind = PLAIN_TYPES.get(x.tensor_type.name, x.tensor_type.name)
        slots[x.name] = Slot(x.data_offset, x.data_offset + x.n_bytes, kind, shape)
        entry_ends[x.name] = int(x.field.offset) + sum(part.nbytes for part in x.field.parts)
    start, size = int(reader.data_offset), len(reader.data)
    return GgufContainer(source, slots, {}, start, size, int(reader.alignment), entry_ends)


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


def _type(kind: Kind) -> tuple[Any, int, int]:
    """Its number in a file, and the values and the bytes of one block."""
    number = _package().GGMLQuantizationType[_NAMES.get(kind, kind)]
    return number, *_package().GGML_QUANT_SIZES[number]


def _package() -> Any:
    try:
        return import_module("gguf")
    except ImportError as error:
        raise LoraError("reading a GGUF file needs the gguf package: pip install gguf") from error
