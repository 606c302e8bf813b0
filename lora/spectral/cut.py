"""The one road from factors to a smaller LoRA: decompose, choose ranks, truncate, round, report."""

from collections.abc import Mapping
from dataclasses import replace
from decimal import ROUND_CEILING, Context

import numpy as np

from ..core.errors import LoraError
from ..core.limits import Floats, Limits, relative
from ..core.reports import CutReport, with_notes
from ..core.value import Lora
from ..runtime.dtypes import dtype_name
from ..runtime.job import Job
from .allocation import allocate
from .budgets import AS_IT_IS, Budget, Plan
from .curves import uniform
from .effect import effects
from .ledger import Ledger
from .source import Source
from .truncation import Truncation


class OutOfReach(LoraError):
    """No cut is within `max_error`."""

    rounding = 0.0  # the error of rounding alone, in the cut that came nearest


def cut(
    job: Job,
    source: Source,
    limits: Limits,
    template: Lora,
    step: Mapping[str, object],
) -> tuple[Lora, CutReport]:
    """The source's layers within the limits, and the report.

    With `dtype` they are rounded to it. Without, they stay in float32, and a budget counts on their
    being saved as `template.dtype`. All else of the result is the template's, such as its vectors
    and metadata. `step` joins its recipe, with the limits and the error added.
    """
    if limits.max_effect_error is not None and not source.metric:
        cause = "max_effect_error needs a calibration"
        raise LoraError(cause, file=template.name, code="needs_calibration")
    saved_as = limits.dtype or template.dtype
    dtype_name(saved_as)  # refuses one that no file can have
    # A promised error must hold for the saved file, so its rounding is measured in any case.
    measured = saved_as if limits.rounds or limits.promised is not None else None
    batches = source.batches(job, limits.rank)
    truncation = Truncation(job, source, batches, limits, measured, keep_rounded=limits.rounds)
    if limits.shared:
        spectra, effect = _survey(truncation)
    else:
        ledger = truncation.run()
    if rows := sorted(truncation.cancelling):
        del truncation  # and the forms that it holds
        return cut(job, source.with_exact_sums(job, rows), limits, template, step)
    if limits.shared:
        budget = Budget.of(
            template, step, source.outlines(), spectra, source.rest, limits.dtype, effect
        )
        ledger, plan = _within_budget(truncation, budget)
    if not limits.rounds:
        ledger.rounding[:] = 0

    report = ledger.report(job.report(str(step["command"]), source.table.loras))
    if source.metric:
        report = with_notes(report, source.metric.notes())
    if limits.shared:
        report["bytes"], report["uniform"] = plan.bytes, uniform(budget, limits)
    for name in report["dropped"]:
        del ledger.layers[name]
    step = {**step, **limits.given(), "error": float(f"{report['error']:.6g}")}
    recipe = (*template.recipe, step)
    return replace(template, layers=ledger.layers, dtype=saved_as, recipe=recipe), report


def survey(job: Job, source: Source) -> tuple[Floats, Floats | None]:
    """What a cut would choose from: each component's weight, and its effect if it is calibrated."""
    truncation = Truncation(job, source, source.batches(job, None), Limits(), None, False)
    found = _survey(truncation)
    rows = sorted(truncation.cancelling)
    return survey(job, source.with_exact_sums(job, rows)) if rows else found


def _survey(truncation: Truncation) -> tuple[Floats, Floats | None]:
    """All layers' spectra and effects. Forms are held as memory allows, to load nothing twice."""
    job, source, batches = truncation.job, truncation.source, truncation.batches
    count, room = len(source.table.names), job.budget
    spectra = np.zeros((count, max((batch.width for batch in batches), default=1)))
    effect = np.zeros_like(spectra) if source.metric else None
    for number, batch in enumerate(batches):
        form = source.decompose(job, batch)
        spectra[batch.rows, : form.s.shape[1]] = truncation.values(batch, form)
        if effect is not None:
            effect[batch.rows, : form.s.shape[1]] = effects(batch, form)
        if batch.held_bytes <= room:
            truncation.held[number], room = form, room - batch.held_bytes
        job.advance(len(batch.rows), 2 * count)
    return spectra, effect


def _within_budget(truncation: Truncation, budget: Budget) -> tuple[Ledger, Plan]:
    """Cuts to the best plan. Where rounding costs more than expected, plans again with that."""
    limits = truncation.limits
    tried: dict[bytes, tuple[float, float]] = {}  # each plan's error, and that of its rounding
    while (plan := allocate(budget, limits)).ranks.tobytes() not in tried:
        ledger = truncation.run(plan.ranks)
        judged = ledger if limits.max_effect_error is None else ledger.of_effect()
        if limits.promised is None or judged.error() <= limits.promised:
            return ledger, plan
        rounding = float(relative(judged.rounding.sum(), judged.energy.sum()))
        tried[plan.ranks.tobytes()] = judged.error(), rounding
        costs = budget.rounding.having_measured(ledger.rounding, plan.ranks == AS_IT_IS)
        budget = replace(budget, rounding=costs)
    least, rounding = min(tried.values())
    error = OutOfReach(
        f"cannot keep the error within {limits.promised:g} in {dtype_name(budget.dtype)}"
        f"{f' at rank {limits.rank}' if limits.rank else ''}: "
        f"the least possible is {Context(3, ROUND_CEILING).create_decimal(least):f}",
        file=budget.name,
    )
    error.rounding = rounding
    raise error
