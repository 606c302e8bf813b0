"""Where a job runs, and how much memory it may use there."""

import torch

from ..core.errors import LoraError

Device = torch.device | str | None

CPU = torch.device("cpu")

# Starting CUDA and loading the kernels takes about this long, so a shorter job stays on the CPU.
_GPU_START_SECONDS = 2.0
# Outside CUDA. On a CPU, larger chunks are no faster.
_FIXED_BUDGET = 160 * 2**20
# A job may use its budget twice: for the chunk at work, and for what it keeps between two passes.
_SHARE_OF_FREE = 0.4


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


def choose_device(request: Device, home: torch.device, cpu_seconds: float) -> torch.device:
    """The device asked for. Else that of the data, or the GPU for work that repays starting it."""
    if request is not None and request != "auto":
        return named_device(request)
    if home == CPU and cpu_seconds > _GPU_START_SECONDS and torch.cuda.is_available():
        return named_device("cuda")
    return home


def memory_budget(device: torch.device) -> int:
    """The bytes that one chunk of layers may take."""
    if device.type != "cuda":
        return _FIXED_BUDGET
    free, _ = torch.cuda.mem_get_info(device)
    stats = torch.cuda.memory_stats_as_nested_dict(device)
    cached = stats["reserved_bytes"]["all"]["current"] - stats["allocated_bytes"]["all"]["current"]
    return int(_SHARE_OF_FREE * (free + cached))
