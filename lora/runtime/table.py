"""The layers of some LoRAs as a table: a row for each layer's name, and a column for each LoRA.

When the algebra runs on a GPU, most of a job's time is Python asking tensors for their sizes and
addresses. So each tensor is asked once, here, and all later bookkeeping works on NumPy arrays.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import chain, repeat
from operator import attrgetter
from typing import Any, NamedTuple, get_args

import numpy as np
import torch
from torch import Tensor

from ...kernels.ragged import STORED_DTYPES, Ragged
from ..core.errors import LoraError
from ..core.layers import Layer, LowRank, factors
from ..core.limits import Ints
from ..core.value import Lora
from ..families.matching import check_shapes
from .devices import CPU, Workload

# Only layers of one kind share a batch. The kind of a LowRank layer is the dtype of its factors, if
# the kernels can read that. Otherwise the kind is the layer's class. NoneType is a missing layer.
KINDS = (*STORED_DTYPES, *get_args(Layer), type(None))
_CODES = {kind: code for code, kind in enumerate(KINDS)}
_NO_FACTORS = LowRank(torch.empty(0, 0), torch.empty(0, 0))


class Column(NamedTuple):
    """One input's layer for each row of the table. A missing layer is None, with sizes of 0."""

    layers: list[Any]
    kinds: Ints  # indices into `KINDS`
    sizes: Ints  # (4, rows): out, the rank of up, the rank of down, in
    addresses: Ints  # (2, rows): of up and of down; 0 for a tensor that is not contiguous

    def sides(self, rows: Ints, layers: list[LowRank], width: int) -> tuple[Ragged, Ragged]:
        """The `up` and `down` factors of these rows, whose kind is one of `STORED_DTYPES`."""
        outputs, ranks, _, inputs = self.sizes.take(rows, 1)
        addresses = self.addresses.take(rows, 1)
        if not addresses.all():
            up = Ragged([x.up for x in layers], width=width)
            return up, Ragged([x.down for x in layers], width=width, transposed=True)
        return (
            _KnownFactors(layers, addresses[0], outputs, ranks, width, transposed=False),
            _KnownFactors(layers, addresses[1], inputs, ranks, width, transposed=True),
        )


class Table(NamedTuple):
    loras: Sequence[Lora]  # the inputs; `replacing` adds a column that belongs to none of them
    layers: dict[str, Layer]  # each name, with its layer in the first input that has it
    names: list[str]
    columns: list[Column]
    ranks: Ints  # (inputs, rows); 0 where an input lacks the layer
    shapes: Ints  # (rows, 2): out and in

    @property
    def workload(self) -> Workload:
        """A layer costs a fixed overhead, two Gram matrices, and the SVD of a square core."""
        first = next(iter(self.layers.values()), None)
        widths = self.ranks.sum(0).astype(float)
        seconds = 2e-4 + 1e-10 * widths**2 * (self.shapes.sum(1) + 20 * widths)
        return Workload(next(factors(first)).device if first else CPU, float(seconds.sum()))

    def row(self, row: int) -> dict[int, Any]:
        """The layers in this row, by the index of their column."""
        return {i: self.columns[i].layers[row] for i in self.ranks[:, row].nonzero()[0].tolist()}

    def shared_rows(self) -> list[int]:
        """The rows that more than one input has."""
        return np.flatnonzero((self.ranks > 0).sum(0) > 1).tolist()

    def replacing(self, layers: Mapping[str, Layer]) -> "Table":
        """A table in which each row named here has only its new layer, in a new last column."""
        rows = (zip(self.names, column.layers, strict=True) for column in self.columns)
        columns = [{name: x for name, x in row if x and name not in layers} for row in rows]
        loras = [replace(self.loras[0], layers=column) for column in (*columns, layers)]
        return tabulate(loras, self.names)._replace(loras=self.loras)

    def error(self, cause: str, row: int) -> LoraError:
        return LoraError(cause, file=", ".join(x.name for x in self.loras), layer=self.names[row])

    def not_finite(self, row: int) -> LoraError:
        """The error that says why a row's singular values are not finite."""
        for lora, column in zip(self.loras, self.columns, strict=False):
            layer = column.layers[row]
            if layer and not all(t.float().isfinite().all() for t in factors(layer)):
                return LoraError("it holds NaN or infinity", file=lora.name, layer=self.names[row])
        return self.error("its change is too large for float32", row)


def tabulate(loras: Sequence[Lora], order: Iterable[str] = ()) -> Table:
    """The rows come in `order`, and then as the inputs have them. Sizes must agree."""
    layers: dict[str, Layer] = dict.fromkeys(order)  # type: ignore[assignment]
    # The forward pass fixes the order of the names. The backward pass lets the first input win.
    for lora in (*loras, *loras[-2::-1]):
        layers.update(lora.layers)
    names = list(layers)
    columns = [_read_column(list(map(lora.layers.get, names))) for lora in loras]
    sizes = np.array([column.sizes for column in columns])
    shapes, up_ranks, down_ranks = sizes[:, ::3], sizes[:, 1], sizes[:, 2]
    largest = shapes.max(0)
    if ((shapes != largest) & (shapes > 0)).any():
        check_shapes(loras)
    for i, row in zip(*(up_ranks != down_ranks).nonzero(), strict=True):
        cause = f"its factors have the ranks {up_ranks[i, row]} and {down_ranks[i, row]}"
        raise LoraError(cause, file=loras[i].name, layer=names[row])
    return Table(loras, layers, names, columns, up_ranks, largest.T)


def _read_column(layers: list[Any]) -> Column:
    """Uses `map` for every pass over the tensors, which is twice as fast as a Python loop."""
    others = [row for row, x in enumerate(layers) if type(x) is not LowRank]
    pairs = [x if type(x) is LowRank else _NO_FACTORS for x in layers] if others else layers
    tensors = [x.up for x in pairs] + [x.down for x in pairs]
    shapes = np.fromiter(chain.from_iterable(map(attrgetter("shape"), tensors)), np.int64)
    addresses = np.fromiter(map(Tensor.data_ptr, tensors), np.int64, len(tensors))
    contiguous = np.frombuffer(bytes(map(Tensor.is_contiguous, tensors)), bool)
    codes = map(_CODES.get, map(attrgetter("dtype"), tensors), repeat(_CODES[LowRank]))
    up_codes, down_codes = np.frombuffer(bytes(codes), np.uint8).reshape(2, -1)

    kinds = np.where(up_codes == down_codes, up_codes, _CODES[LowRank])
    sizes = shapes.reshape(2, len(layers), 2).swapaxes(1, 2).reshape(4, -1)
    for row in others:
        kinds[row] = _CODES[type(layer := layers[row])]
        if layer:
            sizes[:, row] = layer.shape[0], layer.rank, layer.rank, layer.shape[1]
    return Column(layers, kinds, sizes, (addresses * contiguous).reshape(2, -1))


class _KnownFactors(Ragged):
    """The `up` or the `down` factors of some layers, whose sizes and addresses are known."""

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
    def tensors(self) -> list[Tensor]:  # type: ignore[override]
        return [x.down if self.transposed else x.up for x in self._layers]
