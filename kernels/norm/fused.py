"""RMS norm with a whole row in registers: one read and one write."""

from functools import lru_cache
from typing import Any

import torch
import triton
import triton.language as tl

from ..runtime.launch import Launch, power_of_two
from .reference import Operands

MOST_COLUMNS = 32768


@triton.jit
def rms_norm_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    residual: tl.tensor,
    in_scale: tl.tensor,
    out_scale: tl.tensor,
    n: tl.tensor,
    x_stride: tl.tensor,
    out_stride: tl.tensor,
    residual_stride: tl.tensor,
    eps: tl.tensor,
    largest: tl.tensor,
    ADDS: tl.constexpr,
    SCALES_IN: tl.constexpr,
    SCALES_OUT: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    i, j = tl.program_id(0).to(tl.int64), tl.arange(0, COLUMNS)
    row = tl.load(x + i * x_stride + j, j < n, other=0.0).to(tl.float32)
    gains = tl.load(weight + j, j < n, other=0.0).to(tl.float32)
    if SCALES_IN:
        row *= tl.load(in_scale).to(tl.float32)
    if ADDS:
        residual += i * residual_stride + j
        total = row + tl.load(residual, j < n, other=0.0).to(tl.float32)
        total = total.to(residual.dtype.element_ty)
        tl.store(residual, total, j < n)
        row = total.to(tl.float32)
    row = row * tl.rsqrt(tl.sum(row * row) / n + eps) * gains
    if SCALES_OUT:
        row *= tl.load(out_scale).to(tl.float32)
        row = tl.clamp(row, -largest, largest, tl.PropagateNan.ALL)
    tl.store(out + i * out_stride + j, row, j < n)


@lru_cache(maxsize=256)
def _launch(
    shape: torch.Size,
    strides: tuple[int, int, int],
    eps: float,
    dtypes: tuple[Any, ...],
    device: torch.device,
) -> Launch:
    _, _, out, residual, in_scale, out_scale = dtypes
    columns = power_of_two(shape[1])
    return Launch(
        rms_norm_kernel,
        shape[0],
        n=shape[1],
        **dict(zip(("x_stride", "out_stride", "residual_stride"), strides, strict=True)),
        eps=eps,
        largest=torch.finfo(out).max,
        ADDS=residual is not None,
        SCALES_IN=in_scale is not None,
        SCALES_OUT=out_scale is not None,
        COLUMNS=columns,
        num_warps=power_of_two(columns // 512, most=16),
    )


def rms_norm(operands: Operands, eps: float) -> None:
    x, weight, out, residual, in_scale, out_scale = operands
    tensors = (x, weight.contiguous(), out, residual, in_scale, out_scale)
    strides = (x.stride(0), out.stride(0), 0 if residual is None else residual.stride(0))
    dtypes = tuple(None if t is None else t.dtype for t in tensors)
    _launch(x.shape, strides, eps, dtypes, x.device)(*(x if t is None else t for t in tensors))
