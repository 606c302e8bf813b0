"""The sizes, dtypes and addresses of one LoRA's factors, as arrays.

With the algebra on a GPU, asking each tensor for these is most of the time that a job takes. So
each is asked once, through `map`, and all later bookkeeping is numpy.
"""

from functools import cached_property
from itertools import chain, repeat
from operator import attrgetter
from typing import Any, NamedTuple, get_args

import numpy as np
import torch
from torch import Tensor

from ...kernels.ragged import STORED_DTYPES, Ragged
from ..core.layers import Layer, LowRank
from ..core.limits import Ints

# A layer's kind is the dtype of its two factors if the kernels read that, and else its class.
KINDS = (*STORED_DTYPES, *get_args(Layer), type(None))
_CODES = {kind: code for code, kind in enumerate(KINDS)}
_NO_FACTORS = LowRank(torch.empty(0, 0), torch.empty(0, 0))


class Column(NamedTuple):
    """One input's layer, or None, for each row of a table. A missing layer has sizes of 0."""

    layers: list[Any]
    kinds: Ints  # places in `KINDS`
    sizes: Ints  # (4, rows): out, the rank of up, the rank of down, in
    addresses: Ints  # (2, rows): of up and of down; 0 for a tensor that is not contiguous

    def sides(self, rows: Ints, layers: list[LowRank], width: int) -> tuple[Ragged, Ragged]:
        """`up` and `down` of the layers in these rows, which all have one of `STORED_DTYPES`."""
        outputs, ranks, _, inputs = self.sizes.take(rows, 1)
        addresses = self.addresses.take(rows, 1)
        if not addresses.all():
            up = Ragged([x.up for x in layers], width=width)
            return up, Ragged([x.down for x in layers], width=width, transposed=True)
        return (
            _InPlace(layers, addresses[0], outputs, ranks, width, transposed=False),
            _InPlace(layers, addresses[1], inputs, ranks, width, transposed=True),
        )


def read_column(layers: list[Any]) -> Column:
    all_plain = set(map(type, layers)) == {LowRank}
    others = [] if all_plain else [row for row, x in enumerate(layers) if type(x) is not LowRank]
    pairs = [x if type(x) is LowRank else _NO_FACTORS for x in layers] if others else layers
    tensors = [x.up for x in pairs] + [x.down for x in pairs]
    shapes = np.fromiter(chain.from_iterable(map(attrgetter("shape"), tensors)), np.int64)
    addresses = np.fromiter(map(Tensor.data_ptr, tensors), np.int64, len(tensors))
    contiguous = np.frombuffer(bytes(map(Tensor.is_contiguous, tensors)), bool)
    codes = map(_CODES.get, map(attrgetter("dtype"), tensors), repeat(_CODES[LowRank]))
    ups, downs = np.frombuffer(bytes(codes), np.uint8).reshape(2, -1)

    kinds = np.where(ups == downs, ups, _CODES[LowRank])
    sizes = shapes.reshape(2, len(layers), 2).swapaxes(1, 2).reshape(4, -1)
    for row in others:
        kinds[row] = _CODES[type(x := layers[row])]
        if x:
            sizes[:, row] = x.shape[0], x.rank, x.rank, x.shape[1]
    return Column(layers, kinds, sizes, (addresses * contiguous).reshape(2, -1))


class _InPlace(Ragged):
    """One side of some layers, whose sizes and addresses are known already."""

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
