"""When torch's own float32 products can be trusted, and float64 for when they cannot."""

import torch
from torch import Tensor


def precision_is_lowered(device: torch.device) -> bool:
    """Whether a switch lets torch's own float32 product round more than float32 does."""
    try:
        highest = torch.get_float32_matmul_precision() == "highest"
    except RuntimeError:  # torch refuses to say once a newer `fp32_precision` switch is set
        return True
    return not highest or torch.is_autocast_enabled(device.type)


def has_plain_float32(device: torch.device) -> bool:
    """Whether torch's own float32 product is known to round no more than float32 does."""
    return device.type == "cpu" and not precision_is_lowered(device)


def product_dtype(device: torch.device) -> torch.dtype:
    """The quickest dtype whose products are as exact as float32's, on a CPU or a CUDA GPU."""
    return torch.float64 if precision_is_lowered(device) else torch.float32


def with_float64(x: Tensor) -> Tensor:
    """x on a device that has float64: its own if that is CUDA, and else the CPU. MPS has none."""
    return x if x.is_cuda else x.cpu()


def precise(x: Tensor) -> Tensor:
    return with_float64(x).double()


def precise_matmul(a: Tensor, b: Tensor) -> Tensor:
    return (precise(a) @ precise(b)).to(a.dtype).to(a.device)
