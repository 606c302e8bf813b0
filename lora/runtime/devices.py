"""Which device a job runs on, and how much memory it may use there."""

from typing import NamedTuple

import torch

from ..core.errors import LoraError

Device = torch.device | str | None

CPU = torch.device("cpu")

# A job goes to the GPU if it would take a CPU longer than this. The first figure is about the cost
# of many small calls to a GPU, and the second is about the cost of starting CUDA.
_GPU_CALL_SECONDS = 0.05
_GPU_START_SECONDS = 2.0
_CPU_BYTES_PER_SECOND = 2e8  # about how fast a CPU resizes LoRA files

# The bytes that one batch may take on other devices than CUDA. Larger batches are no faster there.
_FIXED_BUDGET = 160 * 2**20
# A job may use its budget twice: for the current batch, and for what it keeps between two passes.
_SHARE_OF_FREE_MEMORY = 0.4


class Workload(NamedTuple):
    """The two facts about a job that decide its device."""

    origin: torch.device  # where its inputs are
    cpu_seconds: float  # a rough estimate, for a few cores of a desktop computer


def choose_device(request: Device, workload: Workload) -> torch.device:
    """The device that the user named, or else the device of the inputs.

    Inputs on the CPU go to a CUDA GPU if there is one, and the job is long enough to gain from it.
    """
    if request is not None and request != "auto":
        return named_device(request)
    threshold = _GPU_CALL_SECONDS if torch.cuda.is_initialized() else _GPU_START_SECONDS
    if workload.origin == CPU and workload.cpu_seconds > threshold and torch.cuda.is_available():
        return named_device("cuda")
    return workload.origin


def start_cuda_for(total_bytes: int) -> None:
    """For a job on many files: each may be too small to be worth starting CUDA, but not all."""
    if total_bytes / _CPU_BYTES_PER_SECOND > _GPU_START_SECONDS and torch.cuda.is_available():
        torch.cuda.init()


def named_device(device: torch.device | str) -> torch.device:
    """The device of this name, with its index. A device that does not work is a LoraError."""
    try:
        named = torch.device(device)
    except RuntimeError as error:
        raise LoraError(f"there is no device {device!r}: try cpu, cuda or cuda:1") from error
    try:
        working = torch.empty(0, device=named).device
    except (RuntimeError, AssertionError, ImportError) as error:
        cause = str(error).partition("\n")[0].partition(". ")[0]
        raise LoraError(f"cannot use the device {str(device)!r}: {cause}") from error
    if working.type == "meta":
        raise LoraError("cannot use the device 'meta': it holds no values")
    return working


def memory_budget(device: torch.device) -> int:
    """The bytes that one batch of layers may take on this device."""
    if device.type != "cuda":
        return _FIXED_BUDGET
    return int(_SHARE_OF_FREE_MEMORY * free_gpu_bytes(device))


def free_gpu_bytes(device: torch.device) -> int:
    """The free memory of a CUDA GPU, including what torch has reserved and does not use."""
    stats = torch.cuda.memory_stats_as_nested_dict(device)  # The flat form takes much longer.
    unused = stats["reserved_bytes"]["all"]["current"] - stats["allocated_bytes"]["all"]["current"]
    return torch.cuda.mem_get_info(device)[0] + unused
