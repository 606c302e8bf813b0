"""Checks that say what was expected, and the dtype that the work is done in."""

import math

import torch
from torch import Tensor

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


class KindError(TypeError, ValueError):
    """An argument of the wrong type or dtype; either base class catches it."""


def check_floats(name: str, x: object, shape: str, least: int, most: int = 64) -> None:
    """x is a floating-point tensor with `least` to `most` axes, which `shape` describes."""
    if not isinstance(x, Tensor):
        raise KindError(f"{name} must be a tensor, not {type(x).__name__}")
    if x.dtype not in FLOATS:
        raise KindError(f"{name} must be float16, bfloat16, float32 or float64, not {x.dtype}")
    if not least <= x.ndim <= most:
        raise ValueError(f"{name} must have the shape {shape}, not {tuple(x.shape)}")


def check_count(name: str, value: object, least: int) -> None:
    if not isinstance(value, int) or value < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, not {value!r}")


def working(x: Tensor) -> Tensor:
    """x as a batch with one leading axis, in float32 unless it is float64."""
    if x.dtype not in (torch.float32, torch.float64):
        x = x.float()
    return x if x.ndim == 3 else x.reshape(math.prod(x.shape[:-2]), *x.shape[-2:])


def restored(x: Tensor, like: Tensor) -> Tensor:
    """A result of `working(like)` in the batch axes and the dtype of `like`."""
    if like.ndim != 3:
        x = x.reshape(like.shape[:-2] + x.shape[1:])
    return x if x.dtype == like.dtype else x.to(like.dtype)
