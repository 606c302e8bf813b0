"""Bringing the factors of two LoRAs into one frame, without changing what either does."""

from dataclasses import replace

import numpy as np
import torch

from ...kernels.ragged import to_device
from ..core.errors import LoraError
from ..core.layers import Layer
from ..core.limits import Floats, Ints
from ..core.reports import Agreement, AlignReport
from ..core.value import Lora
from ..families import common_form
from ..families.blocks import Blocks
from ..runtime.batching import Batch
from ..runtime.devices import Device
from ..runtime.engine import Job, Progress
from ..runtime.unpacking import unpack
from ..spectral.cut import decompose_alone
from ..spectral.forms import Spectral, crosses, entry_sum
from ..spectral.rotation import best_rotation, polar


def align(
    lora: Lora,
    to: Lora,
    *,
    device: Device = None,
    backend: str = "auto",
    progress: Progress = None,
) -> tuple[Lora, Lora, AlignReport]:
    """`lora` rotated towards `to`, and `to` itself, both as balanced float32 factors.

    Where their ranks differ, both get the higher one. No delta changes.
    """
    pair = common_form([lora, to])
    if pair[0].layers.keys().isdisjoint(pair[1].layers):
        raise LoraError(f"it has no layer in common with {to.name}", file=lora.name)
    job = Job(pair, device, backend, progress)
    made: list[dict[str, Layer]] = [dict(x.layers) for x in pair]
    # For each row: tr(XᵀY) of the stacked factors before and after, and Σs of each input.
    figures = np.zeros((len(job.names), 4))

    def work() -> None:
        for batch in job.batches():
            if len(batch.inputs) == 1:
                form = decompose_alone(job, batch)
                sides = [form.balanced(_live(job.values(batch, form.s)))]
            else:
                forms = [part.decompose() for part in job.parts(batch)]
                sides, figures[batch.rows] = _align_batch(job, batch, *forms)
            for i, like, result in zip(batch.inputs, batch.layers, sides, strict=True):
                made[i].update(zip(batch.names, unpack(result, like, job.home), strict=True))
            job.advance(len(batch.rows))

    job.run(work)
    step = {"command": "align", "inputs": [lora.name, to.name]}
    aligned, reference = (
        replace(x, layers=layers, recipe=(*x.recipe, step))
        for x, layers in zip(pair, made, strict=True)
    )
    return aligned, reference, _report(job, aligned, figures)


def _align_batch(job: Job, batch: Batch, moved: Spectral, fixed: Spectral) -> tuple[list, Floats]:
    backend = batch.backend
    spectra = [job.values(batch, form.s) for form in (moved, fixed)]
    ranks = np.maximum(*map(_live, spectra))
    reference = fixed.balanced(ranks)
    cross = torch.add(*crosses(backend, moved.balanced(ranks), reference))
    size = moved.s[:, 0].sqrt() * fixed.s[:, 0].sqrt()
    turn = best_rotation(backend, cross, size, to_device(ranks, job.device))
    # "Before" is each LoRA balanced but not turned: in the frame nearest to its factors as stored.
    stored = [polar(backend, form.to_v * form.s.sqrt()[:, None, :]) for form in (moved, fixed)]
    unturned = backend.matmul(stored[0].mT, stored[1])
    traces = torch.stack([entry_sum(backend, cross * r) for r in (unturned, turn)], 1)
    figures = np.column_stack([traces.cpu().numpy(), *(values.sum(1) for values in spectra)])
    return [moved.balanced(ranks, turn=turn), reference], figures


def _live(spectra: Floats) -> Ints:
    return np.maximum((spectra > 0).sum(1), 1)


def _report(job: Job, aligned: Lora, figures: Floats) -> AlignReport:
    blocks = Blocks(job.names)
    # The aligned LoRA's layers come first among the job's.
    rows = zip(aligned.layers.items(), figures, strict=False)
    return {
        **job.report("align"),
        **_agreement(figures.sum(0)),
        "error": 0.0,
        "layers": [
            {"name": name, "shape": [*x.shape], "rank": x.rank, "error": 0.0, **_agreement(row)}
            for (name, x), row in rows
        ],
        "blocks": [
            {"name": name, **_agreement(row)}
            for name, row in zip(blocks.names, blocks.sum(figures), strict=True)
        ],
    }


def _agreement(figures: Floats) -> Agreement:
    before, after, first, second = figures.tolist()
    most = 2 * (first * second) ** 0.5
    if not most:
        return {"agreement_before": None, "agreement_after": None}
    after = min(after / most, 1.0)
    return {"agreement_before": max(min(before / most, after), -1.0), "agreement_after": after}
