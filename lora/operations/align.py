"""Rotating one LoRA's factors to match another's, without changing what either LoRA does.

For any orthogonal R, (up · R) · (Rᵀ · down) is the same change as up · down. So two runs of one
concept can have factors that look unrelated. Alignment first balances both LoRAs, as U√s and √s·Vᵀ.
It then finds the R that brings the first nearest to the second: an orthogonal Procrustes problem.
"""

from dataclasses import replace

import numpy as np
import torch

from ..core.accounting import all_names
from ..core.arguments import check_lora
from ..core.errors import LoraError
from ..core.limits import Floats, Ints
from ..core.recipe import new_step, own_steps
from ..core.reports import Agreement, AlignReport, Report
from ..core.value import Lora
from ..families import common_form
from ..families.blocks import Blocks
from ..runtime.batching import Batch, batches, tabulate, unpack
from ..runtime.devices import Device
from ..runtime.job import Job, Progress, Run, run_job
from ..spectral import to_device
from ..spectral.forms import Sides, SpectralForm, crosses, entry_sum, load_factors, singular_values
from ..spectral.rotation import best_rotation, polar
from ..spectral.source import LayerSource


def align(
    lora: Lora,
    to: Lora,
    *,
    device: Device = None,
    backend: str = "auto",
    progress: Progress = None,
) -> tuple[Lora, Lora, AlignReport]:
    """Returns `lora` rotated towards `to`, `to` itself, and a report.

    Both results have balanced float32 factors. Where their ranks differ, both get the higher one.
    The report says how well the factors agree, before and after. The keyword arguments are as for
    `resize`.
    """
    return align_lora(lora, to, Run(device, backend, progress))


def align_lora(lora: Lora, to: Lora, run: Run) -> tuple[Lora, Lora, AlignReport]:
    check_lora(lora)
    check_lora(to, "to")
    pair = common_form([lora, to])
    if pair[0].layers.keys().isdisjoint(pair[1].layers):
        raise LoraError(f"it has no layer in common with {to.name}", file=lora.name)
    table, step = tabulate(pair), new_step("align", lora, to)
    # Each result goes on with its own input's recipe, so the step itself holds the other's.
    steps = [step | {"output": i, "other": [*own_steps(x)]} for i, x in enumerate((to, lora))]

    def work(job: Job) -> tuple[Lora, Lora, AlignReport]:
        new_layers = [dict(x.layers) for x in pair]
        sums = np.zeros((len(table.names), 4))  # for each layer, the sums that `_agreement` takes
        for batch in batches(job, table):
            if len(batch.inputs) == 2:
                moved, fixed = (part.decompose() for part in load_factors(job, batch))
                results, sums[batch.rows] = _align_batch(batch, moved, fixed)
            else:  # Only one of the LoRAs has these layers, so they are balanced and not rotated.
                form = LayerSource(table, weights=(1, 1)).decompose(job, batch)
                results = [form.balanced(_nonzero_ranks(singular_values(batch, form.s)))]
            for i, old, sides in zip(batch.inputs, batch.layers, results, strict=True):
                new_layers[i].update(zip(batch.names, unpack(sides, old, job.origin), strict=True))
            job.advance(len(batch.rows), len(table.names))
        aligned, reference = (
            replace(x, layers=layers, recipe=(*x.recipe, own))
            for x, layers, own in zip(pair, new_layers, steps, strict=True)
        )
        common = job.report("align", pair, accounted={*all_names(aligned), *all_names(reference)})
        return aligned, reference, _report(common, aligned, table.names, sums)

    return run_job(work, table.workload, run)


def _align_batch(
    batch: Batch, moved: SpectralForm, fixed: SpectralForm
) -> tuple[list[Sides], Floats]:
    """The new factors of both LoRAs, and for each layer the sums that `_agreement` takes."""
    backend = batch.backend
    spectra = [singular_values(batch, form.s) for form in (moved, fixed)]
    ranks = np.maximum(*map(_nonzero_ranks, spectra))
    reference = fixed.balanced(ranks)
    # With X and Y the two LoRAs' factors, `up` stacked on `downᵀ`, this is XᵀY.
    cross = torch.add(*crosses(backend, moved.balanced(ranks), reference))
    largest = moved.s[:, 0].sqrt() * fixed.s[:, 0].sqrt()
    rotation = best_rotation(backend, cross, largest, to_device(ranks, cross.device))

    # Balancing has already rotated each LoRA. The agreement "before" must not count that, so it
    # is measured with each rotated back to the frame that is nearest to its stored factors.
    frames = [polar(backend, form.to_v * form.s.sqrt()[:, None, :]) for form in (moved, fixed)]
    as_stored = backend.matmul(frames[0].mT, frames[1])
    products = torch.stack([entry_sum(backend, cross * r) for r in (as_stored, rotation)], 1)
    sums = np.column_stack([products.cpu().numpy(), *(values.sum(1) for values in spectra)])
    return [moved.balanced(ranks, rotation=rotation), reference], sums


def _nonzero_ranks(spectra: Floats) -> Ints:
    """Each layer's number of singular values above zero, and at least 1."""
    return np.maximum((spectra > 0).sum(1), 1)


def _agreement(sums: Floats) -> Agreement:
    """The cosine between the two LoRAs' factors, before and after the rotation.

    `sums` has the inner product of the factors before and after, and then Σs of each LoRA. They can
    be added over layers. Balanced factors have a squared norm of 2·Σs.
    """
    before, after, first, second = sums.tolist()
    norms = 2 * (first * second) ** 0.5
    if not norms:
        return {"agreement_before": None, "agreement_after": None}
    after = min(after / norms, 1.0)
    return {"agreement_before": max(min(before / norms, after), -1.0), "agreement_after": after}


def _report(common: Report, aligned: Lora, names: list[str], sums: Floats) -> AlignReport:
    blocks, by_name = Blocks(names), dict(zip(names, map(_agreement, sums), strict=True))
    return {
        **common,
        **_agreement(sums.sum(0)),
        "error": 0.0,
        "layers": [
            {"name": name, "shape": [*x.shape], "rank": x.rank, "error": 0.0, **by_name[name]}
            for name, x in aligned.layers.items()
        ],
        "blocks": [
            {"name": name, **_agreement(row)}
            for name, row in zip(blocks.names, blocks.sum(sums), strict=True)
        ],
    }
