"""How each kind of layer (LoRA, LoCon, LoHa, LoKr, dense) is stored, as ComfyUI reads it.

Reading needs only shapes. It gives a layer whose factors are `TensorRef`s, which is all that
`check` needs. `load` then replaces each with its tensor.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

from ..core.errors import LoraError
from ..core.layers import Dense, Hadamard, Kronecker, Layer, LowRank, Tucker
from ..core.spelling import EMBEDDING, UP_DOWN, Endings
from . import limits

if TYPE_CHECKING:
    from torch import Tensor


class TensorRef(NamedTuple):
    """Stands for the tensor with this key, transposed if so marked, and then given this shape."""

    key: str
    shape: tuple[int, ...]
    transposed: bool = False

    def transpose(self) -> TensorRef:
        return TensorRef(self.key, self.shape[::-1], True) if len(self.shape) == 2 else self

    def matrix(self) -> Any:
        """With all axes after the first flattened into one."""
        if len(self.shape) == 2:
            return self
        if len(self.shape) < 2:
            raise LoraError("one of its factors is no matrix")
        return TensorRef(self.key, (self.shape[0], math.prod(self.shape[1:])), self.transposed)


def is_matrix(shape: tuple[int, ...]) -> bool:
    """Whether a dense change is a layer. With one row or one column, it counts as a vector."""
    return len(shape) >= 2 and math.prod(shape) > shape[0] > 1


def read_layer(parts: Mapping[str, TensorRef]) -> Layer:
    """The layer, at a scale of 1, that uses all of these tensors. They are given by role."""
    unused = dict(parts)
    layer: Layer
    if unused.keys() & {"up", "down", "mid"}:
        layer = _product(_take(unused, "up"), unused.pop("mid", None), _take(unused, "down"))
    elif any(role.startswith("hada") for role in unused):
        layer = Hadamard(_lycoris(unused, "hada", 1), _lycoris(unused, "hada", 2))
        if layer.first.shape != layer.second.shape:
            raise LoraError(f"its halves are {layer.first.shape} and {layer.second.shape}")
    elif any(role.startswith("lokr") for role in unused):
        outer, inner = _lycoris(unused, "lokr", 1), _lycoris(unused, "lokr", 2)
        if isinstance(outer, Tucker) or math.prod(outer.kernel) != 1:
            raise LoraError("its lokr_w1 is no matrix")
        layer = Kronecker(outer, inner)
    else:
        layer = _dense(unused.pop("diff"))
    if unused:
        raise LoraError(f"it has {' and '.join(unused)} beside a whole layer: only one would apply")
    if isinstance(layer, Hadamard | Kronecker) and math.prod(layer.shape) > limits.EXPANDED_VALUES:
        count, limit = math.prod(layer.shape), limits.EXPANDED_VALUES
        raise LoraError(f"it expands to {count:,} values; the limit is {limit:,}")
    return layer


def _take(parts: dict[str, TensorRef], role: str) -> TensorRef:
    if role not in parts:
        raise LoraError(f"half of a pair is missing: it has no {role} tensor")
    return parts.pop(role)


def _lycoris(parts: dict[str, TensorRef], kind: str, n: int) -> Any:
    """One of the two halves of a LoHa or LoKr."""
    if f"{kind}_w{n}" in parts:
        return _dense(parts.pop(f"{kind}_w{n}"))
    up, down = _take(parts, f"{kind}_w{n}_a"), _take(parts, f"{kind}_w{n}_b")
    core = parts.pop(f"{kind}_t{n}", None)
    return _product(up.transpose() if core else up, core, down)  # as LyCORIS stores it


def _product(up: TensorRef, core: Any, down: TensorRef) -> LowRank | Tucker:
    left, right = up.matrix(), down.matrix()
    ranks = left.shape[1], right.shape[0]
    if core and len(core.shape) < 3:
        raise LoraError("its core has no window")
    if ranks != (core.shape[:2] if core else ranks[::-1]):
        around = f", around a core of {core.shape}" if core else ""
        raise LoraError(f"its inner ranks differ: up is {up.shape}, down {down.shape}{around}")
    if max(ranks) > limits.RANK:
        raise LoraError(f"its rank is {max(ranks):,}; the limit is {limits.RANK:,}")
    if not left.shape[0] or not right.shape[1] or (core and 0 in core.shape):
        raise LoraError("one of its factors is empty")
    if core and math.prod(down.shape[2:]) != 1:
        raise LoraError("it has a window both in its core and in its down factor")
    return Tucker(left, core, right) if core else LowRank(left, right, 1.0, down.shape[2:])


def _dense(delta: TensorRef) -> Dense:
    if 0 in delta.shape:
        raise LoraError("one of its factors is empty")
    return Dense(delta.matrix(), 1.0, delta.shape[2:])


def with_magnitude(layer: Layer, magnitude: TensorRef) -> Layer:
    """The layer as a DoRA. The magnitude has a value for each output, or each input channel."""
    if isinstance(layer, Dense):
        raise LoraError("it has a DoRA magnitude beside a dense difference")
    out, channels = layer.shape[0], layer.shape[1] // math.prod(layer.kernel)
    shape = magnitude.shape
    # PEFT's magnitudes are always by output, whatever their shape.
    is_peft = not magnitude.key.endswith(".dora_scale")
    shape = (math.prod(shape), 1) if is_peft or len(shape) == 1 else shape
    # A convolution that is stored flat does not show how many channels it has.
    flat = len(shape) > 2 + len(layer.kernel) and shape[1] > 0 and channels % shape[1] == 0
    by_input = shape[:2] == (1, channels) or (flat and shape[0] == 1)
    if not (shape[:2] == (out, 1) or by_input) or math.prod(shape[2:]) != 1:
        raise LoraError(f"its DoRA magnitude is {magnitude.shape}, on a {layer.shape} layer")
    shape += (1,) * len(layer.kernel) if len(shape) == 2 else ()
    reshaped: Any = magnitude._replace(shape=shape)
    return replace(layer, magnitude=reshaped)


def with_kernel(layer: Layer, kernel: tuple[int, ...]) -> Layer:
    """LyCORIS stores a convolution's factors flat. To become a plain layer, it needs its kernel."""

    def shaped(part: Any) -> Any:
        flat = isinstance(part, LowRank) and part.shape[1] % math.prod(kernel) == 0
        return replace(part, kernel=kernel) if flat else part

    if isinstance(layer, Hadamard):
        return replace(layer, first=shaped(layer.first), second=shaped(layer.second))
    return replace(layer, inner=shaped(layer.inner)) if isinstance(layer, Kronecker) else layer


def alpha_rank(layer: Layer) -> int | None:
    """The rank that a layer's alpha is divided by, or None if its alpha is ignored."""
    if isinstance(layer, LowRank | Tucker):
        return layer.down.shape[0]
    if isinstance(layer, Kronecker):
        inner = alpha_rank(layer.inner)
        return alpha_rank(layer.outer) if inner is None else inner
    return alpha_rank(layer.first) if isinstance(layer, Hadamard) else None


def write_layer(layer: Layer, pair: Endings) -> dict[str, Tensor]:
    """A layer's factors, by the endings of their keys."""
    point = (1,) * len(layer.kernel)
    if isinstance(layer, LowRank):
        if pair == EMBEDDING:
            return {pair.up: layer.up.T, pair.down: layer.down.T}
        return {pair.up: _window(layer.up, point), pair.down: _window(layer.down, layer.kernel)}
    if isinstance(layer, Tucker):
        up, down = _window(layer.up, point), _window(layer.down, point)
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


def _window(matrix: Tensor, kernel: tuple[int, ...]) -> Tensor:
    return matrix.unflatten(1, (-1, *kernel)) if kernel else matrix
