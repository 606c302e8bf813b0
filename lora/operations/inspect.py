"""What a LoRA holds: each layer's singular values, and the figures that follow from them.

Those figures are norms and effective ranks by layer, by block and for the file, and the curves of
size against error that resizing would give.
"""

import math
from collections.abc import Sequence
from typing import cast

import numpy as np

from ..core.arguments import check_lora, dora_layers
from ..core.layers import Kronecker
from ..core.limits import Floats, Limits, losses, padded_spectra
from ..core.notes import note
from ..core.recipe import hash_of
from ..core.reports import (
    Channel,
    Effect,
    InspectedBlock,
    InspectedLayer,
    InspectReport,
    Json,
    SizePoint,
    Summary,
)
from ..core.value import Lora
from ..families.blocks import Blocks, place
from ..runtime.batching import Table, batches, tabulate
from ..runtime.devices import Device
from ..runtime.dtypes import dtype_name
from ..runtime.job import Job, Progress, Run, run_job
from ..spectral.budget import Budget
from ..spectral.channels import dominant_channels
from ..spectral.effect import Metric
from ..spectral.forms import (
    cancelling_rows,
    kronecker_parts,
    kronecker_values,
    load_factors,
    singular_values,
)
from ..spectral.rank_allocation import allocate, rank_curve, size_curve
from ..spectral.source import LayerSource
from ..spectral.truncation import find_spectra
from .resize import resize_budget

_SUGGESTED_ERROR = 0.05
_WORTH_SAVING = 0.9  # A size is suggested only if it is at most this share of the present one.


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
    are those of a calibrated resize. `channels=False` skips the search for dominant channels, which
    saves a pass over the factors. The other arguments are as for `resize`. Returns the report.
    """
    return inspect_lora(lora, Run(device, backend, progress), channels=channels)


def inspect_lora(lora: Lora, run: Run, *, channels: bool = False) -> InspectReport:
    check_lora(lora)
    source = LayerSource(tabulate([lora]), metric=Metric.of(lora.calibration, lora.layers))

    def work(job: Job) -> InspectReport:
        spectra, dominant = _spectra_and_channels(job, source.table, channels)
        layers = _layer_entries(source.table, spectra, dominant)
        whole, blocks = _summary(layers), _block_entries(layers)
        effects, notes = None, []
        if source.metric:
            # A calibrated resize chooses from other components, which are sorted by their effect.
            spectra, effects = find_spectra(job, source)
            notes += source.metric.notes()
        if effects is not None:
            shares = np.square(effects).sum(1) / (np.square(effects).sum() or 1.0)
            shares = np.r_[shares, Blocks(source.table.names).sum(shares)]
            entries: list[Effect] = [*layers, *blocks]
            for entry, share in zip(entries, shares.tolist(), strict=True):
                entry["effect_share"] = share
        if dora_layers(lora):
            text = "It is a DoRA: the figures are of its factors, without the magnitudes."
            notes.append(note("dora_factors_only", text))
        budget = resize_budget(lora, spectra, effects=effects)
        return {
            **job.report("inspect", [lora], notes),
            **whole,
            "dtype": dtype_name(lora.dtype),
            "rank": int(source.table.ranks.max(initial=0)),
            "bytes": budget.full_size(),
            "layers": layers,
            "blocks": blocks,
            "size_curve": size_curve(budget),
            "rank_curve": rank_curve(budget),
            "suggestion": _suggestion(budget) if whole["norm"] else None,
            "hash": hash_of(lora),
            "recipe": [dict(step) for step in lora.recipe],
        }

    return run_job(work, source.table.workload, run)


def spectra_of(report: InspectReport) -> Floats:
    """A row of singular values for each layer, padded with zeros."""
    return padded_spectra([layer["singular_values"] for layer in report["layers"]])


def _spectra_and_channels(
    job: Job, table: Table, channels: bool
) -> tuple[Floats, dict[int, list[Channel]]]:
    """A row of singular values for each layer, and any dominant channels by their layer's row."""
    all_batches = batches(job, table)
    spectra = np.zeros((len(table.names), max((batch.width for batch in all_batches), default=1)))
    dominant: dict[int, list[Channel]] = {}
    cancelling = []
    for batch in all_batches:
        if isinstance(lokr := batch.layers[0][0], Kronecker):  # Such a layer is a batch of its own.
            parts = kronecker_parts(job, lokr)
            values = [part.spectrum() for part in parts]
            s = singular_values(batch, kronecker_values(values[0].s, values[1].s, lokr.rank)[0])
        else:
            parts = load_factors(job, batch)
            values = [parts[0].spectrum()]
            s = singular_values(batch, values[0].s)
            cancelling += cancelling_rows(batch, s, values[0].size)
        spectra[batch.rows, : s.shape[1]] = s
        if channels:
            by_index = dominant_channels(batch.layers[0], parts, values)
            dominant |= {int(batch.rows[i]): x for i, x in by_index.items()}
        job.advance(len(batch.rows), len(table.names))
    if cancelling:  # These layers need float64, so we replace them and start again.
        exact = LayerSource(table).with_exact_sums(job, cancelling)
        return _spectra_and_channels(job, exact.table, channels)
    return spectra, dominant


