"""From a batch of results back to a tensor for each layer.

Making those views takes longer than a GPU takes to fill them, so it waits until they are read.
"""

from collections.abc import Callable, ItemsView, Iterator, KeysView, Mapping, Sequence, ValuesView
from itertools import pairwise, repeat
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..kernels.ragged import Ragged
from .layers import Layer, LowRank
from .transfer import download


class Results:
    """Layers in two buffers, with the window and the DoRA magnitude of those they stand for."""

    def __init__(
        self, sides: tuple[Ragged, Ragged], like: Sequence[Layer], home: torch.device
    ) -> None:
        self._sides = [download(side, home) for side in sides]
        self._kernels, self._magnitudes = [x.kernel for x in like], [x.magnitude for x in like]

    def __iter__(self) -> Iterator[LowRank]:
        ups, downs = map(unpacked, self._sides)
        return map(LowRank, ups, downs, repeat(1.0), self._kernels, self._magnitudes)


class LayersOnDemand(Mapping[str, Layer]):
    """The layers that `make` gives, which is called when the first of them is asked for."""

    def __init__(self, make: Callable[[], dict[str, Layer]]) -> None:
        self._state: Callable[[], dict[str, Layer]] | dict[str, Layer] = make

    def _made(self) -> dict[str, Layer]:
        if not isinstance(state := self._state, dict):
            self._state = state = state()
        return state

    def __getitem__(self, name: str) -> Layer:
        return self._made()[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._made())

    def __len__(self) -> int:
        return len(self._made())

    # The dict's own views are many times faster than those of a Mapping.
    def keys(self) -> KeysView[str]:
        return self._made().keys()

    def values(self) -> ValuesView[Layer]:
        return self._made().values()

    def items(self) -> ItemsView[str, Layer]:
        return self._made().items()

    def __repr__(self) -> str:
        return repr(self._made())

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy is a plain dict, which holds no address of the original's buffers."""
        return dict, (self._made(),)


def unpacked(x: Ragged) -> list[Tensor]:
    """`x.tensors` of a batch that lies in one buffer, with one call for each run of one shape."""
    rows, columns = x.stored_shape
    edges = np.flatnonzero((rows[1:] != rows[:-1]) | (columns[1:] != columns[:-1])) + 1
    if 4 * len(edges) >= len(x):
        return x.tensors
    tensors: list[Tensor] = []
    offset = x.buffer.storage_offset()
    for first, stop in pairwise([0, *edges.tolist(), len(x)]):
        m, n, start = int(rows[first]), int(columns[first]), int(x.starts[first])
        step = int(x.starts[min(first + 1, stop - 1)]) - start
        tensors += x.buffer.as_strided((stop - first, m, n), (step, n, 1), offset + start).unbind()
    return tensors
