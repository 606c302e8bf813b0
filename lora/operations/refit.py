"""Gradient steps from a cut or a merge, toward the predictions of the full LoRAs."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from numbers import Integral
from statistics import fmean

import numpy as np
import torch
from torch import Tensor, nn

from ..attachment.attachment import attached
from ..attachment.branches import Term
from ..attachment.placement import left_out, locate
from ..calibration import gradients
from ..calibration.calls import Call
from ..calibration.examples import Example, Examples, examples_of
from ..core.arguments import check_lora, check_loras, refuse_dora
from ..core.errors import LoraError
from ..core.layers import LowRank, map_factors
from ..core.notes import note
from ..core.reports import RefitReport
from ..core.value import Lora
from ..families.model import Target
from ..runtime.job import Job, Progress

# Adam's step, as a share of each factor's typical entry, where the prediction error is 1. A start
# that is close already takes smaller steps.
RATE = 0.05
_WARM_UP = 5
_SPARE_MEMORY = 1.3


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
        lora: Where to start: a cut or a merge of the LoRAs in `to`.
        to: LoRAs from `calibrate`, each on its own prompts.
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
            cause = "refit needs a calibration of two steps or more"
            raise LoraError(cause, file=teacher.name, code="needs_calibration")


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
    """`refit`, for a host that knows where the model runs, and its keys."""
    check_refit(lora, to, steps)
    placement = locate(model, lora, stems)
    device = device or next(model.parameters()).device
    job = Job(device, device, progress=progress)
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
        teachers = [(x, locate(model, x, stems)) for x in to]
        first, *_ = [_tried_call(model, x, device) for x in to]
        factors = [side.requires_grad_() for x in tuned.values() for side in (x.up, x.down)]
        with attached(model, terms) as attachment:
            first(model, device)
            job.notes += attachment.warnings(lora, placement)
            recomputes = _try_a_step(model, lambda: first(model, device), factors, terms, device)
        examples = []
        for teacher, where in teachers:
            examples.append(examples_of(model, teacher, where, device, tick))
            job.notes += left_out(teacher, where.lacking)
        undo.enter_context(attached(model, terms))
        before = _error(model, examples, tick)
        with ExitStack() as saving, torch.enable_grad():
            if recomputes:
                saving.enter_context(gradients.recomputed(model, terms))
            for _ in _descend(model, factors, examples, steps, RATE * min(before, 1) ** 0.5):
                job.advance(1, steps)
        after = _error(model, examples, tick)

    improved, notes = after < before, []
    if others := sorted(layers.keys() - tuned.keys()):
        text = (
            f"{len(others):,} of the layers, such as {others[0]}, are no plain low-rank ones, so "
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
    step = {"command": "refit", "inputs": report["inputs"], "steps": int(steps)}
    return replace(lora, layers=result, recipe=(*lora.recipe, step)), report


def _tried_call(model: nn.Module, teacher: Lora, device: torch.device) -> Call:
    """The first call that a LoRA's calibration recorded, once this model is seen to take it."""
    call: Call = next(x for run in teacher.calibration for x in run.calls)
    try:
        call(model, device)
    except (RuntimeError, TypeError) as error:
        found = str(error).partition("\n")[0]
        if "out of memory" in found:
            raise LoraError(
                f"cannot refit on this model, since memory is short: {found}"
            ) from error
        cause = f"this model does not take the calls of its calibration ({found})"
        raise LoraError(f"{cause}. Calibrate it on this model", file=teacher.name) from error
    return call


@torch.enable_grad()
def _try_a_step(
    model: nn.Module,
    predict: Callable[[], Tensor],
    factors: list[Tensor],
    terms: list[Term],
    device: torch.device,
) -> bool:
    """Whether blocks must be recomputed to fit the memory. Raises if no step can be taken."""
    state = 3 * sum(x.nbytes for x in factors)  # the gradients, and Adam's two means
    try:
        with ExitStack() as saving:
            free, saved = gradients.free_bytes(device), gradients.saved_bytes(model, predict)
            if recomputes := _SPARE_MEMORY * saved + state > free:
                blocks = saving.enter_context(gradients.recomputed(model, terms))
                saved = gradients.saved_bytes(model, predict) + 2 * saved // max(blocks, 2)
            if (needed := _SPARE_MEMORY * saved + state) > free:
                raise LoraError(
                    f"refit needs about {needed / 1e9:.2g} GB on {device}, and {free / 1e9:.2g} GB "
                    "are free. Calibrate on smaller pictures, or on fewer at a time"
                )
            predict().square().mean().backward()
    except RuntimeError as error:
        cause = str(error).partition("\n")[0]
        what = "memory is short" if "out of memory" in cause else "it cannot be differentiated"
        raise LoraError(f"cannot refit on this model, since {what}: {cause}") from error
    return recomputes


def _error(model: nn.Module, examples: list[Examples], tick: Callable[[], None]) -> float:
    """The mean over the full LoRAs, on the calls that are held out."""

    def loss(example: Example) -> float:
        tick()
        return float(example.loss(model))

    return fmean(math.sqrt(sum(map(loss, x.held_out)) / x.held_out_effect) for x in examples)


def _descend(
    model: nn.Module, factors: list[Tensor], examples: list[Examples], steps: int, rate: float
) -> Iterator[None]:
    """Adam, with a cosine schedule. Yields after each step."""
    sizes = [float(x.detach().square().mean().sqrt()) for x in factors]
    optimiser = torch.optim.Adam([{"params": [x]} for x in factors], betas=(0.9, 0.99), eps=1e-12)
    random = np.random.default_rng(0)
    orders = [_shuffled(x.training, random) for x in examples]
    for step in range(steps):
        share = min((step + 1) / _WARM_UP, (1 + math.cos(math.pi * step / steps)) / 2)
        for group, size in zip(optimiser.param_groups, sizes, strict=True):
            group["lr"] = rate * share * size
        optimiser.zero_grad()
        for order in orders:
            next(order).loss(model).backward()
        # A step that overflows in half precision is left out.
        if torch.nn.utils.clip_grad_norm_(factors, math.inf).nan_to_num(math.inf) < math.inf:
            optimiser.step()
        yield


def _shuffled(examples: list[Example], random: np.random.Generator) -> Iterator[Example]:
    while True:
        yield from (examples[index] for index in random.permutation(len(examples)))
