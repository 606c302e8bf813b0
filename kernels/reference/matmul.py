"""Matrix products that neither autocast nor the TF32 switch can touch."""

import torch
from torch import Tensor


def has_plain_float32(device: torch.device) -> bool:
    """Whether torch's own float32 product is known to round no more than float32 does."""
    return (
        device.type == "cpu"
        and torch.get_float32_matmul_precision() == "highest"
        and not torch.is_autocast_enabled("cpu")
    )


def with_float64(x: Tensor) -> Tensor:
    """x on a device that has float64: its own, unless that is MPS."""
    return x.cpu() if x.device.type == "mps" else x


def precise(x: Tensor) -> Tensor:
    return with_float64(x).double()


def matmul(a: Tensor, b: Tensor) -> Tensor:
    return (precise(a) @ precise(b)).to(a.dtype).to(a.device)
