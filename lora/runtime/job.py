"""Running some work: on one device, within a memory budget, and another way if that one fails."""

import logging
import math
import sys
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from threading import Semaphore
from typing import TypeVar

import torch

from ...kernels.backend import (
    Backend,
    KernelFailure,
    StillBuilding,
    select_backend,
    waiting_at_most,
)
from ..core.errors import LoraError
from ..core.notes import Note, note, warning
from ..core.reports import Report, build_report
from ..core.value import Lora
from . import devices
from .devices import CPU, Workload
from .shelf import Shelf, host_shelf

Progress = Callable[[int, int], object] | None
Result = TypeVar("Result")

_GPU_ATTEMPTS = 4
_REHEARSAL_SECONDS = 3600  # with any limit, kernels are built one at a time
_CUDA_OUT_OF_MEMORY = 2  # cudaErrorMemoryAllocation
_BUILDING = "It ran on the CPU, while the GPU's kernels are made ready for the next time."

_rehearsals = ThreadPoolExecutor(1, "lora-spectra-rehearsal")
_waiting_places = Semaphore(3)  # each rehearsal keeps its LoRAs in memory until its turn is over


@dataclass
class Job:
    """One attempt at some work: where it runs, and what it has used so far."""

    device: torch.device
    origin: torch.device  # where the inputs came from, and where the results go
    request: str = "auto"  # the back end that was asked for
    budget: int = 0  # the bytes that one batch of layers may take
    progress: Progress = None
    notes: list[Note] = field(default_factory=list)
    backends: dict[int, Backend] = field(default_factory=dict)  # those that ran, by width
    largest_batch: int = 0  # in bytes
    done: int = 0
    shelf: Shelf | None = None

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

    def report(
        self, command: str, inputs: Sequence[Lora | str], notes: Iterable[Note] = ()
    ) -> Report:
        """`build_report`, with this job's notes and the back ends that it used."""
        used = sorted({backend.name for backend in self.backends.values()}, reverse=True)
        backend, device = "+".join(used) or "torch", str(self.device)
        return build_report(command, inputs, [*notes, *self.notes], backend=backend, device=device)


@torch.no_grad()
def run(
    work: Callable[[Job], Result],
    workload: Workload,
    device: devices.Device,
    backend: str,
    progress: Progress,
) -> Result:
    """`work(job)`, which may be called several times: see `_attempts` and `_rehearse`.

    `device`, `backend` and `progress` are the arguments that every verb takes.
    """
    if backend == "triton":  # asking for it is asking for the GPU
        workload = workload._replace(cpu_seconds=math.inf)
    is_free = device is None or device == "auto"
    try:
        with waiting_at_most(devices.patience(workload) if is_free else None):
            chosen = devices.choose_device(device, workload, backend)
            return _attempts(work, workload, chosen, backend, progress)
    except StillBuilding:
        pass
    result = work(
        Job(
            CPU,
            CPU,
            "torch",
            devices.memory_budget(CPU),
            progress,
            notes=[note("compiling", _BUILDING)],
        )
    )
    if _waiting_places.acquire(blocking=False):
        rehearsal = _rehearsals.submit(_rehearse, work, devices.named_device("cuda"))
        rehearsal.add_done_callback(lambda _: _waiting_places.release())
    return result


def _attempts(
    work: Callable[[Job], Result],
    workload: Workload,
    device: torch.device,
    backend: str,
    progress: Progress,
) -> Result:
    """Begins again with torch if a kernel fails; with smaller batches, and at last on the CPU,
    if memory runs out."""
    if backend != "auto":
        _select(device, backend, 1)  # one that cannot run is refused even where there is no work
    most, notes = sys.maxsize, list[Note]()
    shelf = host_shelf.get() if device.type == "cuda" else None
    if shelf and not workload.self_contained:  # it reads a model, and has more use for the room
        shelf.kept.clear()
    for _ in range(_GPU_ATTEMPTS):
        job = Job(device, workload.origin, backend, 0, progress, notes=[*notes], shelf=shelf)
        try:
            devices.make_room(device, workload)
            job.budget = min(most, devices.memory_budget(device))
            return work(job)
        except KernelFailure as error:
            if backend != "auto":
                raise LoraError(str(error)) from error
            text = f"Plain torch did the work, more slowly: {error}."
            backend, notes = "torch", [note("kernel_failed", text)]
            continue
        except RuntimeError as error:
            if device == CPU or not _is_out_of_memory(error):
                raise
        most = min(job.budget, job.largest_batch) // 4
        if shelf:
            shelf.kept.clear()
        torch.cuda.empty_cache()
    text = f"{device} ran out of memory, so the work was done on the CPU."
    logging.getLogger(__name__).warning(text)
    notes = [warning("out_of_memory", text)]
    return work(Job(CPU, CPU, "torch", devices.memory_budget(CPU), progress, notes))


@torch.no_grad()
def _rehearse(work: Callable[[Job], object], gpu: torch.device) -> None:
    """Builds a job's kernels by doing it again, in small batches and for no one.

    If that fails, the next such job meets the same fault, and reports it.
    """
    with waiting_at_most(_REHEARSAL_SECONDS):
        work(Job(gpu, CPU, budget=min(map(devices.memory_budget, (gpu, CPU)))))


def _select(device: torch.device, request: str, width: int) -> Backend:
    try:
        return select_backend(device, request, width)
    except (RuntimeError, ValueError) as error:
        if _is_out_of_memory(error):
            raise
        raise LoraError(str(error)) from error


def _is_out_of_memory(error: Exception) -> bool:
    """In torch's allocator, or in a call to CUDA itself, whose error carries CUDA's code."""
    code = getattr(error, "error_code", None)
    return isinstance(error, torch.cuda.OutOfMemoryError) or code == _CUDA_OUT_OF_MEMORY
