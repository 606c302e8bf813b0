"""Fine-tuning a resized or merged LoRA, so that it predicts more like the full LoRAs."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from numbers import Integral

import torch
from torch import nn

from ..attachment.attachment import attached
from ..attachment.placement import left_out, locate
from ..calibration import gradients
from ..calibration.calls import Call
from ..calibration.training import examples_of, held_out_error, train
from ..core.arguments import check_lora, check_loras, refuse_dora
from ..core.errors import LoraError
from ..core.layers import LowRank, map_factors
from ..core.notes import note
from ..core.recipe import new_step
from ..core.reports import RefitReport
from ..core.value import Lora
from ..families.model import Target
from ..runtime.job import Job, Progress
from .refit_targets import as_weighted

RATE = 0.05  # The learning rate at a prediction error of 1. A better start gets a lower one.


def refit(
    model: nn.Module,
    lora: Lora,
    *,
    to: Sequence[Lora],
    steps: int = 150,
    progress: Progress = None,
) -> tuple[Lora, RefitReport]:
    """Tune a LoRA's factors, at their ranks, to predict as each of some calibrated LoRAs does.

    It learns from the model's calls that their calibrations recorded. A fifth of those are held
    out, and if it does no better on them, the LoRA comes back as it was. A model that cannot be
    differentiated, or not in the free memory, is refused before the first step.

    Args:
        model: The model without any LoRA. It is left as it was.
        lora: Where to start: a resized version or a merge of the LoRAs in `to`.
        to: LoRAs from `calibrate`, each on its own prompts. Any weights that they got on
            their way to `lora` hold for them here too.
        steps: How many gradient steps. Each takes one call for each LoRA in `to`.
        progress: Called with (done, total). An exception from it cancels the job.

    Returns:
        The LoRA in float32, and a report with the measured `prediction_error`.
    """
    return refit_on(model, lora, to, steps, progress)


def check_refit(lora: Lora, to: Sequence[Lora], steps: int) -> None:
    check_lora(lora)
    check_loras(to, "to")
    if not (isinstance(steps, Integral) and steps >= 1):
        raise LoraError(f"steps must be a whole number from 1 up, not {steps!r}")
    if not to:
        raise LoraError("there is nothing to refit to: give the full LoRAs, calibrated")
    refuse_dora(lora, "refitted")
    if not any(isinstance(x, LowRank) for x in lora.layers.values()):
        raise LoraError("it has no plain low-rank layer to tune: resize it first", file=lora.name)
    for teacher in to:
        if sum(len(run.calls) for run in teacher.calibration) < 2:
            cause = "refit needs a calibration of two steps or more, and not one from a file"
            raise LoraError(cause, file=teacher.name, code="needs_calibration")
    as_weighted(lora, to)  # This refuses a merge if one of its inputs is missing.


@torch.inference_mode(False)
def refit_on(
    model: nn.Module,
    lora: Lora,
    to: Sequence[Lora],
    steps: int,
    progress: Progress,
    device: torch.device | None = None,
    stems: Mapping[str, Target] | None = None,
) -> tuple[Lora, RefitReport]:
    """`refit` for ComfyUI, which knows the model's `device`, and in `stems` each key's weight."""
    check_refit(lora, to, steps)
    placement = locate(model, lora, stems)
    device = device or next(model.parameters()).device
    job = Job(device, device, progress=progress)
    # We train float32 copies of the layers that the model has.
    placed = {term.name for term in placement.terms} & lora.layers.keys()
    layers = {
        k: map_factors(lora.layers[k], lambda x: x.to(device, torch.float32, copy=True))
        for k in placed
    }
    tuned = {k: x for k, x in sorted(layers.items()) if isinstance(x, LowRank)}
    terms = [replace(term, layer=layers.get(term.name, term.layer)) for term in placement.terms]

    def tick() -> None:
        job.advance(0, steps)

    with ExitStack() as undo, torch.no_grad():
        undo.enter_context(gradients.frozen(model))
        undo.enter_context(gradients.copying(model))
        teachers = [(x, locate(model, x, stems)) for x in as_weighted(lora, to)]
        first, *_ = [_tried_call(model, x, device) for x in to]
        factors = [side.requires_grad_() for x in tuned.values() for side in (x.up, x.down)]
        with attached(model, terms) as attachment:  # Any refusal comes before the slow work.
            first(model, device)
            job.notes += attachment.warnings(lora, placement)
            predict = partial(first, model, device)
            recomputes = gradients.try_a_step(model, predict, factors, terms, device)
        examples = []
        for teacher, where in teachers:
            examples.append(examples_of(model, teacher, where, device, tick))
            job.notes += left_out(teacher, where.lacking)
        undo.enter_context(attached(model, terms))
        before = held_out_error(model, examples, tick)
        with ExitStack() as saving, torch.enable_grad():
            if recomputes:
                saving.enter_context(gradients.recomputed(model, terms))
            for _ in train(model, factors, examples, steps, RATE * min(before, 1) ** 0.5):
                job.advance(1, steps)
        after = held_out_error(model, examples, tick)

    improved, notes = after < before, []
    if others := sorted(layers.keys() - tuned.keys()):
        text = (
            f"{len(others):,} of the layers, such as {others[0]}, are not plain factors, so "
            "they stay as they are. Resize the LoRA first to have them tuned."
        )
        notes.append(note("not_tuned", text, others))
    if recomputes:
        text = "Memory was short, so each block was computed again in the backward pass."
        notes.append(note("recomputed", text))
    if not improved:
        text = "The steps that were held out got no better, so nothing changed."
        notes.append(note("not_improved", text))
    report: RefitReport = {
        **job.report("refit", [lora, *to], notes),
        "steps": int(steps),
        "improved": improved,
        "prediction_error_before": before,
        "prediction_error": after if improved else before,
    }
    if not improved:
        return lora, report
    result = dict(lora.layers)
    for name, layer in tuned.items():
        origin = lora.layers[name].low_rank().up.device
        up, down = (x.detach().to(origin) for x in (layer.up, layer.down))
        result[name] = replace(layer, up=up, down=down)
    step = new_step("refit", lora, *to) | {"steps": int(steps)}
    return replace(lora, layers=result, recipe=(*lora.recipe, step)), report


def _tried_call(model: nn.Module, teacher: Lora, device: torch.device) -> Call:
    """The first call that a LoRA's calibration recorded. It is an error if the model rejects it."""
    call: Call = next(x for run in teacher.calibration for x in run.calls)
    try:
        call(model, device)
    except (RuntimeError, TypeError) as error:
        reason = str(error).partition("\n")[0]
        if "out of memory" in reason:
            cause = f"cannot refit on this model, since memory is short: {reason}"
            raise LoraError(cause) from error
        cause = f"this model does not take the calls of its calibration ({reason})"
        raise LoraError(f"{cause}. Calibrate it on this model", file=teacher.name) from error
    return call
