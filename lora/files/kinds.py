"""One module's tensors to a layer and back, with the meaning that ComfyUI's loader gives them."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor

from ..core.errors import LoraError
from ..core.layers import Dense, Hadamard, Kronecker, Layer, LowRank, Tucker
from ..core.spelling import EMBEDDING, UP_DOWN, Pair
from . import limits

Parts = Mapping[str, Tensor]  # by role


def is_matrix(change: Tensor) -> bool:
    """Whether a dense change is a layer. With one row or one column, it is a vector."""
    return change.ndim >= 2 and change.numel() > len(change) > 1


def read_layer(parts: Parts, *, transposed: bool = False) -> Layer:
    """The layer, at a scale of 1, that uses all of these tensors."""
    left = dict(parts)
    layer: Layer
    if "up" in left or "down" in left or "mid" in left:
        up, down = _take(left, "up"), _take(left, "down")
        if transposed and up.ndim == down.ndim == 2:
            up, down = up.T, down.T
        layer = _product(up, left.pop("mid", None), down)
    elif any(role.startswith("hada") for role in left):
        layer = Hadamard(_lycoris(left, "hada", 1), _lycoris(left, "hada", 2))
        if layer.first.shape != layer.second.shape:
            raise LoraError(f"its halves are {layer.first.shape} and {layer.second.shape}")
    elif any(role.startswith("lokr") for role in left):
        outer, inner = (
            _dense(left.pop(f"lokr_w{n}")) if f"lokr_w{n}" in left else _lycoris(left, "lokr", n)
            for n in (1, 2)
        )
        if isinstance(outer, Tucker) or math.prod(outer.kernel) != 1:
            raise LoraError("its lokr_w1 is no matrix")
        layer = Kronecker(outer, inner)
    else:
        layer = _dense(left.pop("diff"))
    if left:
        raise LoraError(f"it has {' and '.join(left)} beside a whole layer: only one would apply")
    if isinstance(layer, Hadamard | Kronecker) and math.prod(layer.shape) > limits.EXPANDED_VALUES:
        count, limit = math.prod(layer.shape), limits.EXPANDED_VALUES
        raise LoraError(f"it expands to {count:,} values; the limit is {limit:,}")
    return layer


def alpha_rank(layer: Layer) -> int | None:
    """The rank that a layer's alpha is divided by; None if its alpha is ignored."""
    if isinstance(layer, LowRank | Tucker):
        return layer.down.shape[0]
    if isinstance(layer, Hadamard):
        return alpha_rank(layer.first)
    if isinstance(layer, Kronecker):
        inner = alpha_rank(layer.inner)
        return alpha_rank(layer.outer) if inner is None else inner
    return None


def with_magnitude(layer: Layer, magnitude: Tensor) -> Layer:
    """The layer as a DoRA. The magnitude has a value for each output or each input channel."""
    out, inputs = layer.shape
    if isinstance(layer, Dense):
        raise LoraError("it has a DoRA magnitude beside a dense difference")
    if magnitude.ndim == 1 and len(magnitude) == out:
        magnitude = magnitude[:, None]  # as PEFT keeps it
    axes = magnitude.shape[:2]
    # A convolution that is stored flat does not show how many channels it has.
    channels = inputs // math.prod(layer.kernel)
    by_input = len(axes) == 2 and axes[0] == 1 and axes[1] > 0 and channels % axes[1] == 0
    by_input = by_input and (axes[1] == channels or magnitude.ndim > 2 + len(layer.kernel))
    if not (axes == (out, 1) or by_input) or magnitude.numel() != math.prod(axes):
        raise LoraError(f"its DoRA magnitude is {tuple(magnitude.shape)}, on a {layer.shape} layer")
    if magnitude.ndim == 2:
        magnitude = magnitude.reshape(*axes, *[1] * len(layer.kernel))
    return replace(layer, magnitude=magnitude)


def with_kernel(layer: Layer, kernel: tuple[int, ...]) -> Layer:
    """LyCORIS stores a convolution's factors flat; as a plain layer, it needs its kernel back."""

    def shaped(part: Any) -> Any:
        flat = isinstance(part, LowRank) and part.shape[1] % math.prod(kernel) == 0
        return replace(part, kernel=kernel) if flat else part

    if isinstance(layer, Hadamard):
        return replace(layer, first=shaped(layer.first), second=shaped(layer.second))
    return replace(layer, inner=shaped(layer.inner)) if isinstance(layer, Kronecker) else layer


