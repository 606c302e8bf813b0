"""Rounding layers to the dtype of a file, and what exactly that costs.

In a file, a layer's scale is part of its factors. Before rounding, the factors are balanced by
powers of two, which changes no digit and keeps each of them inside the dtype's range. A layer
whose components all but cancel is first factored anew, since rounding would otherwise wipe it out.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from ...kernels.backend import Backend
from ...kernels.ragged import Ragged
from ..core.layers import Kronecker, Layer, LowRank, factors, is_stored_as, map_factors
from ..core.reports import Report
from ..core.value import Lora
from ..files.encoding import vector_dtype
from ..runtime.batching import Batch, batches, unpack
from ..runtime.devices import CPU, Workload
from ..runtime.dtypes import narrow
from ..runtime.job import Job, Run, run_job
from ..runtime.table import tabulate
from .forms import entry_sum, load
from .sums import cancels, sum_in_float64

# A squared length under this may have lost digits in float32, or vanished.
_LEAST_SQUARE = 1e-30
_NEGLIGIBLE = 1e-12  # of a layer's energy


class Loss(NamedTuple):
    lost: float  # ‖ΔW − rounded‖²
    total: float  # ‖ΔW‖²

    @property
    def error(self) -> float:
        return math.sqrt(max(self.lost, 0) / self.total) if self.total > 0 else 0.0


class Rounded(NamedTuple):
    lora: Lora
    losses: dict[str, Loss]  # by layer; empty if there was nothing to round
    report: Report  # says where it was done


def round_lora(lora: Lora, dtype: torch.dtype | None, run: Run | None = None) -> Rounded:
    """The LoRA as a file of this dtype holds it. By default it is rounded where its tensors are."""
    first = next(iter(lora.layers.values()), None)
    workload = Workload(next(factors(first)).device if first else CPU, cpu_seconds=0)
    return run_job(lambda job: _round_lora(job, lora, dtype), workload, run or Run())


def combined_error(truncation: float, rounding: float) -> float:
    """The error of both steps. Rounding changes what was kept, at right angles to what was lost."""
    return math.hypot(truncation, rounding * math.sqrt(max(1 - truncation**2, 0)))


def _round_lora(job: Job, lora: Lora, dtype: torch.dtype | None) -> Rounded:
    vectors = {name: narrow(x, vector_dtype(lora, dtype)) for name, x in lora.vectors.items()}
    dtype = dtype or lora.dtype
    layers = {name: layer for name, layer in lora.layers.items() if layer.rank}
    losses: dict[str, Loss] = {}
    if dtype == torch.float32:
        layers = {name: _unscaled(layer) for name, layer in layers.items()}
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
    return Rounded(stored, losses, job.report("save", [lora]))


def round_factors(
    backend: Backend,
    sides: Sequence[Ragged],
    grams: Sequence[Tensor],
    dtype: torch.dtype,
    unit: Tensor,
) -> tuple[tuple[Ragged, Ragged], Tensor]:
    """Balanced U and V in `dtype`, and ‖U·Vᵀ − rounded‖² / unit²; not finite if they overflow.

    `sides` are float32 results of `Backend.multiply`, and `grams` are their UᵀU and VᵀV. `unit`
    (batch,) is about the size of U·Vᵀ: the square of a very small error would vanish in float32.
    """
    unit = unit.clamp(min=torch.finfo(torch.float32).tiny)[:, None, None]
    rounded, products = [], []
    for side in sides:
        rounded.append(side.over(narrow(side.buffer, dtype)))
        change = side.over(rounded[-1].buffer.float().sub_(side.buffer))
        products.append([backend.cross(change, other) / unit for other in (side, change)])
    # With U + E and V + F stored, the product changes by E·(V + F)ᵀ + U·Fᵀ.
    (uu, vv), ((eu, ee), (fv, ff)) = (gram / unit for gram in grams), products
    lost = ee * (vv + fv + fv.mT + ff) + uu * ff + 2 * eu * (fv.mT + ff)
    return (rounded[0], rounded[1]), entry_sum(backend, lost).clamp(min=0)


def round_layer(layer: Layer, dtype: torch.dtype) -> tuple[Layer, Loss]:
    """One layer of any kind in `dtype`, still of that kind, and its loss."""
    exact = _balanced(layer)
    stored = is_stored_as(layer, dtype)
    result = layer if stored else map_factors(exact, lambda factor: narrow(factor, dtype))
    if isinstance(exact, Kronecker) and isinstance(result, Kronecker):  # too large to form
        a, b, c, d = (x.dense().double() for y in (exact, result) for x in (y.outer, y.inner))
        total = _dot(a, a) * _dot(b, b)
        loss = Loss(total - 2 * _dot(a, c) * _dot(b, d) + _dot(c, c) * _dot(d, d), total)
    else:
        delta = exact.dense()
        loss = Loss(_energy(result.dense().sub_(delta)), _energy(delta))
    return result, Loss(0.0 if stored else max(loss.lost, 0.0), loss.total)


def _round_batch(job: Job, batch: Batch, dtype: torch.dtype) -> Iterator[tuple[Layer, Loss]]:
    backend, layers, (loaded,) = batch.backend, batch.layers[0], load(job, batch)
    grams = [backend.cross(side, side) for side in (loaded.up, loaded.down)]
    # (layers, width): each component's squared length on either side.
    up_energy, down_energy = (gram.diagonal(dim1=1, dim2=2).cpu().double() for gram in grams)
    scale = torch.tensor([[x.scale] for x in layers], dtype=torch.float64)
    # For each component, the power of two that evens out its lengths in up and in down.
    shift = ((down_energy / (up_energy * scale**2)).log2() / 4).round().nan_to_num(0, 0, 0)
    balance = shift.masked_fill(torch.tensor([[is_stored_as(x, dtype)] for x in layers]), 0).exp2()
    size = (up_energy * down_energy * scale**2).sum(1).sqrt()  # as in `Spectral`

    sides = []
    for i, (side, gain) in enumerate(((loaded.up, scale * balance), (loaded.down, 1 / balance))):
        gain = gain.float().to(job.device)
        sides.append(backend.multiply(side, gain.diag_embed(), side.widths))
        grams[i] = grams[i] * gain[:, :, None] * gain[:, None, :]
    unit = size.float().to(job.device)
    rounded, lost = round_factors(backend, sides, grams, dtype, unit)
    total = entry_sum(backend, torch.mul(*(gram / unit[:, None, None] for gram in grams)))
    lost, total = (x.cpu() * size**2 for x in (lost, total.nan_to_num(0).clamp(min=0)))

    # Float32 cannot measure a layer whose squares leave its range, or whose terms all but cancel.
    unseen = _LEAST_SQUARE * (scale**2 * (up_energy + down_energy + _LEAST_SQUARE)).sum(1)
    in_range = size.isfinite() & (unseen < _NEGLIGIBLE * size**2)
    wiped_out = (lost != 0) & torch.from_numpy(cancels(total.sqrt().numpy(), size.numpy()))
    losses, measured = map(Loss, lost.tolist(), total.tolist()), (in_range & ~wiped_out).tolist()
    results = unpack(rounded, layers, job.origin)
    for layer, result, loss, is_measured in zip(layers, results, losses, measured, strict=True):
        if is_measured or not all(x.float().any() for x in factors(layer)):
            yield result, loss
            continue
        anew, loss = round_layer(
            layer if is_stored_as(layer, dtype) else sum_in_float64([layer]), dtype
        )
        yield map_factors(anew, lambda x: x.to(job.origin)), loss


def _unscaled(layer: Layer) -> Layer:
    """In float32, with the scale in its first factor."""
    if is_stored_as(layer, torch.float32):
        return layer
    scales = iter([layer.scale])
    return replace(map_factors(layer, lambda x: x.float() * next(scales, 1.0)), scale=1.0)


def _balanced(layer: Layer) -> Layer:
    """In float32 at a scale of 1, with the largest values of all factors about equal."""
    wide = _unscaled(layer)
    sizes = [math.frexp(float(factor.abs().max()))[1] for factor in factors(wide)]
    shifts = [sum(sizes) // len(sizes) - size for size in sizes[1:]]
    gains = iter(2.0**shift for shift in (-sum(shifts), *shifts))
    return map_factors(wide, lambda factor: factor * next(gains))


def _dot(a: Tensor, b: Tensor) -> float:
    return float((a * b).sum())


def _energy(matrix: Tensor) -> float:
    return float(torch.linalg.vector_norm(matrix.cpu(), dtype=torch.float64)) ** 2
