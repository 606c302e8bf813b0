"""The header of a safetensors file. safetensors.py reads and writes the tensors after it."""

import json
import math
import os
import stat
import struct
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from ..core.errors import LoraError
from ..core.spelling import Manifest
from . import limits


class StoredDtype(NamedTuple):
    name: str  # torch's; "" if no dtype of torch has one value of this type in each element
    bits: int
    letter: str = ""  # in `struct`. A type without one is copied in a checkpoint, and is no LoRA's.


# By the format's code. The safetensors library stores tensors in this order, which aligns each one.
DTYPES = {
    "U64": StoredDtype("uint64", 64, "Q"),
    "I64": StoredDtype("int64", 64, "q"),
    "F64": StoredDtype("float64", 64, "d"),
    "C64": StoredDtype("complex64", 64),
    "F32": StoredDtype("float32", 32, "f"),
    "U32": StoredDtype("uint32", 32, "I"),
    "I32": StoredDtype("int32", 32, "i"),
    "BF16": StoredDtype("bfloat16", 16, "f"),
    "F16": StoredDtype("float16", 16, "e"),
    "U16": StoredDtype("uint16", 16, "H"),
    "I16": StoredDtype("int16", 16, "h"),
    "F8_E5M2FNUZ": StoredDtype("float8_e5m2fnuz", 8),
    "F8_E4M3FNUZ": StoredDtype("float8_e4m3fnuz", 8),
    "F8_E8M0": StoredDtype("float8_e8m0fnu", 8),
    "F8_E4M3": StoredDtype("float8_e4m3fn", 8, "e"),
    "F8_E5M2": StoredDtype("float8_e5m2", 8, "e"),
    "I8": StoredDtype("int8", 8, "b"),
    "U8": StoredDtype("uint8", 8, "B"),
    "F6_E3M2": StoredDtype("", 6),
    "F6_E2M3": StoredDtype("", 6),
    "F4": StoredDtype("", 4),
    "BOOL": StoredDtype("bool", 8, "?"),
}
_LENGTH = 8  # The file starts with this many bytes, which give the length of the header.
_CUT_OFF = "it ends inside its header: the download was cut off"
# What users have in place of a model after a failed download, by the start of the file.
_OTHER_FILES = {
    (b"version https://git-lfs",): "a Git LFS pointer: fetch the weights with `git lfs pull`",
    (b"<",): "a web page, not the weights: the download may have needed a login",
    (b'{"', b"{\n", b"{\r"): "JSON text, not the weights: the download may have failed",
    (b"GGUF",): "a GGUF file, such as an adapter for llama.cpp, which cannot be read as a LoRA",
}


class TensorEntry(NamedTuple):
    start: int  # in bytes, from the end of the header
    stop: int
    dtype: str  # a key of `DTYPES`
    shape: tuple[int, ...]


class Header(NamedTuple):
    path: Path
    status: os.stat_result  # of the file when the header was read
    entries: dict[str, TensorEntry]  # in the order of the file
    metadata: dict[str, str]
    size: int  # where the tensors start
    data_size: int
    padding: int  # zero bytes after the last tensor, which some downloaders leave

    def manifest(self, config: Mapping[str, Any] | None) -> Manifest:
        """The file's manifest, without its alphas."""
        for key, entry in self.entries.items():
            if not DTYPES[entry.dtype].letter:
                raise LoraError(f"{key} is stored as {entry.dtype}, which cannot be read")
        shapes = {key: entry.shape for key, entry in self.entries.items()}
        return Manifest(shapes, {}, self.metadata, config, self.padding, suffix=self.path.suffix)

    def read_alphas(self) -> dict[str, float]:
        """Each alpha by its stem. This reads only their few bytes."""
        alphas = {}
        with self.path.open("rb", buffering=0) as file:
            for key, (start, stop, dtype, shape) in self.entries.items():
                if key.endswith(".alpha") and math.prod(shape) == 1:
                    file.seek(self.size + start)
                    alphas[key.removesuffix(".alpha")] = _number(file.read(stop - start), dtype)
        return alphas


def read_header(path: Path) -> Header | None:
    """The header, checked against the file's size. None for a torch file, whatever its name."""
    if not stat.S_ISREG(path.stat().st_mode):
        raise LoraError("it is not a regular file")
    with path.open("rb") as file:
        status, start = os.fstat(file.fileno()), file.read(256)
        length, has_brace = int.from_bytes(start[:_LENGTH], "little"), start[_LENGTH:][:1] == b"{"
        if not has_brace and start.startswith((b"PK\x03\x04", b"\x80")):
            return None
        if not has_brace or length >> 32:
            raise LoraError(_what_it_is(start))
        if length > limits.HEADER_BYTES:
            cause = f"its header has {length:,} bytes; the limit is {limits.HEADER_BYTES:,}"
            raise LoraError(cause)
        if (size := _LENGTH + length) > status.st_size:
            raise LoraError(_CUT_OFF)
        file.seek(_LENGTH)
        entries, metadata = _parse(file.read(length))
        end = size + max((entry.stop for entry in entries.values()), default=0)
        # Extra bytes other than zeros may have been inserted earlier, and shift every tensor.
        padding = status.st_size - end
        file.seek(min(end, status.st_size))
        if not 0 <= padding <= limits.PADDING_BYTES or file.read(padding).count(0) != padding:
            cause = "the download was cut off" if padding < 0 else "it is damaged"
            raise LoraError(f"it has {status.st_size:,} bytes, not the {end:,} it states: {cause}")
    return Header(path, status, entries, metadata, size, end - size, padding)


