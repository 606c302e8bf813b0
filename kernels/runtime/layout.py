"""How a batch of matrices lies in memory, in the terms of `tiles.member`."""

from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from .tiles import Storage

_MOST_STRIDE = 1 << 21  # offsets within a tile are 32 bits wide


class Layout(NamedTuple):
    """The fields are named as the arguments of the kernels that take them."""

    batch_stride: int
    stride: int
    STORAGE: Storage


@lru_cache(maxsize=1024)
def _layout(shape: torch.Size, strides: tuple[int, ...]) -> Layout | None:
    (batch, m, n), (batch_stride, row_stride, column_stride) = shape, strides
    transposed = column_stride != 1 and n > 1
    if transposed and row_stride != 1 and m > 1:
        return None
    stride = column_stride if transposed else row_stride if m > 1 else n
    if stride >= _MOST_STRIDE and stride != n:
        return None
    batch_stride *= batch > 1
    lengths = (batch_stride, stride, n, m if transposed else n)
    return Layout(
        batch_stride, stride, Storage(transposed, 1 if any(x % 4 for x in lengths) else 4)
    )


def followable(a: Tensor) -> tuple[Tensor, Layout]:
    """The batch with its layout; a copy of it unless its matrices are row- or column-major."""
    layout = _layout(a.shape, a.stride())
    return followable(a.contiguous()) if layout is None else (a, layout)
