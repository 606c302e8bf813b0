"""Which layers go through the kernels together.

A large file has a few microseconds of Python for each layer before that outweighs the kernels, so
there is no torch operation per layer here.
"""

from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ...kernels.backend import Backend
from ...kernels.ragged import STORED_DTYPES
from ..core.layers import Kronecker
from ..core.limits import Ints
from .columns import KINDS
from .job import Job
from .table import Table

Item = TypeVar("Item")

# Of one layer of all inputs side by side. A matrix this wide takes a CPU many minutes.
MAX_WIDTH = 16384


class Batch(NamedTuple):
    """Rows of a table that the same inputs have, with layers of one kind and one padded rank."""

    table: Table
    rows: Ints
    names: list[str]
    inputs: tuple[int, ...]  # the table's columns that have these rows
    layers: list[list[Any]]  # for each of those inputs
    backend: Backend
    part_width: int  # wide enough for any one input's factors
    width: int  # in a merge, for all of them side by side
    plain: bool  # all are LowRank, in a dtype that the kernels read
    held_bytes: int  # what it costs to keep their spectral form until a second pass


def split(job: Job, costs: Iterable[tuple[Item, int]], budget: int) -> Iterator[list[Item]]:
    """The items in runs whose costs, in bytes, fit the budget.

    A run ends when another item like its last would not fit. So no item is asked for before the
    run ahead of it has been used, and an item may be made when it is asked for.
    """
    items, spent = [], 0
    for item, cost in costs:
        items.append(item)
        spent += cost
        if spent + cost > budget:
            job.largest_batch = max(job.largest_batch, spent)
            yield items
            items, spent = [], 0
    if items:
        job.largest_batch = max(job.largest_batch, spent)
        yield items


def batches(
    job: Job,
    table: Table,
    *,
    joined: bool = False,
    same_input_size: bool = False,
    cap: int | None = None,
) -> list[Batch]:
    """Every row of the table once.

    `joined` is for work that puts a row's layers side by side, `same_input_size` for work that
    stacks them, and `cap` for work whose results are no wider than that.
    """
    if not table.names:
        return []
    ranks, sides = table.ranks.sum(0), table.shapes.sum(1)
    numbers = sides * ranks
    # The factors as loaded, joined and widened to float32; then the result, and its rounded copy.
    working = 12 * numbers + 8 * sides * np.minimum(ranks, min(cap or MAX_WIDTH, MAX_WIDTH))
    found = []
    for group, width, part_width in _groups(job, table, joined, same_input_size):
        kinds = [KINDS[column.kinds[group[0]]] for column in table.columns]
        inputs = tuple(i for i, kind in enumerate(kinds) if kind is not type(None))
        plain = all(kinds[i] in STORED_DTYPES for i in inputs)
        copied = job.device != job.origin or not plain or len(inputs) > 1
        costs = working[group] + 64 * max(width**2, len(inputs) * part_width**2)  # the cores
        budget = 0 if Kronecker in kinds else job.budget  # a LoKr has a road of its own
        # A group that fits is one item, which spares a step of Python for each layer.
        pieces = group.reshape(1 if costs.sum() <= budget else len(group), -1)
        piece_costs = costs.reshape(len(pieces), -1).sum(1).tolist()
        for rows in map(np.concatenate, split(job, zip(pieces, piece_costs, strict=True), budget)):
            run = rows.tolist()
            names = [table.names[row] for row in run]
            layers = [[table.columns[i].layers[row] for row in run] for i in inputs]
            held = 4 * int(numbers[rows].sum()) * copied + 8 * width**2 * len(run)
            backend = job.backend(width)
            found.append(
                Batch(table, rows, names, inputs, layers, backend, part_width, width, plain, held)
            )
    return found


def check_widths(table: Table, widths: Ints) -> None:
    for row in (widths > MAX_WIDTH).nonzero()[0].tolist():
        raise table.error(f"its rank of {widths[row]} is past the limit of {MAX_WIDTH}", row)


def _groups(
    job: Job, table: Table, joined: bool, same_input_size: bool
) -> list[tuple[Ints, int, int]]:
    """Rows that could be one batch, were there memory for it, with their two padded widths.

    A row's group follows from that row alone, so its result depends on no other row.
    """
    widest = table.ranks.max(0)
    widths = table.ranks.sum(0) if joined else widest
    check_widths(table, widths)
    padded = _padded(job, widths, widest)
    outputs, inputs = table.shapes.T
    keys = np.array([*padded, inputs * same_input_size, *(x.kinds for x in table.columns)])
    order = np.lexsort((widths, outputs, inputs, *keys))  # results of one size unpack together
    keys = keys.take(order, 1)
    edges = (keys[:, 1:] != keys[:, :-1]).any(0).nonzero()[0] + 1
    groups = [order[start:stop] for start, stop in pairwise([0, *edges, len(order)])]
    groups.sort(key=lambda rows: rows.min())
    return [(rows, int(padded[0, rows[0]]), int(padded[1, rows[0]])) for rows in groups]


def _padded(job: Job, widths: Ints, part_widths: Ints) -> Ints:
    """(2, rows): both widths as the back end for the first pads them, asking once for each pair."""
    keys = widths * (MAX_WIDTH + 1) + part_widths
    distinct = sorted(set(keys.tolist()))
    pairs = [divmod(key, MAX_WIDTH + 1) for key in distinct]
    padded = [list(map(job.backend(pair[0]).bucket, pair)) for pair in pairs]
    return np.array(padded).T.take(np.array(distinct).searchsorted(keys), 1)
