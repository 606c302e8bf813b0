"""RMS norm by rows, written into the caller's tensors."""

from typing import NamedTuple

import torch
from torch import Tensor


class Operands(NamedTuple):
    x: Tensor
    weight: Tensor
    out: Tensor
    residual: Tensor | None
    in_scale: Tensor | None
    out_scale: Tensor | None


@torch.no_grad()
def rms_norm(operands: Operands, eps: float) -> None:
    x, weight, out, residual, in_scale, out_scale = operands
    dtype = torch.float64 if x.dtype == torch.float64 else torch.float32
    rows = x.to(dtype)
    if in_scale is not None:
        rows = rows * in_scale.to(dtype).reshape(())
    if residual is not None:
        rows = residual.copy_(rows + residual.to(dtype)).to(dtype)
    rows = rows * (rows.square().mean(-1, keepdim=True) + eps).rsqrt() * weight.to(dtype)
    if out_scale is not None:
        largest = min(torch.finfo(out.dtype).max, torch.finfo(dtype).max)
        rows = (rows * out_scale.to(dtype).reshape(())).clamp(-largest, largest)
    out.copy_(rows)
