"""From a batch of results back to a layer for each, in the fewest calls for each tensor.

Making these objects takes longer than a GPU takes to fill them, and need not wait for it.
"""

from collections.abc import Iterable, Sequence
from dataclasses import fields
from itertools import pairwise, repeat
from operator import attrgetter

import torch
from torch import Tensor

from ...kernels.ragged import Ragged
from ..core.layers import Layer, LowRank
from .transfer import download


def unpack(sides: Iterable[Ragged], like: Sequence[Layer], device: torch.device) -> list[LowRank]:
    """The layers in two buffers, on this device.

    Each takes its convolution window and its DoRA magnitude from the layer that it stands for.
    """
    ups, downs = (_tensors(download(side, device)) for side in sides)
    kernels, magnitudes = (map(attrgetter(field), like) for field in ("kernel", "magnitude"))
    columns = ups, downs, repeat(1.0), kernels, magnitudes
    # Set a field at a time, they take under half the time that a frozen class's __init__ would.
    layers = list(map(object.__new__, repeat(LowRank, len(ups))))
    for field, values in zip(fields(LowRank), columns, strict=True):
        list(map(getattr(LowRank, field.name).__set__, layers, values))
    return layers


def _tensors(x: Ragged) -> list[Tensor]:
    """`x.tensors` of a batch in one buffer, with one split for each run that is one tall matrix."""
    (rows, columns), starts = x.stored_shape, x.starts
    apart = (columns[1:] != columns[:-1]) | (starts[1:] != (starts + rows * columns)[:-1])
    edges = (apart.nonzero()[0] + 1).tolist()
    if 4 * len(edges) >= len(x):
        return x.tensors
    tensors: list[Tensor] = []
    for first, stop in pairwise([0, *edges, len(x)]):
        heights, n = rows[first:stop].tolist(), int(columns[first])
        start = x.buffer.storage_offset() + int(starts[first])
        run = x.buffer.as_strided((sum(heights), n), (n, 1), start)
        # "Unsafe" spares the records that autograd needs of a view that is changed in place.
        tensors += run.unsafe_split_with_sizes(heights)
    return tensors
