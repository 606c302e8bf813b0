"""Reading and writing the tensors of a safetensors file.

We do not use the safetensors library. This is faster, it can be cancelled, it updates the hashes
in the metadata, and it holds no memory map that would keep a file from being replaced.
"""

import hashlib
import os
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from functools import lru_cache
from itertools import groupby
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..core.errors import LoraError
from ..runtime.devices import CPU
from ..runtime.dtypes import all_finite, dtype_name
from ..runtime.transfer import empty_bytes, fetch, fill, gather
from .header import DTYPES, Header, TensorEntry, encode_header, lay_out

TORCH_DTYPES = {code: getattr(torch, x.name) for code, x in DTYPES.items() if x.letter}
CODES = {dtype: code for code, dtype in TORCH_DTYPES.items()}
# The metadata fields that hold the SHA-256 of the tensors' bytes, each with the text before it.
HASH_FIELDS = {"sshs_model_hash": "", "modelspec.hash_sha256": "0x"}
# Eight digits of the SHA-256 of a part of the file, as if it had only the `ss_` fields.
LEGACY_HASH_FIELD = "sshs_legacy_hash"
_LEGACY_PART = slice(0x100000, 0x110000)
_CHUNK = 2**24


class OpenedFile(NamedTuple):
    """A file as it was when its header was read. Reading fails if it has changed since."""

    path: Path
    status: os.stat_result

    def read(self, offset: int, size: int, device: torch.device) -> Tensor:
        """These bytes as a flat tensor. Several threads read one block each."""
        buffer = empty_bytes(size, device)
        fill(buffer, lambda block, start: self._read_into(block.numpy(), offset + start))
        return buffer.to(device)

    def _read_into(self, block: Any, offset: int) -> None:
        with self.path.open("rb") as file:
            file.seek(offset)
            count, now = file.readinto(block), os.fstat(file.fileno())
        versions = {(x.st_ino, x.st_size, x.st_mtime_ns) for x in (self.status, now)}
        if count != len(block) or len(versions) > 1:
            raise LoraError("it changed while it was being read", file=self.path.name)


def read_tensors(header: Header, device: torch.device) -> tuple[dict[str, Tensor], bool]:
    """The tensors as views of one buffer, and whether all their values are finite."""
    buffer = OpenedFile(header.path, header.status).read(header.size, header.data_size, device)
    tensors, runs = {}, []
    for code, group in groupby(header.entries.items(), lambda item: item[1].dtype):
        entries, dtype = list(group), TORCH_DTYPES[code]
        first, last = entries[0][1].start, entries[-1][1].stop
        runs.append(run := as_dtype(buffer[first:last], dtype))
        for key, (start, _, _, shape) in entries:
            offset = run.storage_offset() + (start - first) // dtype.itemsize
            tensors[key] = run.as_strided(shape, _strides(shape), offset)
    return tensors, all_finite(runs)


def as_dtype(data: Tensor, dtype: torch.dtype) -> Tensor:
    """Flat bytes as flat values. They are copied only if they are not aligned."""
    if not len(data):
        return data.new_empty(0, dtype=dtype)
    return (data.clone() if data.storage_offset() % dtype.itemsize else data).view(dtype)


@lru_cache(1024)
def _strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return torch.empty(shape, device="meta").stride()


def file_size(tensors: Mapping[str, Tensor], metadata: Mapping[str, str]) -> int:
    """The size of the file that `write_safetensors` would write."""
    header = _header(_entries(tensors), metadata)
    return len(header) + sum(tensor.nbytes for tensor in tensors.values())


def write_safetensors(
    file: BinaryIO,
    tensors: Mapping[str, Tensor],
    metadata: Mapping[str, str],
    progress: Callable[[int, int], object] | None = None,
) -> int:
    """Returns the file's size. It refuses values that are not finite, and updates hash fields."""
    entries, total = _entries(tensors), sum(tensor.nbytes for tensor in tensors.values())
    header_size = file.write(_header(entries, metadata))
    digest, has_hash = hashlib.sha256(), not HASH_FIELDS.keys().isdisjoint(metadata)
    consumers: list[Any] = [file.write, digest.update] if has_hash else [file.write]
    # One chunk is written and hashed while the next one is fetched from its device.
    with ThreadPoolExecutor(2) as pool:
        pending: list[Future[Any]] = []
        for keys in _chunks(entries):
            for block in fetch(_as_bytes({key: tensors[key] for key in keys})):
                for job in pending:
                    job.result()
                pending = [pool.submit(consume, block.numpy().data) for consume in consumers]
            if progress:
                progress(entries[keys[-1]].stop, total)
        for job in pending:
            job.result()

    if has_hash or LEGACY_HASH_FIELD in metadata:
        start = encode_header(entries, {k: x for k, x in metadata.items() if k.startswith("ss_")})
        file.seek(header_size)
        legacy = hashlib.sha256((start + file.read(_LEGACY_PART.stop))[_LEGACY_PART])
        file.seek(0)
        file.write(_header(entries, metadata, digest.hexdigest(), legacy.hexdigest()[:8]))
    return header_size + total


def check_finite(tensors: Mapping[str, Tensor]) -> None:
    if not all_finite(tensors.values()):
        key, dtype = next((k, x.dtype) for k, x in tensors.items() if not all_finite([x]))
        advice = "" if torch.finfo(dtype).max > 1e38 else ": save it as bf16 or fp32"
        raise LoraError(f"{key} overflows {dtype_name(dtype)}{advice}")


def _entries(tensors: Mapping[str, Tensor]) -> dict[str, TensorEntry]:
    keys = sorted(tensors)
    return lay_out({key: (CODES[tensors[key].dtype], tensors[key].shape) for key in keys})


def _header(
    entries: Mapping[str, TensorEntry],
    metadata: Mapping[str, str],
    digest: str = "0" * 64,
    legacy: str = "0" * 8,
) -> bytes:
    """The header with these hashes. The defaults keep room for them until they are known."""
    hashes = {field: start + digest for field, start in HASH_FIELDS.items()}
    hashes[LEGACY_HASH_FIELD] = legacy
    return encode_header(entries, {field: hashes.get(field, x) for field, x in metadata.items()})


def _chunks(entries: Mapping[str, TensorEntry]) -> Iterator[list[str]]:
    """The keys in runs of one dtype, each of at most `_CHUNK` bytes or of a single tensor."""
    keys: list[str] = []
    for key, entry in entries.items():
        first = entries[keys[0]] if keys else entry
        if keys and (entry.dtype != first.dtype or entry.stop - first.start > _CHUNK):
            yield keys
            keys = []
        if entry.start != entry.stop:
            keys.append(key)
    if keys:
        yield keys


def _as_bytes(tensors: dict[str, Tensor]) -> Tensor:
    """The bytes of tensors of one dtype, joined in one flat tensor."""
    parts = list(tensors.values())
    if len(parts) == 1:
        run = parts[0].reshape(-1).contiguous()
    elif all(x.is_cuda for x in parts) and len({x.device for x in parts}) == 1:
        run = torch.cat([x.reshape(-1) for x in parts])
    else:
        parts = [x.cpu().contiguous() for x in parts]
        addresses, sizes = np.array([(x.data_ptr(), x.nbytes) for x in parts], np.int64).T
        run = empty_bytes(int(sizes.sum()), CPU)
        gather(run, addresses, sizes)
        run = run.view(parts[0].dtype)
    if not all_finite([run]):
        check_finite(tensors)
    # A tensor of one value counts as contiguous with any stride, but `view` needs a stride of 1.
    return run.detach().as_strided(run.shape, (1,)).view(torch.uint8)
