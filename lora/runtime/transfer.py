"""Moving values between the CPU and a GPU, for batches of factors and for files.

Pinned memory moves eight times as fast as other memory, but is slow to allocate. So all bytes go
through small pinned blocks of one size, which torch hands out again once a copy from one is done.
The CPU fills or empties one block while another is on the bus.
"""

import ctypes
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor

from ...kernels.ragged import Ragged

_BLOCK_BYTES = 2**24
_THREADS = min(8, os.cpu_count() or 1)  # one alone moves a fraction of what the bus can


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

    starts = range(0, len(target), step)
    if min(_THREADS, len(starts)) > 1:
        with ThreadPoolExecutor(_THREADS) as pool:
            list(pool.map(fill_block, starts))
    else:
        list(map(fill_block, starts))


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


def upload(x: Ragged, device: torch.device) -> Ragged:
    """Any batch, on the device that is to work on it."""
    if x.device == device:
        return x
    if (x.device.type, device.type) != ("cpu", "cuda"):
        return Ragged([t.to(device) for t in x.tensors], width=x.width, transposed=x.transposed)
    return packed(x, device)


def packed(x: Ragged, device: torch.device) -> Ragged:
    """A batch on the CPU, copied into one buffer on the device."""
    out = Ragged.empty(
        x.heights, x.widths, width=x.width, transposed=x.transposed, dtype=x.dtype, device=device
    )
    size = x.dtype.itemsize
    starts, stops = out.starts * size, (out.starts + out.heights * out.widths) * size

    def write(block: Tensor, first: int) -> None:
        """By addresses: slicing a tensor takes longer than copying a small one."""
        begin, end = first * size, first * size + block.nbytes
        inside = (stops > begin) & (starts < end)
        lows, highs = np.maximum(starts[inside], begin), np.minimum(stops[inside], end)
        targets = block.data_ptr() + lows - begin
        sources = x.addresses[inside] + lows - starts[inside]
        list(map(ctypes.memmove, targets.tolist(), sources.tolist(), (highs - lows).tolist()))

    fill(out.buffer, write)
    return out


def download(x: Ragged, device: torch.device) -> Ragged:
    """A batch that lies in one buffer, as results do, on the device that is to keep it."""
    if x.device == device:
        return x
    if (x.device.type, device.type) != ("cuda", "cpu"):
        return x.over(x.buffer.to(device))
    buffer, start = empty_bytes(x.buffer.nbytes, device).view(x.dtype), 0
    for block in fetch(x.buffer):
        buffer[start : (start := start + len(block))] = block
    return x.over(buffer)


def _pinned_like(span: Tensor) -> Tensor:
    block = torch.empty(_BLOCK_BYTES, dtype=torch.uint8, pin_memory=True)
    return block.view(span.dtype)[: len(span)]
