"""Choosing the `Backend` that runs the ragged operations: Triton, or plain torch."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, cast

import torch

from .ragged.interface import Backend, ProductSVD, ProductValues
from .ragged.reference import TorchBackend
from .ragged.stacked import StackedBackend
from .runtime.building import KernelFailure, StillBuilding, without_waiting
from .runtime.dispatch import MOST_WIDTH, triton_code, uses_triton

__all__ = [
    "BACKENDS",
    "Backend",
    "KernelFailure",
    "ProductSVD",
    "ProductValues",
    "select_backend",
    "select_without_waiting",
]

BACKENDS = ("auto", "triton", "torch")


def select_backend(device: torch.device, request: str = "auto", width: int = MOST_WIDTH) -> Backend:
    """The back end for matrices of this width on this device.

    The `request` "auto" gives Triton wherever a real launch works. Asking for "triton" where it
    cannot run is a RuntimeError. For matrices wider than its widest kernel, both give torch.
    """
    if request not in BACKENDS:
        raise ValueError(f"backend must be one of {', '.join(BACKENDS)}, not {request!r}")
    if uses_triton(device, request) and width <= MOST_WIDTH:
        return triton_code("ragged.fused").TritonBackend("triton")
    return _plain_torch(device)("torch")


def _plain_torch(device: torch.device) -> type[Backend]:
    return StackedBackend if device.type == "cuda" else TorchBackend


def select_without_waiting(
    device: torch.device, width: int, on_compiling: Callable[[], object]
) -> Backend:
    """Like "auto", but plain torch does each step whose kernels are not compiled yet.

    Those kernels then compile in the background, and `on_compiling` is called.
    """
    plain = select_backend(device, "torch", width)
    try:
        with without_waiting():
            best = select_backend(device, "auto", width)
    except StillBuilding:  # Even the trial kernel, which shows that Triton works, is not ready.
        on_compiling()
        return plain
    return best if best == plain else cast(Backend, _TritonOrTorch(best, plain, on_compiling))


class _TritonOrTorch:
    """Has every method of a `Backend`. Each tries Triton first, and then plain torch."""

    def __init__(self, triton: Backend, plain: Backend, on_compiling: Callable[[], object]) -> None:
        self.name, self._triton, self._plain = triton.name, triton, replace(plain, pads_like=triton)
        self._on_compiling = on_compiling

    def __getattr__(self, method: str) -> Callable[..., Any]:
        def step(*arguments: Any, **keywords: Any) -> Any:
            try:
                with without_waiting():
                    return getattr(self._triton, method)(*arguments, **keywords)
            except StillBuilding:
                self._on_compiling()
            return getattr(self._plain, method)(*arguments, **keywords)

        return step