def _layer_entries(
    table: Table, spectra: Floats, dominant: dict[int, list[Channel]]
) -> list[InspectedLayer]:
    summaries, ranks, shapes = _summaries(spectra), table.ranks[0].tolist(), table.shapes.tolist()
    return [
        {
            "name": table.names[row],
            "shape": shapes[row],
            "rank": ranks[row],
            "block": block,
            "kind": kind,
            **summaries[row],
            "singular_values": spectra[row, : min(ranks[row], *shapes[row])].tolist(),
            "dominant_channels": dominant.get(row, []),
        }
        for row, (block, kind) in enumerate(map(place, table.names))
    ]


def _block_entries(layers: list[InspectedLayer]) -> list[InspectedBlock]:
    blocks = Blocks([layer["name"] for layer in layers])
    energy = sum(layer["norm"] ** 2 for layer in layers)
    entries: list[InspectedBlock] = []
    for number, name in enumerate(blocks.names):
        own = [layers[row] for row in np.flatnonzero(blocks.index == number)]
        summary, rank = _summary(own), max(layer["rank"] for layer in own)
        share = summary["norm"] ** 2 / (energy or 1.0)
        entries.append(
            {"name": name, "layer_count": len(own), "rank": rank, "share": share, **summary}
        )
    return entries


def _summaries(spectra: Floats) -> list[Summary]:
    """The summary of each layer. All figures are 0 for a layer that is all zero."""
    nonzero = spectra[:, 0] > 0
    s = spectra[nonzero]
    lost, shares = losses(s), s / s.sum(1, keepdims=True)
    figures = {
        "norm": np.sqrt(lost[:, 0]),
        "stable_rank": lost[:, 0] / s[:, 0] ** 2,
        "effective_rank": np.exp(-(shares * np.log(np.where(shares > 0, shares, 1))).sum(1)),
        **{f"rank_{x}": Limits(energy=x / 100).ranks(lost) for x in (90, 95, 99)},
    }
    rows = np.zeros((len(spectra), len(figures)))
    rows[nonzero] = np.column_stack([*figures.values()])
    return [cast(Summary, dict(zip(figures, row, strict=True))) for row in rows.tolist()]


def _summary(layers: Sequence[Json]) -> Summary:
    """The norm of several layers, and the mean of each rank. All-zero layers count in no mean."""
    count = max(1, sum(layer["norm"] > 0 for layer in layers))
    means = {name: sum(layer[name] for layer in layers) / count for name in Summary.__annotations__}
    return cast(Summary, means | {"norm": math.hypot(*(layer["norm"] for layer in layers))})


def _suggestion(budget: Budget) -> SizePoint | None:
    """The smallest file within an error of 5%, if that is clearly smaller than the LoRA."""
    if budget.effect is None:
        ranks, feasible = allocate(budget, Limits(max_error=_SUGGESTED_ERROR))
    else:
        ranks, feasible = allocate(budget, Limits(max_effect_error=_SUGGESTED_ERROR))
    [point] = budget.points(ranks[None])
    return point if feasible and point["bytes"] <= _WORTH_SAVING * budget.full_size() else None
