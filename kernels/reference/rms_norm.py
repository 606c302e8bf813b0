"""RMS norm by rows, written into the caller's tensors."""

import torch
from torch import Tensor


@torch.no_grad()
def rms_norm(
    x: Tensor,
    weight: Tensor,
    out: Tensor,
    eps: float,
    residual: Tensor | None,
    in_scale: Tensor | None,
    out_scale: Tensor | None,
) -> None:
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
