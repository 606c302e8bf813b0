"""RMS norm by rows, written into the caller's tensors. No gradient flows through it."""

from typing import Any

import torch
from torch import Tensor

from ..runtime.cards import card_of
from ..runtime.dispatch import triton_code, uses_triton
from ..runtime.operators import operator
from . import reference
from .reference import Operands

_FUSED = {torch.float16, torch.bfloat16, torch.float32}
_FP8 = {torch.float8_e4m3fn, torch.float8_e5m2}
_NAMES = ("x", "weight", "the output", "residual", "the input scale", "the output scale")


def _check(operands: Operands) -> None:
    x = operands.x
    if not isinstance(x, Tensor) or x.ndim != 2:
        raise ValueError("x must be a tensor of the shape (rows, columns)")
    shapes = (x.shape, x.shape[1:], x.shape, x.shape, None, None)  # None for one element
    for name, tensor, shape in zip(_NAMES, operands, shapes, strict=True):
        if tensor is None:
            continue
        if not (isinstance(tensor, Tensor) and tensor.is_floating_point()):
            raise ValueError(f"{name} must be a floating-point tensor")
        if tensor.numel() != 1 if shape is None else tensor.shape != shape:
            expected = "one element" if shape is None else f"the shape {tuple(shape)}"
            raise ValueError(f"{name} must have {expected}, not the shape {tuple(tensor.shape)}")
        if tensor.device != x.device:
            raise ValueError(f"{name} must be on {x.device}, as x is, not on {tensor.device}")


def _fusable(x: Tensor, tensors: list[Tensor]) -> bool:
    if not (x.numel() and uses_triton(x.device)):
        return False
    if x.shape[1] > triton_code("norm.fused").MOST_COLUMNS:
        return False
    others = {t.dtype for t in tensors} - _FUSED
    if others and (others - _FP8 or not card_of(x.device).fp8):
        return False
    return all(t.stride(1) == 1 for t in tensors if t.ndim == 2)


@operator(
    "rms_norm(Tensor x, Tensor weight, Tensor(a!) out, Tensor(b!)? residual, Tensor? in_scale, "
    "Tensor? out_scale, float eps) -> ()",
    lambda *_: None,
    None,
    batched=False,
)
def _rms_norm(*arguments: Any) -> None:
    operands, eps = Operands(*arguments[:-1]), arguments[-1]
    is_fused = _fusable(operands.x, [tensor for tensor in operands if tensor is not None])
    (triton_code("norm.fused") if is_fused else reference).rms_norm(operands, eps)


def _run(operands: Operands, eps: float) -> None:
    _check(operands)
    if not eps >= 0:
        raise ValueError(f"eps must be at least 0, not {eps!r}")
    _rms_norm(*operands, float(eps))


def rms_norm(
    x: Tensor,
    weight: Tensor,
    out: Tensor,
    eps: float,
    in_scale: Tensor | None = None,
    out_scale: Tensor | None = None,
) -> None:
    """out = x · weight / √(mean(x²) + eps) for each row of x, (rows, columns).

    The scales, of one element each, multiply the input and the output; a scaled output saturates
    at the largest value of its dtype.
    """
    _run(Operands(x, weight, out, None, in_scale, out_scale), eps)


def rms_norm_add_residual(
    x: Tensor,
    residual: Tensor,
    weight: Tensor,
    eps: float,
    x_out: Tensor | None = None,
    x_in_scale: Tensor | None = None,
    x_out_scale: Tensor | None = None,
) -> None:
    """residual += x, then the RMS norm of the new residual goes to `x_out`, or else to x.

    `weight`, `eps` and the two scales are those of `rms_norm`.
    """
    out = x if x_out is None else x_out
    _run(Operands(x, weight, out, residual, x_in_scale, x_out_scale), eps)
