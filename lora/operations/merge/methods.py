"""The merge methods. Each is a file whose `merge` makes one batch of factors from several."""

from collections.abc import Callable
from typing import NamedTuple

from . import procrustes, sum, ties, tsv
from .inputs import Inputs, Merged


class Method(NamedTuple):
    merge: Callable[[Inputs], Merged]
    linear: bool = False  # so it takes negative weights, and how layers are fused is all the same
    averages: bool = False  # weights count only relative to each other
    same_input_size: bool = False  # it stacks the layers of a batch
    takes_density: bool = False


METHODS = {
    "sum": Method(sum.merge, linear=True),
    "procrustes": Method(procrustes.merge, averages=True),
    "tsv": Method(tsv.merge),
    "ties": Method(ties.merge, same_input_size=True, takes_density=True),
}
