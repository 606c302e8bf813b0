"""Products and copies of ragged batches, each in one launch for all the matrices."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ...runtime.cards import card_of
from ...runtime.launch import Launch, ceil_div, power_of_two
from ...runtime.tiles import Storage, Tiling
from ...svd.fused.gram import widest_gram_tile
from .. import Ragged, to_device
from . import kernels
from .table import alignment, table_columns, table_of

# Few widths, so that a file of many ranks compiles and launches few kernels.
_BUCKETS = (16, 32, 64, 96, 128, 192, 256, 384, 512, 768, 1024)
_ROWS = 64
_PIECES = {torch.float16: 2, torch.bfloat16: 3}  # that add up to a float32


def bucket(width: int) -> int:
    return next((size for size in _BUCKETS if size >= width), width)


def programs_for(x: Ragged) -> int:
    """How many programs share a matrix, so that each has a few tiles of the average one."""
    return max(1, int(x.heights.sum()) // (4 * _ROWS * len(x)))


def _stages(align: int) -> int:
    """Pipelining narrow loads costs far more than it hides."""
    return 3 if align > 1 else 1


def _in_halves(x: Ragged) -> bool:
    """Whether products take so long that 16-bit copies of their operands are worth a launch."""
    return x.width >= 128 and card_of(x.device).tensor_cores


def cross(x: Ragged, y: Ragged) -> Tensor:
    out = torch.empty(len(x), x.width, y.width, dtype=torch.float32, device=x.device)
    rows, columns = power_of_two(x.width, 16, 64), power_of_two(y.width, 16, 64)
    left, right = table_of(x), table_of(y)
    if left.storage.parts > 1 or right.storage.parts > 1:
        raise TypeError("cross takes matrices from join, not from side_by_side")
    align = min(left.storage.align, right.storage.align)
    precision = card_of(x.device).precision(torch.float32)
    tiling = Tiling(rows, columns, 32, precision, max(rows, columns) // 16, _stages(align))
    if x.dtype == y.dtype != torch.float32 and _in_halves(x):
        tiling = tiling._replace(depth=64, precision="halves")
        if min(x.width, y.width) >= 512 and align > 1:
            tiling = tiling._replace(rows=128, columns=128, warps=8)
    Launch(
        kernels.cross_kernel,
        len(x) * ceil_div(x.width, tiling.rows) * ceil_div(y.width, tiling.columns),
        m=x.width,
        n=y.width,
        X=Storage(x.transposed, align),
        Y=Storage(y.transposed, align),
        TILING=tiling,
    )(left.rows, left.kind, right.rows, right.kind, out)
    return out


def rounding_crosses(x: Ragged, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """EᵀX and EᵀE, where E is the error of rounding float32 matrices to a 16-bit dtype.

    Wide matrices are multiplied as bfloat16. That changes each term by under 1%, up or down, and
    so a sum over a layer by some millionths.
    """
    widths = x.widths if x.transposed else -(-x.widths // 8) * 8  # for wide loads
    kind = torch.bfloat16 if _in_halves(x) else torch.float32
    copy, errors = (x.like(widths, x.width, kind) for _ in range(2))
    source, target, sharing = table_of(x), table_of(copy), programs_for(x)
    settings = {"BFLOAT": dtype == torch.bfloat16, "X": source.storage, "OUT": target.storage}
    launch = Launch(kernels.rounding_kernel, len(x) * sharing, sharing=sharing, **settings)
    launch(source.rows, source.kind, target.rows, target.kind, table_of(errors).rows)
    return cross(errors, copy), cross(errors, errors)


def project(vector: Tensor, x: Ragged) -> Tensor:
    """vectorᵀ X[i], as (batch, x.width). The vector has their dtype, and is read in eights."""
    out = torch.empty(len(x), x.width, dtype=torch.float32, device=x.device)
    table, columns = table_of(x), min(32, bucket(x.width))
    tiling = Tiling(16, columns, 128, card_of(x.device).precision(torch.float32), columns // 16)
    programs = len(x) * ceil_div(x.width, columns)
    settings = {"n": x.width, "STORAGE": table.storage, "TILING": tiling}
    Launch(kernels.project_kernel, programs, **settings)(vector, table.rows, table.kind, out)
    return out


def multiply(x: Ragged, maps: Tensor, out: Ragged) -> None:
    if maps.shape[2] % 8:
        maps = torch.nn.functional.pad(maps, (0, -maps.shape[2] % 8))
    (batch, depth, n), units = maps.shape, (maps := maps.contiguous())
    source, target, sharing, card = table_of(x), table_of(out), programs_for(x), card_of(x.device)
    rows = 2 * _ROWS if card.tensor_cores and source.storage.align > 1 else _ROWS
    tiling = Tiling(rows, 32, min(32, bucket(x.width)), card.precision(torch.float32))
    count = _PIECES.get(x.dtype, 1) if _in_halves(x) else 1
    if count > 1:
        pieces, units = (
            maps.new_empty(batch, count, depth, n, dtype=x.dtype),
            maps.new_empty(batch, n),
        )
        split = Launch(
            kernels.split_kernel, batch * ceil_div(n, 32), depth=depth, n=n, PIECES=count
        )
        split(maps, pieces, units)
        # With this depth, parts that lie side by side give the bits of their joined copy.
        tiling = Tiling(
            64, 64, widest_gram_tile(x.width), "halves", 4, _stages(source.storage.align)
        )
        maps, sharing = pieces, 4 * sharing
    Launch(
        kernels.multiply_kernel,
        batch * sharing,
        depth=depth,
        n=n,
        sharing=sharing,
        PIECES=count,
        X=source.storage,
        OUT=target.storage,
        TILING=tiling,
    )(source.rows, source.kind, target.rows, target.kind, maps, units)


def join(parts: Sequence[Ragged], out: Ragged) -> None:
    addresses, pairs, heights = out.addresses, defaultdict(list), out.heights
    step = out.dtype.itemsize * (heights if out.transposed else 1)
    for part in parts:  # the order goes unread
        source = table_columns(heights, heights, part.widths, part.addresses)
        target = table_columns(heights, heights, out.widths, addresses)
        pairs[part.dtype].append(np.concatenate([source, target]))
        addresses = addresses + step * part.widths
    sharing, storage = programs_for(out), Storage(out.transposed, alignment([*parts, out]))
    settings = {"sharing": sharing, "STORAGE": storage, "ROWS": _ROWS, "COLUMNS": 32}
    for dtype, columns in pairs.items():
        rows = to_device(np.concatenate(columns, 1).T.copy(), out.device)
        launch = Launch(kernels.copy_kernel, len(rows) * sharing, **settings)
        launch(rows, rows.view(dtype), rows.view(out.dtype))
