"""A merge that acts like each LoRA on that LoRA's own inputs, found by least squares.

Let Cₜ be the covariance of a layer's inputs under LoRA t, from its calibration. The merged layer is
then Σ ΔWₜ·Cₜ · (Σ Cₜ)⁻¹. This is RegMean (Jin et al., arXiv 2212.09849), and also the aim of
Mix-of-Show's gradient fusion (Gu et al., arXiv 2305.18292). We compute it on the factors: each
input keeps its `up`, and gets a new `down`.
"""

import math
from collections.abc import Sequence
from itertools import combinations, product

import torch
from torch import Tensor

from ...core.calibration import LayerSample, is_repeat
from ...core.errors import LoraError
from ...core.layers import Layer, LowRank, factors, map_factors
from ...core.notes import Note, note, warning
from ...core.value import Lora
from ...runtime.batching import Table
from ...runtime.dtypes import all_finite, precise
from ...runtime.job import Job
from ...spectral.effect import samples_by_layer
from ...spectral.sums import compact_sum

# This share of its mean eigenvalue is added to each covariance, for inputs that the sample lacks.
RIDGE = 0.003


def check_calibrated(loras: Sequence[Lora], needed_by: str) -> None:
    for lora in loras:
        if not lora.calibration:
            cause = f"{needed_by} needs a calibration of each LoRA, on its own trigger"
            raise LoraError(cause, file=lora.name, code="needs_calibration")


def fitted(job: Job, table: Table, weights: Sequence[float]) -> dict[str, Layer]:
    """The merged layer for each row that several inputs have, if all their calibrations saw it."""
    seen = [samples_by_layer(lora.calibration, lora.layers) for lora in table.loras]
    merged: dict[str, Layer] = {}
    unseen = []
    for row in table.shared_rows():
        name, inputs = table.names[row], table.row(row)
        if not all(seen[i][name] for i in inputs):
            unseen.append(name)
            continue
        job.advance(0, len(table.names))  # This gives the user a chance to cancel.
        layers = [layer.low_rank() for layer in inputs.values()]
        if not all_finite(x for layer in layers for x in factors(layer)):
            raise table.not_finite(row)
        rows = [_rows(seen[i][name], job.device) for i in inputs]
        downs = _solve([layer.down for layer in layers], rows)
        parts = [LowRank(x.up, y, x.scale, x.kernel) for x, y in zip(layers, downs, strict=True)]
        layer = compact_sum(parts, [weights[i] for i in inputs], job.device)
        merged[name] = map_factors(layer, lambda x: x.to(job.origin))
    if unseen:
        text = (
            f"{len(unseen):,} of the layers, such as {unseen[0]}, were not seen by each LoRA's "
            "calibration, so they are added up and not fitted."
        )
        job.notes.append(note("not_fitted", text, unseen))
    job.notes += _seed_warnings(table.loras)
    return merged


def _seed_warnings(loras: Sequence[Lora]) -> list[Note]:
    """With one seed, two LoRAs see nearly the same inputs, and separating those overfits."""
    for a, b in combinations(loras, 2):
        starts = ([run.noise for run in x.calibration if run.noise is not None] for x in (a, b))
        if any(is_repeat(y, x) and x.any() for x, y in product(*starts)):
            text = (
                f"{a.name} and {b.name} were calibrated from the same noise, so the fit may "
                "fail on other seeds. Calibrate each LoRA with a seed of its own."
            )
            return [warning("same_seed", text)]
    return []


def _rows(seen: list[LayerSample], device: torch.device) -> Tensor:
    """A float64 matrix R for which RᵀR is the mean covariance of these samples."""
    return torch.cat([precise(x.rows.to(device)) for x in seen]) / math.sqrt(len(seen))


def _solve(downs: list[Tensor], rows: list[Tensor]) -> list[Tensor]:
    """The new `down` of each input t: downₜ·Cₜ·(Σ Cₜ)⁻¹, where Cₜ = rowsₜᵀ·rowsₜ + ridgeₜ·I."""
    downs = [down.to(rows[0]) for down in downs]
    ridges = [RIDGE * float(x.square().sum()) / x.shape[1] or 1e-30 for x in rows]
    terms = zip(downs, rows, ridges, strict=True)
    wanted = torch.cat([(down @ x.T) @ x + ridge * down for down, x, ridge in terms])
    every, ridge = torch.cat(rows), sum(ridges)
    # With fewer samples than channels, Woodbury's identity gives a smaller system to solve.
    wide = len(every) < every.shape[1]
    gram = every @ every.T if wide else every.T @ every
    gram.diagonal().add_(ridge)
    root = torch.linalg.cholesky(gram)
    if wide:
        solved = (wanted - torch.cholesky_solve(every @ wanted.T, root).T @ every) / ridge
    else:
        solved = torch.cholesky_solve(wanted.T, root).T
    return list(solved.float().split([len(down) for down in downs]))
