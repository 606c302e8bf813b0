"""Where a job runs, and how much memory it may use there."""

from typing import NamedTuple

import torch

from ..core.errors import LoraError

Device = torch.device | str | None

CPU = torch.device("cpu")

# Starting CUDA and loading the kernels takes about this long, so a shorter job stays on the CPU.
_GPU_START_SECONDS = 2.0
# Outside CUDA. On a CPU, larger batches are no faster.
_FIXED_BUDGET = 160 * 2**20
# A job may use its budget twice: for the batch at work, and for what it keeps between two passes.
_SHARE_OF_FREE = 0.4


class Workload(NamedTuple):
    """What the choice of a device turns on."""

    origin: torch.device  # where the inputs are
    cpu_seconds: float  # a rough guess, for a few cores of a desktop


def named_device(device: torch.device | str) -> torch.device:
    """The device of this name, with its index, once it is known to work."""
    try:
        named = torch.device(device)
    except RuntimeError as error:
        raise LoraError(f"there is no device {device!r}: try cpu, cuda or cuda:1") from error
    try:
        found = torch.empty(0, device=named).device
    except (RuntimeError, AssertionError, ImportError) as error:
        cause = str(error).partition("\n")[0].partition(". ")[0]
        raise LoraError(f"cannot use the device {str(device)!r}: {cause}") from error
    if found.type == "meta":
        raise LoraError("cannot use the device 'meta': it holds no values")
    return found


def choose_device(request: Device, workload: Workload) -> torch.device:
    """The device asked for. Else that of the inputs, or the GPU if that repays starting it."""
    if request is not None and request != "auto":
        return named_device(request)
    worth_it = workload.origin == CPU and workload.cpu_seconds > _GPU_START_SECONDS
    return named_device("cuda") if worth_it and torch.cuda.is_available() else workload.origin


def memory_budget(device: torch.device) -> int:
    """The bytes that one batch of layers may take."""
    if device.type != "cuda":
        return _FIXED_BUDGET
    free, _ = torch.cuda.mem_get_info(device)
    stats = torch.cuda.memory_stats_as_nested_dict(device)
    cached = stats["reserved_bytes"]["all"]["current"] - stats["allocated_bytes"]["all"]["current"]
    return int(_SHARE_OF_FREE * (free + cached))
