"""From dense changes, made one at a time, to a LoRA within any limit."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..core.errors import LoraError
from ..core.layers import LowRank
from ..core.limits import Floats, Limits, losses, relative
from ..core.reports import CutReport, RankPoint
from ..core.value import Lora
from ..families.blocks import Blocks
from ..families.family import pattern
from ..runtime import devices
from ..runtime.backends import Backends
from ..runtime.engine import Progress
from .budgets import Budget, Plan
from .range_finder import Sketch, collector, probes, sketch, sketch_width
from .rounding import rounded

# A layer's change, (out, in, *kernel) in float32 on the device, to be overwritten; or None.
Change = Callable[[str, torch.device], Tensor | None]

_FIRST_RANK = 64  # of the first look, under a limit that does not state a rank
_BATCH_VALUES = 2**30  # on a GPU with room for three times as many
_CPU_SECONDS_PER_VALUE = 2e-8


class Found(NamedTuple):
    """A layer's leading components."""

    layer: LowRank
    s: Floats
    rest: float  # the energy beyond them


@dataclass
class Factoring:
    """Finds components in passes over the changes, until every layer has as many as it may keep."""

    change: Change
    limits: Limits
    seed: int
    device: torch.device
    request: str
    progress: Progress
    inputs: list[str]

    def __post_init__(self) -> None:
        if not isinstance(self.seed, int) or not 0 <= self.seed < 2**64:
            raise LoraError(f"the seed must be a whole number from 0 to 2⁶⁴ − 1, not {self.seed}")
        self.found: dict[str, Found] = {}
        self.warnings: list[str] = []
        self._backends, self._probes = Backends(self.device, self.request), probes(self.seed)
        self._room = _batch_room(self.device)

    def survey(self, names: Iterable[str]) -> None:
        """The first pass. Layers with no change stay out of `found`."""
        only_rank = self.limits.given().keys() == {"rank"}
        rank = self.limits.rank or _FIRST_RANK
        self._look(dict.fromkeys(names, rank if only_rank else min(rank, _FIRST_RANK)))

    def finish(
        self, draft: Lora, names: Mapping[str, str], dtype: torch.dtype | None, command: str
    ) -> tuple[Lora, CutReport]:
        """`draft` is the result but for its layers, which `names` names. Its recipe ends with
        the step being made."""
        order = sorted(self.found, key=names.__getitem__)
        lora, plan, budget, lost, energy = self._cut(draft, order, names, dtype)
        ranks = dict(zip(order, plan.ranks.tolist(), strict=True))
        error = float(relative(lost.sum(), energy.sum()))
        *earlier, step = lora.recipe
        lora = replace(lora, recipe=(*earlier, {**step, "error": float(f"{error:.6g}")}))
        blocks = Blocks([names[key] for key in order])
        by_block = zip(blocks.names, blocks.sum(lost), blocks.sum(energy), strict=True)
        return lora, {
            **self._backends.report(command, self.inputs, draft.notes, self.warnings),
            "error": error,
            "layers": [
                {
                    "name": names[key],
                    "shape": list(self.found[key].layer.shape),
                    "rank": ranks[key],
                    "norm": math.sqrt(whole),
                    "error": float(relative(part, whole)),
                }
                for key, part, whole in zip(order, lost, energy, strict=True)
            ],
            "blocks": [
                {"name": name, "norm": math.sqrt(whole), "error": float(relative(part, whole))}
                for name, part, whole in by_block
            ],
            "dropped": [names[key] for key, rank in ranks.items() if not rank],
            "bytes": plan.bytes if budget else None,
            "uniform": self._uniform(budget, order) if budget else None,
        }

    def _cut(
        self, draft: Lora, order: list[str], names: Mapping[str, str], dtype: torch.dtype | None
    ) -> tuple[Lora, Plan, Budget | None, Floats, Floats]:
        """The result, its plan and budget, and each layer's lost and whole energy."""
        allowed = math.inf if self.limits.max_error is None else self.limits.max_error
        rounding: float | None = None
        while True:
            lora = replace(draft, layers={names[key]: self.found[key].layer for key in order})
            plan, budget, table = self._plan(lora, order, dtype, rounding)
            ranks = dict(zip(order, plan.ranks.tolist(), strict=True))
            if short := {key: rank for key, rank in ranks.items() if rank > len(self.found[key].s)}:
                self._look({key: self._wider(key, rank) for key, rank in short.items()})
                continue
            kept = {names[key]: _first(self.found[key].layer, k) for key, k in ranks.items() if k}
            lora, slips = replace(lora, layers=kept), np.zeros(len(order))
            stored = lora
            if dtype is not None or self.limits.max_error is not None:
                stored, measured = rounded(lora, dtype)
                slips = np.array([measured.get(names[key], (0.0,))[0] for key in order])
            if not np.isfinite(slips).all():
                name = names[order[np.isfinite(slips).argmin()]]
                raise LoraError("it overflows the dtype: choose a wider one", layer=name)
            lost, energy = table[np.arange(len(order)), plan.ranks], table[:, 0]
            if relative(lost.sum() + slips.sum(), energy.sum()) <= allowed:
                break
            # The dtype rounded by more than expected: plan again with what it did.
            rounding = 1.02 * max(rounding or 1e-9, float(relative(slips.sum(), energy.sum())))

        if dtype is not None:
            lora, lost = stored, lost + slips
        return lora, plan, budget, lost, energy

    def _plan(
        self, lora: Lora, order: list[str], dtype: torch.dtype | None, rounding: float | None
    ) -> tuple[Plan, Budget | None, Floats]:
        """The ranks, were the unseen components as strong as they can be, and the loss table."""
        guesses = [_at_best(self.found[key], self.limits) for key in order]
        spectra = np.zeros((len(order), max((len(s) for s, _ in guesses), default=1)))
        for row, (s, _) in zip(spectra, guesses, strict=True):
            row[: len(s)] = s
        rest = np.array([rest for _, rest in guesses])
        table = losses(spectra, rest)
        if not self.limits.shared or not order:
            return Plan(self.limits.ranks(table), 0, 0.0), None, table
        budget = Budget(lora, spectra, rest=rest, dtype=dtype)
        return budget.plan(self.limits, rounding), budget, table

    def _uniform(self, budget: Budget, order: list[str]) -> RankPoint | None:
        """What one rank for all would do, if every layer was seen that far."""
        point = budget.uniform(self.limits)
        seen = (
            len(found.s) >= min(point["rank"], *found.layer.shape)
            for found in map(self.found.__getitem__, order)
            if point
        )
        return point if all(seen) else None

    def _wider(self, key: str, needed: int) -> int:
        # Under a shared budget, one layer's unseen components can seem worth all of it.
        wanted = max(2 * len(self.found[key].s), 0 if self.limits.shared else needed)
        rank = 2 ** math.ceil(math.log2(wanted))  # few distinct ranks make for large batches
        return min(rank, self.limits.rank or rank)

    def _look(self, ranks: Mapping[str, int]) -> None:
        """One pass, with smaller batches and at last on the CPU if memory runs out."""
        # Layers at one place in different blocks have one shape, as a rule.
        names = sorted(ranks, key=lambda name: (pattern(name), ranks[name], name))
        done = 0
        while done < len(names):
            try:
                with torch.no_grad():
                    done = self._look_from(done, names, ranks)
                continue
            except RuntimeError as error:
                if self.device == devices.CPU or "out of memory" not in str(error):
                    raise
            torch.cuda.empty_cache()
            if not self._room:
                self.warnings.append(f"{self.device} ran out of memory; the CPU did the rest.")
                self.device, self._backends = devices.CPU, Backends(devices.CPU, "torch")
            self._room = self._room // 4 if self._room > 2**22 else 0

    def _look_from(self, start: int, names: list[str], ranks: Mapping[str, int]) -> int:
        """Gathers changes until there is no room for more, and returns where it stopped."""
        waiting: dict[tuple[torch.Size, int], dict[str, Tensor]] = {}
        values, stop = 0, start
        while stop < len(names) and values <= self._room:
            if self.progress:
                self.progress(stop, len(names))
            name, stop = names[stop], stop + 1
            if (change := self.change(name, self.device)) is not None:
                waiting.setdefault((change.shape, ranks[name]), {})[name] = change
                values += change.numel()
            del change
        queued = [
            (list(changes), shape, collector(self._sketch(changes, shape, rank)))
            for (shape, rank), changes in waiting.items()
        ]
        for group, shape, collect in queued:
            self._record(group, shape, collect())
        if self.progress and stop == len(names):
            self.progress(stop, stop)
        return stop

    def _sketch(self, changes: dict[str, Tensor], shape: torch.Size, rank: int) -> Sketch:
        """Empties `changes`, so that their memory is free for the next batch."""
        out, inputs = shape[0], math.prod(shape[1:])
        batch = torch.stack(list(changes.values())) if len(changes) > 1 else changes.popitem()[1]
        changes.clear()
        rank = min(rank, out, inputs)
        width = sketch_width(rank, (out, inputs))
        if width == min(out, inputs) and self.limits.given().keys() != {"rank"}:
            rank = min(width, self.limits.rank or width)  # they all come at no further cost
        return sketch(batch.reshape(-1, out, inputs), rank, self._backends(width), self._probes)

    def _record(self, names: list[str], shape: torch.Size, result: Sketch) -> None:
        spectra, rests = result.s.double().numpy(), np.square(result.rest.numpy(), dtype=float)
        for name, up, down, s, rest in zip(
            names, result.up, result.down, spectra, rests.sum(1).tolist(), strict=True
        ):
            if not (np.isfinite(s).all() and math.isfinite(rest)):
                raise self._not_finite(name)
            if s[0] > 0:
                self.found[name] = Found(LowRank(up, down, 1.0, tuple(shape[2:])), s, rest)

    def _not_finite(self, name: str) -> LoraError:
        change = self.change(name, self.device)  # the sketch has overwritten it
        if change is not None and not change.isfinite().all():
            cause = "its weights hold NaN or infinity"
            return LoraError(cause, file=" or ".join(self.inputs), layer=name)
        cause = "its change is too large for float32, or its SVD failed"
        return LoraError(cause, file=" and ".join(self.inputs), layer=name)


