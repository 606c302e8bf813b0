"""Sinkhorn scaling, to unit sums and to equal L2 norms."""

import math

import torch
from torch import Tensor


def mhc_sinkhorn(x: Tensor, repeat: int, eps: float) -> Tensor:
    p = x.softmax(-1, dtype=torch.promote_types(x.dtype, torch.float32)) + eps
    p = p / (p.sum(-2, keepdim=True) + eps)
    for _ in range(repeat - 1):
        p = p / (p.sum(-1, keepdim=True) + eps)
        p = p / (p.sum(-2, keepdim=True) + eps)
    return p.to(x.dtype)


def l2_sinkhorn(x: Tensor, iters: int, eps: float, alpha: float) -> tuple[Tensor, Tensor, Tensor]:
    matrix = x.to(torch.promote_types(x.dtype, torch.float32))
    aim = math.sqrt(x.shape[0] / max(1, x.shape[1]))
    columns = matrix.new_ones(x.shape[1])
    rows = 1 / (matrix.norm(dim=1) + eps)
    for _ in range(iters):
        columns = aim / ((rows[:, None] * matrix).norm(dim=0) + eps)
        rows = 1 / ((matrix * columns).norm(dim=1) + eps)
    return (matrix * columns * rows[:, None] * alpha).to(x.dtype), rows, columns
