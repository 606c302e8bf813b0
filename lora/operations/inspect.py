"""What a LoRA holds: each layer's spectrum, and what follows from it."""

from contextlib import suppress
from typing import cast

import numpy as np

from ..core.errors import LoraError
from ..core.layers import Kronecker
from ..core.limits import Floats, Limits, losses
from ..core.reports import (
    Channel,
    InspectedBlock,
    InspectedLayer,
    InspectReport,
    SizePoint,
    Summary,
)
from ..core.value import Lora
from ..families import place
from ..families.blocks import Blocks
from ..files import dtype_name
from ..runtime.devices import Device
from ..runtime.engine import Job, Progress
from ..spectral.budgets import Budget
from ..spectral.channels import dominant_channels
from ..spectral.kronecker import load_parts, products
from .resize import drafted

_SUGGESTED_ERROR = 0.05
_WORTH_SAVING = 0.9


def inspect(
    lora: Lora,
    *,
    channels: bool = True,
    device: Device = None,
    backend: str = "auto",
    progress: Progress = None,
) -> InspectReport:
    """The singular values of every layer, with figures by layer, by block and for the file.

    Without `channels`, no dominant ones are looked for, which saves a pass over the factors.
    """
    job = Job([lora], device, backend, progress)
    spectra, dominant = job.run(lambda: _measure(job, channels))
    figures, ranks = _figures(spectra), job.ranks[0]
    counts = np.minimum(ranks, job.shapes.min(1))
    layers: list[InspectedLayer] = [
        {
            "name": name,
            "shape": job.shapes[row].tolist(),
            "rank": int(ranks[row]),
            "block": block,
            "kind": kind,
            **_named(figures[row].tolist()),
            "singular_values": spectra[row, : counts[row]].tolist(),
            "dominant_channels": dominant[row],
        }
        for row, (name, (block, kind)) in enumerate(
            zip(job.names, map(place, job.names), strict=True)
        )
    ]
    whole, index = _summary(figures), Blocks(job.names)
    blocks: list[InspectedBlock] = []
    for number, name in enumerate(index.names):
        rows = np.flatnonzero(index.index == number)
        summary = _summary(figures[rows])
        share = (summary["norm"] / whole["norm"]) ** 2 if whole["norm"] else 0.0
        rank = int(ranks[rows].max())
        blocks.append(
            {"name": name, "layer_count": len(rows), "rank": rank, "share": share, **summary}
        )

    budget, report = Budget(drafted(lora), spectra), job.report("inspect")
    if any(layer.magnitude is not None for layer in lora.layers.values()):
        report["notes"].append(
            "It is a DoRA: the figures are of its factors, without the magnitudes."
        )
    return {
        **report,
        **whole,
        "dtype": dtype_name(lora.dtype),
        "rank": int(ranks.max(initial=0)),
        "bytes": budget.uncut_bytes(),
        "layers": layers,
        "blocks": blocks,
        "size_curve": budget.size_curve(),
        "rank_curve": budget.rank_curve(),
        "suggestion": _suggestion(budget) if whole["norm"] else None,
    }


def _measure(job: Job, channels: bool) -> tuple[Floats, list[list[Channel]]]:
    batches = job.batches()
    spectra = np.zeros((len(job.names), max((batch.width for batch in batches), default=1)))
    dominant: list[list[Channel]] = [[] for _ in job.names]
    for batch in batches:
        first = batch.layers[0][0]
        parts = list(load_parts(job, first)) if isinstance(first, Kronecker) else job.parts(batch)
        values = [part.spectrum() for part in parts]
        s = products(values[0].s, values[1].s, first.rank)[0] if len(parts) > 1 else values[0].s
        spectra[batch.rows, : s.shape[1]] = job.values(batch, s)
        if channels:
            for i, found in dominant_channels(batch.layers[0], parts, values).items():
                dominant[batch.rows[i]] = found
        job.advance(len(batch.rows))
    return spectra, dominant


def _figures(spectra: Floats) -> Floats:
    """A row for each layer, with the fields of `Summary` in their order."""
    lost, live = losses(spectra), spectra[:, 0] > 0
    figures = np.zeros((len(spectra), len(Summary.__annotations__)))
    lost, spectra = lost[live], spectra[live]
    shares = spectra / spectra.sum(1, keepdims=True)
    entropy = -(shares * np.log(np.where(shares > 0, shares, 1))).sum(1)
    figures[live] = np.column_stack(
        [
            np.sqrt(lost[:, 0]),
            lost[:, 0] / spectra[:, 0] ** 2,
            np.exp(entropy),
            *(Limits(energy=energy).ranks(lost) for energy in (0.9, 0.95, 0.99)),
        ]
    )
    return figures


def _summary(figures: Floats) -> Summary:
    """Layers that are all zero have no ranks to speak of, and count in no mean."""
    norms = figures[:, 0]
    means = figures[:, 1:].sum(0) / max(1, np.count_nonzero(norms))
    return _named([float(np.sqrt(norms @ norms)), *means.tolist()])


def _named(values: list[float]) -> Summary:
    return cast(Summary, dict(zip(Summary.__annotations__, values, strict=True)))


def _suggestion(budget: Budget) -> SizePoint | None:
    with suppress(LoraError):  # an 8-bit dtype rounds by more than that
        plan = budget.plan(Limits(max_error=_SUGGESTED_ERROR))
        if plan.bytes <= _WORTH_SAVING * budget.uncut_bytes():
            return plan.point()
    return None
