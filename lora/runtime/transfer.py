"""Copying bytes between the CPU and a GPU, for batches of factors and for files.

`tensor.to(device)` is too slow for a LoRA, for two reasons. It is called for thousands of small
tensors, and it copies from ordinary memory, which is eight times slower than pinned memory.

So small tensors are gathered into large blocks of pinned memory, by several threads. Pinned memory
is slow to allocate, but all our blocks have one size, so torch can reuse them from its cache.
"""

import ctypes
import os
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import nullcontext
from functools import cache
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from ...kernels.ragged import ALIGNMENT, Ragged, Sizes, to_device

Result = TypeVar("Result")

_BLOCK_BYTES = 2**24
_THREADS = min(16, os.cpu_count() or 1)  # One thread cannot copy as fast as the bus to the GPU.
# Tensors with at most this many bytes between them are copied as one piece, with those bytes. It is
# safe to read such a gap, because it is too small to contain a whole page of unmapped memory.
_MOST_GAP = 128


def empty_bytes(size: int, device: torch.device) -> Tensor:
    """An uninitialised tensor of bytes, on this device if it is a CUDA GPU and else on the CPU."""
    if device.type == "cuda" or not size:
        return torch.empty(size, dtype=torch.uint8, device=device)
    # NumPy asks the system for huge pages, which are several times faster to fill.
    return torch.from_numpy(np.empty(size, np.uint8))


def fill(target: Tensor, write: Callable[[Tensor, int], None]) -> None:
    """Fills a flat tensor on the CPU or a CUDA GPU, block by block and in several threads.

    `write(block, start)` gets a tensor on the CPU. It must put the values into it that belong in
    `target[start : start + len(block)]`, for example by reading them from a file.
    """
    step = _BLOCK_BYTES // target.itemsize
    stream = torch.cuda.current_stream(target.device) if target.is_cuda else None

    @torch.inference_mode()  # A target that was made in this mode, as in ComfyUI, needs it.
    def fill_block(start: int) -> None:
        span = target[start : start + step]
        if stream is None:
            write(span, start)
            return
        write(block := _pinned_like(span), start)
        stream.synchronize()  # Otherwise many full blocks could wait behind queued kernels.
        with torch.cuda.stream(stream):
            span.copy_(block, non_blocking=True)

    _in_threads(fill_block, range(0, len(target), step))


def read_ahead(
    read: Callable[[str], Result], keys: Sequence[str], device: torch.device
) -> Generator[Result, None, None]:
    """`read(key)` for each key. While the caller uses one result, another thread reads the next."""
    stream = torch.cuda.current_stream(device) if device.type == "cuda" else None

    def on_the_stream(key: str) -> Result:
        with torch.cuda.stream(stream) if stream else nullcontext():
            return read(key)

    with ThreadPoolExecutor(1) as reader:
        pending = deque(reader.submit(on_the_stream, key) for key in keys[:1])
        for key in keys[1:]:
            pending.append(reader.submit(on_the_stream, key))
            yield pending.popleft().result()
        if pending:
            yield pending.popleft().result()


def gather(target: Tensor, addresses: Sizes, sizes: Sizes) -> None:
    """Copies the `sizes[i]` bytes at each of these CPU addresses into `target`, end to end.

    It takes addresses because slicing a tensor takes longer than copying a small one. The caller
    must keep the tensors at those addresses alive.
    """
    places = sizes.cumsum() - sizes  # where each piece starts in the target

    def write(block: Tensor, begin: int) -> None:
        # Each piece has its part from `lows` to `highs` in this block, which is often empty.
        lows, highs = np.maximum(places, begin), np.minimum(places + sizes, begin + len(block))
        moves = np.array([block.data_ptr() + lows - begin, addresses + lows - places, highs - lows])
        list(map(ctypes.memmove, *moves[:, highs > lows].tolist()))

    fill(target, write)


