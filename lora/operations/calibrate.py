"""Watching a model generate images with a LoRA, to learn which parts of the LoRA matter.

While the user's run goes on, we sample each layer's inputs and record the model's calls. Then we
repeat some calls with parts of the LoRA switched off, which shows how much each layer matters.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from ..attachment.attachment import attached
from ..attachment.placement import Term, locate_as_factors
from ..calibration import sensitivity
from ..calibration.calls import Recording
from ..calibration.inputs import InputSampler, sample_size
from ..core.arguments import check_lora, check_run, refuse_dora
from ..core.calibration import LayerSample, Observation
from ..core.errors import LoraError
from ..core.notes import warning
from ..core.reports import CalibrateReport
from ..core.value import Lora
from ..families import rows
from ..families.blocks import Blocks
from ..families.family import Slice
from ..families.model import Target
from ..runtime.devices import CPU
from ..runtime.job import Job, Progress
from ..spectral.effect import unseen_notes


def calibrate(
    model: nn.Module, lora: Lora, run: Callable[[], object], *, progress: Progress = None
) -> tuple[Lora, CalibrateReport]:
    """Run the model with the LoRA on, and attach what it learns to the LoRA.

    `resize`, `inspect` and `merge` then go by the effect on the model's output, and not by the
    weights. Calibrating the result again, on another prompt, adds to what it knows.

    Args:
        model: The model without the LoRA. It is left as it was, and gets no backward pass.
        lora: The LoRA to watch.
        run: Generates one to four images by calling the model. It is called once.
        progress: Called with (done, total). An exception from it cancels the job.

    Returns:
        The same LoRA with its calibration, and a report with each block's share of the effect.
    """
    return calibrate_on(model, lora, run, progress)


@torch.no_grad()
def calibrate_on(
    model: nn.Module,
    lora: Lora,
    run: Callable[[], object],
    progress: Progress,
    in_weights: bool = False,
    stems: Mapping[str, Target] | None = None,
) -> tuple[Lora, CalibrateReport]:
    """`calibrate` for ComfyUI, which has put the LoRA `in_weights` and knows each key's weight."""
    check_lora(lora)
    check_run(run)
    refuse_dora(lora, "calibrated")
    placement, recording = locate_as_factors(model, lora, stems), Recording()
    job = Job(CPU, CPU, progress=progress)
    with attached(model, placement.terms, already_patched=in_weights) as attachment:
        terms = [term for term in placement.terms if term.name in lora.layers]
        size, random = sample_size(terms), np.random.default_rng(0)
        inputs = {term: InputSampler(term, size, random) for term in terms}
        for term in terms:
            term.watch = inputs[term]
        with recording.of(model, lambda: job.advance(0, 1)):
            run()
        if not (recording.count or any(x.count for x in inputs.values())):
            raise LoraError("run did not call the model, so there was nothing to watch")

        seen, figures = {}, []
        for term in terms:
            term.watch = None
            if (watched := inputs.pop(term)).count:  # Popping frees the sample's memory.
                job.advance(0, 1)
                sample = watched.rows()
                job.device, seen[term] = sample.device, sample.bfloat16().cpu()
                figures.append([*_energies(term, sample), watched.mean_output_energy])
                if not np.isfinite(figures[-1]).all():
                    cause = "the model gave it NaN or infinity, or it holds one"
                    raise LoraError(cause, file=lora.name, layer=term.name)
        # For each layer: ‖ΔW‖², the mean ‖ΔW · x‖², and the mean energy of its module's output.
        weight, change, output = np.reshape(figures, (-1, 3)).T
        shares = change / np.where(output > 0, output, np.inf)
        effects = sensitivity.Effects(shares, 0, [])
        if shares.any():
            effects = sensitivity.effects(
                model, attachment, [*seen], shares, recording, lambda n: job.advance(1, n)
            )
        job.notes += [] if in_weights else attachment.warnings(lora, placement)

    job.notes += effects.warnings
    # A layer's sensitivity is its squared effect over the energy of its own output.
    samples = {
        _sample_name(term): LayerSample(sample, effect / (own or 1))
        for (term, sample), effect, own in zip(
            seen.items(), effects.squared.tolist(), change.tolist(), strict=True
        )
    }
    if not np.isfinite(total := float(effects.squared.sum())):
        raise LoraError("without parts of it, the model's output is not finite", file=lora.name)
    plain_sensitivity = total / float(weight.sum() or 1)
    observation = Observation(samples, plain_sensitivity, recording.calls, recording.noise)
    result = replace(lora, calibration=(*lora.calibration, observation))

    names = [term.name for term in seen]
    blocks, unseen = Blocks(names), sorted(lora.layers.keys() - names)
    by_block = zip(blocks.names, blocks.sum(effects.squared / (total or 1)).tolist(), strict=True)
    if not seen:
        text = "No layer was seen. If the model is compiled, calibrate without that."
        job.notes.append(warning("nothing_seen", text))
    return result, {
        **job.report("calibrate", [lora], unseen_notes(unseen)),
        "calls": recording.count,
        "probes": effects.probes,
        "runs": len(result.calibration),
        "blocks": [{"name": name, "effect_share": share} for name, share in by_block],
        "unseen": unseen,
    }


def _sample_name(term: Term) -> str:
    """The layer's own name, with the slice's after a colon if the model has it in slices."""
    return Slice(term.name, Slice.parse(term.slice_name).part).name


def _energies(term: Term, sample: Tensor) -> tuple[float, float]:
    """‖ΔW‖², and the mean ‖ΔW · x‖² on these inputs."""
    layer = term.layer.low_rank()
    up, down = (x.to(sample.device).float() for x in (layer.up, layer.down))
    up = rows.take(up, term.taken) * term.layer.scale
    gram, z = up.T @ up, sample @ down.T
    weight, change = (gram * (down @ down.T)).sum(), (gram * (z.T @ z)).sum()
    return float(weight.clamp(min=0)), float(change.clamp(min=0))
