"""Copying a file of a checkpoint with some tensors replaced, a tensor at a time."""

from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import BinaryIO

import torch
from torch import Tensor

from ...runtime.devices import CPU
from ...runtime.transfer import fetch
from .container import Container, Outline

_COPIED_BYTES = 2**25  # at a time
_QUEUED_BYTES = 2**27  # enough to keep the disk busy while the next tensor is made


def rewrite(
    file: BinaryIO,
    old: Container,
    new: Outline,
    replaced: Collection[str],
    make: Callable[[str], Mapping[str, Tensor]],
    advance: Callable[[int], None],
) -> None:
    """For a key in `replaced`, `make` gives that tensor and any others that are made with it.

    It gives none for those others. `advance` is told of each tensor's new bytes.
    """

    def pieces() -> Iterator[tuple[int, Tensor]]:
        for key, slot in new.slots.items():
            if key in replaced:
                yield from _placed(make(key), new)
            else:
                start, stop = old.slots[key][:2]
                for at in range(start, stop, _COPIED_BYTES):
                    data = old.read_bytes(at, min(at + _COPIED_BYTES, stop), CPU)
                    yield slot.start + at - start, data
            advance(slot.stop - slot.start)

    file.write(new.header)
    _write_behind(file, pieces())
    file.truncate(new.size)  # a GGUF file may end with padding


def _placed(tensors: Mapping[str, Tensor], outline: Outline) -> Iterator[tuple[int, Tensor]]:
    for key, tensor in tensors.items():
        offset, stop = outline.slots[key][:2]
        assert tensor.nbytes == stop - offset
        for data in fetch(tensor.reshape(-1).view(torch.uint8)):
            yield offset, data
            offset += len(data)


def _write_behind(file: BinaryIO, pieces: Iterable[tuple[int, Tensor]]) -> None:
    """Another thread writes each piece at its offset, while the next ones are made."""

    def write(offset: int, data: Tensor) -> None:
        file.seek(offset)
        file.write(data.numpy().data)

    queue: deque[tuple[Future[None], int]] = deque()
    queued = 0
    with ThreadPoolExecutor(1) as writer:
        for offset, data in pieces:
            queue.append((writer.submit(write, offset, data), len(data)))
            queued += len(data)
            del data
            while queued > _QUEUED_BYTES and len(queue) > 1:
                written, size = queue.popleft()
                written.result()
                queued -= size
        for written, _ in queue:
            written.result()
