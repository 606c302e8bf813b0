"""Running some work: on one device, within a memory budget, and again if memory runs out."""

import logging
import math
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import TypeVar

import torch

from ... import __version__
from ...kernels.backend import Backend, select_backend
from ..core.errors import LoraError
from ..core.reports import Report
from . import devices

Progress = Callable[[int, int], object] | None
Result = TypeVar("Result")

_GPU_ATTEMPTS = 4


@dataclass
class Job:
    """One attempt at some work: where it runs, and what it has used so far."""

    device: torch.device
    origin: torch.device  # where the inputs came from, and where the results go
    request: str = "auto"  # the back end that was asked for
    budget: int = 0  # the bytes that one batch of layers may take
    progress: Progress = None
    warnings: list[str] = field(default_factory=list)
    backends: dict[int, Backend] = field(default_factory=dict)  # those that ran, by width
    largest_batch: int = 0  # in bytes
    done: int = 0

    def backend(self, width: int) -> Backend:
        """The back end for matrices this wide. The report will name it."""
        if width not in self.backends:
            self.backends[width] = _select(self.device, self.request, width)
        return self.backends[width]

    def advance(self, steps: int, total: int) -> None:
        """Tell the caller of progress, which is also its chance to cancel."""
        self.done = min(self.done + steps, total)
        if self.progress:
            self.progress(self.done, total)

    def report(self, command: str, inputs: Iterable[str], notes: Iterable[str]) -> Report:
        """The fields that every report has."""
        used = {backend.name for backend in self.backends.values()} or {"torch"}
        return {
            "version": __version__,
            "command": command,
            "inputs": list(inputs),
            "backend": "+".join(sorted(used, reverse=True)),
            "device": str(self.device),
            "notes": list(notes),
            "warnings": list(self.warnings),
        }


@torch.no_grad()
def run(
    work: Callable[[Job], Result],
    workload: devices.Workload,
    device: devices.Device,
    backend: str,
    progress: Progress,
) -> Result:
    """`work(job)`, begun again with smaller batches and at last on the CPU if memory runs out.

    `device`, `backend` and `progress` are the arguments that every verb takes.
    """
    if backend == "triton":  # asking for it is asking for the GPU
        workload = workload._replace(cpu_seconds=math.inf)
    chosen, most = devices.choose_device(device, workload), sys.maxsize
    if backend != "auto":
        _select(chosen, backend, 1)  # one that cannot run is refused even where there is no work
    for _ in range(_GPU_ATTEMPTS):
        budget = min(most, devices.memory_budget(chosen))
        job = Job(chosen, workload.origin, backend, budget, progress)
        try:
            return work(job)
        except RuntimeError as error:
            if chosen == devices.CPU or not _is_out_of_memory(error):
                raise
        most = min(budget, job.largest_batch) // 4
        torch.cuda.empty_cache()
    warning = f"{chosen} ran out of memory, so the work was done on the CPU."
    logging.getLogger(__name__).warning(warning)
    cpu = devices.CPU
    return work(Job(cpu, cpu, "torch", devices.memory_budget(cpu), progress, [warning]))


def _select(device: torch.device, request: str, width: int) -> Backend:
    try:
        return select_backend(device, request, width)
    except (RuntimeError, ValueError) as error:
        if _is_out_of_memory(error):
            raise
        raise LoraError(str(error)) from error


def _is_out_of_memory(error: Exception) -> bool:
    # By its text, since Triton and CUDA's libraries do not raise torch's OutOfMemoryError.
    return "out of memory" in str(error)
