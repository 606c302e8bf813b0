"""Rounding layers to the dtype of a file, and measuring exactly what error that adds.

A file has no place for a layer's scale, so the scale is multiplied into a factor. That factor could
then overflow or underflow fp16 or fp8. To prevent this, one factor is multiplied and the other is
divided by a power of two, which changes none of their digits. We call that balancing.

Plain factors are rounded in batches, and their error is computed from small Gram matrices. All
other layers are rounded one at a time.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from ...kernels.backend import Backend
from ...kernels.ragged import Ragged
from ...kernels.runtime.precision import precise
from ..core.accounting import all_names
from ..core.layers import (
    Kronecker,
    Layer,
    LowRank,
    factors,
    inner_product,
    is_stored_as,
    map_factors,
)
from ..core.reports import Report
from ..core.value import Lora
from ..files.encoding import vector_dtype
from ..runtime.batching import Batch, batches, tabulate, unpack
from ..runtime.devices import CPU, Workload
from ..runtime.dtypes import narrow
from ..runtime.job import Job, Run, run_job
from .forms import entry_sum, load_factors
from .sums import cancels, sum_in_float64

# In float32, a squared norm below this may have lost digits or become zero.
_LEAST_SQUARE = 1e-30
_NEGLIGIBLE = 1e-12  # Such a loss does not matter if it is below this share of a layer's energy.


class Loss(NamedTuple):
    lost: float  # ‖ΔW − rounded‖²
    total: float  # ‖ΔW‖²

    @property
    def error(self) -> float:
        return math.sqrt(max(self.lost, 0) / self.total) if self.total > 0 else 0.0


class Rounded(NamedTuple):
    lora: Lora
    losses: dict[str, Loss]  # by layer; empty if there was nothing to round
    report: Report  # It names the device and the back end.


def round_lora(lora: Lora, dtype: torch.dtype | None, run: Run | None = None) -> Rounded:
    """The LoRA as a file of this dtype holds it. By default it is rounded where its tensors are."""
    first = next(iter(lora.layers.values()), None)
    workload = Workload(next(factors(first)).device if first else CPU, cpu_seconds=0)
    return run_job(lambda job: _round_lora(job, lora, dtype), workload, run or Run())


def combined_error(truncation: float, rounding: float) -> float:
    """The error of both steps. Rounding changes the kept part, which is orthogonal to the rest."""
    return math.hypot(truncation, rounding * math.sqrt(max(1 - truncation**2, 0)))


def _round_lora(job: Job, lora: Lora, dtype: torch.dtype | None) -> Rounded:
    vectors = {name: narrow(x, vector_dtype(lora, dtype)) for name, x in lora.vectors.items()}
    dtype = dtype or lora.dtype
    layers = {name: layer for name, layer in lora.layers.items() if layer.rank}
    losses: dict[str, Loss] = {}
    if dtype == torch.float32:
        layers = {name: unscaled(layer) for name, layer in layers.items()}
    elif not all(is_stored_as(layer, dtype) for layer in layers.values()):
        pairs = {name: layer for name, layer in layers.items() if isinstance(layer, LowRank)}
        for batch in batches(job, tabulate([replace(lora, layers=pairs)])):
            for name, result in zip(batch.names, _round_batch(job, batch, dtype), strict=True):
                layers[name], losses[name] = result
            job.advance(len(batch.rows), len(layers))
        for name in [name for name in layers if name not in pairs]:
            layers[name], losses[name] = round_layer(layers[name], dtype)
            job.advance(1, len(layers))
    stored = replace(lora, layers=layers, vectors=vectors, dtype=dtype)
    empty = lora.layers.keys() - layers.keys()  # A layer of rank 0 is no change.
    report = job.report("save", [lora], accounted={*all_names(stored), *empty})
    return Rounded(stored, losses, report)


def round_factors(
    backend: Backend,
    sides: Sequence[Ragged],
    grams: Sequence[Tensor],
    dtype: torch.dtype,
    unit: Tensor,
) -> tuple[tuple[Ragged, Ragged], Tensor]:
    """Rounds a batch of balanced factors U and V, and measures the error.

    Args:
        backend: Computes the products.
        sides: U and V, in float32 and each in one buffer.
        grams: UᵀU and VᵀV.
        dtype: What to round to.
        unit: About the norm of each U·Vᵀ, as (batch,). The error is divided by this before it is
            squared, because the square of a very small error would be zero in float32.

    Returns:
        The rounded factors, and ‖U·Vᵀ − rounded‖² / unit², which is not finite after an overflow.
    """
    unit = unit.clamp(min=torch.finfo(torch.float32).tiny)[:, None, None]
    rounded, products = [], []
    for side in sides:
        rounded.append(side.over(narrow(side.buffer, dtype)))
        products.append([x / unit for x in backend.rounding_crosses(side, rounded[-1])])
    # If U + E and V + F are stored, the product changes by E·(V + F)ᵀ + U·Fᵀ. The squared norm of
    # that needs only small matrices: `eu` is EᵀU, `ff` is FᵀF, and so on.
    (uu, vv), ((eu, ee), (fv, ff)) = (gram / unit for gram in grams), products
    lost = ee * (vv + fv + fv.mT + ff) + uu * ff + 2 * eu * (fv.mT + ff)
    return (rounded[0], rounded[1]), entry_sum(backend, lost).clamp(min=0)


def round_layer(layer: Layer, dtype: torch.dtype) -> tuple[Layer, Loss]:
    """Rounds one layer of any kind, which keeps its kind. Also returns what that loses."""
    exact = _balanced(layer)
    stored = is_stored_as(layer, dtype)
    result = layer if stored else map_factors(exact, lambda factor: narrow(factor, dtype))
    if isinstance(layer, Kronecker):  # Its inner products are much faster than its dense matrix.
        a, b = (map_factors(x, precise) for x in (exact, result))
        total = inner_product(a, a)
        loss = Loss(total - 2 * inner_product(a, b) + inner_product(b, b), total)
    else:
        delta = exact.dense()
        loss = Loss(_energy(result.dense().sub_(delta)), _energy(delta))
    return result, Loss(0.0 if stored else max(loss.lost, 0.0), loss.total)


def _round_batch(job: Job, batch: Batch, dtype: torch.dtype) -> Iterator[tuple[Layer, Loss]]:
    """Each layer of a batch of plain factors in `dtype`, with what that loses."""
    backend, layers, (loaded,) = batch.backend, batch.layers[0], load_factors(job, batch)
    grams = [backend.cross(side, side) for side in (loaded.up, loaded.down)]
    # (layers, width): the squared norm of each column of `up`, and of `down`.
    up_energy, down_energy = (gram.diagonal(dim1=1, dim2=2).cpu().double() for gram in grams)
    scale = torch.tensor([[x.scale] for x in layers], dtype=torch.float64)
    # `balance` is the power of two that gives each pair of columns about the same norm. A layer
    # that is already stored in this dtype is left as it is.
    shift = ((down_energy / (up_energy * scale**2)).log2() / 4).round().nan_to_num(0, 0, 0)
    balance = shift.masked_fill(torch.tensor([[is_stored_as(x, dtype)] for x in layers]), 0).exp2()
    size = (up_energy * down_energy * scale**2).sum(1).sqrt()  # ‖ΔW‖, if no terms cancel

    sides = []
    for i, (side, gain) in enumerate(((loaded.up, scale * balance), (loaded.down, 1 / balance))):
        gain = gain.float().to(job.device)
        sides.append(backend.multiply(side, gain.diag_embed(), side.widths))
        grams[i] = grams[i] * gain[:, :, None] * gain[:, None, :]
    unit = size.float().to(job.device)
    rounded, lost = round_factors(backend, sides, grams, dtype, unit)
    total = entry_sum(backend, torch.mul(*(gram / unit[:, None, None] for gram in grams)))
    lost, total = (x.cpu() * size**2 for x in (lost, total.nan_to_num(0).clamp(min=0)))

    # Two kinds of layer are done again. In the first, the squares above left the range of float32.
    # In the second, the terms nearly cancel, so rounding them would destroy their small sum.
    underflow = _LEAST_SQUARE * (scale**2 * (up_energy + down_energy + _LEAST_SQUARE)).sum(1)
    in_range = size.isfinite() & (underflow < _NEGLIGIBLE * size**2)
    destroyed = (lost != 0) & torch.from_numpy(cancels(total.sqrt().numpy(), size.numpy()))
    losses, reliable = map(Loss, lost.tolist(), total.tolist()), (in_range & ~destroyed).tolist()
    results: Sequence[Layer] = unpack(rounded, layers, job.origin)
    for layer, result, loss, is_reliable in zip(layers, results, losses, reliable, strict=True):
        if not is_reliable and all(x.float().any() for x in factors(layer)):
            refactored = layer if is_stored_as(layer, dtype) else sum_in_float64([layer])
            result, loss = round_layer(refactored, dtype)
            result = map_factors(result, lambda x: x.to(job.origin))
        yield result, loss


def unscaled(layer: Layer) -> Layer:
    """In float32, with the scale in its first factor."""
    if is_stored_as(layer, torch.float32):
        return layer
    scales = iter([layer.scale])
    return replace(map_factors(layer, lambda x: x.float() * next(scales, 1.0)), scale=1.0)


def _balanced(layer: Layer) -> Layer:
    """The layer in float32 at a scale of 1, with about the same largest value in each factor."""
    wide = unscaled(layer)
    sizes = [math.frexp(float(factor.abs().max()))[1] for factor in factors(wide)]
    shifts = [sum(sizes) // len(sizes) - size for size in sizes[1:]]
    gains = iter(2.0**shift for shift in (-sum(shifts), *shifts))
    return map_factors(wide, lambda factor: factor * next(gains))


def _energy(matrix: Tensor) -> float:
    return float(torch.linalg.vector_norm(matrix.cpu(), dtype=torch.float64)) ** 2
