"""Factors for changes that come as dense matrices, as in extraction, and the cut of those factors.

A model's changes are too large to hold. So each pass makes them anew, a few at a time, and keeps
only their leading components. Further passes look deeper into the layers that may keep more.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..core.errors import LoraError
from ..core.layers import LowRank, map_factors
from ..core.limits import Floats, Limits, losses
from ..core.reports import CutReport, RankPoint
from ..core.value import Lora
from ..families.family import pattern
from ..runtime.batching import split
from ..runtime.devices import CPU, Workload
from ..runtime.dtypes import dtype_name
from ..runtime.job import Job
from ..runtime.table import tabulate
from .allocation import allocate
from .budgets import Budget
from .cut import OutOfReach, cut
from .noise import Noise
from .range_finder import Probes, Sketch, probes, sketch, sketch_width
from .source import Source

# A layer's change by its key: (out, in, *kernel) in float32 on the device, free to be overwritten.
# None for one that has no change.
Change = Callable[[str, torch.device], Tensor | None]

_FIRST_RANK = 64  # of the first pass, under a limit that does not state a rank
_MOST_BATCH_BYTES = 2**32
_CPU_SECONDS_PER_VALUE = 2e-8


def workload(values: int) -> Workload:
    """Of dense changes with about this many values in all."""
    return Workload(CPU, _CPU_SECONDS_PER_VALUE * values)


class Found(NamedTuple):
    """A layer's leading components."""

    layer: LowRank
    s: Floats
    rest: float  # the energy beyond them

    def reach(self, limits: Limits) -> int:
        """The most components that the layer could have and keep."""
        if self.s[-1] == 0 or self.rest == 0:
            return len(self.s)
        return min(*self.layer.shape, limits.rank or math.prod(self.layer.shape))

    def at_best(self, limits: Limits) -> tuple[Floats, float]:
        """`s` and `rest`, if the components not yet seen are as strong as the last one seen."""
        s, rest, reach = self.s, self.rest, self.reach(limits)
        if limits.size_mb is not None:  # it takes fewer passes if no layer promises too much
            reach = min(reach, 2 * len(s))
        if len(s) >= reach:
            return s, rest
        count = min(math.ceil(rest / s[-1] ** 2), min(self.layer.shape) - len(s))
        unseen = np.full(min(count, reach - len(s)), math.sqrt(rest / count))
        return np.r_[s, unseen], rest * (1 - len(unseen) / count)


