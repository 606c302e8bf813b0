"""A real launch: Triton can import and still be unable to compile, for want of a C compiler."""

import torch
import triton
import triton.language as tl

from .launch import Launch

_OLDEST = (3, 6)


@triton.jit
def trial_kernel(x: tl.tensor) -> None:
    tl.store(x, tl.load(x) + 1)


def launch_on(device: torch.device) -> None:
    """Raises whatever keeps the kernels from running there."""
    if tuple(map(int, triton.__version__.split(".")[:2])) < _OLDEST:
        raise RuntimeError(f"it is version {triton.__version__}, and 3.6 or later is needed")
    if device.type != "cuda" and not triton.knobs.runtime.interpret:
        raise RuntimeError("it needs a CUDA device")
    x = torch.zeros(1, dtype=torch.int32, device=device)
    Launch(trial_kernel, 1)(x)
    if x.item() != 1:
        raise RuntimeError("a trial kernel gave a wrong result")
