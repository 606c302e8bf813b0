"""Moving values between the CPU and a GPU, for batches of factors and for files.

Pinned memory moves eight times as fast as other memory, but is slow to allocate. So all bytes go
through small pinned blocks of one size, which torch hands out again once a copy from one is done.
The CPU fills or empties one block while another is on the bus.
"""

import ctypes
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cache

import numpy as np
import torch
from torch import Tensor

from ...kernels.ragged import ALIGNMENT, Ragged, Sizes, to_device

_BLOCK_BYTES = 2**24
_THREADS = min(16, os.cpu_count() or 1)  # one alone moves a fraction of what the bus can
# Bytes between two tensors that are copied along, such as an alpha or padding. So few cannot hold
# a page of memory that is not there.
_MOST_GAP = 128


def empty_bytes(size: int, device: torch.device) -> Tensor:
    """A flat tensor to fill: on this device if that is a CUDA GPU, and else on the CPU."""
    if device.type == "cuda" or not size:
        return torch.empty(size, dtype=torch.uint8, device=device)
    # numpy asks the system for huge pages, which are several times quicker to fill.
    return torch.from_numpy(np.empty(size, np.uint8))


def fill(target: Tensor, write: Callable[[Tensor, int], None]) -> None:
    """Fills a flat tensor, on the CPU or a CUDA GPU, from what only the CPU can reach.

    `write(block, start)` must fill a CPU tensor with the values from `target[start]` on. Several
    threads call it, for a block each.
    """
    step = _BLOCK_BYTES // target.itemsize
    stream = torch.cuda.current_stream(target.device) if target.is_cuda else None

    @torch.inference_mode()  # the target may have been made in it, as in a ComfyUI node
    def fill_block(start: int) -> None:
        span = target[start : start + step]
        if stream is None:
            write(span, start)
            return
        write(block := _pinned_like(span), start)
        stream.synchronize()  # or blocks would pile up behind the kernels that are queued
        with torch.cuda.stream(stream):
            span.copy_(block, non_blocking=True)

    _in_threads(fill_block, range(0, len(target), step))


def gather(target: Tensor, addresses: Sizes, sizes: Sizes) -> None:
    """Copies runs of bytes from the CPU's memory into a flat tensor of bytes, end to end.

    By addresses: slicing a tensor takes longer than copying a small one. The caller keeps the
    tensors at those addresses alive.
    """
    places = sizes.cumsum() - sizes

    def write(block: Tensor, begin: int) -> None:
        lows, highs = np.maximum(places, begin), np.minimum(places + sizes, begin + len(block))
        moves = np.array([block.data_ptr() + lows - begin, addresses + lows - places, highs - lows])
        list(map(ctypes.memmove, *moves[:, highs > lows].tolist()))

    fill(target, write)


def fetch(source: Tensor) -> Iterator[Tensor]:
    """A flat tensor's values on the CPU, in pieces and in order."""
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
    """Batches of one dtype and one device, on the device that is to work on them."""
    if batches[0].device == device:
        return list(batches)
    if (batches[0].device.type, device.type) == ("cpu", "cuda"):
        return packed(batches, device)
    return [
        Ragged([t.to(device) for t in x.tensors], width=x.width, transposed=x.transposed)
        for x in batches
    ]


def packed(batches: Sequence[Ragged], device: torch.device) -> list[Ragged]:
    """Batches of one dtype on the CPU, each copied into one buffer on the device.

    Threads that copy small pieces mostly wait for Python's lock. So neighbours in memory, as a
    file's tensors are, travel as one piece, and the device puts each matrix in its place.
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
    """The addresses and lengths of pieces of memory that hold these runs of bytes, and where each
    run lies once the pieces are put end to end."""
    order = np.lexsort((sizes, addresses))
    starts, stops = addresses[order], (addresses + sizes)[order]
    gaps = starts[1:] - stops[:-1]
    begins = np.r_[True, (gaps < 0) | (gaps > _MOST_GAP) | (gaps % itemsize > 0)]
    firsts, lengths = starts[begins], stops[np.r_[begins[1:], True]] - starts[begins]
    piece, places = begins.cumsum() - 1, np.empty_like(addresses)
    places[order] = (lengths.cumsum() - lengths - firsts)[piece] + starts
    return firsts, lengths, places


def _arranged(x: Ragged, values: Tensor, places: Sizes) -> Ragged:
    """Matrices like those of `x`, from these places in a flat tensor, in a buffer of their own."""
    out = Ragged.empty(
        x.heights,
        x.widths,
        width=x.width,
        transposed=x.transposed,
        dtype=x.dtype,
        device=values.device,
    )
    rows = out.buffer.view(-1, ALIGNMENT)
    counts = np.diff(out.starts // ALIGNMENT, append=len(rows))
    shifts, repeats = to_device(np.array([places - out.starts, counts]), values.device)
    index = torch.arange(0, len(out.buffer), ALIGNMENT, device=values.device)
    index += shifts.repeat_interleave(repeats, output_size=len(rows))
    torch.index_select(values.unfold(0, ALIGNMENT, 1), 0, index, out=rows)
    return out


def download(x: Ragged, device: torch.device) -> Ragged:
    """A batch that lies in one buffer, as results do, on the device that is to keep it."""
    if x.device == device:
        return x
    if (x.device.type, device.type) != ("cuda", "cpu"):
        return x.over(x.buffer.to(device))
    source = x.buffer.view(torch.uint8)
    target, stream = empty_bytes(len(source), device), torch.cuda.current_stream(x.device)
    # Most of the time goes to the first touch of new memory, so even a small batch is shared out.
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
    finally:  # after an error too, none may go on with memory that its caller then frees
        wait([each for each in moves if not each.cancel()])


@cache
def _threads(process: int) -> ThreadPoolExecutor:
    """Starting them takes as long as a transfer. A forked process has none of its parent's."""
    return ThreadPoolExecutor(_THREADS, "lora-spectra-transfer")


def _pinned_like(span: Tensor) -> Tensor:
    block = torch.empty(_BLOCK_BYTES, dtype=torch.uint8, pin_memory=True)
    return block.view(span.dtype)[: len(span)]
