"""Turning dense changes, such as the difference of two checkpoints, into a truncated LoRA.

All of a model's changes together are too large to hold. So each pass computes them again, a few at
a time, and keeps only their leading singular components. The first pass finds a fixed number. If
the limit could use more of some layers, further passes find more of those.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..core.errors import LoraError
from ..core.layers import LowRank, map_factors
from ..core.limits import Floats, Limits, losses, padded_spectra, relative
from ..core.recipe import recorded_name
from ..core.reports import RankPoint, ResizeReport
from ..core.value import Lora
from ..families.blocks import block_of
from ..families.family import pattern
from ..runtime.batching import split, tabulate
from ..runtime.devices import CPU, Workload
from ..runtime.dtypes import dtype_name
from ..runtime.job import Job
from .budget import Budget
from .noise import Noise
from .range_finder import PartialSVD, Probes, partial_svd, probes, vectors_needed
from .rank_allocation import allocate
from .source import LayerSource
from .truncation import OutOfReach, truncate

# Computes one layer's change from its key, or gives None if it has none. The change is a float32
# tensor of shape (out, in, *kernel) on the given device, and may be overwritten.
ChangeFunction = Callable[[str, torch.device], Tensor | None]

_FIRST_RANK = 64  # of the first pass, if the limit is not a rank
_MOST_BATCH_BYTES = 2**32
_CPU_SECONDS_PER_VALUE = 2e-8


def workload(values: int) -> Workload:
    """The workload of dense changes with about this many values in all."""
    return Workload(CPU, _CPU_SECONDS_PER_VALUE * values)


class Components(NamedTuple):
    """The leading components of one layer that are known so far."""

    layer: LowRank
    s: Floats
    rest: float  # the energy of all other components

    def most_rank(self, limits: Limits) -> int:
        """The highest rank that the layer could have in the result."""
        if self.s[-1] == 0 or self.rest == 0:
            return len(self.s)
        return min(*self.layer.shape, limits.rank or math.prod(self.layer.shape))

    def optimistic(self, limits: Limits) -> tuple[Floats, float]:
        """`s` and `rest` if the unknown components were as strong as the last known one."""
        s, rest, most = self.s, self.rest, self.most_rank(limits)
        if limits.size_mb is not None:  # With a modest guess for each layer, it takes fewer passes.
            most = min(most, 2 * len(s))
        if len(s) >= most:
            return s, rest
        count = min(math.ceil(rest / s[-1] ** 2), min(self.layer.shape) - len(s))
        unknown = np.full(min(count, most - len(s)), math.sqrt(rest / count))
        return np.r_[s, unknown], rest * (1 - len(unknown) / count)


@dataclass
class Search:
    """The search for every layer's components. If a job runs out of memory, its retry goes on."""

    change: ChangeFunction
    limits: Limits
    seed: int
    inputs: list[str]  # the names of the files
    about: Mapping[str, object]  # what the recipe says of them besides, such as their hashes
    layers: dict[str, Components] = field(default_factory=dict)  # by key, if the layer changed
    noise: Mapping[str, Noise] = field(default_factory=dict)  # by key; `change` fills this in
    # For each layer in which that noise was detected, the energy under the noise floor.
    noisy: dict[str, float] = field(default_factory=dict)

    def first_pass(self, job: Job, keys: Iterable[str]) -> None:
        if not isinstance(self.seed, int) or not 0 <= self.seed < 2**64:
            raise LoraError(f"the seed must be a whole number from 0 to 2⁶⁴ − 1, not {self.seed}")
        rank = self.limits.rank or _FIRST_RANK
        rank = rank if self._only_rank else min(rank, _FIRST_RANK)
        self._find(job, {key: rank for key in keys if key not in self.layers})

    def truncate(
        self, job: Job, names: Mapping[str, str], template: Lora, command: str
    ) -> tuple[Lora, ResizeReport]:
        """After the first pass: finds as many components as the limits need, and truncates.

        `names` has each layer's name in the result, by its key. `template` is as for `truncate`.
        """
        step: dict[str, object] = {
            "command": command,
            "inputs": [*map(recorded_name, self.inputs)],
            **self.about,
            "seed": self.seed,
        }
        keys = sorted(self.layers, key=names.__getitem__)
        while True:
            known = replace(template, layers={names[key]: self.layers[key].layer for key in keys})
            if wanted := self._wanted_ranks(keys, known, step):
                self._find_more(job, wanted)
                continue
            rest = np.array([self.layers[key].rest for key in keys])
            source = LayerSource(tabulate([known]), rest=rest)
            try:
                silent = replace(job, progress=None)
                lora, report = truncate(silent, source, self.limits, template, step)
            except OutOfReach as error:  # Rounding has cost more than was expected.
                self._find_more(job, self._unfinished(error, self.limits.dtype or template.dtype))
                continue
            report["inputs"], report["uniform"] = self.inputs, self._uniform_if_known(report)
            if self.noisy:
                _add_noise(report, {names[key]: x for key, x in self.noisy.items()}, template)
                step = {**lora.recipe[-1], "error": float(f"{report['error']:.6g}")}
                lora = replace(lora, recipe=(*template.recipe, step))
            return lora, report

    @property
    def _only_rank(self) -> bool:
        return self.limits.given().keys() == {"rank"}

    def _wanted_ranks(
        self, keys: list[str], known: Lora, step: Mapping[str, object]
    ) -> dict[str, int]:
        """The layers that would get more components than are known, if all were `optimistic`."""
        guesses = [self.layers[key].optimistic(self.limits) for key in keys]
        spectra, rest = padded_spectra([s for s, _ in guesses]), np.array([x for _, x in guesses])
        if self.limits.shares_budget and keys:
            budget = Budget.of(known, step, known.layers, spectra, rest, self.limits.dtype)
            allocation = allocate(budget, self.limits)
            if not allocation.feasible:
                return {}  # `truncate` will measure whether the limit is really out of reach.
            ranks = allocation.ranks
        else:
            ranks = self.limits.ranks(losses(spectra, rest))
        wanted = zip(keys, ranks.tolist(), strict=True)
        return {key: rank for key, rank in wanted if rank > len(self.layers[key].s)}

    def _uniform_if_known(self, report: ResizeReport) -> RankPoint | None:
        """The result of one rank for all layers is known only if all are known beyond that rank."""
        point = report["uniform"]
        unknown = point and any(
            len(x.s) < min(point["rank"] + 1, x.most_rank(self.limits))
            for x in self.layers.values()
        )
        return None if unknown else point

    def _unfinished(self, error: OutOfReach, dtype: torch.dtype) -> dict[str, int]:
        """The layers that have more components to find. It raises if finding them cannot help."""
        keys = [key for key, x in self.layers.items() if len(x.s) < x.most_rank(self.limits)]
        if not keys:
            raise error
        if error.rounding > (self.limits.max_error or 0):
            raise LoraError(
                f"cannot keep the error within {self.limits.max_error:g} in {dtype_name(dtype)}: "
                f"rounding alone costs {error.rounding:.3g} or more",
                file=error.file,
            ) from None
        return dict.fromkeys(keys, 0)

    def _find_more(self, job: Job, wanted: Mapping[str, int]) -> None:
        """A pass that at least doubles the components of these layers, as far as the cap allows."""
        ranks = {}
        for key, rank in wanted.items():
            # Under a shared budget, one optimistic layer can seem to deserve all of it.
            least = max(2 * len(self.layers[key].s), 0 if self.limits.shares_budget else rank)
            power = 2 ** math.ceil(math.log2(least))  # Few different ranks give large batches.
            ranks[key] = min(power, self.limits.rank or power)
        self._find(job, ranks)

    def _find(self, job: Job, ranks: Mapping[str, int]) -> None:
        """One pass, which finds this many components of each of these layers."""
        # Layers at the same place in different blocks usually have the same shape.
        keys = sorted(ranks, key=lambda key: (pattern(key), ranks[key], key))
        changes: dict[str, Tensor] = {}

        def computed() -> Iterator[tuple[str, int]]:
            for done, key in enumerate(keys):
                if job.progress:
                    job.progress(done, len(keys))
                if (change := self.change(key, job.device)) is not None:
                    changes[key], size = change, change.nbytes
                    del change
                    yield key, size

        # A CPU gains nothing from a batch. On a GPU, stacking a batch takes as much memory again.
        room = min(_MOST_BATCH_BYTES, job.budget // 2) if job.device.type == "cuda" else 0
        probe = probes(self.seed)
        for batch in split(computed(), room):
            groups: dict[tuple[torch.Size, int], list[str]] = {}
            for key in batch:
                groups.setdefault((changes[key].shape, ranks[key]), []).append(key)
            svds = [
                self._decompose(job, [changes.pop(key) for key in group], rank, probe)
                for (_, rank), group in groups.items()
            ]
            for ((shape, _), group), result in zip(groups.items(), svds, strict=True):
                self._record(job, group, tuple(shape[2:]), result)
        device = self._device_for_factors(job)
        for key, x in self.layers.items():
            self.layers[key] = x._replace(layer=map_factors(x.layer, lambda t: t.to(device)))
        if job.progress and keys:
            job.progress(len(keys), len(keys))

    def _decompose(self, job: Job, changes: list[Tensor], rank: int, probe: Probes) -> PartialSVD:
        batch = (torch.stack(changes) if len(changes) > 1 else changes[0][None]).flatten(2)
        changes.clear()  # This frees their memory.
        _, out, inputs = batch.shape
        rank = min(rank, out, inputs)
        width = vectors_needed(rank, (out, inputs))
        if width == min(out, inputs) and not self._only_rank:
            rank = min(width, self.limits.rank or width)  # A whole SVD gives all at no extra cost.
        return partial_svd(batch, rank, job.backend(width), probe)

    def _record(
        self, job: Job, keys: list[str], kernel: tuple[int, ...], result: PartialSVD
    ) -> None:
        spectra, rests = result.s.cpu().double().numpy(), result.rest.cpu().double().square().sum(1)
        ups, downs = (x.to(self._device_for_factors(job)) for x in (result.up, result.down))
        for key, up, down, s, rest in zip(keys, ups, downs, spectra, rests.tolist(), strict=True):
            if not (np.isfinite(s).all() and math.isfinite(rest)):
                raise self._not_finite(job, key)
            if key in self.noise and (signal := self.noise[key].above(s, rest)):
                count, above = signal
                self.noisy[key], rest = max(float((s[count:] ** 2).sum()) + rest - above, 0), above
                up, down, s = up[:, :count].contiguous(), down[:count], s[:count]
            if len(s) and s[0] > 0:
                self.layers[key] = Components(LowRank(up, down, 1.0, kernel), s, rest)

    def _device_for_factors(self, job: Job) -> torch.device:
        """The job's device, where `truncate` needs them, until they fill half of its budget."""
        if job.device == CPU:
            return CPU
        held = sum(x.layer.up.nbytes + x.layer.down.nbytes for x in self.layers.values())
        return job.device if 2 * held < job.budget else CPU

    def _not_finite(self, job: Job, key: str) -> LoraError:
        change = self.change(key, job.device)  # `partial_svd` has overwritten the first copy.
        if change is not None and not change.isfinite().all():
            cause = "its weights hold NaN or infinity"
            return LoraError(cause, file=" or ".join(self.inputs), layer=key)
        cause = "its change is too large for float32, or its SVD failed"
        return LoraError(cause, file=" and ".join(self.inputs), layer=key)


def _add_noise(report: ResizeReport, noise: Mapping[str, float], template: Lora) -> None:
    """Counts the energy under each noise floor as lost, so errors are of the stored change."""

    def add(entry: Any, energy: float, lost: float) -> float:
        entry["error"] = float(relative(entry["error"] ** 2 * energy + lost, energy + lost))
        return math.sqrt(energy + lost)

    energy, lost = sum(layer["norm"] ** 2 for layer in report["layers"]), sum(noise.values())
    add(report, energy + sum(x.energy for x in template.left_out), lost)
    if report["uniform"]:
        add(report["uniform"], energy, lost)
    by_block: dict[str, float] = defaultdict(float)
    for name, own in noise.items():
        by_block[block_of(name)] += own
    for layer in report["layers"]:
        layer["norm"] = add(layer, layer["norm"] ** 2, noise.get(layer["name"], 0.0))
    for block in report["blocks"]:
        block["norm"] = add(block, block["norm"] ** 2, by_block[block["name"]])
