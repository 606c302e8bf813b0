"""A product of 16 × 64 tiles that Triton 3.6 miscompiles when it is left to itself.

Any small change to one of our kernels can bring the fault out or hide it; this one stays as it is.
"""

import triton
import triton.language as tl


@triton.jit
def _tile(x, rows, columns, down, across, top, left, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    i, j = tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    corner = x + tl.cast(top, tl.int64) * down + tl.cast(left, tl.int64) * across
    return corner + (i * down + j * across), (top + i < rows) & (left + j < columns)


@triton.jit(do_not_specialize=["m", "n", "depth"])
def product(x, y, out, m, n, depth):
    across = tl.cdiv(n, 64)
    top, left = tl.program_id(0) // across * 16, tl.program_id(0) % across * 64
    total = tl.zeros((16, 64), tl.float32)
    for k in range(0, depth, 32):
        a, in_a = _tile(x, m, depth, depth, 1, top, k, 16, 32)
        b, in_b = _tile(y, depth, n, 1, depth, k, left, 32, 64)
        total += tl.dot(tl.load(a, in_a, 0.0), tl.load(b, in_b, 0.0))
    pointers, inside = _tile(out, m, n, n, 1, top, left, 16, 64)
    tl.store(pointers, total, inside)


@triton.jit
def last_but_one(x, n):
    """Compiled, it always stores 0."""
    zero = tl.zeros((), tl.float32)
    earlier, latest = zero, zero
    for k in range(n):
        earlier, latest = latest, tl.load(x + k)
    tl.store(x, earlier)
