"""Cutting spectral forms to a limit: the second half of a resize, and of a merge."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch.nn.functional import pad

from ..kernels.ragged import Ragged
from .blocks import Blocks
from .budgets import AS_IT_IS, Budget, Kinds, Plan
from .engine import Batch, Job
from .errors import LoraError
from .files import dtype_name
from .kronecker import KroneckerForm
from .layers import Kronecker, Layer, LowRank
from .limits import Floats, Ints, Limits, losses, relative
from .narrowing import round_sides
from .reports import CutReport, RankPoint
from .spectral import Spectral
from .unpacking import LayersOnDemand, Results
from .value import Lora

Form = Spectral | KroneckerForm


def decompose_alone(job: Job, batch: Batch, weight: float = 1.0) -> Form:
    """The form of layers that only one input has."""
    first = batch.layers[0][0]
    if isinstance(first, Kronecker):
        return KroneckerForm(job, first, weight)
    return job.parts(batch)[0].weighted(weight).decompose()


class Cut:
    """Makes `draft` anew from the forms that `decompose` gives.

    `draft` is the result but for its layers. Of those it gives the names and shapes, and the
    value too where only one input has the layer. Its recipe ends with the step being made,
    less its limits and its error.
    """

    def __init__(
        self,
        job: Job,
        batches: list[Batch],
        decompose: Callable[[Batch], Form],
        draft: Lora,
        limits: Limits,
        dtype: torch.dtype | None,
    ) -> None:
        dtype_name(dtype or draft.dtype)  # refuses one that no file can have
        self._job, self._batches, self._decompose = job, batches, decompose
        self._draft, self._limits, self._dtype = draft, limits, dtype
        self._layers = list(draft.layers.values())
        self._held: dict[int, Form] = {}
        self._results: list[tuple[Ints, Results]] = []
        self._whole: dict[int, Layer] = {}  # the rows that stay as they are
        self._ranks = np.zeros(len(self._layers), np.int64)
        self._energy, self._lost, self._rounding = np.zeros((3, len(self._layers)))
        self._bytes: int | None = None
        self._uniform: RankPoint | None = None
        if not limits.shared:
            self._queue()
        self._blocks, self._shapes = Blocks(job.names), job.shapes.tolist()  # while a GPU works
        if limits.shared:
            self._cut_to_budget()
        else:
            self._cut(None)

    def result(self, command: str) -> tuple[Lora, CutReport]:
        names, ranks, error = self._job.names, self._ranks.tolist(), self._error()
        layers = LayersOnDemand(partial(_gathered, names, self._ranks, self._results, self._whole))
        dropped = [names[row] for row in np.flatnonzero(self._ranks == 0)]
        *earlier, step = self._draft.recipe
        recipe = (*earlier, {**step, **self._limits.given(), "error": float(f"{error:.6g}")})
        dtype = self._dtype or self._draft.dtype
        lora = replace(self._draft, layers=layers, dtype=dtype, recipe=recipe)

        lost, blocks = self._lost + self._rounding, self._blocks
        by_layer = names, self._shapes, ranks, *_figures(lost, self._energy)
        by_block = blocks.names, *_figures(blocks.sum(lost), blocks.sum(self._energy))
        return lora, {
            **self._job.report(command),
            "error": error,
            "layers": [
                {"name": name, "shape": shape, "rank": rank, "norm": norm, "error": error}
                for name, shape, rank, norm, error in zip(*by_layer, strict=True)
            ],
            "blocks": [
                {"name": name, "norm": norm, "error": error}
                for name, norm, error in zip(*by_block, strict=True)
            ],
            "dropped": dropped,
            "bytes": self._bytes,
            "uniform": self._uniform,
        }

    def _cut_to_budget(self) -> None:
        budget = Budget(self._uncut(), self._survey(), dtype=self._dtype)
        plan = budget.plan(self._limits)
        self._cut(plan)
        # Where the dtype rounded by more than expected, plan again with what it did.
        rounding = 0.0
        while self._limits.max_error is not None and self._error() > self._limits.max_error:
            measured = float(relative(self._rounding.sum(), self._energy.sum()))
            rounding = 1.02 * max(rounding, measured, 1e-9)
            plan = budget.plan(self._limits, rounding)
            self._cut(plan)
        self._bytes, self._uniform = plan.bytes, budget.uniform(self._limits)

    def _uncut(self) -> Lora:
        """The draft, with an empty stand-in of the full rank for each layer made of several."""
        job, layers = self._job, dict(self._draft.layers)
        for row in np.flatnonzero((job.ranks > 0).sum(0) > 1).tolist():
            name, rank, (out, size) = job.names[row], job.ranks[:, row].sum(), job.shapes[row]
            up, down = (torch.empty(shape, device="meta") for shape in ((out, rank), (rank, size)))
            layers[name] = LowRank(up, down, kernel=layers[name].kernel)
        return replace(self._draft, layers=layers)

    def _survey(self) -> Floats:
        """All spectra. The forms are kept as far as memory allows, to load nothing twice."""
        width = max((batch.width for batch in self._batches), default=1)
        spectra, room = np.zeros((len(self._layers), width)), self._job.budget
        for number, batch in enumerate(self._batches):
            form = self._decompose(batch)
            spectra[batch.rows, : form.s.shape[1]] = self._job.values(batch, form.s)
            if batch.held_bytes <= room:
                self._held[number], room = form, room - batch.held_bytes
            self._job.advance(len(batch.rows), passes=2)
        return spectra

    def _queue(self) -> None:
        """Start on the first batches without waiting for any, as far as memory holds them."""
        room = self._job.budget
        for number, batch in enumerate(self._batches):
            room -= batch.held_bytes
            if room < 0 or batch.backend.name != "triton":
                break
            self._held[number] = self._decompose(batch)

    def _cut(self, plan: Plan | None) -> None:
        self._results, self._whole = [], {}
        for number, batch in enumerate(self._batches):
            form = self._held.pop(number, None) or self._decompose(batch)
            self._cut_batch(batch, form, plan)
            del form
            self._job.advance(len(batch.rows), passes=2 if plan else 1)

    def _cut_batch(self, batch: Batch, form: Form, plan: Plan | None) -> None:
        like = list(map(self._layers.__getitem__, batch.rows.tolist()))
        rows, lost = batch.rows, losses(self._job.values(batch, form.s))
        ranks = plan.ranks[rows] if plan else self._limits.ranks(lost)
        if not plan and not batch.plain and len(batch.inputs) == 1:
            ranks = Kinds(like).prefer(ranks, self._limits.rank)
        sides = form.balanced(np.maximum(ranks, 0), cap=self._limits.rank)
        if self._dtype and self._dtype != torch.float32:
            sides = self._round(sides, form.s, rows, self._dtype)
        self._results.append((rows, Results(sides, like, self._job.home)))
        self._ranks[rows], self._energy[rows] = ranks, lost[:, 0]
        self._lost[rows] = lost[np.arange(len(rows)), ranks]
        for i in np.flatnonzero(ranks == AS_IT_IS):
            self._whole[int(rows[i])], self._ranks[rows[i]] = like[i], like[i].rank

    def _round(
        self, sides: tuple[Ragged, Ragged], s: torch.Tensor, rows: Ints, dtype: torch.dtype
    ) -> tuple[Ragged, Ragged]:
        width = sides[0].width
        gram = pad(s, (0, width - s.shape[1])).diag_embed()  # of either balanced factor
        sides, lost = round_sides(self._job.backend(width), sides, (gram, gram), dtype)
        self._rounding[rows] = lost.cpu().numpy()
        for row in rows[~np.isfinite(self._rounding[rows])][:1]:
            cause = f"it overflows {dtype_name(dtype)}: choose a wider dtype"
            raise LoraError(cause, file=self._draft.name, layer=self._job.names[row])
        return sides

    def _error(self) -> float:
        # fsum: the order of the layers must not show in the recipe.
        lost = math.fsum((self._lost + self._rounding).tolist())
        return float(relative(lost, math.fsum(self._energy.tolist())))


def _gathered(
    names: list[str], ranks: Ints, results: list[tuple[Ints, Results]], whole: dict[int, Layer]
) -> dict[str, Layer]:
    """The layers that were not dropped, in the job's order."""
    made: dict[int, Layer] = {}
    for rows, layers in results:
        made.update(zip(rows.tolist(), layers, strict=True))
    made |= whole
    return {names[row]: made[row] for row in np.flatnonzero(ranks).tolist()}


def _figures(lost: Floats, energy: Floats) -> tuple[list[float], list[float]]:
    return np.sqrt(energy).tolist(), relative(lost, energy).tolist()
