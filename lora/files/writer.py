"""Writing a safetensors file, a chunk at a time."""

import hashlib
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, BinaryIO

import numpy as np
import torch
from torch import Tensor

from ..runtime.devices import CPU
from ..runtime.dtypes import all_finite
from ..runtime.transfer import empty_bytes, fetch, gather
from .encoding import check_finite
from .header import CODES, Entry, encode_header

# Fields that hold the SHA-256 of the tensors' bytes, and what comes before it.
HASH_FIELDS = {"sshs_model_hash": "", "modelspec.hash_sha256": "0x"}
# Eight digits of the SHA-256 of one window of the file, as it would be with `ss_` fields alone.
LEGACY_HASH_FIELD = "sshs_legacy_hash"
_LEGACY_WINDOW = (0x100000, 0x110000)
_CHUNK = 2**24
_ORDER = {dtype: place for place, dtype in enumerate(CODES)}


def write_safetensors(
    file: BinaryIO,
    tensors: Mapping[str, Tensor],
    metadata: Mapping[str, str],
    progress: Callable[[int, int], object] | None = None,
) -> int:
    """Returns the file's size. Refuses values that are not finite, and makes hash fields true."""
    entries, end = {}, 0
    for key in sorted(tensors, key=lambda key: (_ORDER[tensors[key].dtype], key)):
        tensor = tensors[key]
        entries[key] = Entry(end, end := end + tensor.nbytes, tensor.dtype, tensor.shape)
    digest = hashlib.sha256()
    hashed = any(field in metadata for field in HASH_FIELDS)
    header = encode_header(entries, _with_hashes(metadata, digest.hexdigest(), "0" * 8))
    file.write(header)

    # One chunk is written and hashed while the next is gathered and fetched from its device.
    with ThreadPoolExecutor(2) as pool:
        pending: list[Future[Any]] = []
        for keys in _chunks(entries):
            for block in fetch(_gather({key: tensors[key] for key in keys})):
                for job in pending:
                    job.result()
                pending = [pool.submit(file.write, block.numpy().data)]
                pending += [pool.submit(digest.update, block.numpy().data)] if hashed else []
            if progress:
                progress(entries[keys[-1]].stop, end)
        for job in pending:
            job.result()

    if hashed or LEGACY_HASH_FIELD in metadata:
        legacy = _legacy_hash(file, entries, metadata, len(header))
        file.seek(0)
        file.write(encode_header(entries, _with_hashes(metadata, digest.hexdigest(), legacy)))
    return len(header) + end


def _with_hashes(metadata: Mapping[str, str], digest: str, legacy: str) -> dict[str, str]:
    hashes = {field: start + digest for field, start in HASH_FIELDS.items()}
    hashes[LEGACY_HASH_FIELD] = legacy
    return {field: hashes.get(field, text) for field, text in metadata.items()}


def _legacy_hash(
    file: BinaryIO, entries: Mapping[str, Entry], metadata: Mapping[str, str], data_start: int
) -> str:
    training = {field: text for field, text in metadata.items() if field.startswith("ss_")}
    header = encode_header(entries, training)
    start, stop = _LEGACY_WINDOW
    file.seek(data_start)
    window = (header + file.read(max(0, stop - len(header))))[start:stop]
    return hashlib.sha256(window).hexdigest()[:8]


def _chunks(entries: Mapping[str, Entry]) -> Iterator[list[str]]:
    """Runs of neighbouring tensors of one dtype."""
    keys: list[str] = []
    first = None
    for key, entry in entries.items():
        if entry.start == entry.stop:
            continue
        if first and (entry.dtype != first.dtype or entry.stop - first.start > _CHUNK):
            yield keys
            keys = []
        first = first if keys else entry
        keys.append(key)
    if keys:
        yield keys


def _gather(tensors: dict[str, Tensor]) -> Tensor:
    """Their bytes in one flat tensor."""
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
    # A tensor of one value counts as contiguous at any stride, which a view would refuse.
    return run.detach().as_strided(run.shape, (1,)).view(torch.uint8)