def check_count(tensors: int) -> None:
    if tensors > limits.TENSORS:
        raise LoraError(f"it has {tensors:,} tensors; the limit is {limits.TENSORS:,}")


def _parse(text: bytes) -> tuple[dict[str, TensorEntry], dict[str, str]]:
    try:
        fields = json.loads(text.decode())
    except (ValueError, RecursionError) as error:
        raise LoraError(f"its header is damaged ({error})") from error
    metadata = fields.pop("__metadata__", None) or {}
    if not isinstance(metadata, dict) or not all(isinstance(x, str) for x in metadata.values()):
        raise LoraError("its header is damaged: the metadata is not text")
    check_count(len(fields))
    entries = sorted((_entry(key, field), key) for key, field in fields.items())
    end = 0
    for entry, key in entries:
        if entry.start != end:
            raise LoraError(f"its header is damaged: {key} does not follow the tensor before it")
        end = entry.stop
    return {key: entry for entry, key in entries}, metadata


def _entry(key: str, field: Any) -> TensorEntry:
    try:
        dtype, (start, stop), shape = field["dtype"], field["data_offsets"], tuple(field["shape"])
        if isinstance(dtype, str) and dtype not in DTYPES:
            cause = f"{key} is stored as {dtype}, which cannot be read"
        elif type(start) is type(stop) is int and stop - start == _bytes(dtype, *shape):
            return TensorEntry(start, stop, dtype, shape)
        else:
            raise ValueError("its offsets do not fit its shape")
    except (TypeError, KeyError, ValueError):
        cause = f"its header is damaged at {key}"
    raise LoraError(cause)


@lru_cache(1024, typed=True)
def _bytes(dtype: str, *shape: int) -> int:
    valid = len(shape) <= 8 and all(type(n) is int and n >= 0 for n in shape)
    # An empty tensor takes no bytes, so the file's size does not limit its other dimensions.
    if not valid or (0 in shape and math.prod(filter(None, shape)) > limits.EXPANDED_VALUES):
        raise ValueError(shape)
    size, spare_bits = divmod(math.prod(shape) * DTYPES[dtype].bits, 8)
    if spare_bits:
        raise ValueError(shape)
    return size


def _number(data: bytes, dtype: str) -> float:
    """`struct` has no bf16 or fp8, but each of them is the leading bits of a wider float."""
    if dtype == "F8_E4M3":  # Its exponent has one bit less than fp16's, and a bias of 8 less.
        bits = (data[0] & 0x80) << 8 | (data[0] & 0x7F) << 7
        return 2**8 * _number(bits.to_bytes(2, "little"), "F16")
    layout = struct.Struct(f"<{DTYPES[dtype].letter}")
    return float(layout.unpack(data.rjust(layout.size, b"\0"))[0])


def _what_it_is(start: bytes) -> str:
    text = start.removeprefix(b"\xef\xbb\xbf").lstrip()
    for starts, what in _OTHER_FILES.items():
        if text.startswith(starts):
            return f"it is {what}"
    if len(start) <= _LENGTH:
        return _CUT_OFF if start else "it is empty"
    return "it is neither a safetensors file nor a torch file"


def lay_out(tensors: Mapping[str, tuple[str, tuple[int, ...]]]) -> dict[str, TensorEntry]:
    """Entries for tensors with these dtypes and shapes. Within a dtype they keep their order."""
    entries, end, order = {}, 0, list(DTYPES)
    for key, (dtype, shape) in sorted(tensors.items(), key=lambda item: order.index(item[1][0])):
        start, end = end, end + math.prod(shape) * DTYPES[dtype].bits // 8
        entries[key] = TensorEntry(start, end, dtype, shape)
    return entries


def encode_header(entries: Mapping[str, TensorEntry], metadata: Mapping[str, str]) -> bytes:
    """The same bytes for the same input, which the safetensors library does not promise."""
    fields: dict[str, Any] = {"__metadata__": dict(sorted(metadata.items()))}
    for key, (start, stop, dtype, shape) in entries.items():
        fields[key] = {"dtype": dtype, "shape": shape, "data_offsets": (start, stop)}
    # A file name in the metadata may not be valid Unicode.
    text = json.dumps(fields, ensure_ascii=False, separators=(",", ":")).encode(errors="replace")
    text += b" " * (-len(text) % _LENGTH)
    if len(text) > limits.HEADER_BYTES:
        raise LoraError(f"its header would have {len(text):,} bytes, which no program can open")
    return len(text).to_bytes(_LENGTH, "little") + text
