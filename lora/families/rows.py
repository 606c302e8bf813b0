"""Cutting a layer by rows, and putting layers together by rows, with each kind kept."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..core.layers import Dense, Hadamard, Kronecker, Layer, LowRank, factors

Spans = Sequence[tuple[int, int]]  # a layer's rows, in order, as (start, stop) in a larger one


class Piece(NamedTuple):
    """A layer, and the rows that it has in a larger one."""

    layer: Layer
    spans: Spans


def count(spans: Spans) -> int:
    """How many rows these are."""
    return sum(stop - start for start, stop in spans)


def cut(layer: Layer, spans: Spans) -> Layer | None:
    """These rows of a layer; None if they are no layer of its kind."""
    magnitude = layer.magnitude
    if magnitude is not None:
        if len(magnitude) == 1:
            return None  # the norms of its columns run over all rows
        magnitude = take(magnitude, spans)
    parts: dict[str, Any]
    if isinstance(layer, Dense):
        parts = {"delta": take(layer.delta, spans)}
    elif isinstance(layer, Hadamard):
        parts = {"first": cut(layer.first, spans), "second": cut(layer.second, spans)}
    elif isinstance(layer, Kronecker):
        step = layer.inner.shape[0]
        if any(row % step for span in spans for row in span):
            return None
        parts = {"outer": cut(layer.outer, [(a // step, b // step) for a, b in spans])}
    else:
        parts = {"up": take(layer.up, spans)}
    return replace(layer, magnitude=magnitude, **parts)


def pruned(layer: Layer) -> Layer | None:
    """Without the components that fusing filled with zeros; None if no other is left."""
    if not isinstance(layer, LowRank) or layer.up[0].float().all():
        return layer
    used = layer.up.float().any(0)
    if used.all():
        return layer
    if not used.any():
        return None if layer.magnitude is None else layer
    up, down = layer.up.float()[:, used], layer.down.float()[used]
    return replace(layer, up=up.to(layer.up.dtype), down=down.to(layer.down.dtype))


def stack(pieces: Sequence[Piece], height: int) -> Layer | None:
    """The sum of the pieces, each at its rows; None if that is no layer of their kind."""
    layers = [piece.layer for piece in pieces]
    spans = [piece.spans for piece in pieces]
    whole = _stack(layers, spans, height)
    magnitudes = [layer.magnitude for layer in layers if layer.magnitude is not None]
    if whole is None or not magnitudes:
        return whole
    if len(layers) == 1 and layers[0].shape[0] == height and len(magnitudes[0]) == 1:
        return replace(whole, magnitude=magnitudes[0])
    if len(magnitudes) < len(layers) or sum(map(len, magnitudes)) != height:
        return None
    return replace(whole, magnitude=add_rows(magnitudes, spans, height))


def add_rows(tensors: Sequence[Tensor], spans: Sequence[Spans], height: int) -> Tensor:
    """Zeros of this height, plus each tensor at its rows."""
    total = tensors[0].new_zeros((height, *tensors[0].shape[1:]), dtype=torch.float32)
    for tensor, places in zip(tensors, spans, strict=True):
        runs = tensor.float().split([stop - start for start, stop in places])
        for run, (start, stop) in zip(runs, places, strict=True):
            total[start:stop] += run
    return total.to(_dtype(tensors))


def _stack(layers: Sequence[Any], spans: Sequence[Spans], height: int) -> Any:
    first = layers[0]
    if any(type(layer) is not type(first) for layer in layers):
        return None
    if isinstance(first, Dense):
        deltas = [_scaled(layer.delta, layer.scale) for layer in layers]
        return Dense(add_rows(deltas, spans, height), 1.0, first.kernel)
    if isinstance(first, LowRank):
        return _stack_low_rank(layers, spans, height)
    if isinstance(first, Hadamard) and _disjoint(spans):
        one = _stack([replace(x.first, scale=x.scale) for x in layers], spans, height)
        two = _stack([x.second for x in layers], spans, height)
        return one and two and Hadamard(one, two)
    if isinstance(first, Kronecker) and all(_equal(x.inner, first.inner) for x in layers):
        step = first.inner.shape[0]
        if not any(row % step for places in spans for span in places for row in span):
            coarse = [[(a // step, b // step) for a, b in places] for places in spans]
            outers = [replace(x.outer, scale=x.scale) for x in layers]
            outer = _stack(outers, coarse, height // step)
            return outer and Kronecker(outer, first.inner)
    return None


def _stack_low_rank(layers: Sequence[LowRank], spans: Sequence[Spans], height: int) -> LowRank:
    ups = [_scaled(layer.up, layer.scale) for layer in layers]
    downs = [layer.down for layer in layers]
    kernel = layers[0].kernel
    if all(_same(down, downs[0]) for down in downs[1:]):
        return LowRank(add_rows(ups, spans, height), downs[0], 1.0, kernel)
    tall = [add_rows([up], [places], height) for up, places in zip(ups, spans, strict=True)]
    return LowRank(_cat(tall, 1), _cat(downs, 0), 1.0, kernel)


def _disjoint(spans: Sequence[Spans]) -> bool:
    ordered = sorted(span for places in spans for span in places)
    return all(a[1] <= b[0] for a, b in pairwise(ordered))


def _equal(a: Layer, b: Layer) -> bool:
    return type(a) is type(b) and all(map(_same, factors(a), factors(b)))


def _same(a: Tensor, b: Tensor) -> bool:
    return a is b or (a.shape == b.shape and torch.equal(a.float(), b.float()))


def _scaled(tensor: Tensor, scale: float) -> Tensor:
    return tensor if scale == 1 else tensor.float() * scale


def take(tensor: Tensor, spans: Spans) -> Tensor:
    """These rows of a tensor."""
    if tensor.stride(0) == 0:  # its rows are all one, as in the blanks of `check`: copy nothing
        return tensor[:1].expand(count(spans), *tensor.shape[1:])
    return _cat([tensor[start:stop] for start, stop in spans], 0)


def _cat(tensors: Sequence[Tensor], dim: int) -> Tensor:
    dtype = _dtype(tensors)
    return torch.cat([tensor.to(dtype) for tensor in tensors], dim)


def _dtype(tensors: Sequence[Tensor]) -> torch.dtype:
    dtypes = {tensor.dtype for tensor in tensors}
    return dtypes.pop() if len(dtypes) == 1 else torch.float32
