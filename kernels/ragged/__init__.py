"""A batch of tall matrices that differ in height and width. `interface` has its operations."""

from collections.abc import Iterator, Sequence
from copy import copy
from functools import cached_property
from itertools import pairwise

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Sizes = NDArray[np.int64]

STORED_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
# Matrices that share a buffer start at multiples of this many elements: wide loads need that, and
# a CPU's matrix product rounds differently at different alignments.
ALIGNMENT = 32


def to_device(values: np.ndarray, device: torch.device) -> Tensor:
    """A table of bookkeeping on the device, without waiting for the work that is queued there."""
    return torch.from_numpy(values).to(device, non_blocking=device.type == "cuda")


class Ragged:
    """Matrices X[i] of shape (heights[i], widths[i]), on one device; any may be empty.

    Operations treat each as zero-padded to `width` columns. With `transposed`, the tensors hold
    the transposes, (widths[i], heights[i]), as a LoRA's `down` does. Nothing is copied.
    """

    heights: Sizes
    widths: Sizes
    addresses: Sizes
    width: int
    transposed: bool
    dtype: torch.dtype
    device: torch.device
    # Only for matrices made by `empty`: the flat tensor that holds them, and where each starts.
    buffer: Tensor
    starts: Sizes

    def __init__(
        self, tensors: Sequence[Tensor], *, width: int | None = None, transposed: bool = False
    ) -> None:
        dtypes = {t.dtype for t in tensors}
        if len(dtypes) > 1 or tensors[0].dtype not in STORED_DTYPES:
            tensors = [t.float() for t in tensors]
        self.tensors = [t.contiguous() for t in tensors]
        shapes = np.array([n for t in tensors for n in t.shape], np.int64).reshape(len(tensors), 2)
        self.heights, self.widths = shapes.T[::-1] if transposed else shapes.T
        self.addresses = np.array([t.data_ptr() for t in self.tensors], np.int64)
        self.width = max(1, int(self.widths.max())) if width is None else width
        self.transposed, self.dtype, self.device = transposed, tensors[0].dtype, tensors[0].device

    @classmethod
    def empty(
        cls,
        heights: Sizes,
        widths: Sizes,
        *,
        width: int,
        transposed: bool,
        dtype: torch.dtype,
        device: torch.device,
    ) -> "Ragged":
        """Uninitialised matrices in one buffer."""
        self = cls.__new__(cls)
        spans = -(-heights * widths // ALIGNMENT) * ALIGNMENT
        self.starts = np.cumsum(spans) - spans
        self.buffer = torch.empty(int(spans.sum()), dtype=dtype, device=device)
        self.addresses = self.buffer.data_ptr() + self.starts * dtype.itemsize
        self.heights, self.widths, self.width = heights, widths, width
        self.transposed, self.dtype, self.device = transposed, dtype, device
        return self

    @classmethod
    def prefixes(cls, vector: Tensor, heights: Sizes) -> "Ragged":
        """Single columns: the first `heights[i]` entries of one vector."""
        self = cls.__new__(cls)
        self.heights, self.widths, self.width = heights, np.ones_like(heights), 1
        self.starts, self.transposed = np.zeros_like(heights), True
        return self.over(vector)

    def like(self, widths: Sizes, width: int, dtype: torch.dtype) -> "Ragged":
        """Uninitialised matrices of these heights, stored the same way on the same device."""
        return Ragged.empty(
            self.heights,
            widths,
            width=width,
            transposed=self.transposed,
            dtype=dtype,
            device=self.device,
        )

    def over(self, buffer: Tensor) -> "Ragged":
        """The matrices that lie in another flat tensor where these lie in their own `buffer`."""
        other = copy(self)
        vars(other).pop("tensors", None)
        other.buffer, other.dtype, other.device = buffer, buffer.dtype, buffer.device
        other.addresses = buffer.data_ptr() + self.starts * buffer.dtype.itemsize
        return other

    @cached_property
    def tensors(self) -> list[Tensor]:
        """The matrices as they are stored."""
        rows, columns = self.stored_shape
        view, starts = self.buffer.as_strided, self.starts + int(self.buffer.storage_offset())
        places = zip(rows.tolist(), columns.tolist(), starts.tolist(), strict=True)
        return [view((m, n), (n, 1), start) for m, n, start in places]

    @property
    def stored_shape(self) -> tuple[Sizes, Sizes]:
        return (self.widths, self.heights) if self.transposed else (self.heights, self.widths)

    def stacked(self, run: slice) -> Tensor:
        """One of the `runs` of matrices made by `empty`, as they are stored, in one view."""
        rows, columns = (int(sizes[run.start]) for sizes in self.stored_shape)
        starts = self.starts[run] + int(self.buffer.storage_offset())
        step = int(starts[1] - starts[0]) if len(starts) > 1 else 0
        shape = len(starts), rows, columns
        return self.buffer.as_strided(shape, (step, columns, 1), int(starts[0]))

    def tall(self) -> list[Tensor]:
        """The matrices as (height, width) views."""
        return [t.T for t in self.tensors] if self.transposed else self.tensors

    def __len__(self) -> int:
        return len(self.heights)


def runs(x: Ragged, *others: Ragged, most: int = 2**62) -> Iterator[slice]:
    """Neighbours that have one shape in each of these batches, and at most `most` values in `x`."""
    sizes = np.array([x.heights, x.widths, *(other.widths for other in others)])
    return equal_runs(sizes, x.heights * x.widths, most)


def equal_runs(sizes: Sizes, values: Sizes, most: int) -> Iterator[slice]:
    """Neighbours whose columns in `sizes` are equal: as many as have `most` values, or else one.

    `values` has the count for each matrix, which its sizes decide.
    """
    edges = (sizes[:, 1:] != sizes[:, :-1]).any(0).nonzero()[0] + 1
    for first, stop in pairwise([0, *edges.tolist(), len(values)]):
        step = max(1, most // max(1, int(values[first])))
        yield from (slice(start, min(start + step, stop)) for start in range(first, stop, step))
