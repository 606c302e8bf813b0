"""Small tools for floating-point numbers inside kernels."""

import triton
import triton.language as tl

COMPILED = tl.constexpr(not triton.knobs.runtime.interpret)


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
def reciprocal(x: tl.tensor) -> tl.tensor:
    """1 / x to about a rounding error. In float32 it is one instruction, and a division six."""
    if COMPILED and x.dtype == tl.float32:
        return tl.inline_asm_elementwise(
            "rcp.approx.ftz.f32 $0, $1;", "=r,r", [x], x.dtype, True, 1
        )
    else:
        return 1 / x


@triton.jit
def exact_root(x: tl.tensor) -> tl.tensor:
    """The square root, correctly rounded. Float32's quick one can change the order of values."""
    return tl.sqrt(x) if x.dtype == tl.float64 else tl.sqrt_rn(x)


@triton.jit
def scramble(rows: tl.tensor, columns: tl.tensor) -> tl.tensor:
    """A fixed pseudo-random number in [-1, 1] for each place in a matrix."""
    h = (rows.to(tl.uint32) + 1) * 0x61C88647 + (columns.to(tl.uint32) + 1) * 0x3C6EF35F
    h = (h ^ (h >> 15)) * 0x2C1B3C6D
    h = (h ^ (h >> 13)) * 0x297A2D39
    return (h ^ (h >> 16)).to(tl.int32, bitcast=True).to(tl.float32) * 2.0**-31
