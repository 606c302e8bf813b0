"""Cutting spectral forms to a limit: the second half of a resize, and of a merge."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch.nn.functional import pad

from ..core.errors import LoraError
from ..core.layers import Kronecker, LowRank
from ..core.limits import Floats, Ints, Limits, losses, relative
from ..core.reports import CutReport
from ..core.value import Lora
from ..files import dtype_name
from ..runtime.batching import Batch
from ..runtime.engine import Job
from ..runtime.unpacking import unpack
from .budgets import AS_IT_IS, Budget, Kinds, Plan
from .forms import Spectral
from .kronecker import KroneckerForm
from .narrowing import round_sides
from .tally import Tally

Form = Spectral | KroneckerForm


def decompose_alone(job: Job, batch: Batch, keep: int | None = None, weight: float = 1.0) -> Form:
    """The form of layers that only one input has."""
    first = batch.layers[0][0]
    if isinstance(first, Kronecker):
        return KroneckerForm(job, first, weight)
    return job.parts(batch)[0].weighted(weight).decompose(keep)


class _Made(NamedTuple):
    """Of a batch whose layers are in the result, though a GPU may still be filling them."""

    ranks: Ints
    rounding: torch.Tensor | None


class Cut:
    """Makes `draft` anew from the forms that `decompose` gives for a batch and a `keep`.

    `draft` is the result but for its layers. Of those it gives the names and shapes, and the
    value too where only one input has the layer. Its recipe ends with the step being made,
    less its limits and its error.
    """

    def __init__(
        self,
        job: Job,
        batches: list[Batch],
        decompose: Callable[[Batch, int | None], Form],
        draft: Lora,
        limits: Limits,
        dtype: torch.dtype | None,
    ) -> None:
        dtype_name(dtype or draft.dtype)  # refuses one that no file can have
        self._job, self._batches, self._decompose = job, batches, decompose
        self._draft, self._limits, self._dtype = draft, limits, dtype
        self._keep = None if limits.shared else limits.rank
        self._layers = dict(draft.layers)
        # By the batch's number: what is done ahead of its turn.
        self._held: dict[int, Form] = {}
        self._guesses: dict[int, _Made] = {}
        if not limits.shared:
            self._queue()
        self._tally = Tally(job)  # while a GPU works
        if limits.shared:
            self._cut_to_budget()
        else:
            self._cut(None)

    def result(self, command: str) -> tuple[Lora, CutReport]:
        report = self._tally.report(command)
        for name in report["dropped"]:
            del self._layers[name]
        *earlier, step = self._draft.recipe
        step = {**step, **self._limits.given(), "error": float(f"{report['error']:.6g}")}
        dtype, recipe = self._dtype or self._draft.dtype, (*earlier, step)
        return replace(self._draft, layers=self._layers, dtype=dtype, recipe=recipe), report

    def _cut_to_budget(self) -> None:
        budget, tally = Budget(self._uncut(), self._survey(), dtype=self._dtype), self._tally
        plan = budget.plan(self._limits)
        self._cut(plan)
        # Where the dtype rounded by more than expected, plan again with what it did.
        rounding = 0.0
        while self._limits.max_error is not None and tally.error() > self._limits.max_error:
            measured = float(relative(tally.rounding.sum(), tally.energy.sum()))
            rounding = 1.02 * max(rounding, measured, 1e-9)
            plan = budget.plan(self._limits, rounding)
            self._cut(plan)
        tally.bytes, tally.uniform = plan.bytes, budget.uniform(self._limits)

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
            form = self._decompose(batch, None)
            spectra[batch.rows, : form.s.shape[1]] = self._job.values(batch, form.s)
            if batch.held_bytes <= room:
                self._held[number], room = form, room - batch.held_bytes
            self._job.advance(len(batch.rows), passes=2)
        return spectra

    def _queue(self) -> None:
        """Start on the first batches without waiting for any, as far as memory holds them."""
        job, room = self._job, self._job.budget
        for number, batch in enumerate(self._batches):
            room -= batch.held_bytes
            if room < 0 or batch.backend.name != "triton":
                break
            self._held[number] = self._decompose(batch, self._keep)
        if self._limits.energy is not None or job.home != job.device:
            return
        # Only a null component can make a rank other than this guess, and the values will tell.
        for number, form in self._held.items():
            if isinstance(form, Spectral) and (batch := self._batches[number]).plain:
                most = np.minimum(np.minimum(form.up.heights, form.down.heights), form.up.widths)
                ranks = np.minimum(most, min(self._keep or batch.width, batch.width))
                self._guesses[number] = self._make(batch, form, ranks)

    def _cut(self, plan: Plan | None) -> None:
        for number, batch in enumerate(self._batches):
            form = self._held.pop(number, None) or self._decompose(batch, self._keep)
            self._cut_batch(batch, form, plan, self._guesses.pop(number, None))
            del form
            self._job.advance(len(batch.rows), passes=2 if plan else 1)

    def _cut_batch(self, batch: Batch, form: Form, plan: Plan | None, made: _Made | None) -> None:
        rows, tally, lost = batch.rows, self._tally, losses(self._job.values(batch, form.s))
        ranks = plan.ranks[rows] if plan else self._limits.ranks(lost)
        if not plan and not batch.plain and len(batch.inputs) == 1:
            ranks = Kinds(batch.layers[0]).prefer(ranks, self._limits.rank)
        if not made or (made.ranks != ranks).any():
            made = self._make(batch, form, np.maximum(ranks, 0))
        tally.ranks[rows], tally.energy[rows] = ranks, lost[:, 0]
        tally.lost[rows] = lost[np.arange(len(rows)), ranks]
        for i in (ranks == AS_IT_IS).nonzero()[0]:
            layer = self._layers[batch.names[i]] = self._draft.layers[batch.names[i]]
            tally.ranks[rows[i]] = layer.rank
        if self._dtype and made.rounding is not None:
            tally.rounding[rows] = made.rounding.cpu().numpy()
            for row in rows[~np.isfinite(tally.rounding[rows])]:
                cause = f"it overflows {dtype_name(self._dtype)}: choose a wider dtype"
                raise LoraError(cause, file=self._draft.name, layer=self._job.names[row])

    def _make(self, batch: Batch, form: Form, ranks: Ints) -> _Made:
        sides, rounding = form.balanced(ranks, cap=self._limits.rank), None
        if self._dtype and self._dtype != torch.float32:
            width = sides[0].width
            gram = pad(form.s, (0, width - form.s.shape[1])).diag_embed()  # of either side
            backend = self._job.backend(width)
            sides, rounding = round_sides(backend, sides, (gram, gram), self._dtype)
        layers = unpack(sides, batch.layers[0], self._job.home)
        self._layers.update(zip(batch.names, layers, strict=True))
        return _Made(ranks, rounding)
