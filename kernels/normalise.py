"""RMS norm by rows, written into the caller's tensors. No gradient flows through it."""

import torch
from torch import Tensor

from .dispatch import fused, uses_triton
from .reference import rms_norm as reference

_FIRST_WITH_FP8 = (8, 9)
_FUSED = {torch.float16, torch.bfloat16, torch.float32}
_FP8 = {torch.float8_e4m3fn, torch.float8_e5m2}


def _check(x: Tensor, shapes: dict[str, tuple[Tensor | None, torch.Size | None]]) -> list[Tensor]:
    """The tensors that are given, each of its shape, or of one element where that is None."""
    for name, (tensor, shape) in shapes.items():
        if tensor is None:
            continue
        if not (isinstance(tensor, Tensor) and tensor.is_floating_point()):
            raise ValueError(f"{name} must be a floating-point tensor")
        if tensor.numel() != 1 if shape is None else tensor.shape != shape:
            expected = "one element" if shape is None else f"the shape {tuple(shape)}"
            raise ValueError(f"{name} must have {expected}, not the shape {tuple(tensor.shape)}")
        if tensor.device != x.device:
            raise ValueError(f"{name} must be on {x.device}, as x is, not on {tensor.device}")
    return [tensor for tensor, _ in shapes.values() if tensor is not None]


def _fusable(x: Tensor, tensors: list[Tensor]) -> bool:
    if not (x.numel() and uses_triton(x.device) and x.shape[1] <= fused("rms_norm").MOST_COLUMNS):
        return False
    others = {t.dtype for t in tensors} - _FUSED
    if others and (others - _FP8 or torch.cuda.get_device_capability(x.device) < _FIRST_WITH_FP8):
        return False
    return all(t.stride(1) == 1 for t in tensors if t.ndim == 2)


def _run(
    x: Tensor,
    weight: Tensor,
    out: Tensor,
    eps: float,
    residual: Tensor | None,
    in_scale: Tensor | None,
    out_scale: Tensor | None,
) -> None:
    if not isinstance(x, Tensor) or x.ndim != 2:
        raise ValueError("x must be a tensor of the shape (rows, columns)")
    if not eps >= 0:
        raise ValueError(f"eps must be at least 0, not {eps!r}")
    tensors = _check(
        x,
        {
            "x": (x, x.shape),
            "weight": (weight, x.shape[1:]),
            "the output": (out, x.shape),
            "residual": (residual, x.shape),
            "the input scale": (in_scale, None),
            "the output scale": (out_scale, None),
        },
    )
    home = fused("rms_norm") if _fusable(x, tensors) else reference
    home.rms_norm(x, weight, out, float(eps), residual, in_scale, out_scale)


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
    _run(x, weight, out, eps, None, in_scale, out_scale)


def rms_norm_add_residual(
    x: Tensor,
    residual: Tensor,
    weight: Tensor,
    eps: float,
    x_out: Tensor | None = None,
    x_in_scale: Tensor | None = None,
    x_out_scale: Tensor | None = None,
) -> None:
    """residual += x, then the RMS norm of the new residual goes to `x_out`, or else to x."""
    _run(x, weight, x if x_out is None else x_out, eps, residual, x_in_scale, x_out_scale)