def factoring_device(request: devices.Device, values: int) -> torch.device:
    """For dense changes with about this many values in all."""
    return devices.choose_device(request, devices.CPU, _CPU_SECONDS_PER_VALUE * values)


def _batch_room(device: torch.device) -> int:
    """How many values of dense changes may wait together. A CPU gains nothing from a batch."""
    return min(_BATCH_VALUES, devices.memory_budget(device) // 8) if device.type == "cuda" else 0


def _at_best(found: Found, limits: Limits) -> tuple[Floats, float]:
    """The spectrum with the rest of the energy in components as strong as the last one seen."""
    s, rest, most = found.s, found.rest, min(found.layer.shape)
    # A size is met at any rank, and is shared out in fewer passes if no layer promises too much.
    reach = min(most, limits.rank or most, most if limits.size_mb is None else 2 * len(s))
    if s[-1] == 0 or rest == 0 or len(s) >= reach:
        return s, rest
    count = min(math.ceil(rest / s[-1] ** 2), most - len(s))
    unseen = np.full(min(count, reach - len(s)), math.sqrt(rest / count))
    return np.r_[s, unseen], rest * (1 - len(unseen) / count)


def _first(layer: LowRank, rank: int) -> LowRank:
    if rank == layer.rank:
        return layer
    return replace(layer, up=layer.up[:, :rank].contiguous(), down=layer.down[:rank].clone())
