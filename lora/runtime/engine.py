"""Running a job over all layers: on one device, within a memory budget."""

import logging
import math
import sys
from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np
import torch

from ...kernels.backend import Backend
from ...kernels.ragged import Ragged, to_device
from ..core.layers import Layer, factors, map_factors
from ..core.limits import Floats
from ..core.reports import Report
from ..core.value import Lora
from ..spectral.forms import Factors
from . import devices
from .backends import Backends
from .batching import Batch, Table
from .transfer import upload

Progress = Callable[[int, int], object] | None
Result = TypeVar("Result")

_ATTEMPTS = 4

_log = logging.getLogger(__name__)


class Job(Table):
    """The layers of some LoRAs, and the device that works on them."""

    def __init__(
        self, loras: Sequence[Lora], device: devices.Device, backend: str, progress: Progress
    ) -> None:
        super().__init__(loras)
        self._request, self._progress = backend, progress
        first = next(iter(self.layers.values()), None)
        self.home = next(factors(first)).device if first else devices.CPU
        wants_gpu = backend == "triton" or self.home != devices.CPU
        seconds = math.inf if wants_gpu else self._cpu_seconds()
        self.device = devices.choose_device(device, self.home, seconds)
        self.backend = Backends(self.device)
        self.budget = self._done = self._largest_chunk = 0
        self._warnings: list[str] = []

    def run(self, work: Callable[[], Result]) -> Result:
        """`work()`, begun again with smaller chunks and at last on the CPU if memory runs out."""
        most = sys.maxsize
        for _ in range(_ATTEMPTS):
            try:
                return self._attempt(work, min(most, devices.memory_budget(self.device)))
            except RuntimeError as error:
                if self.device == devices.CPU or "out of memory" not in str(error):
                    raise
            most = min(self.budget, self._largest_chunk) // 4
            torch.cuda.empty_cache()
        self._warnings.append(f"{self.device} ran out of memory, so the work was done on the CPU.")
        _log.warning(self._warnings[-1])
        self.device = self.home = devices.CPU
        self._request = "torch"
        return self._attempt(work, devices.memory_budget(self.device))

    def batches(
        self, *, joined: bool = False, same_input_size: bool = False, cap: int | None = None
    ) -> list[Batch]:
        """With `cap`, for work that forms no factors wider than that, but for joined inputs."""
        moved = self.device != self.home
        batches: list[Batch] = []
        for group in self.groups(self.backend, joined, same_input_size):
            batches += self.batches_of(group, self.backend(group.width), self.budget, moved, cap)
        self._largest_chunk = max((batch.working_bytes for batch in batches), default=0)
        return batches

    def parts(self, batch: Batch) -> list[Factors]:
        """The batch's factors on the device, for each input that has them."""
        if not batch.plain:
            return [self.expand(x, batch.backend, batch.part_width) for x in batch.layers]
        parts = []
        for i, layers in zip(batch.inputs, batch.layers, strict=True):
            sides = self.columns[i].sides(batch.rows, layers, batch.part_width)
            up, down = (upload(side, self.device) for side in sides)
            parts.append(Factors(batch.backend, up, down, self._scales(layers)))
        return parts

    def expand(self, layers: Sequence[Layer], backend: Backend, width: int) -> Factors:
        """Layers of any kind as factors. They are small to move, so that comes first."""
        plain = [map_factors(x, lambda t: t.to(self.device)).low_rank() for x in layers]
        up = Ragged([x.up.float() for x in plain], width=width)
        down = Ragged([x.down.float() for x in plain], width=width, transposed=True)
        return Factors(backend, up, down, self._scales(plain))

    def values(self, batch: Batch, spectra: torch.Tensor) -> Floats:
        """The batch's singular values on the CPU, once they are known to be finite."""
        values = spectra.cpu().numpy().astype(np.float64)
        finite = np.isfinite(values[:, 0])
        if not finite.all():
            raise self.not_finite(int(batch.rows[finite.argmin()]))
        most = self.shapes.min(1)[batch.rows]
        if most.min() < values.shape[1]:
            values[np.arange(values.shape[1]) >= most[:, None]] = 0
        return values

    def advance(self, rows: int, passes: int = 1) -> None:
        """Tell the caller of progress, which is also its chance to cancel."""
        total = passes * len(self.names)
        self._done = min(self._done + rows, total)
        if self._progress:
            self._progress(self._done, total)

    def report(self, command: str) -> Report:
        many = len(self.loras) > 1
        notes = (f"{x.name}: {note}" if many else note for x in self.loras for note in x.notes)
        return self.backend.report(command, (x.name for x in self.loras), notes, self._warnings)

    def _attempt(self, work: Callable[[], Result], budget: int) -> Result:
        self.budget, self._done, self._largest_chunk = budget, 0, 0
        self.backend = Backends(self.device, self._request)
        with torch.no_grad():
            return work()

    def _scales(self, layers: Sequence[Layer]) -> torch.Tensor:
        with np.errstate(over="ignore"):  # found later, with the layer's name
            return to_device(np.array([x.scale for x in layers], np.float32)[:, None], self.device)

    def _cpu_seconds(self) -> float:
        """A rough guess, for a few cores of a desktop."""
        widths = self.ranks.sum(0).astype(float)
        return float((2e-4 + 1e-10 * widths**2 * (self.shapes.sum(1) + 20 * widths)).sum())
