"""From a batch of results back to a layer for each, in the fewest calls for each tensor.

Making these objects takes longer than a GPU takes to fill them, and need not wait for it.
"""

from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import Any, cast

import torch
from torch import Tensor

from ...kernels.ragged import Ragged
from ..core.layers import Layer, LowRank
from .transfer import download


def unpack(sides: Iterable[Ragged], like: Iterable[Layer], home: torch.device) -> Iterator[LowRank]:
    """The layers in two buffers, with the window and the DoRA magnitude of those they stand for."""
    ups, downs = (_tensors(download(side, home)) for side in sides)
    return cast(Iterator[LowRank], map(_Unfrozen, ups, downs, like))


class _Unfrozen:
    """Becomes a `LowRank`, in a fifth of the time that a frozen class takes to set its fields."""

    __slots__ = LowRank.__slots__

    def __init__(self: Any, up: Tensor, down: Tensor, like: Layer) -> None:
        self.up, self.down, self.scale = up, down, 1.0
        self.kernel, self.magnitude = like.kernel, like.magnitude
        self.__class__ = LowRank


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
