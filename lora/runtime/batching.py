"""Grouping a table's layers into batches for the kernels, and turning results back into layers.

A large file can spend only a few microseconds of Python on each layer before that takes longer
than the kernels. So nothing here runs a torch operation for each layer.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch

from ...kernels.backend import Backend
from ...kernels.ragged import STORED_DTYPES, Ragged
from ..core.layers import Kronecker, Layer, LowRank
from ..core.limits import Ints
from .job import Job
from .table import KINDS, Table
from .transfer import download

Item = TypeVar("Item")

# The limit on a layer's rank, summed over all inputs. This rank takes a CPU many minutes.
MAX_WIDTH = 16384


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
        budget = 0 if Kronecker in kinds else job.budget  # Each LoKr layer is a batch of its own.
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
