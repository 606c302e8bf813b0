"""Where a job runs, and how much memory it may use there."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import NamedTuple

import torch

from ...kernels.backend import select_backend
from ..core.errors import LoraError

Device = torch.device | str | None

CPU = torch.device("cpu")

# About how long it takes to start CUDA and load the kernels; to launch a job's kernels once that
# is done; to compile them; and for a host to move some of its model off the card and back.
_GPU_START_SECONDS = 2.0
_LAUNCH_SECONDS = 0.001
_COMPILE_SECONDS = 20.0
_UNLOAD_SECONDS = 0.25
# Of the CPU's time: a job that takes less does not repay the many calls of plain torch on a GPU.
_PLAIN_TORCH_SECONDS = 0.05
# Outside CUDA. On a CPU, larger batches are no faster.
_FIXED_BUDGET = 160 * 2**20
# A job may use its budget twice: for the batch at work, and for what it keeps between two passes.
_SHARE_OF_FREE = 0.4

# Set by a host whose models fill the card. It is called with the bytes that should be free there.
free_memory: ContextVar[Callable[[int, torch.device], object] | None]
free_memory = ContextVar("free_memory", default=None)

# Of all jobs so far that a started GPU would have done faster: many short ones repay starting it.
_cpu_seconds_spent = 0.0


class Workload(NamedTuple):
    """What the choice of a device turns on."""

    origin: torch.device  # where the inputs are
    cpu_seconds: float  # a rough guess, for a few cores of a desktop
    # The work reads only LoRAs and changes nothing outside itself, so it can be repeated any time.
    self_contained: bool = False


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


def choose_device(request: Device, workload: Workload, backend: str) -> torch.device:
    """The device asked for. Else that of the inputs, or the GPU if that is faster."""
    global _cpu_seconds_spent
    if request is not None and request != "auto":
        return named_device(request)
    seconds = workload.cpu_seconds
    if workload.origin != CPU or seconds <= _LAUNCH_SECONDS or not torch.cuda.is_available():
        return workload.origin
    if seconds > _GPU_START_SECONDS:
        return named_device("cuda")
    _cpu_seconds_spent += seconds
    if not torch.cuda.is_initialized() and _cpu_seconds_spent <= _GPU_START_SECONDS:
        return CPU
    gpu = named_device("cuda")
    if seconds > _PLAIN_TORCH_SECONDS:
        return gpu
    try:
        return gpu if backend == "auto" and select_backend(gpu).name == "triton" else CPU
    except torch.cuda.OutOfMemoryError:  # not even Triton's trial fits
        return CPU


def patience(workload: Workload) -> float | None:
    """How long a job may wait for its kernels before the CPU does it; None if it must wait.

    It must if the CPU would take longer than compiling. So must a job that starts CUDA for itself
    alone, as in a command: that process would end before its kernels were done.
    """
    seconds = workload.cpu_seconds
    most = _COMPILE_SECONDS if torch.cuda.is_initialized() else _GPU_START_SECONDS
    if workload.origin != CPU or not workload.self_contained or seconds > most:
        return None
    return min(seconds / 3, _GPU_START_SECONDS)


def make_room(device: torch.device, workload: Workload) -> None:
    """Asks the host for the memory of a few batches, if the card lacks it and the job repays it."""
    ask = free_memory.get()
    worth_it = workload.self_contained and workload.cpu_seconds > _UNLOAD_SECONDS
    if ask and worth_it and memory_budget(device) < _FIXED_BUDGET:
        ask(int(_FIXED_BUDGET / _SHARE_OF_FREE), device)


def memory_budget(device: torch.device) -> int:
    """The bytes that one batch of layers may take."""
    if device.type != "cuda":
        return _FIXED_BUDGET
    free, _ = torch.cuda.mem_get_info(device)
    stats = torch.cuda.memory_stats_as_nested_dict(device)
    cached = stats["reserved_bytes"]["all"]["current"] - stats["allocated_bytes"]["all"]["current"]
    return int(_SHARE_OF_FREE * (free + cached))
