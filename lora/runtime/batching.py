"""The layers of some LoRAs as a table, and which of them go through the kernels together.

A large file has a few microseconds of Python for each layer before that outweighs the kernels, so
the bookkeeping here is comprehensions and numpy, with no torch operation per layer.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from ...kernels.backend import Backend
from ...kernels.ragged import STORED_DTYPES
from ..core.errors import LoraError
from ..core.layers import Kronecker, Layer, factors
from ..core.limits import Ints
from ..core.value import Lora
from ..families.kinship import check_shapes
from .backends import Backends
from .packing import KINDS, Column

# Of one layer of all inputs side by side. A matrix this wide takes a CPU many minutes.
MAX_WIDTH = 16384


class Group(NamedTuple):
    """Rows that could be one batch, were there memory for it."""

    rows: Ints
    width: int
    part_width: int


@dataclass(frozen=True)
class Batch:
    """Layers that go through the kernels together."""

    rows: Ints  # their places in the table
    names: list[str]
    inputs: tuple[int, ...]  # the inputs that have them
    layers: list[list[Any]]  # for each of those inputs
    backend: Backend
    part_width: int  # wide enough for any one input's factors
    width: int  # in a merge, for all of them side by side
    plain: bool  # all are LowRank, in a dtype that the kernels read
    working_bytes: int
    held_bytes: int  # to keep their spectral form until a second pass


class Table:
    """A row for each layer's name, and a column for each LoRA."""

    def __init__(self, loras: Sequence[Lora]) -> None:
        self.loras, by_name = loras, [lora.layers for lora in loras]
        # Each name, with its layer in the first input that has it.
        self.layers: dict[str, Layer] = {}
        for layers in (*by_name, *by_name[-2::-1]):
            self.layers.update(layers)
        self.names = list(self.layers)
        self.columns = [Column(list(map(layers.get, self.names))) for layers in by_name]
        sizes = np.array([column.sizes for column in self.columns])
        shapes, largest = sizes[:, ::3], sizes[:, ::3].max(0)
        self.ranks: Ints = sizes[:, 1]  # (inputs, rows); 0 where an input lacks the layer
        self.shapes: Ints = largest.T  # (rows, 2)

        if ((shapes != largest) & (shapes > 0)).any():
            check_shapes(loras)
        for i, row in zip(*(sizes[:, 1] != sizes[:, 2]).nonzero(), strict=True):
            cause = f"its factors have the ranks {sizes[i, 1, row]} and {sizes[i, 2, row]}"
            raise LoraError(cause, file=loras[i].name, layer=self.names[row])

    def groups(self, backends: Backends, joined: bool, same_input_size: bool) -> list[Group]:
        """Every row once. What a row is grouped by follows from that row alone, so that its
        result does not depend on the others, nor on the budget."""
        if not self.names:
            return []
        widest = self.ranks.max(0)
        widths = self.ranks.sum(0) if joined else widest
        for row in (widths > MAX_WIDTH).nonzero()[0]:
            raise self._error(f"its rank of {widths[row]} is past the limit of {MAX_WIDTH}", row)
        buckets = _buckets(backends, widths, widest)
        outputs, inputs = self.shapes.T
        keys = np.array([*buckets, inputs * same_input_size, *(x.kinds for x in self.columns)])
        order = np.lexsort((widths, outputs, inputs, *keys))  # results of one size unpack together
        keys = keys.take(order, 1)
        edges = (keys[:, 1:] != keys[:, :-1]).any(0).nonzero()[0] + 1
        groups = [order[start:stop] for start, stop in pairwise([0, *edges, len(order)])]
        groups.sort(key=lambda rows: rows.min())
        return [Group(rows, *buckets[:, rows[0]].tolist()) for rows in groups]

    def not_finite(self, row: int) -> LoraError:
        """Why a row's singular values are not finite."""
        for lora, column in zip(self.loras, self.columns, strict=True):
            layer = column.layers[row]
            if layer and not all(t.float().isfinite().all() for t in factors(layer)):
                return LoraError("it holds NaN or infinity", file=lora.name, layer=self.names[row])
        return self._error("its change is too large for float32", row)

    def batches_of(
        self, group: Group, backend: Backend, budget: int, moved: bool, cap: int | None
    ) -> Iterator[Batch]:
        """The group in pieces that fit the budget, if no result is wider than `cap`."""
        rows, width, part_width = group
        kinds = [KINDS[column.kinds[rows[0]]] for column in self.columns]
        inputs = tuple(i for i, kind in enumerate(kinds) if kind is not type(None))
        plain = all(kinds[i] in STORED_DTYPES for i in inputs)
        sides, ranks = self.shapes.sum(1)[rows], self.ranks.sum(0)[rows]
        numbers, kept = sides * ranks, sides * np.minimum(ranks, min(cap or MAX_WIDTH, MAX_WIDTH))
        cores = max(width**2, len(inputs) * part_width**2)
        # The factors as loaded, joined and graded; the result and its rounding; the cores.
        ends = (12 * numbers + 8 * kept + 64 * cores).cumsum()
        copied = moved or not plain or len(inputs) > 1
        start = 0
        while start < len(rows):
            before = int(ends[start - 1]) if start else 0
            fit = int(ends.searchsorted(before + budget, "right"))
            stop = start + 1 if Kronecker in kinds else max(start + 1, fit)
            chunk = rows[start:stop].tolist()
            yield Batch(
                rows[start:stop],
                [self.names[row] for row in chunk],
                inputs,
                [[self.columns[i].layers[row] for row in chunk] for i in inputs],
                backend,
                part_width,
                width,
                plain,
                working_bytes=int(ends[stop - 1]) - before,
                held_bytes=4 * int(numbers[start:stop].sum()) * copied + 8 * width**2 * len(chunk),
            )
            start = stop

    def _error(self, cause: str, row: int) -> LoraError:
        return LoraError(cause, file=", ".join(x.name for x in self.loras), layer=self.names[row])


def _buckets(backends: Backends, widths: Ints, part_widths: Ints) -> Ints:
    """(2, rows): both, padded as the back end for the first wants them."""
    keys = widths * (MAX_WIDTH + 1) + part_widths
    distinct = sorted(set(keys.tolist()))
    pairs = [divmod(key, MAX_WIDTH + 1) for key in distinct]
    padded = [list(map(backends(pair[0]).bucket, pair)) for pair in pairs]
    return np.array(padded).T.take(np.array(distinct).searchsorted(keys), 1)
