"""From a tensor for each layer to a batch, in the fewest calls for each tensor.

With the algebra on a GPU, these calls are most of the time that a job takes.
"""

from functools import cached_property
from itertools import chain, repeat
from operator import attrgetter
from typing import Any, get_args

import numpy as np
import torch
from torch import Tensor

from ...kernels.ragged import STORED_DTYPES, Ragged
from ..core.layers import Layer, LowRank
from ..core.limits import Ints

# The dtype of two factors that the kernels read as they are, and the class of any other layer.
KINDS = (*STORED_DTYPES, *get_args(Layer), type(None))
_CODES = {kind: code for code, kind in enumerate(KINDS)}
_NO_FACTORS = LowRank(torch.empty(0, 0), torch.empty(0, 0))


class Column:
    """One input's layer, or None, for each row of a job."""

    def __init__(self, layers: list[Any]) -> None:
        others = [row for row, x in enumerate(layers) if type(x) is not LowRank]
        pairs = [x if type(x) is LowRank else _NO_FACTORS for x in layers] if others else layers
        tensors = [x.up for x in pairs] + [x.down for x in pairs]
        shapes = np.fromiter(chain.from_iterable(map(attrgetter("shape"), tensors)), np.int64)
        addresses = np.fromiter(map(Tensor.data_ptr, tensors), np.int64, len(tensors))
        in_place = np.frombuffer(bytes(map(Tensor.is_contiguous, tensors)), bool)
        codes = map(_CODES.get, map(attrgetter("dtype"), tensors), repeat(_CODES[LowRank]))
        ups, downs = np.frombuffer(bytes(codes), np.uint8).reshape(2, -1)

        self.layers = layers
        self.kinds = np.where(ups == downs, ups, _CODES[LowRank])  # places in `KINDS`
        # Four rows: out, the rank of each factor, in.
        self.sizes: Ints = shapes.reshape(2, len(layers), 2).swapaxes(1, 2).reshape(4, -1)
        self._addresses = (addresses * in_place).reshape(2, -1)
        for row in others:
            self.kinds[row] = _CODES[type(x := layers[row])]
            if x:
                self.sizes[:, row] = x.shape[0], x.rank, x.rank, x.shape[1]

    def sides(self, rows: Ints, layers: list[LowRank], width: int) -> tuple[Ragged, Ragged]:
        """`up` and `down` of the layers in these rows, which all have one of `STORED_DTYPES`."""
        outputs, ranks, _, inputs = self.sizes.take(rows, 1)
        addresses = self._addresses.take(rows, 1)
        if not addresses.all():
            up = Ragged([x.up for x in layers], width=width)
            return up, Ragged([x.down for x in layers], width=width, transposed=True)
        return (
            _InPlace(layers, addresses[0], outputs, ranks, width, transposed=False),
            _InPlace(layers, addresses[1], inputs, ranks, width, transposed=True),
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
