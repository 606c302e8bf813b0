"""Running a job over all layers: in few batches, within a memory budget, on one device.

A large file has a few microseconds of Python for each layer before that outweighs the kernels, so
the bookkeeping here is comprehensions and numpy, with no torch operation per layer.
"""

import logging
import math
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch

from .. import __version__
from ..kernels.backend import Backend, select_backend
from ..kernels.ragged import STORED_DTYPES, Ragged, small
from . import devices
from .errors import LoraError
from .layers import Kronecker, Layer, factors, map_factors
from .limits import Ints
from .names.kinship import check_shapes
from .packing import Column
from .reports import Report
from .spectral import Factors
from .transfer import upload
from .value import Lora

Progress = Callable[[int, int], object] | None
Result = TypeVar("Result")

# Of one layer of all inputs side by side. A matrix this wide takes a CPU many minutes.
MAX_WIDTH = 16384
_ATTEMPTS = 4

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Batch:
    """Layers that go through the kernels together."""

    rows: Ints  # their places in the job
    inputs: tuple[int, ...]  # the inputs that have them
    layers: list[list[Any]]  # for each of those inputs
    backend: Backend
    part_width: int  # wide enough for any one input's factors
    width: int  # in a merge, for all of them side by side
    plain: bool  # all are LowRank, in a dtype that the kernels read
    held_bytes: int  # to keep their spectral form until a second pass