def fetch(source: Tensor) -> Iterator[Tensor]:
    """A flat tensor as blocks on the CPU. While the caller uses one, the next is being copied."""
    if not source.is_cuda:
        yield source.cpu()
        return
    arrived: list[Tensor] = []
    for span in source.split(_BLOCK_BYTES // source.itemsize):
        block = _pinned_like(span).copy_(span, non_blocking=True)
        yield from arrived
        torch.cuda.current_stream(source.device).synchronize()
        arrived = [block]
    yield from arrived


def upload(batches: Sequence[Ragged], device: torch.device) -> list[Ragged]:
    """Moves batches to the device of a job. They must have one dtype and be on one device."""
    if batches[0].device == device:
        return list(batches)
    if (batches[0].device.type, device.type) == ("cpu", "cuda"):
        return packed(batches, device)
    return [
        Ragged([t.to(device) for t in x.tensors], width=x.width, transposed=x.transposed)
        for x in batches
    ]


def packed(batches: Sequence[Ragged], device: torch.device) -> list[Ragged]:
    """Copies batches from the CPU to the device, where each gets a buffer of its own.

    Threads that copy small pieces mostly wait for Python's lock. But the tensors of a file are
    neighbours in memory, so they travel as a few large pieces and are sorted out on the device.
    """
    dtype = batches[0].dtype
    addresses = np.concatenate([x.addresses for x in batches])
    sizes = np.concatenate([x.heights * x.widths for x in batches]) * dtype.itemsize
    starts, lengths, places = _pieces(addresses, sizes, dtype.itemsize)
    arrived = empty_bytes(int(lengths.sum()) + ALIGNMENT * dtype.itemsize, device)
    gather(arrived, starts, lengths)
    by_batch = np.split(places // dtype.itemsize, np.cumsum([len(x) for x in batches[:-1]]))
    return [_arranged(x, arrived.view(dtype), at) for x, at in zip(batches, by_batch, strict=True)]


def _pieces(addresses: Sizes, sizes: Sizes, itemsize: int) -> tuple[Sizes, Sizes, Sizes]:
    """Joins the tensors at these addresses into pieces, wherever they are neighbours in memory.

    Returns the address and the length of each piece, and the offset that each tensor has once the
    pieces are put end to end. All are in bytes.
    """
    order = np.lexsort((sizes, addresses))
    starts, stops = addresses[order], (addresses + sizes)[order]
    gaps = starts[1:] - stops[:-1]
    # `begins` marks the first tensor of each piece.
    begins = np.r_[True, (gaps < 0) | (gaps > _MOST_GAP) | (gaps % itemsize > 0)]
    firsts, lengths = starts[begins], stops[np.r_[begins[1:], True]] - starts[begins]
    piece, places = begins.cumsum() - 1, np.empty_like(addresses)
    places[order] = (lengths.cumsum() - lengths - firsts)[piece] + starts
    return firsts, lengths, places


def _arranged(x: Ragged, values: Tensor, places: Sizes) -> Ragged:
    """A batch like `x`, whose matrices are copied from these offsets in the flat `values`."""
    out = Ragged.empty(
        x.heights,
        x.widths,
        width=x.width,
        transposed=x.transposed,
        dtype=x.dtype,
        device=values.device,
    )
    # Every matrix starts on a row of this view. So one `index_select` can copy them all, given the
    # offset in `values` at which each row starts.
    rows = out.buffer.view(-1, ALIGNMENT)
    counts = np.diff(out.starts // ALIGNMENT, append=len(rows))
    shifts, repeats = to_device(np.array([places - out.starts, counts]), values.device)
    index = torch.arange(0, len(out.buffer), ALIGNMENT, device=values.device)
    index += shifts.repeat_interleave(repeats, output_size=len(rows))
    torch.index_select(values.unfold(0, ALIGNMENT, 1), 0, index, out=rows)
    return out


def download(x: Ragged, device: torch.device) -> Ragged:
    """Moves a batch of results, which lie in one buffer, from the device of a job to another."""
    if x.device == device:
        return x
    if (x.device.type, device.type) != ("cuda", "cpu"):
        return x.over(x.buffer.to(device))
    source = x.buffer.view(torch.uint8)
    target, stream = empty_bytes(len(source), device), torch.cuda.current_stream(x.device)
    # The first write to new memory is the slowest part, so even a small batch uses several threads.
    step = min(_BLOCK_BYTES, max(_BLOCK_BYTES // 4, -(-len(source) // _THREADS)))

    @torch.inference_mode()
    def fetch_block(start: int) -> None:
        span = source[start : start + step]
        with torch.cuda.stream(stream):
            block = _pinned_like(span).copy_(span)
        ctypes.memmove(target.data_ptr() + start, block.data_ptr(), len(block))

    _in_threads(fetch_block, range(0, len(source), step))
    return x.over(target.view(x.dtype))


def _in_threads(move: Callable[[int], None], starts: range) -> None:
    if min(_THREADS, len(starts)) <= 1:
        list(map(move, starts))
        return
    moves = [_threads(os.getpid()).submit(move, start) for start in starts]
    try:
        for each in moves:
            each.result()
    finally:  # After an error, no thread may go on writing to memory that the caller will free.
        wait([each for each in moves if not each.cancel()])


@cache
def _threads(process: int) -> ThreadPoolExecutor:
    """Starting threads is slow, so they are kept. A forked `process` must start its own."""
    return ThreadPoolExecutor(_THREADS, "lora-spectra-transfer")


def _pinned_like(span: Tensor) -> Tensor:
    block = torch.empty(_BLOCK_BYTES, dtype=torch.uint8, pin_memory=True)
    return block.view(span.dtype)[: len(span)]
