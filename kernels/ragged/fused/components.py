"""The last steps of `Backend.product_svd`, each one launch in place of a dozen small ones."""

import triton
import triton.language as tl
from torch import Tensor

from ...runtime.dispatch import MOST_WIDTH
from ...runtime.launch import Launch, ceil_div
from ...runtime.tiles import Matrix, load_tile, store_tile
from .. import Ragged
from ..interface import NULL, ProductSVD, chirp
from .lengths import squared_rows
from .products import project

ROWS, COLUMNS = tl.constexpr(64), tl.constexpr(32)
MOST_VALUES = tl.constexpr(MOST_WIDTH)


@triton.jit(do_not_specialize=["width", "size", "given", "count"])
def spectrum_kernel(
    s: tl.tensor,
    left_roots: tl.tensor,
    right_roots: tl.tensor,
    out: tl.tensor,
    norms: tl.tensor,
    width: tl.tensor,
    size: tl.tensor,
    given: tl.tensor,
    count: tl.tensor,
    NULL: tl.constexpr,
) -> None:
    """The roots are the first `width` rows of matrices whose `size` is a multiple of 16.

    `norms` gets the `size` of `ProductSVD`.
    """
    index, size = tl.program_id(0).to(tl.int64), size // 16 * 16
    left = Matrix(left_roots + index * size * size, width, size, size, 1)
    right = Matrix(right_roots + index * size * size, width, size, size, 1)
    terms = tl.zeros((ROWS,), tl.float64)
    for top in range(0, width, ROWS):
        terms += squared_rows(left, top, ROWS, COLUMNS) * squared_rows(right, top, ROWS, COLUMNS)
    j = tl.arange(0, MOST_VALUES)
    values = tl.load(s + index * given + j, j < given, other=0.0).to(tl.float64)
    norm = tl.sqrt(tl.sum(terms))
    tl.store(norms + index, norm)
    first_null = tl.min(tl.where(values <= NULL * norm, j, MOST_VALUES))
    values = tl.where(j < first_null, values, 0)
    rest = tl.sqrt(tl.sum(tl.where(j < count, 0, values * values)))
    kept = tl.minimum(count + 1, width)
    tl.store(out + index * kept + j, tl.where(j < count, values, rest), j < kept)


def spectrum(s: Tensor, left_root: Tensor, right_root: Tensor, count: int) -> tuple[Tensor, Tensor]:
    batch, width, size = left_root.shape
    out, norms = s.new_empty(batch, min(count + 1, width)), s.new_empty(batch)
    sizes = {"width": width, "size": size, "given": s.shape[1], "count": count}
    Launch(spectrum_kernel, batch, **sizes, NULL=NULL)(s, left_root, right_root, out, norms)
    return out, norms


@triton.jit(do_not_specialize=["width", "count", "given", "scale_count"])
def normalise_kernel(
    s: tl.tensor,
    to_u: tl.tensor,
    to_v: tl.tensor,
    scales: tl.tensor,
    probed: tl.tensor,
    width: tl.tensor,
    count: tl.tensor,
    given: tl.tensor,
    scale_count: tl.tensor,
) -> None:
    """`probed` is the chirp times the left factors, (batch, width)."""
    parts = tl.cdiv(count, COLUMNS)
    index, left = (tl.program_id(0) // parts).to(tl.int64), tl.program_id(0) % parts * COLUMNS
    u = Matrix(to_u + index * width * count, width, count, count, 1)
    v = Matrix(to_v + index * width * count, width, count, count, 1)
    scale = Matrix(scales + index * scale_count, width, 1, tl.where(scale_count > 1, 1, 0), 1)
    probe = Matrix(probed + index * width, width, 1, 1, 1)
    along = tl.zeros((ROWS, COLUMNS), tl.float32)
    for top in range(0, width, ROWS):
        scaled = load_tile(u, top, left, ROWS, COLUMNS) * load_tile(scale, top, 0, ROWS, 1)
        along += scaled * load_tile(probe, top, 0, ROWS, 1)
    values = load_tile(Matrix(s + index * given, 1, count, 0, 1), 0, left, 1, COLUMNS)
    usable = values > 2.0**-126
    signs = tl.where(tl.sum(along, 0, keep_dims=True) < 0, -1.0, 1.0)
    factors = tl.where(usable, signs / tl.where(usable, values, 1), 0)
    for top in range(0, width, ROWS):
        scaled = load_tile(u, top, left, ROWS, COLUMNS) * load_tile(scale, top, 0, ROWS, 1)
        store_tile(u, top, left, scaled * factors)
        store_tile(v, top, left, load_tile(v, top, left, ROWS, COLUMNS) * factors)


def normalise(found: ProductSVD, left: Ragged, scale: Tensor) -> None:
    (s, to_u, to_v, _), probed = found, project(chirp(left), left)
    batch, width, count = to_u.shape
    sizes = {"width": width, "count": count, "given": s.shape[1], "scale_count": scale.shape[1]}
    launch = Launch(normalise_kernel, batch * ceil_div(count, COLUMNS.value), **sizes)
    launch(s, to_u, to_v, scale.contiguous(), probed)
