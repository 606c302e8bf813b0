"""Layers by their rows: splitting a fused layer such as `qkv` into slices, and fusing slices.

A layer keeps its kind (LoRA, LoHa, LoKr) wherever that is possible. `Spans` are ranges of rows, as
(start, stop). A model stores a "fused" weight as one; a "joined" one exists only in a trainer.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import TYPE_CHECKING, Any

from ..core.errors import LoraError
from ..core.layers import Dense, Hadamard, Kronecker, Layer, LowRank, factors
from .family import Family, Spans

if TYPE_CHECKING:
    from torch import Tensor


def count(spans: Spans) -> int:
    return sum(stop - start for start, stop in spans)


def take(tensor: Tensor, spans: Spans) -> Tensor:
    """These rows of a tensor."""
    return _concatenate([tensor[start:stop] for start, stop in spans], 0)


def add_rows(tensors: Sequence[Tensor], spans: Sequence[Spans], height: int) -> Tensor:
    """A tensor of zeros with this many rows, plus each tensor at its rows."""
    total = tensors[0][:0].float().new_zeros((height, *tensors[0].shape[1:]))
    for tensor, places in zip(tensors, spans, strict=True):
        runs = tensor.float().split([stop - start for start, stop in places])
        for run, (start, stop) in zip(runs, places, strict=True):
            total[start:stop] += run
    return total.to(tensors[0].dtype) if len({x.dtype for x in tensors}) == 1 else total


def overlapping(names: Collection[str], family: Family) -> list[str]:
    """The fused weights of which two of these layers change the same rows."""
    spans: dict[str, list[Spans]] = {}
    for part in map(family.slice, names):
        if part.spans:
            spans.setdefault(part.weight, []).append(part.spans)
    return sorted(weight for weight, used in spans.items() if not _disjoint(used))


def split(layers: Mapping[str, Layer], family: Family, any_kind: bool = False) -> dict[str, Layer]:
    """The layers with each fused one replaced by its slices, if they can keep its kind.

    With `any_kind`, a LoKr that cannot be split becomes a plain LoRA layer that can.
    """
    result: dict[str, Layer] = {}
    for fused_name, fused in layers.items():
        for name, layer in _split_one(fused_name, fused, family, any_kind).items():
            if name not in result:
                result[name] = layer
                continue
            # A file may change a weight both as a whole and by slices. The changes add up.
            both, height = [result[name].low_rank(), layer.low_rank()], layer.shape[0]
            if (total := stack(both, [[(0, height)]] * 2, height)) is None:
                return dict(layers)
            result[name] = total
    return result


def _split_one(name: str, layer: Layer, family: Family, any_kind: bool) -> dict[str, Layer]:
    slices: dict[str, Layer] = {}
    for slice_name, spans in family.split(name, layer.shape).items():
        part = take_layer(layer, spans)
        if part is None and any_kind and isinstance(layer, Kronecker):
            return _split_one(name, layer.low_rank(), family, any_kind)
        if part is None:
            return {name: layer}
        slices[slice_name] = part
    used = {key: kept for key, part in slices.items() if (kept := _without_zeros(part))}
    return used or slices or {name: layer}


def unjoined(layers: Mapping[str, Layer], family: Family, any_kind: bool) -> dict[str, Layer]:
    """The layers with each one that a trainer joined from q, k and v replaced by those three.

    With `any_kind`, a LoKr that cannot be split becomes a plain LoRA layer that can.
    """
    result = dict(layers)
    for path in sorted(layers.keys() - family.paths.keys()):
        spans = family.rows_of_joined(path, layers[path].shape)
        layer = layers[path]
        if any_kind and not all(take_layer(layer, rows) for rows in spans.values()):
            layer = layer.low_rank()
        parts = {name: x for name, rows in spans.items() if (x := take_layer(layer, rows))}
        if spans and len(parts) == len(spans) and parts.keys().isdisjoint(result):
            del result[path]
            result |= parts
    return result


def take_layer(layer: Layer, spans: Spans) -> Layer | None:
    """These rows of a layer, or None if they are not a layer of the same kind."""
    magnitude = layer.magnitude
    if magnitude is not None:
        if len(magnitude) == 1:
            return None  # This DoRA normalises each column, and that needs all rows.
        magnitude = take(magnitude, spans)
    parts: dict[str, Any]
    if isinstance(layer, Dense):
        parts = {"delta": take(layer.delta, spans)}
    elif isinstance(layer, Hadamard):
        parts = {"first": take_layer(layer.first, spans), "second": take_layer(layer.second, spans)}
    elif isinstance(layer, Kronecker):
        if not (outer_rows := _outer_rows(layer, spans)):
            return None
        parts = {"outer": take_layer(layer.outer, outer_rows)}
    else:
        parts = {"up": take(layer.up, spans)}
    return replace(layer, magnitude=magnitude, **parts)


def _without_zeros(layer: Layer) -> Layer | None:
    """Drop the components that fusing filled with zeros. Returns None if nothing is left."""
    # If the first row has no zero, no component is zero, so the other rows are not read.
    if not isinstance(layer, LowRank) or layer.up[0].float().all():
        return layer
    used = layer.up.float().any(0)
    if used.all():
        return layer
    if not used.any():
        return None if layer.magnitude is None else layer
    up, down = layer.up.float()[:, used], layer.down.float()[used]
    return replace(layer, up=up.to(layer.up.dtype), down=down.to(layer.down.dtype))


def fuse(layers: Mapping[str, Layer], family: Family, any_kind: bool = False) -> dict[str, Layer]:
    """The layers with the slices of each weight joined into one, if that can keep their kind.

    With `any_kind`, slices become plain LoRA layers where needed, so only DoRAs stay apart.
    """
    groups: dict[str, dict[str, Layer]] = {}
    for name, layer in layers.items():
        groups.setdefault(family.slice(name).weight, {})[name] = layer
    result: dict[str, Layer] = {}
    for weight, group in groups.items():
        fused = None if group.keys() == {weight} else _fuse_one(weight, group, family, any_kind)
        result |= group if fused is None else {weight: fused}
    return result


def _fuse_one(weight: str, group: dict[str, Layer], family: Family, any_kind: bool) -> Layer | None:
    names = sorted(group)
    layers, width = [group[name] for name in names], group[names[0]].shape[1]
    if any(group[name].shape != (family.slice(name).height(width), width) for name in names):
        return None
    spans = [family.slice(name).rows(width) for name in names]
    height = family.slice(weight).height(width)
    fused = stack(layers, spans, height)
    if fused is None and any_kind:
        return stack([layer.low_rank() for layer in layers], spans, height)
    return fused


def stack(layers: Sequence[Layer], spans: Sequence[Spans], height: int) -> Layer | None:
    """The sum of the layers, each at its rows. None if that is not a layer of their kind."""
    total = _stack_factors(layers, spans, height)
    magnitudes = [layer.magnitude for layer in layers if layer.magnitude is not None]
    if total is None or not magnitudes:
        return total
    if len(layers) == 1 and layers[0].shape[0] == height and len(magnitudes[0]) == 1:
        return replace(total, magnitude=magnitudes[0])
    if len(magnitudes) < len(layers) or sum(map(len, magnitudes)) != height:
        return None
    return replace(total, magnitude=add_rows(magnitudes, spans, height))


def _stack_factors(layers: Sequence[Any], spans: Sequence[Spans], height: int) -> Any:
    first = layers[0]
    if any(type(layer) is not type(first) for layer in layers):
        return None
    if isinstance(first, Dense):
        deltas = [_scaled(layer.delta, layer.scale) for layer in layers]
        return Dense(add_rows(deltas, spans, height), 1.0, first.kernel)
    if isinstance(first, LowRank):
        ups = [_scaled(layer.up, layer.scale) for layer in layers]
        # Slices that were split from one layer share their down factor, so the rank need not grow.
        if all(_same(layer.down, first.down) for layer in layers):
            return LowRank(add_rows(ups, spans, height), first.down, 1.0, first.kernel)
        tall = [add_rows([up], [places], height) for up, places in zip(ups, spans, strict=True)]
        down = _concatenate([layer.down for layer in layers], 0)
        return LowRank(_concatenate(tall, 1), down, 1.0, first.kernel)
    if isinstance(first, Hadamard) and _disjoint(spans):
        one = _stack_factors([replace(x.first, scale=x.scale) for x in layers], spans, height)
        two = _stack_factors([x.second for x in layers], spans, height)
        return one and two and Hadamard(one, two)
    if isinstance(first, Kronecker) and all(_same_layer(x.inner, first.inner) for x in layers):
        outers = [replace(x.outer, scale=x.scale) for x in layers]
        if all(outer_rows := [_outer_rows(first, places) for places in spans]):
            outer = _stack_factors(outers, outer_rows, height // first.inner.shape[0])
            return outer and Kronecker(outer, first.inner)
    return None


def fuse_biases(vectors: Mapping[str, Tensor], family: Family) -> dict[str, Tensor]:
    """The vectors with the bias of each slice added into the whole bias, as ComfyUI needs it."""
    fused: dict[str, Tensor] = {}
    for name, vector in vectors.items():
        own = family.slice(name.removesuffix(".bias"))
        if own.part:
            if vector.ndim != 1 or not len(vector) or len(vector) % own.size:
                raise LoraError(f"its bias has the shape {tuple(vector.shape)}", layer=own.name)
            width = len(vector) * own.unit // own.size
            vector = add_rows([vector], [own.rows(width)], family.slice(own.weight).height(width))
            name = f"{own.weight}.bias"
        if name in fused:
            if fused[name].shape != vector.shape:
                raise LoraError("the biases of its parts do not fit together", layer=own.weight)
            vector = add_rows([fused[name], vector], [[(0, len(vector))]] * 2, len(vector))
        fused[name] = vector
    return fused


def split_biases(
    vectors: Mapping[str, Tensor], family: Family, layers: Collection[str] = ()
) -> dict[str, Tensor]:
    """The vectors with each fused bias replaced by the biases of its slices that are not zero."""
    result: dict[str, Tensor] = {}
    for name, vector in vectors.items():
        own, length = family.slice(name.removesuffix(".bias")), vector.numel()
        # If diffusers has both the whole weight and a slice, only the `layers` tell which is meant.
        in_slices = any(x.name in layers for x in family.slices_of(own.name))
        if in_slices or (own.spans and not family.paths[own.name]):
            slices = family.split(own.name, (length, length * own.unit // own.size))
            if parts := {f"{key}.bias": take(vector, spans) for key, spans in slices.items()}:
                result |= {key: part for key, part in parts.items() if part.any()}
                continue
        result[name] = vector
    return result


def _outer_rows(layer: Kronecker, spans: Spans) -> Spans:
    """The rows of a LoKr's outer factor that give these rows. Empty if they cut a block in two."""
    step = layer.inner.shape[0]
    aligned = not any(row % step for span in spans for row in span)
    return [(start // step, stop // step) for start, stop in spans] if aligned else []


def _disjoint(spans: Sequence[Spans]) -> bool:
    ordered = sorted(tuple(span) for places in spans for span in places)
    return all(a[1] <= b[0] for a, b in pairwise(ordered))


def _same_layer(a: Layer, b: Layer) -> bool:
    return type(a) is type(b) and all(map(_same, factors(a), factors(b)))


def _same(a: Tensor, b: Tensor) -> bool:
    return a is b or a.float().equal(b.float())


def _scaled(tensor: Tensor, scale: float) -> Tensor:
    return tensor if scale == 1 else tensor.float() * scale


def _concatenate(tensors: Sequence[Tensor], dim: int) -> Tensor:
    """The result is float32 if the dtypes differ."""
    import torch  # Here, so that reading a header does not import it.

    mixed = len({x.dtype for x in tensors}) > 1
    return torch.cat([x.float() if mixed else x for x in tensors], dim)
