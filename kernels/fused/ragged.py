"""The operations of `Backend` on Triton: one launch for all the matrices of a batch."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ..ragged import Ragged, small
from . import ragged_kernels as kernels
from . import svd as decompositions
from .card import card_of
from .launch import Launch, ceil_div, power_of_two
from .listing import alignment, listing
from .matmul import matmul as matmul  # one of the operations

# Few widths, so that a file of many ranks compiles and launches few kernels.
_BUCKETS = (16, 32, 64, 96, 128, 192, 256, 384, 512)
_ROWS = 64


def bucket(width: int) -> int:
    return next((size for size in _BUCKETS if size >= width), width)


def _sharing(x: Ragged) -> int:
    """How many programs share a matrix, so that each has a few tiles of the average one."""
    return max(1, int(x.heights.sum()) // (4 * _ROWS * len(x)))


def cross(x: Ragged, y: Ragged) -> Tensor:
    out = torch.empty(len(x), x.width, y.width, dtype=torch.float32, device=x.device)
    rows, columns = power_of_two(x.width, 16, 64), power_of_two(y.width, 16, 64)
    left, right = listing(x), listing(y)
    if left.parts > 1 or right.parts > 1:
        raise TypeError("cross takes matrices from join, not from side_by_side")
    Launch(
        kernels.cross_kernel,
        len(x) * ceil_div(x.width, rows) * ceil_div(y.width, columns),
        m=x.width,
        n=y.width,
        X_TRANSPOSED=x.transposed,
        Y_TRANSPOSED=y.transposed,
        ALIGN=min(left.align, right.align),
        ROWS=rows,
        COLUMNS=columns,
        DEPTH=32,
        PRECISION=card_of(x.device).precision(torch.float32),
        num_warps=max(rows, columns) // 16,
    )(left.table, left.kind, right.table, right.kind, out)
    return out


def project(vector: Tensor, x: Ragged) -> Tensor:
    """vectorᵀ X[i], as (batch, x.width). The vector has their dtype, and is read in eights."""
    out = torch.empty(len(x), x.width, dtype=torch.float32, device=x.device)
    table, kind, parts, align = listing(x)
    columns = min(32, bucket(x.width))
    Launch(
        kernels.project_kernel,
        len(x) * ceil_div(x.width, columns),
        n=x.width,
        PARTS=parts,
        TRANSPOSED=x.transposed,
        ALIGN=align,
        COLUMNS=columns,
        PRECISION=card_of(x.device).precision(torch.float32),
        num_warps=columns // 16,
    )(vector, table, kind, out)
    return out


def multiply(x: Ragged, maps: Tensor, out: Ragged) -> None:
    if maps.shape[2] % 4:
        maps = torch.nn.functional.pad(maps, (0, -maps.shape[2] % 4))
    source, target, sharing, card = listing(x), listing(out), _sharing(x), card_of(x.device)
    Launch(
        kernels.multiply_kernel,
        len(x) * sharing,
        depth=maps.shape[1],
        n=maps.shape[2],
        sharing=sharing,
        PARTS=source.parts,
        TRANSPOSED=x.transposed,
        ALIGN=source.align,
        OUT_ALIGN=target.align,
        ROWS=2 * _ROWS if card.fast_float64 and source.align > 1 else _ROWS,
        COLUMNS=32,
        DEPTH=min(32, bucket(x.width)),
        PRECISION=card.precision(torch.float32),
        num_stages=3,
    )(source.table, source.kind, target.table, target.kind, maps.contiguous())


def join(parts: Sequence[Ragged], out: Ragged) -> None:
    addresses, pairs, heights = out.addresses, defaultdict(list), out.heights
    step = out.dtype.itemsize * (heights if out.transposed else 1)
    for part in parts:  # the turns go unread
        own = (heights, heights, part.widths, part.addresses)
        pairs[part.dtype].append((*own, heights, heights, out.widths, addresses))
        addresses = addresses + step * part.widths
    sharing, align = _sharing(out), alignment([*parts, out])
    for dtype, entries in pairs.items():
        table = small(np.concatenate(entries, 1).T.copy(), out.device)
        Launch(
            kernels.copy_kernel,
            len(table) * sharing,
            sharing=sharing,
            TRANSPOSED=out.transposed,
            ALIGN=align,
            ROWS=_ROWS,
            COLUMNS=32,
        )(table, table.view(dtype), table.view(out.dtype))


def svd(a: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return decompositions.svd(a.contiguous(), same_in_any_batch=True)


def svdvals(a: Tensor) -> Tensor:
    return decompositions.svd(a.contiguous(), wanted="values", same_in_any_batch=True)[1]
