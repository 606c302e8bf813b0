"""How every verb makes a smaller LoRA: it decomposes, chooses ranks, truncates, rounds and reports.

Under a limit on the rank or the energy, each layer's rank follows from that layer alone, so one
pass over the batches is enough. Under a limit on the file's size or error, the layers share a
budget: a first pass finds all singular values, and a second truncates to the ranks allocated.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from decimal import ROUND_CEILING, Context
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from ..core.accounting import error_with_omissions
from ..core.errors import LoraError
from ..core.layers import Layer, LowRank
from ..core.limits import Floats, Ints, Limits, losses, relative
from ..core.notes import Note, note
from ..core.reports import Report, ResizeReport
from ..core.value import Lora
from ..families.blocks import Blocks
from ..files.sizes import size_model
from ..runtime.batching import Batch, unpack
from ..runtime.dtypes import dtype_name
from ..runtime.job import Job
from .budget import UNCHANGED, Budget, break_even_ranks
from .forms import SpectralForm, cancelling_rows, leading_form, singular_values
from .rank_allocation import allocate, uniform_rank
from .rounding import round_factors, round_layer
from .source import Form, LayerSource


class OutOfReach(LoraError):
    """No choice of ranks is within `max_error`."""

    rounding = 0.0  # the error of rounding alone, in the attempt that came nearest


@dataclass
class Outcome:
    """What a truncation kept and lost, for each layer. An energy is a squared Frobenius norm."""

    names: list[str]
    shapes: Ints
    ranks: Ints  # A layer that was dropped has a rank of 0.
    energy: Floats  # before truncation
    truncation: Floats  # the energy of the components that were left out
    rounding: Floats  # the energy of what rounding changed in the others
    # For a calibrated LoRA, (2, layers): the squared effect before truncation, and what was lost.
    effect: Floats | None = None
    layers: dict[str, Layer] = field(default_factory=dict)  # the new layers

    def error(self) -> float:
        # `fsum` gives the same sum in any order, so the order of layers does not change the recipe.
        lost = math.fsum((self.truncation + self.rounding).tolist())
        return float(relative(lost, math.fsum(self.energy.tolist())))

    def by_effect(self) -> "Outcome":
        """The same with squared effects as its energies. Rounding costs the same share of both."""
        assert self.effect is not None
        effect, lost = self.effect
        rounding = effect * relative(self.rounding, self.energy) ** 2
        return replace(self, energy=effect, truncation=lost, rounding=rounding, effect=None)

    def report(self, common: Report) -> ResizeReport:
        blocks, lost = Blocks(self.names), self.truncation + self.rounding
        shapes, ranks = self.shapes.tolist(), self.ranks.tolist()
        by_layer = self.names, shapes, ranks, *_norms_and_errors(lost, self.energy)
        by_block = blocks.names, *_norms_and_errors(blocks.sum(lost), blocks.sum(self.energy))
        report: ResizeReport = {
            **common,
            "error": self.error(),
            "layers": [
                {"name": name, "shape": shape, "rank": rank, "norm": norm, "error": error}
                for name, shape, rank, norm, error in zip(*by_layer, strict=True)
            ],
            "blocks": [
                {"name": name, "norm": norm, "error": error}
                for name, norm, error in zip(*by_block, strict=True)
            ],
            "dropped": [self.names[row] for row in np.flatnonzero(self.ranks == 0)],
            "bytes": None,
            "uniform": None,
        }
        if self.effect is not None:
            both = report, self.by_effect().report(common)
            entries: list[Any] = [[x, *x["layers"], *x["blocks"]] for x in both]
            for entry, by_effect in zip(*entries, strict=True):
                entry["effect_error"] = by_effect["error"]
        return report


def truncate(
    job: Job, source: LayerSource, limits: Limits, template: Lora, step: Mapping[str, object]
) -> tuple[Lora, ResizeReport]:
    """The source's layers within the limits, and the report.

    Everything else in the result comes from `template`, such as its vectors and its metadata.
    `step` is added to its recipe, together with the limits and the error.
    """
    if limits.max_effect_error is not None and not source.metric:
        cause = "max_effect_error needs a calibration"
        raise LoraError(cause, file=template.name, code="needs_calibration")
    saved_as = limits.dtype or template.dtype
    dtype_name(saved_as)  # This refuses a dtype that no file can have.
    # A limit on the error must hold for the saved file, so its rounding is measured in any case.
    measures_rounding = limits.rounds or limits.error_limit is not None
    passes = _Passes(job, source, limits, saved_as if measures_rounding else None)
    if limits.shares_budget:
        passes.queue_decompositions()  # A GPU works on them while the sizes are counted.
        outlines = source.outlines()
        sizes = size_model(template, layers=outlines, step=step, dtype=limits.dtype)
        spectra, effect = passes.find_spectra()
    else:
        outcome = passes.truncate()
    if rows := sorted(passes.cancelling):
        del passes  # This frees the spectral forms that it holds.
        return truncate(job, source.with_exact_sums(job, rows), limits, template, step)
    if limits.shares_budget:
        found = spectra, passes.rest, limits.dtype, effect
        budget = Budget.of(template, step, outlines, *found, model=sizes)
        outcome, size = _within_budget(passes, budget)
    if not limits.rounds:
        outcome.rounding[:] = 0

    notes = _unchanged_notes(outcome, limits) + (source.metric.notes() if source.metric else [])
    inputs, accounted = source.table.loras, {*outcome.names, *template.vectors, *template.carried}
    report = outcome.report(job.report(str(step["command"]), inputs, notes, accounted))
    omissions = [omission for lora in inputs for omission in lora.left_out]
    report["error"] = error_with_omissions(report["error"], outcome.energy.sum(), omissions)
    if limits.shares_budget:
        report["bytes"], report["uniform"] = size, uniform_rank(budget, limits)
    for name in report["dropped"]:
        del outcome.layers[name]
    step = {**step, **limits.given(), "error": float(f"{report['error']:.6g}")}
    step |= {"dtype": dtype_name(saved_as)} if limits.rounds else {}
    step |= {"calibrated": True} if source.metric else {}
    recipe = (*template.recipe, step)
    result = replace(template, layers=outcome.layers, dtype=saved_as, recipe=recipe, left_out=())
    return result, report


def find_spectra(job: Job, source: LayerSource) -> tuple[Floats, Floats | None]:
    """What `truncate` chooses from: each component's weight, and its effect if it is calibrated."""
    passes = _Passes(job, source, Limits(), None, whole=True)
    spectra = passes.find_spectra()
    rows = sorted(passes.cancelling)
    return find_spectra(job, source.with_exact_sums(job, rows)) if rows else spectra


