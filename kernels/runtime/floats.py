"""Small tools for floating-point numbers inside kernels."""

import triton
import triton.language as tl


@triton.jit
def epsilon(x: tl.tensor) -> tl.tensor:
    """The gap above 1 in the dtype of x."""
    return tl.full((), 2.0**-52 if x.dtype == tl.float64 else 2.0**-23, x.dtype)


@triton.jit
def least(x: tl.tensor) -> tl.tensor:
    """A number just above underflow in the dtype of x."""
    return tl.full((), 2.0**-1000 if x.dtype == tl.float64 else 2.0**-120, x.dtype)


@triton.jit
def unit_scale(peak: tl.tensor) -> tl.tensor:
    """A power of two that brings `peak` near 1, so that squares neither overflow nor vanish."""
    if peak.dtype == tl.float64:
        exponent = tl.minimum(tl.maximum(peak.to(tl.int64, bitcast=True) >> 52, 1), 2045)
        return ((2046 - exponent) << 52).to(tl.float64, bitcast=True)
    else:
        exponent = tl.minimum(tl.maximum(peak.to(tl.int32, bitcast=True) >> 23, 1), 253)
        return ((254 - exponent) << 23).to(tl.float32, bitcast=True)


@triton.jit
def places(values: tl.tensor, stride: tl.tensor, n: tl.tensor, N: tl.constexpr) -> tl.tensor:
    """Where each of n strided values stands when they are sorted, largest first and stably.

    The values are not negative. Their bits order them, so NaN has a place too.
    """
    BITS: tl.constexpr = tl.int64 if values.dtype.element_ty == tl.float64 else tl.int32
    i = tl.arange(0, N)
    own = tl.abs(tl.load(values + i * stride, i < n, other=0.0)).to(BITS, bitcast=True)
    ahead = tl.zeros((N,), tl.int32)
    for start in range(0, n, 16):
        j = start + tl.arange(0, 16)[:, None]
        other = tl.abs(tl.load(values + j * stride, j < n, other=0.0)).to(BITS, bitcast=True)
        ahead += tl.sum((other > own[None, :] - (j < i[None, :]).to(BITS)).to(tl.int32), 0)
    return tl.where(i < n, ahead, i)


@triton.jit
def scramble(rows: tl.tensor, columns: tl.tensor) -> tl.tensor:
    """A fixed pseudo-random number in [-1, 1] for each place in a matrix."""
    h = (rows.to(tl.uint32) + 1) * 0x61C88647 + (columns.to(tl.uint32) + 1) * 0x3C6EF35F
    h = (h ^ (h >> 15)) * 0x2C1B3C6D
    h = (h ^ (h >> 13)) * 0x297A2D39
    return (h ^ (h >> 16)).to(tl.int32, bitcast=True).to(tl.float32) * 2.0**-31