class Job:
    """The layers of some LoRAs, a row for each name, and the device that works on them."""

    def __init__(
        self, loras: Sequence[Lora], device: devices.Device, backend: str, progress: Progress
    ) -> None:
        self.loras, self._request, self._progress = loras, backend, progress
        # Each name, with its layer in the first input that has it.
        tables = [dict(lora.layers.items()) for lora in loras]
        self.layers: dict[str, Layer] = {}
        for table in (*tables, *tables[-2::-1]):
            self.layers.update(table)
        self.names = list(self.layers)
        self._columns = [Column(list(map(table.get, self.names))) for table in tables]
        sizes = np.stack([column.sizes for column in self._columns])
        self.ranks: Ints = sizes[:, :, 1]  # (inputs, rows); 0 where an input lacks the layer
        self.shapes: Ints = sizes[:, :, ::3].max(0)

        shapes = sizes[:, :, ::3]
        if ((shapes != self.shapes) & (shapes > 0)).any():
            check_shapes(loras)
        for i, row in np.argwhere(sizes[:, :, 1] != sizes[:, :, 2])[:1]:
            cause = f"its factors have the ranks {sizes[i, row, 1]} and {sizes[i, row, 2]}"
            raise LoraError(cause, file=loras[i].name, layer=self.names[row])

        first = next(iter(self.layers.values()), None)
        self.home = next(factors(first)).device if first else devices.CPU
        seconds = math.inf if backend == "triton" else self._cpu_seconds()
        self.device = devices.choose_device(device, self.home, seconds)
        self.budget = self._done = self._largest_chunk = 0
        self._warnings: list[str] = []
        self._backends: dict[int, Backend] = {}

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

    def batches(self, *, joined: bool = False, same_input_size: bool = False) -> list[Batch]:
        """Every row once. What a row is grouped by follows from that row alone, so that its
        result does not depend on the others, nor on the budget."""
        widest = self.ranks.max(0)
        widths = self.ranks.sum(0) if joined else widest
        sizes = self.shapes[:, 1] * same_input_size
        alike, all_kinds = defaultdict(list), [column.kinds for column in self._columns]
        for row, key in enumerate(
            zip(widths.tolist(), widest.tolist(), sizes.tolist(), *all_kinds, strict=True)
        ):
            alike[key].append(row)
        groups: dict[tuple[Any, ...], list[int]] = defaultdict(list)
        for (width, part_width, *rest), rows in alike.items():
            if width > MAX_WIDTH:
                cause = f"its rank of {width} is past the limit of {MAX_WIDTH}"
                raise LoraError(cause, file=self._files(), layer=self.names[rows[0]])
            bucket = self.backend(width).bucket
            groups[(bucket(width), bucket(part_width), *rest)] += rows
        return [
            batch
            for (width, part_width, _, *kinds), rows in groups.items()
            for batch in self._chunks(np.array(rows), width, part_width, kinds)
        ]

    def backend(self, width: int) -> Backend:
        if width not in self._backends:
            try:
                self._backends[width] = select_backend(self.device, self._request, width)
            except (RuntimeError, ValueError) as error:
                if "out of memory" in str(error):
                    raise
                raise LoraError(str(error)) from error
        return self._backends[width]

    def parts(self, batch: Batch) -> list[Factors]:
        """The batch's factors on the device, for each input that has them."""
        if not batch.plain:
            return [self.expand(x, batch.backend, batch.part_width) for x in batch.layers]
        parts = []
        for i, layers in zip(batch.inputs, batch.layers, strict=True):
            sides = self._columns[i].sides(batch.rows, layers, batch.part_width)
            up, down = (upload(side, self.device) for side in sides)
            parts.append(Factors(batch.backend, up, down, self._scales(layers)))
        return parts

    def expand(self, layers: Sequence[Layer], backend: Backend, width: int) -> Factors:
        """Layers of any kind as factors. They are small to move, so that comes first."""
        plain = [map_factors(x, lambda t: t.to(self.device)).low_rank() for x in layers]
        up = Ragged([x.up.float() for x in plain], width=width)
        down = Ragged([x.down.float() for x in plain], width=width, transposed=True)
        return Factors(backend, up, down, self._scales(plain))

    def values(self, batch: Batch, spectra: torch.Tensor) -> np.ndarray:
        """The batch's singular values on the CPU, once they are known to be finite."""
        values = spectra.cpu().numpy().astype(np.float64)
        finite = np.isfinite(values[:, 0])
        if not finite.all():
            raise self._not_finite(int(batch.rows[finite.argmin()]))
        most = self.shapes[batch.rows].min(1)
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
        used = {backend.name for backend in self._backends.values()} or {"torch"}
        many = len(self.loras) > 1
        return {
            "version": __version__,
            "command": command,
            "inputs": [lora.name for lora in self.loras],
            "backend": "+".join(sorted(used, reverse=True)),
            "device": str(self.device),
            "notes": [
                f"{x.name}: {note}" if many else note for x in self.loras for note in x.notes
            ],
            "warnings": list(self._warnings),
        }

    def _attempt(self, work: Callable[[], Result], budget: int) -> Result:
        self.budget, self._done, self._largest_chunk, self._backends = budget, 0, 0, {}
        with torch.no_grad():
            return work()

    def _chunks(self, rows: Ints, width: int, part_width: int, kinds: list[Any]) -> Iterator[Batch]:
        inputs = tuple(i for i, kind in enumerate(kinds) if kind is not type(None))
        plain = all(kinds[i] in STORED_DTYPES for i in inputs)
        rows = rows[np.lexsort(self.shapes[rows].T)]  # results of one shape unpack together
        numbers = self.shapes[rows].sum(1) * self.ranks[:, rows].sum(0)
        cores = max(width**2, len(inputs) * part_width**2)
        # The factors as loaded and joined, the result before and after rounding, and the cores.
        ends = np.cumsum(20 * numbers + 64 * cores)
        copied = not plain or len(inputs) > 1 or self.device != self.home
        start = 0
        while start < len(rows):
            before = int(ends[start - 1]) if start else 0
            fit = int(np.searchsorted(ends, before + self.budget, "right"))
            stop = start + 1 if Kronecker in kinds else max(start + 1, fit)
            self._largest_chunk = max(self._largest_chunk, int(ends[stop - 1]) - before)
            chunk = rows[start:stop].tolist()
            layers = [list(map(self._columns[i].layers.__getitem__, chunk)) for i in inputs]
            held = 4 * int(numbers[start:stop].sum()) * copied + 8 * width**2 * len(chunk)
            backend = self.backend(width)
            yield Batch(rows[start:stop], inputs, layers, backend, part_width, width, plain, held)
            start = stop

    def _scales(self, layers: Sequence[Layer]) -> torch.Tensor:
        with np.errstate(over="ignore"):  # found later, with the layer's name
            return small(np.array([x.scale for x in layers], np.float32)[:, None], self.device)

    def _cpu_seconds(self) -> float:
        """A rough guess, for a few cores of a desktop."""
        widths = self.ranks.sum(0).astype(float)
        return float((2e-4 + 1e-10 * widths**2 * (self.shapes.sum(1) + 20 * widths)).sum())

    def _files(self) -> str:
        return ", ".join(lora.name for lora in self.loras)

    def _not_finite(self, row: int) -> LoraError:
        name = self.names[row]
        for lora, column in zip(self.loras, self._columns, strict=True):
            layer = column.layers[row]
            if layer and not all(t.float().isfinite().all() for t in factors(layer)):
                return LoraError("it holds NaN or infinity", file=lora.name, layer=name)
        return LoraError("its change is too large for float32", file=self._files(), layer=name)
