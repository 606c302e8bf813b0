"""Adding a LoRA's branch to the outputs that a linear layer has just computed."""

from contextlib import suppress

from torch import Tensor

from ..runtime.building import KernelFailure, StillBuilding, without_waiting
from ..runtime.dispatch import triton_code, uses_triton
from . import reference
from .reference import RANK_ALIGNMENT

__all__ = ["RANK_ALIGNMENT", "add_branch"]


def add_branch(outputs: Tensor, hidden: Tensor, gains: Tensor, up: Tensor) -> None:
    """outputs += (hidden · gains) @ upᵀ, in place.

    Sampling never waits for the compiler: torch does this until the kernel is ready.

    Args:
        outputs: (tokens, out). It may be some columns of a wider matrix.
        hidden: (tokens, rank), the layer's input times the `down` factors. It is contiguous.
        gains: (rank,), in float32: the strength of each component.
        up: (out, rank), contiguous. The rank is a multiple of `RANK_ALIGNMENT`.
    """
    if not (outputs.requires_grad or hidden.requires_grad or up.requires_grad) and outputs.numel():
        with suppress(StillBuilding, KernelFailure), without_waiting():
            if uses_triton(up.device) and (fused := triton_code("branch.fused")).takes(outputs, up):
                fused.add_branch(outputs, hidden, gains, up)
                return
    reference.add_branch(outputs, hidden, gains, up)
