"""The operations of `Backend` on Triton: one launch for all the matrices of a batch."""

from collections.abc import Sequence
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from ..ragged import Ragged, small
from . import ragged_kernels as kernels
from . import svd as decompositions
from .card import card_of
from .launch import Launch, ceil_div, power_of_two
from .matmul import matmul as matmul  # one of the operations

# Few widths, so that a file of many ranks compiles and launches few kernels.
_BUCKETS = (16, 32, 64, 96, 128, 192, 256, 384, 512)
_ROWS = 64
_tables: WeakKeyDictionary[Ragged, Tensor] = WeakKeyDictionary()


def bucket(width: int) -> int:
    return next((size for size in _BUCKETS if size >= width), width)


def arguments(x: Ragged) -> tuple[Tensor, Tensor]:
    """The batch as a kernel takes it: its table and its `kind`."""
    if x not in _tables:
        _tables[x] = small(np.stack([x.addresses, x.heights, x.widths], 1), x.device)
    return _tables[x], _tables[x].view(x.dtype)


def alignment(*batches: Ragged) -> int:
    odd = any((x.addresses % 16).any() or (x.stored_shape[1] % 8).any() for x in batches)
    return 1 if odd else 8


def _parts(x: Ragged) -> int:
    """How many programs share a matrix, so that each has a few tiles of the average one."""
    return max(1, int(x.heights.mean()) // (8 * _ROWS))


def cross(x: Ragged, y: Ragged) -> Tensor:
    out = torch.empty(len(x), x.width, y.width, dtype=torch.float32, device=x.device)
    rows, columns = power_of_two(x.width, 16, 64), power_of_two(y.width, 16, 64)
    Launch(
        kernels.cross_kernel,
        len(x) * ceil_div(x.width, rows) * ceil_div(y.width, columns),
        m=x.width,
        n=y.width,
        X_TRANSPOSED=x.transposed,
        Y_TRANSPOSED=y.transposed,
        ALIGN=alignment(x, y),
        ROWS=rows,
        COLUMNS=columns,
        DEPTH=32,
        PRECISION=card_of(x.device).precision(torch.float32),
        num_warps=max(rows, columns) // 16,
    )(*arguments(x), *arguments(y), out)
    return out


def multiply(x: Ragged, maps: Tensor, out: Ragged) -> None:
    if maps.shape[2] % 4:
        maps = torch.nn.functional.pad(maps, (0, -maps.shape[2] % 4))
    Launch(
        kernels.multiply_kernel,
        len(x) * _parts(x),
        depth=maps.shape[1],
        n=maps.shape[2],
        parts=_parts(x),
        TRANSPOSED=x.transposed,
        ALIGN=alignment(x),
        OUT_ALIGN=alignment(out),
        ROWS=_ROWS,
        COLUMNS=32,
        DEPTH=min(32, bucket(x.width)),
        PRECISION=card_of(x.device).precision(torch.float32),
        num_stages=3,
    )(*arguments(x), *arguments(out), maps.contiguous())


def join(parts: Sequence[Ragged], out: Ragged) -> None:
    columns = np.zeros_like(out.widths)
    sharing, align = _parts(out), alignment(*parts, out)
    for part in parts:
        Launch(
            kernels.place_kernel,
            len(out) * sharing,
            parts=sharing,
            TRANSPOSED=out.transposed,
            ALIGN=align,
            ROWS=_ROWS,
            COLUMNS=32,
        )(*arguments(part), *arguments(out), small(columns, out.device))
        columns = columns + part.widths


def svd(a: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return decompositions.svd(a.contiguous(), same_in_any_batch=True)


def svdvals(a: Tensor) -> Tensor:
    return decompositions.svd(a.contiguous(), wanted="values", same_in_any_batch=True)[1]
