"""Matrix products that neither autocast nor the TF32 switch can touch."""

from torch import Tensor


def with_float64(x: Tensor) -> Tensor:
    """x on a device that has float64: its own, unless that is MPS."""
    return x.cpu() if x.device.type == "mps" else x


def precise(x: Tensor) -> Tensor:
    return with_float64(x).double()


def matmul(a: Tensor, b: Tensor) -> Tensor:
    return (precise(a) @ precise(b)).to(a.dtype).to(a.device)
