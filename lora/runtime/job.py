"""Running a verb's work once, on one device, with one retry if a kernel fails or memory is full."""

import math
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar

import torch

from ...kernels.backend import Backend, KernelFailure, select_backend, select_without_waiting
from ..core.errors import LoraError
from ..core.notes import Note, note, warning
from ..core.reports import Report, build_report
from ..core.value import Lora
from . import devices
from .devices import CPU, Device, Workload

Progress = Callable[[int, int], object] | None
Result = TypeVar("Result")

# A process cannot end while a kernel compiles. So a job that starts CUDA for itself, as a single
# command does, uses Triton only if a CPU would need longer for the job than compiling takes.
_COMPILE_SECONDS = 20.0
_CUDA_OUT_OF_MEMORY = 2  # CUDA's code cudaErrorMemoryAllocation


@dataclass(frozen=True)
class Run:
    """How the user wants a verb to run. `resize` explains these three arguments."""

    device: Device = None
    backend: str = "auto"
    progress: Progress = None


@dataclass
class Job:
    """One attempt at some work: where it runs, and what it has used and noted so far."""

    device: torch.device
    origin: torch.device  # where the inputs came from, and where the results go
    request: str = "auto"  # the back end that was asked for
    budget: int = 0  # the bytes that one batch of layers may take
    progress: Progress = None
    waits_for_kernels: bool = True  # If False, torch does each step whose kernels are not ready.
    notes: list[Note] = field(default_factory=list)
    done: int = 0  # the steps of progress so far
    _backends: dict[int, Backend] = field(default_factory=dict)  # by the width of their matrices
    _compiling: list[int] = field(default_factory=list)  # the widths whose kernels were not ready

    def backend(self, width: int) -> Backend:
        """The back end for matrices of this width. The report will name it."""
        if width not in self._backends:
            self._backends[width] = self.select(width)
        return self._backends[width]

    def advance(self, steps: int, total: int) -> None:
        """Reports progress to the caller, who may raise an exception to cancel the job."""
        self.done = min(self.done + steps, total)
        if self.progress:
            self.progress(self.done, total)

    def report(
        self,
        command: str,
        inputs: Sequence[Lora | str],
        notes: Iterable[Note] = (),
        accounted: Collection[str] | None = None,
    ) -> Report:
        """`build_report`, with this job's notes and the back ends that it used."""
        notes, used = [*notes, *self.notes], {x.name for x in self._backends.values()}
        if self._compiling or not used:
            used.add("torch")
        if self._compiling:
            notes.append(
                note("compiling", "Plain torch did the steps whose kernels still compile.")
            )
        backend = "+".join(sorted(used, reverse=True))
        return build_report(
            command, inputs, notes, accounted=accounted, backend=backend, device=str(self.device)
        )

    def select(self, width: int) -> Backend:
        """Like `backend`, but the report does not count it as used."""
        try:
            if self.waits_for_kernels or self.request != "auto":
                return select_backend(self.device, self.request, width)
            compiling = self._compiling  # A reference to `self` would keep the job's tensors alive.
            return select_without_waiting(self.device, width, lambda: compiling.append(width))
        except (RuntimeError, ValueError) as error:
            if _is_out_of_memory(error):
                raise
            raise LoraError(str(error)) from error


@torch.no_grad()
def run_job(work: Callable[[Job], Result], workload: Workload, run: Run) -> Result:
    """Calls `work(job)`. After a failure it is called again, so it must be safe to repeat.

    If a kernel fails, plain torch does the job. If the GPU runs out of memory, the CPU does it.
    """
    if run.backend == "triton":  # Asking for Triton is asking for the GPU.
        workload = workload._replace(cpu_seconds=math.inf)
    cuda_was_running = torch.cuda.is_initialized()
    device = devices.choose_device(run.device, workload)
    # Where the user chose the device, every run takes the same route and so gives the same bytes.
    user_chose = run.device not in (None, "auto") or device == workload.origin
    short = workload.cpu_seconds < _COMPILE_SECONDS
    if run.backend == "auto" and short and not (user_chose or cuda_was_running):
        run = replace(run, backend="torch")

    def attempt(device: torch.device, backend: str, *notes: Note) -> Result:
        origin, budget = CPU if device == CPU else workload.origin, devices.memory_budget(device)
        job = Job(device, origin, backend, budget, run.progress, user_chose, list(notes))
        if backend != "auto":
            job.select(1)  # A back end that cannot run is refused, even if there is no work.
        return work(job)

    try:
        try:
            return attempt(device, run.backend)
        except KernelFailure as error:
            if run.backend != "auto":
                raise LoraError(str(error)) from error
            failure = note("kernel_failed", f"Plain torch did the work, more slowly: {error}.")
        return attempt(device, "torch", failure)
    except RuntimeError as error:
        if device == CPU or not _is_out_of_memory(error):
            raise
    torch.cuda.empty_cache()
    text = f"{device} ran out of memory, so the work was done on the CPU."
    return attempt(CPU, "torch", warning("out_of_memory", text))


def _is_out_of_memory(error: Exception) -> bool:
    """Torch's allocator raises a class of its own. A direct call to CUDA gives CUDA's code."""
    code = getattr(error, "error_code", None)
    return isinstance(error, torch.cuda.OutOfMemoryError) or code == _CUDA_OUT_OF_MEMORY
