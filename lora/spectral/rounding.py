"""A LoRA as its file holds it: scales in the factors, which are balanced and then rounded."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from ...kernels.backend import Backend
from ...kernels.ragged import Ragged
from ..core.dtypes import narrow
from ..core.layers import Kronecker, Layer, LowRank, factors, map_factors
from ..core.value import Lora
from ..files.encoding import vector_dtype
from ..runtime.backends import Backends
from ..runtime.devices import CPU
from ..runtime.transfer import download, upload
from . import narrowing
from .forms import entry_sum

_CHUNK_VALUES = 2**24


class Loss(NamedTuple):
    lost: float  # ‖ΔW − rounded‖²
    total: float  # ‖ΔW‖²

    @property
    def error(self) -> float:
        return math.sqrt(max(self.lost, 0) / self.total) if self.total > 0 else 0.0


def home_of(lora: Lora) -> torch.device:
    first = next(iter(lora.layers.values()), None)
    return next(factors(first)).device if first else CPU


@torch.no_grad()
def rounded(
    lora: Lora,
    dtype: torch.dtype | None,
    backends: Backends | None = None,
    progress: Callable[[int, int], None] | None = None,
) -> tuple[Lora, dict[str, Loss]]:
    """The LoRA with scales of 1 in this dtype, and each layer's loss; none if nothing is lost."""
    vectors = {name: narrow(x, vector_dtype(lora, dtype)) for name, x in lora.vectors.items()}
    dtype = dtype or lora.dtype
    layers = {name: layer for name, layer in lora.layers.items() if layer.rank}
    losses: dict[str, Loss] = {}
    if dtype == torch.float32:
        layers = {name: _widened(layer) for name, layer in layers.items()}
    elif not all(_is_stored(layer, dtype) for layer in layers.values()):
        others = {name: x for name, x in layers.items() if not isinstance(x, LowRank)}
        backends = backends or Backends(home_of(lora))
        for (backend, width), chunk in _chunks(layers, backends):
            results = _round_pairs(list(chunk.values()), dtype, backend, width, backends.device)
            for name, (layer, loss) in zip(chunk, results, strict=True):
                layers[name], losses[name] = layer, loss
            if progress:
                progress(len(losses), len(layers))
        layers |= {name: _round_factors(layer, dtype) for name, layer in others.items()}
        exact = not any(loss.lost for loss in losses.values())
        if exact and all(_same_values(_balanced(x), layers[name]) for name, x in others.items()):
            losses = {}
        else:
            for name, before in others.items():
                losses[name] = _loss(_balanced(before), layers[name])
                if progress:
                    progress(len(losses), len(layers))
    return replace(lora, layers=layers, vectors=vectors, dtype=dtype), losses


def _is_stored(layer: Layer, dtype: torch.dtype) -> bool:
    if isinstance(layer, LowRank):
        return layer.scale == 1 and layer.up.dtype == layer.down.dtype == dtype
    return layer.scale == 1 and all(factor.dtype == dtype for factor in factors(layer))


def _widened(layer: Layer) -> Layer:
    if _is_stored(layer, torch.float32):
        return layer
    scales = iter([layer.scale])
    return replace(map_factors(layer, lambda x: x.float() * next(scales, 1.0)), scale=1.0)


def _chunks(
    layers: Mapping[str, Layer], backends: Backends
) -> Iterator[tuple[tuple[Backend, int], dict[str, LowRank]]]:
    groups: dict[int, dict[str, LowRank]] = {}
    for name, layer in layers.items():
        if isinstance(layer, LowRank):
            groups.setdefault(layer.rank, {})[name] = layer
    buckets: dict[tuple[Backend, int], dict[str, LowRank]] = {}
    for rank, group in groups.items():
        buckets.setdefault((backends(rank), backends(rank).bucket(rank)), {}).update(group)
    for bucket, group in buckets.items():
        width = bucket[1]
        chunk: dict[str, LowRank] = {}
        values = 0
        for name, layer in group.items():
            chunk[name] = layer
            values += width * (sum(layer.shape) + 8 * width)
            if values >= _CHUNK_VALUES:
                yield bucket, chunk
                chunk, values = {}, 0
        if chunk:
            yield bucket, chunk


def _round_pairs(
    layers: list[LowRank],
    dtype: torch.dtype,
    backend: Backend,
    width: int,
    device: torch.device,
) -> Iterator[tuple[Layer, Loss]]:
    home = layers[0].up.device
    ups = upload(Ragged([x.up for x in layers], width=width), device)
    downs = upload(Ragged([x.down for x in layers], width=width, transposed=True), device)
    grams = [backend.cross(side, side) for side in (ups, downs)]
    # A power of two evens out a component's two norms without changing a digit.
    up_energy, down_energy = (gram.diagonal(dim1=1, dim2=2).cpu().double() for gram in grams)
    scale = torch.tensor([[x.scale] for x in layers], dtype=torch.float64)
    shift = ((down_energy / (up_energy * scale**2)).log2() / 4).round().nan_to_num(0, 0, 0)
    balance = shift.masked_fill(torch.tensor([[_is_stored(x, dtype)] for x in layers]), 0).exp2()

    sides = []
    for i, (side, gain) in enumerate(((ups, scale * balance), (downs, 1 / balance))):
        gain = gain.float().to(device)
        sides.append(backend.multiply(side, gain.diag_embed(), side.widths))
        grams[i] = grams[i] * gain[:, :, None] * gain[:, None, :]
    results, lost = narrowing.round_sides(backend, sides, grams, dtype)
    losses = zip(lost.tolist(), entry_sum(backend, grams[0] * grams[1]).tolist(), strict=True)
    stored = [download(side, home).tensors for side in results]
    for layer, up, down, loss in zip(layers, stored[0], stored[1], losses, strict=True):
        yield LowRank(up, down, 1.0, layer.kernel, layer.magnitude), Loss(*loss)


def _balanced(layer: Layer) -> Layer:
    """In float32 at a scale of 1, with the largest values of all factors about equal."""
    wide = _widened(layer)
    sizes = [math.frexp(float(factor.abs().max()))[1] for factor in factors(wide)]
    shifts = [sum(sizes) // len(sizes) - size for size in sizes[1:]]
    gains = iter(2.0**shift for shift in (-sum(shifts), *shifts))
    return map_factors(wide, lambda factor: factor * next(gains))


def _round_factors(layer: Layer, dtype: torch.dtype) -> Layer:
    if _is_stored(layer, dtype):
        return layer
    return map_factors(_balanced(layer), lambda factor: narrow(factor, dtype))


def _same_values(a: Layer, b: Layer) -> bool:
    return all(map(torch.equal, factors(a), factors(_balanced(b))))


def _loss(exact: Layer, result: Layer) -> Loss:
    if isinstance(exact, Kronecker) and isinstance(result, Kronecker):
        a, b = exact.outer.dense().double(), exact.inner.dense().double()
        c, d = result.outer.dense().double(), result.inner.dense().double()
        total = _dot(a, a) * _dot(b, b)
        return Loss(total - 2 * _dot(a, c) * _dot(b, d) + _dot(c, c) * _dot(d, d), total)
    delta = exact.dense()
    slip = result.dense().sub_(delta)
    return Loss(_energy(slip), _energy(delta))


def _dot(a: Tensor, b: Tensor) -> float:
    return float((a * b).sum())


def _energy(matrix: Tensor) -> float:
    return float(matrix.norm(dim=1).double().square().sum())