class _Truncated(NamedTuple):
    """A batch's new layers. A GPU may still be filling their tensors."""

    ranks: Ints
    layers: list[LowRank]
    rounding: Tensor | None  # each layer's squared error, over its squared largest singular value


@dataclass
class _Passes:
    """The passes over a source's batches, and what one pass leaves for the next."""

    job: Job
    source: LayerSource
    limits: Limits
    dtype: torch.dtype | None  # The error of rounding to this is measured.
    whole: bool = False  # Whether all singular values are wanted, not only those that may be kept.
    held: dict[int, Form] = field(default_factory=dict)  # spectral forms, by the batch's number
    cancelling: set[int] = field(default_factory=set)  # rows that need `with_exact_sums`

    def __post_init__(self) -> None:
        self.batches = self.source.batches(self.job, self.limits.rank)
        # For each row, the energy that its layer lacks already, and the energy that is in none of
        # its components. A layer that stays as it is loses only the first.
        given, count = self.source.rest, len(self.source.table.names)
        self.lacking = np.zeros(count) if given is None else given
        self.rest = self.lacking.copy()

    def find_spectra(self) -> tuple[Floats, Floats | None]:
        """Every layer's singular values and effects. Forms are held for as long as memory lasts."""
        count, room = len(self.source.table.names), self.job.budget
        spectra = np.zeros((count, max((batch.width for batch in self.batches), default=1)))
        effect = np.zeros_like(spectra) if self.source.metric else None
        for number, batch in enumerate(self.batches):
            form = self.held.pop(number, None) or self._decompose(batch)
            spectra[batch.rows, : form.s.shape[1]] = self._values(batch, form)
            if effect is not None and form.effect is not None:
                effect[batch.rows, : form.s.shape[1]] = singular_values(batch, form.effect)
            if (size := batch.held_bytes * form.s.shape[1] // batch.width) <= room:
                self.held[number], room = form, room - size
            self.job.advance(len(batch.rows), 2 * count)
        return spectra, effect

    def truncate(self, allocated: Ints | None = None) -> Outcome:
        """Truncates each row to its `allocated` rank, or else to the rank that the limits give."""
        early = self._start_early() if allocated is None else {}
        table, count = self.source.table, len(self.source.table.names)
        outcome = Outcome(
            table.names, table.shapes, np.zeros(count, np.int64), *np.zeros((3, count))
        )
        outcome.layers = dict(table.layers)  # The new layers will take these places, in this order.
        outcome.effect = np.zeros((2, count)) if self.source.metric else None
        total = count if allocated is None else 2 * count
        for number, batch in enumerate(self.batches):
            form = self.held.pop(number, None) or self._decompose(batch)
            self._record(outcome, batch, form, allocated, early.pop(number, None))
            del form
            self.job.advance(len(batch.rows), total)
        for row in (~np.isfinite(outcome.rounding)).nonzero()[0]:
            cause = f"it overflows {dtype_name(self.dtype or torch.float32)}: choose a wider dtype"
            raise table.error(cause, int(row))
        return outcome

    def queue_decompositions(self) -> None:
        """Queues as much work on a GPU as its memory holds, so that it does not wait for Python."""
        room = self.job.budget
        for number, batch in enumerate(self.batches):
            room -= batch.held_bytes
            if room < 0 or batch.backend.name != "triton":
                break
            self.held[number] = self._decompose(batch)

    def _start_early(self) -> dict[int, _Truncated]:
        """Queues the decompositions, and if it can, the new layers too.

        Under a limit on the rank alone, the ranks are known before the singular values are, unless
        some are zero. `_record` redoes any batch whose ranks were wrong.
        """
        self.queue_decompositions()
        if self.limits.energy is not None or self.job.origin != self.job.device:
            return {}  # The ranks are not known yet, or copying the layers back would wait anyway.
        early = {}
        for number, form in self.held.items():
            batch = self.batches[number]
            if isinstance(form, SpectralForm) and batch.plain:
                full = np.minimum(np.minimum(form.up.heights, form.down.heights), form.up.widths)
                cap = min(self.limits.rank or batch.width, batch.width)
                early[number] = self._new_layers(batch, form, np.minimum(full, cap))
        return early

    def _decompose(self, batch: Batch) -> Form:
        if not self.whole and (count := self.source.leading_count(batch, self.limits.rank)):
            layer = self.source.whole_layer(row := int(batch.rows[0]))
            form, others = leading_form(self.job, layer, count)
            self.rest[row] = self.lacking[row] + others
            return form
        keep = None if self.limits.shares_budget else self.limits.rank
        return self.source.decompose(self.job, batch, keep)

    def _values(self, batch: Batch, form: Form) -> Floats:
        """The batch's singular values on the CPU. Rows where they are unreliable are remembered."""
        values = singular_values(batch, form.s)
        if isinstance(form, SpectralForm) and (self.source.linear or len(batch.inputs) == 1):
            self.cancelling.update(cancelling_rows(batch, values, form.size))
        return values

    def _record(
        self,
        outcome: Outcome,
        batch: Batch,
        form: Form,
        allocated: Ints | None,
        new: _Truncated | None,
    ) -> None:
        """Truncates one batch, unless `new` already has it, and enters it into the outcome."""
        rows, values = batch.rows, self._values(batch, form)
        lost = losses(values, self.rest[rows])
        lost_effect = lost if form.effect is None else losses(singular_values(batch, form.effect))
        ranks = self.limits.ranks(lost_effect) if allocated is None else allocated[rows]
        if allocated is None and not batch.plain and len(batch.inputs) == 1:
            ranks = np.where(ranks >= break_even_ranks(batch.layers[0]), UNCHANGED, ranks)
        if new is None or (new.ranks != ranks).any():
            new = self._new_layers(batch, form, np.maximum(ranks, 0))
        outcome.layers.update(zip(batch.names, new.layers, strict=True))
        outcome.ranks[rows], outcome.energy[rows] = ranks, lost[:, 0]
        outcome.truncation[rows] = lost[np.arange(len(rows)), ranks]
        if outcome.effect is not None:
            outcome.effect[:, rows] = lost_effect[:, 0], lost_effect[np.arange(len(rows)), ranks]
        if new.rounding is not None:
            outcome.rounding[rows] = new.rounding.cpu().numpy() * values[:, 0] ** 2
        for row in rows[ranks == UNCHANGED].tolist():
            layer = rounded = self.source.whole_layer(row)
            if self.dtype:
                rounded, (outcome.rounding[row], _) = round_layer(layer, self.dtype)
            outcome.layers[outcome.names[row]] = rounded if self.limits.rounds else layer
            outcome.ranks[row], outcome.truncation[row] = layer.rank, self.lacking[row]

    def _new_layers(self, batch: Batch, form: Form, ranks: Ints) -> _Truncated:
        sides, rounding = form.balanced(ranks, cap=self.limits.rank), None
        if self.dtype and self.dtype != torch.float32:
            width = sides[0].width
            backend = self.job.backend(width)
            # The Gram matrix of a balanced factor is diag(s), except for V under a calibration.
            gram = pad(form.s, (0, width - form.s.shape[1])).diag_embed()
            grams = gram, backend.cross(sides[1], sides[1]) if self.source.metric else gram
            rounded, rounding = round_factors(backend, sides, grams, self.dtype, form.s[:, 0])
            sides = rounded if self.limits.rounds else sides
        return _Truncated(ranks, unpack(sides, batch.layers[0], self.job.origin), rounding)


def _within_budget(passes: _Passes, budget: Budget) -> tuple[Outcome, int]:
    """The outcome and the size at the best ranks. If rounding costs too much, it tries again."""
    limits = passes.limits
    tried: dict[bytes, tuple[float, float]] = {}  # each attempt's error, and that of its rounding
    while (ranks := allocate(budget, limits).ranks).tobytes() not in tried:
        outcome = passes.truncate(ranks)
        judged = outcome if limits.max_effect_error is None else outcome.by_effect()
        if limits.error_limit is None or judged.error() <= limits.error_limit:
            return outcome, budget.size(ranks)
        rounding = float(relative(judged.rounding.sum(), judged.energy.sum()))
        tried[ranks.tobytes()] = judged.error(), rounding
        forms = np.column_stack([ranks != UNCHANGED, ranks == UNCHANGED])
        costs = forms * outcome.rounding[:, None]
        budget = replace(budget, measured_rounding=np.maximum(budget.measured_rounding, costs))
    least, rounding = min(tried.values())
    error = OutOfReach(
        f"cannot keep the error within {limits.error_limit:g} in {dtype_name(budget.dtype)}"
        f"{f' at rank {limits.rank}' if limits.rank else ''}: "
        f"the least possible is {Context(3, ROUND_CEILING).create_decimal(least):f}",
        file=budget.name,
    )
    error.rounding = rounding
    raise error


def _unchanged_notes(outcome: Outcome, limits: Limits) -> list[Note]:
    """Names the layers that kept their kind, and with it a higher rank than the limit."""
    rows = np.flatnonzero(outcome.ranks > (limits.rank or np.inf))
    text = (
        f"{len(rows):,} LoHa, LoKr or dense layers stay as they are. As plain factors of rank "
        f"{limits.rank} they would be larger, and less exact."
    )
    return [note("kept_kind", text, (outcome.names[row] for row in rows))] if len(rows) else []


def _norms_and_errors(lost: Floats, energy: Floats) -> tuple[list[float], list[float]]:
    return np.sqrt(energy).tolist(), relative(lost, energy).tolist()
