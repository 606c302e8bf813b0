"""The header of a safetensors file."""

import json
import math
import os
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, BinaryIO, NamedTuple

import torch

from ..core.errors import LoraError
from . import limits

# In the order in which the format's own writer lays tensors out, which keeps each one aligned.
CODES = {
    torch.uint64: "U64",
    torch.int64: "I64",
    torch.float64: "F64",
    torch.float32: "F32",
    torch.uint32: "U32",
    torch.int32: "I32",
    torch.bfloat16: "BF16",
    torch.float16: "F16",
    torch.uint16: "U16",
    torch.int16: "I16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}
_DTYPES = {code: dtype for dtype, code in CODES.items()}
_LENGTH = 8  # the bytes that give the header's length
_METADATA = "__metadata__"


class Entry(NamedTuple):
    start: int  # in bytes, from the end of the header
    stop: int
    dtype: torch.dtype
    shape: tuple[int, ...]


class Header(NamedTuple):
    entries: dict[str, Entry]  # in the order of the file
    metadata: dict[str, str]
    size: int  # where the tensors start
    data_size: int
    padding: int = 0  # zero bytes after the last tensor, which some downloaders leave


def is_pickle(start: bytes) -> bool:
    return start[8:9] != b"{" and start.startswith((b"PK\x03\x04", b"\x80"))


def read_header(file: BinaryIO) -> Header:
    """The header, once it is known to describe the rest of the file."""
    file_size = os.fstat(file.fileno()).st_size
    file.seek(0)
    start = file.read(256)
    length = int.from_bytes(start[:_LENGTH], "little")
    if start[_LENGTH : _LENGTH + 1] != b"{" or length >> 32:
        raise LoraError(_what_it_is(start))
    if length > limits.HEADER_BYTES:
        raise LoraError(f"its header has {length:,} bytes; the limit is {limits.HEADER_BYTES:,}")
    size = _LENGTH + length
    if size > file_size:
        raise LoraError("it ends inside its header: the download was cut off")
    file.seek(_LENGTH)
    try:
        fields = json.loads(file.read(length).decode())
    except (ValueError, RecursionError) as error:
        raise LoraError(f"its header is damaged ({error})") from error
    metadata = fields.pop(_METADATA, None) or {}
    if not isinstance(metadata, dict) or not all(isinstance(v, str) for v in metadata.values()):
        raise LoraError("its header is damaged: the metadata is not text")
    check_count(len(fields))
    entries = [(key, _entry(key, field)) for key, field in fields.items()]
    entries.sort(key=lambda item: item[1][:2])
    end = 0
    for key, entry in entries:
        if entry.start != end:
            raise LoraError(f"its header is damaged: {key} does not follow the tensor before it")
        end = entry.stop
    padding = file_size - size - end
    if padding and not _is_padding(file, size + end, padding):
        cause = "the download was cut off" if file_size < size + end else "it is damaged"
        raise LoraError(f"it has {file_size:,} bytes where its header says {size + end:,}: {cause}")
    return Header(dict(entries), metadata, size, end, padding)


def check_count(tensors: int) -> None:
    if tensors > limits.TENSORS:
        raise LoraError(f"it has {tensors:,} tensors; the limit is {limits.TENSORS:,}")


def encode_header(entries: Mapping[str, Entry], metadata: Mapping[str, str]) -> bytes:
    """The same bytes for the same input, which the format's own writer does not promise."""
    fields: dict[str, Any] = {_METADATA: dict(sorted(metadata.items()))}
    for key, (start, stop, dtype, shape) in entries.items():
        fields[key] = {"dtype": CODES[dtype], "shape": shape, "data_offsets": (start, stop)}
    text = encode_json(fields)
    text += b" " * (-len(text) % _LENGTH)
    if len(text) > limits.HEADER_BYTES:
        raise LoraError(f"its header would have {len(text):,} bytes, which no program can open")
    return len(text).to_bytes(_LENGTH, "little") + text


def encode_json(value: object) -> bytes:
    # A file name that is no valid text holds lone surrogates.
    return json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode(errors="replace")


def _is_padding(file: BinaryIO, start: int, count: int) -> bool:
    """Any other bytes may mean that some were inserted earlier, and every tensor is shifted."""
    file.seek(start)
    return 0 < count <= limits.PADDING_BYTES and file.read(count).count(0) == count


def _entry(key: str, field: Any) -> Entry:
    try:
        code, (start, stop) = field["dtype"], field["data_offsets"]
        if isinstance(code, str) and code not in _DTYPES:
            raise LoraError(f"{key} is stored as {code}, which cannot be read")
        dtype, shape, size = _layout(code, *field["shape"])
        if type(start) is type(stop) is int and stop - start == size:
            return Entry(start, stop, dtype, shape)
    except LoraError:
        raise
    except (TypeError, KeyError, ValueError):
        pass
    raise LoraError(f"its header is damaged at {key}")


@lru_cache(1024, typed=True)
def _layout(code: str, *shape: int) -> tuple[torch.dtype, tuple[int, ...], int]:
    whole = len(shape) <= 8 and all(type(n) is int and n >= 0 for n in shape)
    # A tensor with no values takes no bytes, so the file's size does not bound its other sizes.
    if not whole or (0 in shape and math.prod(filter(None, shape)) > limits.EXPANDED_VALUES):
        raise ValueError(shape)
    return _DTYPES[code], shape, math.prod(shape) * _DTYPES[code].itemsize


def _what_it_is(start: bytes) -> str:
    text = start.removeprefix(b"\xef\xbb\xbf").lstrip()
    if not start:
        return "it is empty"
    if text.startswith(b"version https://git-lfs"):
        return "it is a Git LFS pointer, not the weights: fetch them with `git lfs pull`"
    if text.startswith(b"<"):
        return "it is a web page, not the weights: the download may have needed a login"
    if text.startswith((b'{"', b"{\n", b"{\r")):
        return "it is JSON text, not the weights: the download may have failed"
    if start.startswith(b"GGUF"):
        return "it is a GGUF file, whose quantisation cannot be read"
    if len(start) <= _LENGTH:
        return "it ends inside its header: the download was cut off"
    return "it is neither a safetensors file nor a torch file"
