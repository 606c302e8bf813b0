"""Moving batches of factors between the CPU and a GPU.

Pinned memory moves eight times as fast as pageable memory but is slow to allocate, so all bytes go
through two small pinned slots: the CPU fills or empties one while the other is on the bus.
"""

import threading
from collections.abc import Iterator
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...kernels.ragged import Ragged

_SLOT_BYTES = 16 * 2**20
_slots_in_use = threading.Lock()


def upload(x: Ragged, device: torch.device) -> Ragged:
    """Any batch, on the device that is to work on it."""
    if x.device == device:
        return x
    if (x.device.type, device.type) != ("cpu", "cuda"):
        return Ragged([t.to(device) for t in x.tensors], width=x.width, transposed=x.transposed)
    out = _room_for(x, device)
    with _slots_in_use, torch.cuda.device(device):
        _pack(x.tensors, out)
    return out


def download(x: Ragged, device: torch.device) -> Ragged:
    """A batch that lies in one buffer, as results do, on the device that is to keep it."""
    if x.device == device:
        return x
    out = _room_for(x, device)
    if (x.device.type, device.type) == ("cuda", "cpu"):
        with _slots_in_use, torch.cuda.device(x.device):
            _drain(x.buffer, out.buffer)
    else:
        out.buffer.copy_(x.buffer)
    return out


def _room_for(x: Ragged, device: torch.device) -> Ragged:
    return Ragged.empty(
        x.heights, x.widths, width=x.width, transposed=x.transposed, dtype=x.dtype, device=device
    )


def _pack(tensors: list[Tensor], out: Ragged) -> None:
    ends = out.starts + out.heights * out.widths
    for begin, end, stage, moved in _spans(out.buffer):
        for i in range(np.searchsorted(ends, begin, "right"), np.searchsorted(out.starts, end)):
            start = int(out.starts[i])
            low, high = max(start, begin), min(int(ends[i]), end)
            stage[low - begin : high - begin].copy_(tensors[i].view(-1)[low - start : high - start])
        out.buffer[begin:end].copy_(stage, non_blocking=True)
        moved.record()


def _drain(source: Tensor, target: Tensor) -> None:
    def arrive(begin: int, end: int, stage: Tensor, moved: Any) -> None:
        moved.synchronize()
        target[begin:end].copy_(stage)

    on_the_bus = None
    for begin, end, stage, moved in _spans(source):
        stage.copy_(source[begin:end], non_blocking=True)
        moved.record()
        if on_the_bus:
            arrive(*on_the_bus)
        on_the_bus = begin, end, stage, moved
    if on_the_bus:
        arrive(*on_the_bus)


def _spans(buffer: Tensor) -> Iterator[tuple[int, int, Tensor, Any]]:
    """Each span of the buffer, with a free slot of its size and that slot's event."""
    step = _SLOT_BYTES // buffer.itemsize
    for turn, begin in enumerate(range(0, len(buffer), step)):
        slot, moved = _slots(buffer.device)[turn % 2]
        moved.synchronize()
        end = min(begin + step, len(buffer))
        yield begin, end, slot.view(buffer.dtype)[: end - begin], moved


@cache
def _slots(device: torch.device) -> list[tuple[Tensor, Any]]:
    # An event belongs to the device that first records it. And a tensor made in inference mode,
    # as in a ComfyUI node, could never be written outside it.
    with torch.inference_mode(False):
        slots = torch.empty(2, _SLOT_BYTES, dtype=torch.uint8, pin_memory=True)
        return [(slot, torch.cuda.Event()) for slot in slots]
