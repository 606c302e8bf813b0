"""The inner products ⟨ΔWᵢ, ΔWⱼ⟩ of several LoRAs, layer by layer, without their dense changes.

From these, the norm of any weighted sum follows at once: ‖Σ wᵢ·ΔWᵢ‖² = Σ wᵢ·wⱼ·⟨ΔWᵢ, ΔWⱼ⟩.
"""

from itertools import combinations_with_replacement

import numpy as np
import torch

from ..core.layers import inner_product, map_factors
from ..core.limits import Floats
from ..runtime.batching import Batch, Table, batches
from ..runtime.job import Job
from .forms import crosses, load_factors


def inner_products(job: Job, table: Table) -> Floats:
    """As (rows, inputs, inputs). An input that lacks a row has zeros there."""
    products = np.zeros((len(table.names), len(table.columns), len(table.columns)))
    for batch in batches(job, table):
        pairs = list(combinations_with_replacement(range(len(batch.inputs)), 2))
        values = (_of_factors if batch.plain else _of_any_kind)(job, batch, pairs)
        for (a, b), column in zip(pairs, values, strict=True):
            i, j = batch.inputs[a], batch.inputs[b]
            products[batch.rows, i, j] = products[batch.rows, j, i] = column
        job.advance(len(batch.rows), len(table.names))
    for row in np.flatnonzero(~np.isfinite(products).all((1, 2))):
        raise table.not_finite(int(row))
    return products


def _of_factors(job: Job, batch: Batch, pairs: list[tuple[int, int]]) -> Floats:
    """(pairs, layers), from the kernels."""
    sides = [(part.up, part.down) for part in load_factors(job, batch)]
    sums = [torch.mul(*crosses(batch.backend, sides[a], sides[b])).sum((1, 2)) for a, b in pairs]
    scales = np.array([[layer.scale for layer in layers] for layers in batch.layers])
    return torch.stack(sums).cpu().numpy() * np.array([scales[a] * scales[b] for a, b in pairs])


def _of_any_kind(job: Job, batch: Batch, pairs: list[tuple[int, int]]) -> Floats:
    """(pairs, layers), one layer at a time."""
    values = []
    for layers in zip(*batch.layers, strict=True):
        moved = [map_factors(layer, lambda x: x.to(job.device).float()) for layer in layers]
        values.append([inner_product(moved[a], moved[b]) for a, b in pairs])
    return np.array(values).T
