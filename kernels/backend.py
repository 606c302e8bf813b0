"""Choosing the `Backend` that runs the ragged operations: Triton, or plain torch."""

import torch

from .ragged import narrow
from .ragged.interface import Backend, ProductSVD, ProductValues
from .ragged.reference import TorchBackend
from .ragged.stacked import StackedBackend
from .runtime.building import KernelFailure, StillBuilding, waiting_at_most
from .runtime.dispatch import MOST_WIDTH, triton_code, uses_triton

__all__ = [
    "BACKENDS",
    "Backend",
    "KernelFailure",
    "ProductSVD",
    "ProductValues",
    "StillBuilding",
    "select_backend",
    "waiting_at_most",
]

BACKENDS = ("auto", "triton", "torch")


def select_backend(device: torch.device, request: str = "auto", width: int = MOST_WIDTH) -> Backend:
    """The back end for matrices of this width on this device.

    The `request` `auto` is Triton wherever a real launch works. Asking for `triton` where it
    cannot run is a RuntimeError; past its widest kernel, both give torch.
    """
    if request not in BACKENDS:
        raise ValueError(f"backend must be one of {', '.join(BACKENDS)}, not {request!r}")
    if uses_triton(device, request) and width <= MOST_WIDTH:
        return triton_code("ragged.fused").TritonBackend("triton")
    return _plain_torch(device, width)("torch")


def _plain_torch(device: torch.device, width: int) -> type[Backend]:
    if device.type == "cuda":
        return StackedBackend
    is_narrow = device.type == "cpu" and width <= narrow.MOST_WIDTH
    return narrow.NarrowBackend if is_narrow else TorchBackend
