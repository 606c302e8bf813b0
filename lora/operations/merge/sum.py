"""The weighted sum of the changes: task arithmetic (Ilharco et al., arXiv 2212.04089).

It is exact. The sum of products is the product of the inputs' factors put side by side.
"""

from ...spectral.forms import Factors
from .inputs import Crowd, Inputs, Merged, MergedCrowd


def merge(inputs: Inputs) -> Merged:
    parts = inputs.weighted()
    up = inputs.backend.side_by_side([part.up for part in parts], inputs.width)
    down = inputs.backend.side_by_side([part.down for part in parts], inputs.width)
    return Merged(Factors(inputs.backend, up, down, inputs.join_columns([p.scale for p in parts])))


def merge_crowd(crowd: Crowd) -> MergedCrowd:
    return MergedCrowd(crowd.plain_sum())
