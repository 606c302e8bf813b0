"""A batch of tall matrices that differ in height and width. `interface` has its operations."""

from collections.abc import Iterator, Sequence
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
    tensors: list[Tensor]  # the matrices as they are stored
    # Only an `InBuffer` has these: the flat tensor that holds the matrices, and where each starts.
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

    @staticmethod
    def empty(
        heights: Sizes,
        widths: Sizes,
        *,
        width: int,
        transposed: bool,
        dtype: torch.dtype,
        device: torch.device,
    ) -> "Ragged":
        """Uninitialised matrices in one buffer."""
        spans = -(-heights * widths // ALIGNMENT) * ALIGNMENT
        buffer = torch.empty(int(spans.sum()), dtype=dtype, device=device)
        return InBuffer(buffer, np.cumsum(spans) - spans, heights, widths, width, transposed)

    @staticmethod
    def prefixes(vector: Tensor, heights: Sizes) -> "Ragged":
        """Single columns: the first `heights[i]` entries of one vector."""
        return InBuffer(vector, np.zeros_like(heights), heights, np.ones_like(heights), 1, True)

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
        return InBuffer(buffer, self.starts, self.heights, self.widths, self.width, self.transposed)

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


class InBuffer(Ragged):
    """Matrices that lie in one flat tensor, as all results do."""

    def __init__(
        self,
        buffer: Tensor,
        starts: Sizes,
        heights: Sizes,
        widths: Sizes,
        width: int,
        transposed: bool,
    ) -> None:
        self.buffer, self.starts, self.dtype, self.device = (
            buffer,
            starts,
            buffer.dtype,
            buffer.device,
        )
        self.addresses = buffer.data_ptr() + starts * buffer.dtype.itemsize
        self.heights, self.widths, self.width, self.transposed = heights, widths, width, transposed

    @cached_property
    def tensors(self) -> list[Tensor]:  # type: ignore[override]
        """Making views is slow, so neighbours that form one tall matrix come from one split."""
        (rows, columns), starts = self.stored_shape, self.starts + int(self.buffer.storage_offset())
        apart = (columns[1:] != columns[:-1]) | (starts[1:] != (starts + rows * columns)[:-1])
        edges = (apart.nonzero()[0] + 1).tolist()
        rows_of, columns_of, start_of = rows.tolist(), columns.tolist(), starts.tolist()
        tensors: list[Tensor] = []
        for first, stop in pairwise([0, *edges, len(self)]):
            heights, n = rows_of[first:stop], columns_of[first]
            tall = self.buffer.as_strided((sum(heights), n), (n, 1), start_of[first])
            # "Unsafe" only skips autograd's records for views that are changed in place.
            tensors += tall.unsafe_split_with_sizes(heights) if len(heights) > 1 else [tall]
        return tensors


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
