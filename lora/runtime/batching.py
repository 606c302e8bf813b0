"""The layers of some LoRAs as a table, and that table split into batches for the kernels.

A `Table` has a row for each layer's name, and a column for each LoRA. A `Batch` is some of its rows
that one call of a kernel can process together. `unpack` turns a batch's results back into layers.

On a GPU, a few microseconds of Python for each layer take longer than the kernels do. So each
tensor is asked for its size and its address only once, and all bookkeeping uses NumPy arrays.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import chain, pairwise, repeat
from operator import attrgetter
from typing import Any, NamedTuple, TypeVar, get_args

import numpy as np
import torch
from torch import Tensor

from ...kernels.backend import Backend
from ...kernels.ragged import STORED_DTYPES, Ragged
from ..core.errors import LoraError
from ..core.layers import Kronecker, Layer, LowRank, factors
from ..core.limits import Ints
from ..core.value import Lora
from ..families.matching import check_shapes
from .devices import CPU, Workload
from .job import Job
from .transfer import download

Item = TypeVar("Item")

# The limit on a layer's rank, summed over all inputs. This rank takes a CPU many minutes.
MAX_WIDTH = 16384

# Past this rank, the whole SVD of one LoHa or dense layer takes a CPU more than a second.
WIDE = 1024

# Only layers of one kind share a batch. The kind of a LowRank layer is the dtype of its factors, if
# the kernels can read that. Otherwise the kind is the layer's class. NoneType is a missing layer.
KINDS = (*STORED_DTYPES, *get_args(Layer), type(None))
_CODES = {kind: code for code, kind in enumerate(KINDS)}
_NO_FACTORS = LowRank(torch.empty(0, 0), torch.empty(0, 0))  # It stands in for all other kinds.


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


class Batch(NamedTuple):
    """Rows of a table that the same inputs have, with layers of one kind and one padded rank."""

    table: Table
    rows: Ints
    names: list[str]
    inputs: tuple[int, ...]  # the table's columns that have these rows
    layers: list[list[Any]]  # for each of those inputs, its layers in these rows
    backend: Backend
    part_width: int  # the padded rank of one input
    width: int  # the padded rank of the result; in a merge, of all inputs side by side
    plain: bool  # whether all layers are LowRank, in a dtype that the kernels can read
    held_bytes: int  # the memory that their spectral form takes while it waits for a second pass


def batches(
    job: Job,
    table: Table,
    *,
    joined: bool = False,
    same_input_size: bool = False,
    cap: int | None = None,
) -> list[Batch]:
    """Batches that fit the job's memory budget, and together hold every row of the table once.

    Args:
        job: Gives the back ends and the budget.
        table: The layers.
        joined: The work puts the inputs' factors side by side, so their ranks add up.
        same_input_size: The work stacks a batch's layers, so they need the same input size.
        cap: No result has a higher rank than this, which saves memory.
    """
    if not table.names:
        return []
    ranks, sides = table.ranks.sum(0), table.shapes.sum(1)
    values = sides * ranks
    # The factors are loaded, joined and widened to float32. The result also has a rounded copy.
    factor_bytes = 12 * values + 8 * sides * np.minimum(ranks, min(cap or MAX_WIDTH, MAX_WIDTH))
    result = []
    for group, width, part_width in _groups(job, table, joined, same_input_size):
        kinds = [KINDS[column.kinds[group[0]]] for column in table.columns]
        inputs = tuple(i for i, kind in enumerate(kinds) if kind is not type(None))
        plain = all(kinds[i] in STORED_DTYPES for i in inputs)
        copied = job.device != job.origin or not plain or len(inputs) > 1
        costs = factor_bytes[group] + 64 * max(width**2, len(inputs) * part_width**2)
        # These layers are decomposed one at a time, so each is a batch of its own.
        alone = Kronecker in kinds or (width > WIDE and not plain and len(inputs) == 1)
        budget = 0 if alone else job.budget
        parts = [group]
        if costs.sum() > budget:
            parts = [*map(np.array, split(zip(group, costs.tolist(), strict=True), budget))]
        for rows in parts:
            names = [table.names[row] for row in rows.tolist()]
            layers = [[table.columns[i].layers[row] for row in rows.tolist()] for i in inputs]
            held = 4 * int(values[rows].sum()) * copied + 8 * width**2 * len(rows)
            backend = job.backend(width)
            result.append(
                Batch(table, rows, names, inputs, layers, backend, part_width, width, plain, held)
            )
    return result


def split(costs: Iterable[tuple[Item, int]], budget: int) -> Iterator[list[Item]]:
    """The items in groups whose costs, in bytes, fit the budget.

    A group ends when one more item like its last would not fit. So the next item is requested only
    after the group has been used, and `costs` may be a generator that makes each item on request.
    """
    items, spent = [], 0
    for item, cost in costs:
        items.append(item)
        spent += cost
        if spent + cost > budget:
            yield items
            items, spent = [], 0
    if items:
        yield items


def unpack(sides: Iterable[Ragged], like: Sequence[Layer], device: torch.device) -> list[LowRank]:
    """A layer on this device for each matrix in the two `sides`, which are `up` and `down`.

    Each takes its convolution window and its DoRA magnitude from the layer in `like`.
    """
    ups, downs = (download(side, device).tensors for side in sides)
    rows = zip(ups, downs, like, strict=True)
    return [LowRank(up, down, 1.0, old.kernel, old.magnitude) for up, down, old in rows]


def check_widths(table: Table, widths: Ints) -> None:
    for row in (widths > MAX_WIDTH).nonzero()[0].tolist():
        raise table.error(f"its rank of {widths[row]} is past the limit of {MAX_WIDTH}", row)


def _groups(
    job: Job, table: Table, joined: bool, same_input_size: bool
) -> list[tuple[Ints, int, int]]:
    """The rows that could share a batch if memory allowed, with `width` and `part_width`.

    A row's group follows from that row alone, so its result does not depend on other rows.
    """
    part_widths = table.ranks.max(0)
    widths = table.ranks.sum(0) if joined else part_widths
    check_widths(table, widths)
    padded = _padded(job, widths, part_widths)
    outputs, inputs = table.shapes.T
    keys = np.array([*padded, inputs * same_input_size, *(x.kinds for x in table.columns)])
    # Within a group, layers of one shape become neighbours, which makes unpacking faster.
    order = np.lexsort((widths, outputs, inputs, *keys))
    keys = keys.take(order, 1)
    edges = (keys[:, 1:] != keys[:, :-1]).any(0).nonzero()[0] + 1
    groups = [order[start:stop] for start, stop in pairwise([0, *edges, len(order)])]
    groups.sort(key=lambda rows: rows.min())
    return [(rows, int(padded[0, rows[0]]), int(padded[1, rows[0]])) for rows in groups]


def _padded(job: Job, widths: Ints, part_widths: Ints) -> Ints:
    """Both widths as the back end pads them, as (2, rows). It is asked once for each pair."""
    keys = widths * (MAX_WIDTH + 1) + part_widths
    distinct = sorted(set(keys.tolist()))
    pairs = [divmod(key, MAX_WIDTH + 1) for key in distinct]
    padded = [list(map(job.backend(pair[0]).bucket, pair)) for pair in pairs]
    return np.array(padded).T.take(np.array(distinct).searchsorted(keys), 1)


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
