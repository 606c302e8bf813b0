"""The table of merge methods, and the `LayerSource` of merged layers that a method gives."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from ...core.layers import Layer, LowRank, factors, map_factors
from ...runtime.batching import Batch, Table, check_widths
from ...runtime.dtypes import all_finite
from ...runtime.job import Job
from ...spectral.forms import Factors
from ...spectral.source import LayerSource
from . import fit, mean, procrustes, ties, tsv
from .inputs import BatchInputs, LayerInputs

# With more inputs than this, a method that is not linear has too much work for all their pairs.
MOST_INPUTS_IN_A_BATCH = 16


class Method(NamedTuple):
    merge_batch: Callable[[BatchInputs], Factors]
    # The same merge for a single layer. At a very high summed rank, it is up to 50 times as fast.
    merge_layer: Callable[[LayerInputs], LowRank]
    linear: bool = False  # It takes negative weights, and it does not matter how layers are fused.
    averages: bool = False  # Each layer is a mean over the inputs that have it.
    normalises: bool = False  # Weights are divided by their sum, also for a layer that some lack.
    same_input_size: bool = False  # It stacks the layers of a batch.
    takes_density: bool = False
    calibrated: bool = False  # `fit.py` makes the layers that calibration saw; the rest are added.


def _sum_batch(inputs: BatchInputs) -> Factors:
    """The weighted sum: task arithmetic (Ilharco et al., arXiv 2212.04089).

    It is exact, because a sum of products is the product of the factors side by side.
    """
    parts = inputs.weighted()
    up = inputs.backend.side_by_side([part.up for part in parts], inputs.width)
    down = inputs.backend.side_by_side([part.down for part in parts], inputs.width)
    return Factors(inputs.backend, up, down, inputs.join_values([part.scale for part in parts]))


METHODS = {
    "sum": Method(_sum_batch, LayerInputs.weighted_sum, linear=True),
    "procrustes": Method(procrustes.merge_batch, procrustes.merge_layer, averages=True),
    "tsv": Method(tsv.merge_batch, tsv.merge_layer),
    "ties": Method(ties.merge_batch, ties.merge_layer, same_input_size=True, takes_density=True),
    "mean": Method(_sum_batch, LayerInputs.weighted_sum, linear=True, normalises=True),
    "fit": Method(_sum_batch, LayerInputs.weighted_sum, calibrated=True),
}


def merged_source(
    job: Job,
    table: Table,
    weights: Sequence[float],
    method: Method,
    density: float,
    keep_kinds: bool,
) -> tuple[LayerSource, procrustes.Distances]:
    """The merged layers, and the distances that are filled in while those are made.

    Most layers are merged later, batch by batch, when the truncation asks for them. The others are
    merged here. With `keep_kinds`, a mean of LoKr or LoHa layers is a layer of that kind too.
    """
    distances = procrustes.Distances.empty(len(weights))

    def merge_batch(batch: Batch, parts: list[Factors]) -> Factors:
        own_weights = [weights[i] for i in batch.inputs]
        record = partial(distances.add, batch.names, batch.inputs)
        inputs = BatchInputs(batch.backend, parts, own_weights, batch.width, density, record)
        return method.merge_batch(inputs)

    def merge_layer(table: Table, row: int) -> Layer:
        job.advance(0, len(table.names))  # This gives the user a chance to cancel.
        layers = table.row(row)
        record = partial(distances.add, [table.names[row]], list(layers))
        inputs = LayerInputs(job, [*layers.values()], [weights[i] for i in layers], density, record)
        try:
            merged = method.merge_layer(inputs)
        except FloatingPointError:
            raise table.not_finite(row) from None
        if not all_finite(factors(merged)):
            raise table.not_finite(row)
        return map_factors(merged, lambda x: x.to(job.origin))

    # A layer that only one input has is just scaled. In a mean over one input, it stays as it is.
    weights_alone = [1.0] * len(weights) if method.averages else weights
    source = LayerSource(table, weights_alone, merge_batch, method.same_input_size, method.linear)
    if method.calibrated:
        source = source.replacing(fit.fitted(job, table, weights))
    if keep_kinds:
        source = mean.in_own_kinds(job, source, weights)
    singly = {table.names[i]: merge_layer(source.table, i) for i in _too_wide(source.table, method)}
    return source.replacing(singly), distances


def _too_wide(table: Table, method: Method) -> list[int]:
    """The rows to merge singly: those with more components than rows or columns, or many inputs."""
    counts, summed_ranks = (table.ranks > 0).sum(0), table.ranks.sum(0)
    check_widths(table, summed_ranks)
    wide = (counts > 1) & (summed_ranks > table.shapes.min(1))
    many = (counts > MOST_INPUTS_IN_A_BATCH) & (not method.linear)
    return np.flatnonzero(wide | many).tolist()