def write_layer(layer: Layer, pair: Pair) -> dict[str, Tensor]:
    """A layer's factors, by the endings of their keys."""
    if isinstance(layer, LowRank):
        if pair == EMBEDDING:
            return {pair.up: layer.up.T, pair.down: layer.down.T}
        kernel = layer.kernel
        return {pair.up: _pointwise(layer.up, kernel), pair.down: _window(layer.down, kernel)}
    if isinstance(layer, Tucker):
        up, down = _pointwise(layer.up, layer.kernel), _pointwise(layer.down, layer.kernel)
        return {UP_DOWN.up: up, ".lora_mid.weight": layer.core, UP_DOWN.down: down}
    if isinstance(layer, Dense):
        return {".diff": _window(layer.delta, layer.kernel)}
    if isinstance(layer, Hadamard):
        return _write_lycoris(layer.first, "hada", 1) | _write_lycoris(layer.second, "hada", 2)
    return _write_lycoris(layer.outer, "lokr", 1) | _write_lycoris(layer.inner, "lokr", 2)


def _write_lycoris(part: Dense | LowRank | Tucker, kind: str, n: int) -> dict[str, Tensor]:
    name = f".{kind}_w{n}"
    if isinstance(part, Dense):
        return {name: _window(part.delta, part.kernel)}
    if isinstance(part, Tucker):
        return {f"{name}_a": part.up.T, f"{name}_b": part.down, f".{kind}_t{n}": part.core}
    return {f"{name}_a": part.up, f"{name}_b": part.down}


def _take(parts: dict[str, Tensor], role: str) -> Tensor:
    if role not in parts:
        raise LoraError(f"half of a pair is missing: it has no {role} tensor")
    return parts.pop(role)


def _lycoris(parts: dict[str, Tensor], kind: str, n: int) -> LowRank | Tucker:
    up, down = _take(parts, f"{kind}_w{n}_a"), _take(parts, f"{kind}_w{n}_b")
    core = parts.pop(f"{kind}_t{n}", None)
    # Beside a core, LyCORIS keeps the output's factor transposed.
    return _product(up if core is None or up.ndim != 2 else up.T, core, down)


def _product(up: Tensor, core: Tensor | None, down: Tensor) -> LowRank | Tucker:
    ups, downs = up.shape, down.shape
    if len(ups) < 2 or len(downs) < 2 or (core is not None and core.ndim < 3):
        raise LoraError("one of its factors is no matrix")
    if len(ups) > 2 or len(downs) > 2:
        up, down = up.flatten(1), down.flatten(1)
    ranks = (up.shape[1], downs[0])
    if (ranks[0] != ranks[1]) if core is None else (ranks != core.shape[:2]):
        cores = "" if core is None else f", around a core of {tuple(core.shape)}"
        raise LoraError(f"its inner ranks differ: up is {tuple(ups)}, down {tuple(downs)}{cores}")
    if max(ranks) > limits.RANK:
        raise LoraError(f"its rank is {max(ranks):,}; the limit is {limits.RANK:,}")
    if not ups[0] or not down.shape[1] or (core is not None and not core.numel()):
        raise LoraError("one of its factors is empty")
    if core is None:
        return LowRank(up, down, 1.0, tuple(downs[2:]))
    if math.prod(downs[2:]) != 1:
        raise LoraError("it has a window both in its core and in its down factor")
    return Tucker(up, core, down)


def _dense(delta: Tensor) -> Dense:
    if delta.ndim < 2 or not delta.numel():
        raise LoraError("one of its factors is no matrix")
    return Dense(delta.flatten(1), 1.0, tuple(delta.shape[2:]))


def _pointwise(matrix: Tensor, kernel: tuple[int, ...]) -> Tensor:
    return _window(matrix, (1,) * len(kernel))


def _window(matrix: Tensor, kernel: tuple[int, ...]) -> Tensor:
    return matrix.unflatten(1, (-1, *kernel)) if kernel else matrix
