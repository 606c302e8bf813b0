"""The merge methods. Each is a file whose `merge` makes one batch of factors from several."""

from collections.abc import Callable
from typing import NamedTuple

from . import procrustes, sum, ties, tsv
from .inputs import Crowd, Inputs, Merged, MergedCrowd


class Method(NamedTuple):
    merge: Callable[[Inputs], Merged]
    merge_crowd: Callable[[Crowd], MergedCrowd]  # the same result, for one layer of many inputs
    linear: bool = False  # so it takes negative weights, and how layers are fused is all the same
    averages: bool = False  # each layer is a mean over the inputs that have it
    normalises: bool = False  # weights are divided by their sum, also for a layer that some lack
    same_input_size: bool = False  # it stacks the layers of a batch
    takes_density: bool = False
    calibrated: bool = False  # `fit.fitted` makes the layers that were seen, and `merge` the others


METHODS = {
    "sum": Method(sum.merge, sum.merge_crowd, linear=True),
    "procrustes": Method(procrustes.merge, procrustes.merge_crowd, averages=True),
    "tsv": Method(tsv.merge, tsv.merge_crowd),
    "ties": Method(ties.merge, ties.merge_crowd, same_input_size=True, takes_density=True),
    "mean": Method(sum.merge, sum.merge_crowd, linear=True, normalises=True),
    "fit": Method(sum.merge, sum.merge_crowd, calibrated=True),
}
