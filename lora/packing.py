"""From a tensor for each layer to a batch, in the fewest calls for each tensor.

With the algebra on a GPU, these calls are most of the time that a job takes.
"""

import struct
from functools import cached_property
from typing import Any

import numpy as np
from torch import Tensor

from ..kernels.ragged import Ragged
from .layers import LowRank
from .limits import Ints


class Column:
    """One input's layer, or None, for each row of a job. Each tensor is visited once."""

    def __init__(self, layers: list[Any]) -> None:
        numbers: list[int] = []
        kinds: list[Any] = []
        for x in layers:
            if type(x) is LowRank:
                up, down = x.up, x.down
                numbers += up.shape
                numbers += down.shape
                in_place = up.is_contiguous() and down.is_contiguous()
                numbers += (up.data_ptr(), down.data_ptr()) if in_place else (0, 0)
                kinds.append(dtype if (dtype := up.dtype) is down.dtype else LowRank)
            else:
                numbers += (x.shape[0], x.rank, x.rank, x.shape[1], 0, 0) if x else (0,) * 6
                kinds.append(type(x))
        # Faster than numpy's own conversion.
        table = np.frombuffer(struct.pack(f"{6 * len(layers)}q", *numbers), np.int64).reshape(-1, 6)
        self.layers = layers
        self.kinds = kinds  # the dtype of each plain layer, and the class of any other
        self.sizes: Ints = table[:, :4]  # out, the rank of each factor, in
        self._addresses = table[:, 4:]

    def sides(self, rows: Ints, layers: list[LowRank], width: int) -> tuple[Ragged, Ragged]:
        """`up` and `down` of the layers in these rows, which all have one of `STORED_DTYPES`."""
        (outputs, ranks, _, inputs), (ups, downs) = self.sizes[rows].T, self._addresses[rows].T
        if not ups.all():
            up = Ragged([x.up for x in layers], width=width)
            return up, Ragged([x.down for x in layers], width=width, transposed=True)
        return (
            _InPlace(layers, ups, outputs, ranks, width, transposed=False),
            _InPlace(layers, downs, inputs, ranks, width, transposed=True),
        )


class _InPlace(Ragged):
    """One side of some layers, whose sizes and addresses are known."""

    def __init__(
        self,
        layers: list[LowRank],
        addresses: Ints,
        heights: Ints,
        widths: Ints,
        width: int,
        transposed: bool,
    ) -> None:
        self._layers, self.addresses = layers, addresses
        self.heights, self.widths, self.width, self.transposed = heights, widths, width, transposed
        first = layers[0].down if transposed else layers[0].up
        self.dtype, self.device = first.dtype, first.device

    @cached_property
    def tensors(self) -> list[Tensor]:
        return [x.down if self.transposed else x.up for x in self._layers]
