"""What a LoRA holds: each layer's spectrum, and what follows from it."""

from typing import cast

import numpy as np

from ..core.arguments import check_lora, dora_layers
from ..core.layers import Kronecker
from ..core.limits import Floats, Limits, losses, padded_spectra
from ..core.notes import note
from ..core.reports import (
    Channel,
    Effect,
    InspectedBlock,
    InspectedLayer,
    InspectReport,
    Report,
    SizePoint,
    Summary,
    with_notes,
)
from ..core.value import Lora
from ..families.blocks import Blocks, place
from ..runtime.batching import batches
from ..runtime.devices import Device
from ..runtime.dtypes import dtype_name
from ..runtime.job import Job, Progress, Run, run_job
from ..runtime.table import Table, tabulate
from ..spectral.budget import Budget
from ..spectral.channels import dominant_channels
from ..spectral.effect import Metric
from ..spectral.forms import cancelling_rows, load, singular_values
from ..spectral.kronecker import load_parts, products
from ..spectral.rank_allocation import allocate, rank_curve, size_curve
from ..spectral.source import Source
from ..spectral.truncation import find_spectra
from .resize import resize_budget

_SUGGESTED_ERROR = 0.05
_WORTH_SAVING = 0.9
_Measured = tuple[Report, Floats, list[list[Channel]]]


def inspect(
    lora: Lora,
    *,
    channels: bool = True,
    device: Device = None,
    backend: str = "auto",
    progress: Progress = None,
) -> InspectReport:
    """The singular values of every layer, with figures by layer, by block and for the file.

    For a calibrated LoRA, each layer and block also has its share of the effect, and the curves
    are those of calibrated cuts.

    Without `channels`, no dominant ones are looked for, which saves a pass over the factors.
    `device`, `backend` and `progress` are as for `resize`. Returns the report.
    """
    return inspect_lora(lora, Run(device, backend, progress), channels=channels)


def inspect_lora(lora: Lora, run: Run, *, channels: bool = False) -> InspectReport:
    check_lora(lora)
    table = tabulate([lora])
    source = Source(table, metric=Metric.of(lora.calibration, lora.layers))

    def work(job: Job) -> tuple[_Measured, tuple[Floats, Floats | None]]:
        measured = _measure(job, table, channels)
        return measured, find_spectra(job, source) if source.metric else (measured[1], None)

    (report, spectra, dominant), (weights, effects) = run_job(work, table.workload, run)
    figures, ranks = _figures(spectra), table.ranks[0]
    counts = np.minimum(ranks, table.shapes.min(1))
    layers: list[InspectedLayer] = [
        {
            "name": name,
            "shape": table.shapes[row].tolist(),
            "rank": int(ranks[row]),
            "block": block,
            "kind": kind,
            **_named(figures[row].tolist()),
            "singular_values": spectra[row, : counts[row]].tolist(),
            "dominant_channels": dominant[row],
        }
        for row, (name, (block, kind)) in enumerate(
            zip(table.names, map(place, table.names), strict=True)
        )
    ]
    whole, index = _summary(figures), Blocks(table.names)
    blocks: list[InspectedBlock] = []
    for number, name in enumerate(index.names):
        rows = np.flatnonzero(index.index == number)
        summary = _summary(figures[rows])
        share = (summary["norm"] / whole["norm"]) ** 2 if whole["norm"] else 0.0
        rank = int(ranks[rows].max())
        blocks.append(
            {"name": name, "layer_count": len(rows), "rank": rank, "share": share, **summary}
        )

    budget = resize_budget(lora, weights, effects=effects)
    if source.metric and effects is not None:
        shares = np.square(effects).sum(1) / (np.square(effects).sum() or 1.0)
        entries: list[Effect] = [*layers, *blocks]
        for entry, part in zip(entries, np.r_[shares, index.sum(shares)].tolist(), strict=True):
            entry["effect_share"] = part
        report = with_notes(report, source.metric.notes())
    if dora_layers(lora):
        text = "It is a DoRA: the figures are of its factors, without the magnitudes."
        report = with_notes(report, [note("dora_factors_only", text)])
    return {
        **report,
        **whole,
        "dtype": dtype_name(lora.dtype),
        "rank": int(ranks.max(initial=0)),
        "bytes": budget.full_bytes(),
        "layers": layers,
        "blocks": blocks,
        "size_curve": size_curve(budget),
        "rank_curve": rank_curve(budget),
        "suggestion": _suggestion(budget) if whole["norm"] else None,
    }


def spectra_of(report: InspectReport) -> Floats:
    """A row of singular values for each layer, padded with zeros."""
    return padded_spectra([layer["singular_values"] for layer in report["layers"]])


def _measure(job: Job, table: Table, channels: bool) -> _Measured:
    """The report's common fields, and each layer's singular values and dominant channels."""
    planned = batches(job, table)
    spectra = np.zeros((len(table.names), max((batch.width for batch in planned), default=1)))
    dominant: list[list[Channel]] = [[] for _ in table.names]
    cancelling: list[int] = []
    for batch in planned:
        first = batch.layers[0][0]
        parts = list(load_parts(job, first)) if isinstance(first, Kronecker) else load(job, batch)
        values = [part.overview() for part in parts]
        s = products(values[0].s, values[1].s, first.rank)[0] if len(parts) > 1 else values[0].s
        spectra[batch.rows, : s.shape[1]] = singular_values(batch, s)
        if len(parts) == 1:
            cancelling += cancelling_rows(batch, spectra[batch.rows], values[0].size)
        if channels:
            for i, found in dominant_channels(batch.layers[0], parts, values).items():
                dominant[batch.rows[i]] = found
        job.advance(len(batch.rows), len(table.names))
    if cancelling:
        return _measure(job, Source(table).with_exact_sums(job, cancelling).table, channels)
    return job.report("inspect", table.loras), spectra, dominant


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
    by_weights, by_effect = (
        Limits(max_error=_SUGGESTED_ERROR),
        Limits(max_effect_error=_SUGGESTED_ERROR),
    )
    plan = allocate(budget, by_weights if budget.effect is None else by_effect)
    worth_it = plan.feasible and plan.bytes <= _WORTH_SAVING * budget.full_bytes()
    return plan.point() if worth_it else None
