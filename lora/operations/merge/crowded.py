"""Merging the layers that have too many inputs for a batch, one layer at a time.

A batch puts a layer's inputs side by side, at a cost that is cubic in their summed rank. Here the
inputs of one layer are the batch, and the cost grows only in step with their number.
"""

from collections.abc import Sequence

import numpy as np

from ...core.layers import Layer, factors, map_factors
from ...runtime.batching import check_widths
from ...runtime.dtypes import all_finite
from ...runtime.job import Job
from ...runtime.table import Table
from .distances import Distances
from .inputs import Crowd
from .methods import Method

# Beyond this, a method that is not linear has too much work for each pair of inputs.
_MOST_INPUTS = 16


def merge_crowded(
    job: Job,
    table: Table,
    method: Method,
    weights: Sequence[float],
    density: float,
    distances: Distances,
) -> dict[str, Layer]:
    """The merged layer of each row that is crowded, by its name."""
    counts, widths = (table.ranks > 0).sum(0), table.ranks.sum(0)
    crowded = (counts > 1) & (widths > table.shapes.min(1))
    if not method.linear:
        crowded |= counts > _MOST_INPUTS
    check_widths(table, widths)
    merged: dict[str, Layer] = {}
    for row in np.flatnonzero(crowded).tolist():
        job.advance(0, len(table.names))  # a chance to cancel
        inputs = np.flatnonzero(table.ranks[:, row]).tolist()
        layers = [table.columns[i].layers[row] for i in inputs]
        try:
            result = method.merge_crowd(Crowd(job, layers, [weights[i] for i in inputs], density))
            finite = all_finite(factors(result.layer))
        except FloatingPointError:
            finite = False
        if not finite:
            raise table.not_finite(row)
        merged[table.names[row]] = map_factors(result.layer, lambda x: x.to(job.origin))
        distances.add([table.names[row]], inputs, result.inner, result.miss)
    return merged
