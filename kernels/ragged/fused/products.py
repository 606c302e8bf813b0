"""Products and copies of ragged batches, each in one launch for all the matrices."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ...runtime.cards import card_of
from ...runtime.launch import Launch, ceil_div, power_of_two
from ...runtime.tiles import Storage, Tiling
from .. import Ragged, to_device
from . import kernels
from .table import alignment, table_columns, table_of

# Few widths, so that a file of many ranks compiles and launches few kernels.
_BUCKETS = (16, 32, 64, 96, 128, 192, 256, 384, 512, 768, 1024)
_ROWS = 64


def bucket(width: int) -> int:
    return next((size for size in _BUCKETS if size >= width), width)


def programs_for(x: Ragged) -> int:
    """How many programs share a matrix, so that each has a few tiles of the average one."""
    return max(1, int(x.heights.sum()) // (4 * _ROWS * len(x)))


def _stages(align: int) -> int:
    """Pipelining narrow loads costs far more than it hides."""
    return 3 if align > 1 else 1


def cross(x: Ragged, y: Ragged) -> Tensor:
    out = torch.empty(len(x), x.width, y.width, dtype=torch.float32, device=x.device)
    rows, columns = power_of_two(x.width, 16, 64), power_of_two(y.width, 16, 64)
    left, right = table_of(x), table_of(y)
    if left.storage.parts > 1 or right.storage.parts > 1:
        raise TypeError("cross takes matrices from join, not from side_by_side")
    align = min(left.storage.align, right.storage.align)
    precision = card_of(x.device).precision(torch.float32)
    tiling = Tiling(rows, columns, 32, precision, max(rows, columns) // 16, _stages(align))
    Launch(
        kernels.cross_kernel,
        len(x) * ceil_div(x.width, rows) * ceil_div(y.width, columns),
        m=x.width,
        n=y.width,
        X=Storage(x.transposed, align),
        Y=Storage(y.transposed, align),
        TILING=tiling,
    )(left.rows, left.kind, right.rows, right.kind, out)
    return out


def rounding_crosses(x: Ragged, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """EᵀX and EᵀE, where E is the error of rounding float32 matrices to a 16-bit dtype."""
    out = torch.empty(2, len(x), x.width, x.width, dtype=torch.float32, device=x.device).unbind()
    table, tile = table_of(x), power_of_two(x.width, 16, 64)
    precision, stages = card_of(x.device).precision(torch.float32), _stages(table.storage.align)
    tiling = Tiling(tile, tile, 32, precision, tile // 16, stages)
    settings = {"BFLOAT": dtype == torch.bfloat16, "STORAGE": table.storage, "TILING": tiling}
    programs = len(x) * ceil_div(x.width, tiling.rows) ** 2
    Launch(kernels.rounding_kernel, programs, n=x.width, **settings)(table.rows, table.kind, *out)
    return out[0], out[1]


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
    if maps.shape[2] % 4:
        maps = torch.nn.functional.pad(maps, (0, -maps.shape[2] % 4))
    source, target, sharing, card = table_of(x), table_of(out), programs_for(x), card_of(x.device)
    rows = 2 * _ROWS if card.tensor_cores and source.storage.align > 1 else _ROWS
    Launch(
        kernels.multiply_kernel,
        len(x) * sharing,
        depth=maps.shape[1],
        n=maps.shape[2],
        sharing=sharing,
        X=source.storage,
        OUT=target.storage,
        TILING=Tiling(rows, 32, min(32, bucket(x.width)), card.precision(torch.float32)),
    )(source.rows, source.kind, target.rows, target.kind, maps.contiguous())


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
