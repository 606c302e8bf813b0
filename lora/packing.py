"""From a tensor for each layer to a batch and back, in the fewest calls for each tensor.

With the algebra on a GPU, these calls are most of the time that a job takes.
"""

from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from ..kernels.ragged import Ragged
from .limits import Ints

PACKED_DTYPES = (torch.float16, torch.bfloat16, torch.float32)


class Packed(Ragged):
    """A batch of tensors whose sizes are known, and that all have one of `PACKED_DTYPES`."""

    def __init__(
        self, tensors: list[Tensor], heights: Ints, widths: Ints, width: int, transposed: bool
    ) -> None:
        self.tensors = list(map(Tensor.contiguous, tensors))
        self.addresses = np.fromiter(map(Tensor.data_ptr, self.tensors), np.int64, len(tensors))
        self.heights, self.widths, self.width, self.transposed = heights, widths, width, transposed
        self.dtype, self.device = tensors[0].dtype, tensors[0].device


def unpacked(x: Ragged) -> list[Tensor]:
    """`x.tensors` of a batch that lies in one buffer, with one call for each run of one shape."""
    rows, columns = x.stored_shape
    edges = np.flatnonzero((rows[1:] != rows[:-1]) | (columns[1:] != columns[:-1])) + 1
    if 4 * len(edges) >= len(x):
        return x.tensors
    tensors: list[Tensor] = []
    offset = x.buffer.storage_offset()
    for first, stop in pairwise([0, *edges.tolist(), len(x)]):
        m, n, start = int(rows[first]), int(columns[first]), int(x.starts[first])
        step = int(x.starts[min(first + 1, stop - 1)]) - start
        tensors += x.buffer.as_strided((stop - first, m, n), (step, n, 1), offset + start).unbind()
    return tensors