@dataclass
class Search:
    """The components found so far. It outlives a job that runs out of memory, and goes on."""

    change: Change
    limits: Limits
    seed: int
    inputs: list[str]  # the names of the files
    found: dict[str, Found] = field(default_factory=dict)  # by key; none for an unchanged layer
    noise: Mapping[str, Noise] = field(default_factory=dict)  # by key, once its change is made
    noisy: set[str] = field(default_factory=set)  # the layers in which that noise was then seen

    def first_pass(self, job: Job, keys: Iterable[str]) -> None:
        if not isinstance(self.seed, int) or not 0 <= self.seed < 2**64:
            raise LoraError(f"the seed must be a whole number from 0 to 2⁶⁴ − 1, not {self.seed}")
        rank = self.limits.rank or _FIRST_RANK
        rank = rank if self._only_rank else min(rank, _FIRST_RANK)
        self._look(job, {key: rank for key in keys if key not in self.found})

    def cut(
        self,
        job: Job,
        names: Mapping[str, str],
        template: Lora,
        command: str,
    ) -> tuple[Lora, CutReport]:
        """After the first pass: looks as deep as the limits need, and cuts as `cut.cut` does.

        `names` has each layer's name in the result, by its key.
        """
        step = {"command": command, "inputs": self.inputs, "seed": self.seed}
        keys = sorted(self.found, key=names.__getitem__)
        while True:
            found = {key: self.found[key] for key in keys}
            whole = replace(template, layers={names[key]: x.layer for key, x in found.items()})
            if wanted := self._wanting_more(found, whole, step):
                self._look_deeper(job, wanted)
                continue
            source = Source(tabulate([whole]), rest=np.array([x.rest for x in found.values()]))
            try:
                silent = replace(job, progress=None)
                lora, report = cut(silent, source, self.limits, template, step)
            except OutOfReach as error:  # rounding has cost more than was planned for
                self._look_deeper(job, self._still_open(error, self.limits.dtype or template.dtype))
                continue
            uniform = self._uniform_if_known(report)
            return lora, {**report, "inputs": self.inputs, "uniform": uniform}

    def _wanting_more(
        self,
        found: Mapping[str, Found],
        whole: Lora,
        step: Mapping[str, object],
    ) -> dict[str, int]:
        """The layers that may deserve more components than were found, each with how many.

        It plans the cut of `whole`, whose layers are those `found`, as if each were `at_best`.
        """
        spectra, rest = _stacked([x.at_best(self.limits) for x in found.values()])
        if self.limits.shared and found:
            budget = Budget.of(whole, step, whole.layers, spectra, rest, self.limits.dtype)
            plan = allocate(budget, self.limits)
            if not plan.feasible:
                return {}  # the cut will measure whether it truly is not
            ranks = plan.ranks
        else:
            ranks = self.limits.ranks(losses(spectra, rest))
        wanted = zip(found, ranks.tolist(), strict=True)
        return {key: rank for key, rank in wanted if rank > len(found[key].s)}

    def _uniform_if_known(self, report: CutReport) -> RankPoint | None:
        """What one rank for all would do is known only if every layer was seen beyond that rank."""
        point = report["uniform"]
        unseen = point and any(
            len(x.s) < min(point["rank"] + 1, x.reach(self.limits)) for x in self.found.values()
        )
        return None if unseen else point

    @property
    def _only_rank(self) -> bool:
        return self.limits.given().keys() == {"rank"}

    def _still_open(self, error: OutOfReach, dtype: torch.dtype) -> dict[str, int]:
        """The layers in which a deeper look could bring the error within its limit.

        None of them wants a certain rank, so each has 0. If there is no such layer, it raises.
        """
        keys = [key for key, x in self.found.items() if len(x.s) < x.reach(self.limits)]
        if not keys:
            raise error
        if error.rounding > (self.limits.max_error or 0):
            raise LoraError(
                f"cannot keep the error within {self.limits.max_error:g} in {dtype_name(dtype)}: "
                f"rounding alone costs {error.rounding:.3g} or more",
                file=error.file,
            ) from None
        return dict.fromkeys(keys, 0)

    def _look_deeper(self, job: Job, wanted: Mapping[str, int]) -> None:
        """A pass that at least doubles the components of these layers, as far as the cap allows."""
        ranks = {}
        for key, rank in wanted.items():
            # Under a shared budget, one layer's unseen components can seem worth all of it.
            least = max(2 * len(self.found[key].s), 0 if self.limits.shared else rank)
            power = 2 ** math.ceil(math.log2(least))  # few distinct ranks make for large batches
            ranks[key] = min(power, self.limits.rank or power)
        self._look(job, ranks)

    def _look(self, job: Job, ranks: Mapping[str, int]) -> None:
        """One pass, which finds this many components of each of these layers."""
        # Layers at one place in different blocks have one shape, as a rule.
        keys = sorted(ranks, key=lambda key: (pattern(key), ranks[key], key))
        changes: dict[str, Tensor] = {}

        def made() -> Iterator[tuple[str, int]]:
            for done, key in enumerate(keys):
                if job.progress:
                    job.progress(done, len(keys))
                if (change := self.change(key, job.device)) is not None:
                    changes[key], size = change, change.nbytes
                    del change
                    yield key, size

        # A CPU gains nothing from a batch. On a GPU, stacking one takes as much room again.
        room = min(_MOST_BATCH_BYTES, job.budget // 2) if job.device.type == "cuda" else 0
        probe = probes(self.seed)
        for run in split(made(), room):
            groups: dict[tuple[torch.Size, int], list[str]] = {}
            for key in run:
                groups.setdefault((changes[key].shape, ranks[key]), []).append(key)
            queued = [
                self._sketch(job, [changes.pop(key) for key in group], rank, probe)
                for (_, rank), group in groups.items()
            ]
            for ((shape, _), group), result in zip(groups.items(), queued, strict=True):
                self._record(job, group, tuple(shape[2:]), result)
        self._place(job)
        if job.progress and keys:
            job.progress(len(keys), len(keys))

    def _sketch(self, job: Job, changes: list[Tensor], rank: int, probe: Probes) -> Sketch:
        batch = (torch.stack(changes) if len(changes) > 1 else changes[0][None]).flatten(2)
        changes.clear()  # frees their memory
        _, out, inputs = batch.shape
        rank = min(rank, out, inputs)
        width = sketch_width(rank, (out, inputs))
        if width == min(out, inputs) and not self._only_rank:
            rank = min(width, self.limits.rank or width)  # they all come at no further cost
        return sketch(batch, rank, job.backend(width), probe)

    def _record(self, job: Job, keys: list[str], kernel: tuple[int, ...], result: Sketch) -> None:
        spectra, rests = result.s.cpu().double().numpy(), result.rest.cpu().double().square().sum(1)
        place = self._room_for_factors(job)
        for key, up, down, s, rest in zip(
            keys, result.up.to(place), result.down.to(place), spectra, rests.tolist(), strict=True
        ):
            if not (np.isfinite(s).all() and math.isfinite(rest)):
                raise self._not_finite(job, key)
            if key in self.noise and (clear := self.noise[key].above(s, rest)):
                self.noisy.add(key)
                count, rest = clear
                up, down, s = up[:, :count].contiguous(), down[:count], s[:count]
            if len(s) and s[0] > 0:
                self.found[key] = Found(LowRank(up, down, 1.0, kernel), s, rest)

    def _room_for_factors(self, job: Job) -> torch.device:
        """The job's device, where the cut will want them, until they take half its budget."""
        if job.device == CPU:
            return CPU
        held = sum(x.layer.up.nbytes + x.layer.down.nbytes for x in self.found.values())
        return job.device if 2 * held < job.budget else CPU

    def _place(self, job: Job) -> None:
        """Brings all factors to one device."""
        place = self._room_for_factors(job)
        for key, x in self.found.items():
            if x.layer.up.device != place:
                self.found[key] = x._replace(layer=map_factors(x.layer, lambda t: t.to(place)))

    def _not_finite(self, job: Job, key: str) -> LoraError:
        change = self.change(key, job.device)  # the sketch has overwritten it
        if change is not None and not change.isfinite().all():
            cause = "its weights hold NaN or infinity"
            return LoraError(cause, file=" or ".join(self.inputs), layer=key)
        cause = "its change is too large for float32, or its SVD failed"
        return LoraError(cause, file=" and ".join(self.inputs), layer=key)


def _stacked(guesses: list[tuple[Floats, float]]) -> tuple[Floats, Floats]:
    """Each layer's `s` and `rest` as one table of spectra, padded with zeros, and one of rests."""
    spectra = np.zeros((len(guesses), max((len(s) for s, _ in guesses), default=1)))
    for row, (s, _) in zip(spectra, guesses, strict=True):
        row[: len(s)] = s
    return spectra, np.array([rest for _, rest in guesses])
