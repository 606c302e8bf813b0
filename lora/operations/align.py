"""Bringing the factors of two LoRAs into one frame, without changing what either does."""

from dataclasses import replace

import numpy as np
import torch

from ..core.arguments import check_lora
from ..core.errors import LoraError
from ..core.layers import Layer
from ..core.limits import Floats, Ints
from ..core.reports import Agreement, AlignReport, Report
from ..core.value import Lora
from ..families import common_form
from ..families.blocks import Blocks
from ..runtime.batching import Batch, batches
from ..runtime.devices import Device
from ..runtime.job import Job, Progress, run
from ..runtime.table import Table, tabulate
from ..runtime.unpacking import unpack
from ..spectral import to_device
from ..spectral.forms import Spectral, crosses, entry_sum, load, singular_values
from ..spectral.rotation import best_rotation, polar
from ..spectral.source import Source


def align(
    lora: Lora,
    to: Lora,
    *,
    device: Device = None,
    backend: str = "auto",
    progress: Progress = None,
) -> tuple[Lora, Lora, AlignReport]:
    """`lora` rotated towards `to`, and `to` itself, both as balanced float32 factors.

    Where their ranks differ, both get the higher one. No delta changes. The report says how
    well their factors agree, before and after. The keyword arguments are as for `resize`.
    """
    check_lora(lora)
    check_lora(to, "to")
    pair = common_form([lora, to])
    if pair[0].layers.keys().isdisjoint(pair[1].layers):
        raise LoraError(f"it has no layer in common with {to.name}", file=lora.name)
    table = tabulate(pair)

    def work(job: Job) -> tuple[Report, list[dict[str, Layer]], Floats]:
        made = [dict(x.layers) for x in pair]
        # For each row: tr(XᵀY) of the stacked factors before and after, and Σs of each input.
        figures = np.zeros((len(table.names), 4))
        for batch in batches(job, table):
            if len(batch.inputs) == 1:
                form = Source(table, weights=(1, 1)).decompose(job, batch)
                sides = [form.balanced(_live(singular_values(batch, form.s)))]
            else:
                forms = [part.decompose() for part in load(job, batch)]
                sides, figures[batch.rows] = _align_batch(job, batch, *forms)
            for i, like, result in zip(batch.inputs, batch.layers, sides, strict=True):
                made[i].update(zip(batch.names, unpack(result, like, job.origin), strict=True))
            job.advance(len(batch.rows), len(table.names))
        return table.report(job, "align"), made, figures

    common, made, figures = run(work, table.workload, device, backend, progress)
    step = {"command": "align", "inputs": [lora.name, to.name]}
    aligned, reference = (
        replace(x, layers=layers, recipe=(*x.recipe, step))
        for x, layers in zip(pair, made, strict=True)
    )
    return aligned, reference, _report(common, table, aligned, figures)


def _align_batch(job: Job, batch: Batch, moved: Spectral, fixed: Spectral) -> tuple[list, Floats]:
    """The new sides of both inputs, and the batch's rows of `figures`."""
    backend = batch.backend
    spectra = [singular_values(batch, form.s) for form in (moved, fixed)]
    ranks = np.maximum(*map(_live, spectra))
    reference = fixed.balanced(ranks)
    cross = torch.add(*crosses(backend, moved.balanced(ranks), reference))
    size = moved.s[:, 0].sqrt() * fixed.s[:, 0].sqrt()
    rotation = best_rotation(backend, cross, size, to_device(ranks, job.device))
    # "Before" is each LoRA balanced but not rotated: in the frame nearest to its factors as stored.
    stored = [polar(backend, form.to_v * form.s.sqrt()[:, None, :]) for form in (moved, fixed)]
    unrotated = backend.matmul(stored[0].mT, stored[1])
    traces = torch.stack([entry_sum(backend, cross * r) for r in (unrotated, rotation)], 1)
    figures = np.column_stack([traces.cpu().numpy(), *(values.sum(1) for values in spectra)])
    return [moved.balanced(ranks, rotation=rotation), reference], figures


def _live(spectra: Floats) -> Ints:
    """Each layer's count of components that are not null, and at least 1."""
    return np.maximum((spectra > 0).sum(1), 1)


def _report(common: Report, table: Table, aligned: Lora, figures: Floats) -> AlignReport:
    blocks = Blocks(table.names)
    # The aligned LoRA's layers come first among the table's.
    rows = zip(aligned.layers.items(), figures, strict=False)
    return {
        **common,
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
