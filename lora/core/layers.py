"""The kinds of layer. Each is an additive change ΔW to one weight.

ΔW is a matrix of `shape` (out, in); a convolution's `in` is channels × kernel, flattened. Every
kind has a `scale`, a `kernel` (a convolution's window; () if it is linear or stored flat), a
`rank` that bounds the true one, `dense()` in float32, and an exact `low_rank()`. A DoRA also has
a `magnitude`, of shape (out, 1, …) or (1, channels, …).
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

if TYPE_CHECKING:
    import torch
    from torch import Tensor


# Nothing changes a layer in place. This class is not `frozen` only because a job makes thousands of
# them, and a frozen dataclass takes four times as long to make.
@dataclass(slots=True, eq=False)
class LowRank:
    """ΔW = scale · up @ down."""

    up: Tensor  # (out, rank)
    down: Tensor  # (rank, in)
    scale: float = 1.0
    kernel: tuple[int, ...] = ()
    magnitude: Tensor | None = None

    @property
    def shape(self) -> tuple[int, int]:
        return self.up.shape[0], self.down.shape[1]

    @property
    def rank(self) -> int:
        return self.down.shape[0]

    def dense(self) -> Tensor:
        return (_wide(self.up) * self.scale) @ _wide(self.down)

    def low_rank(self) -> LowRank:
        """The same ΔW as two factors."""
        return self


@dataclass(frozen=True, slots=True, eq=False)
class Dense:
    """ΔW = scale · delta."""

    delta: Tensor  # (out, in)
    scale: float = 1.0
    kernel: tuple[int, ...] = ()
    magnitude: Tensor | None = None

    @property
    def shape(self) -> tuple[int, int]:
        return self.delta.shape[0], self.delta.shape[1]

    @property
    def rank(self) -> int:
        return min(self.shape)

    def dense(self) -> Tensor:
        return _wide(self.delta) * self.scale

    def low_rank(self) -> LowRank:
        delta = _wide(self.delta)
        identity = delta.new_ones(self.rank).diag()
        up, down = (identity, delta) if len(delta) == self.rank else (delta, identity)
        return LowRank(up, down, self.scale, self.kernel, self.magnitude)


@dataclass(frozen=True, slots=True, eq=False)
class Tucker:
    """LoCon with a middle factor: ΔW[o, c, …] = scale · Σ up[o, i] core[i, j, …] down[j, c]."""

    up: Tensor  # (out, rank)
    core: Tensor  # (rank, inner rank, *kernel)
    down: Tensor  # (inner rank, channels)
    scale: float = 1.0
    magnitude: Tensor | None = None

    @property
    def kernel(self) -> tuple[int, ...]:
        return tuple(self.core.shape[2:])

    @property
    def shape(self) -> tuple[int, int]:
        return self.up.shape[0], self.down.shape[1] * math.prod(self.kernel)

    @property
    def rank(self) -> int:
        return self.up.shape[1]

    def dense(self) -> Tensor:
        return self.low_rank().dense()

    def low_rank(self) -> LowRank:
        down = _wide(self.down).T @ _wide(self.core).flatten(2)  # (rank, channels, window)
        return LowRank(_wide(self.up), down.flatten(1), self.scale, self.kernel, self.magnitude)


@dataclass(frozen=True, slots=True, eq=False)
class Hadamard:
    """LoHa: ΔW = scale · first ⊙ second. The parts have a scale of 1."""

    first: LowRank | Tucker
    second: LowRank | Tucker
    scale: float = 1.0
    magnitude: Tensor | None = None

    @property
    def kernel(self) -> tuple[int, ...]:
        return self.first.kernel

    @property
    def shape(self) -> tuple[int, int]:
        return self.first.shape

    @property
    def rank(self) -> int:
        return min(self.first.rank * self.second.rank, *self.shape)

    def dense(self) -> Tensor:
        return self.first.dense().mul_(self.second.dense()).mul_(self.scale)

    def low_rank(self) -> LowRank:
        if self.rank == min(self.shape):
            return Dense(self.dense(), 1.0, self.kernel, self.magnitude).low_rank()
        a, b = self.first.low_rank(), self.second.low_rank()
        up = (_wide(a.up)[:, :, None] * _wide(b.up)[:, None, :]).flatten(1)
        down = (_wide(a.down)[:, None, :] * _wide(b.down)[None, :, :]).flatten(0, 1)
        return LowRank(up, down, self.scale, self.kernel, self.magnitude)


@dataclass(frozen=True, slots=True, eq=False)
class Kronecker:
    """LoKr: ΔW = scale · outer ⊗ inner. The parts have a scale of 1."""

    outer: Dense | LowRank
    inner: Dense | LowRank | Tucker
    scale: float = 1.0
    magnitude: Tensor | None = None

    @property
    def kernel(self) -> tuple[int, ...]:
        return self.inner.kernel

    @property
    def shape(self) -> tuple[int, int]:
        (a, b), (c, d) = self.outer.shape, self.inner.shape
        return a * c, b * d

    @property
    def rank(self) -> int:
        return math.prod(min(part.rank, *part.shape) for part in (self.outer, self.inner))

    def dense(self) -> Tensor:
        return _kron(self.outer.dense() * self.scale, self.inner.dense())

    def low_rank(self) -> LowRank:
        a, b = (
            (part if part.rank <= min(part.shape) else Dense(part.dense())).low_rank()
            for part in (self.outer, self.inner)
        )
        up, down = _kron(a.up, b.up), _kron(a.down, b.down)
        return LowRank(up, down, self.scale, self.kernel, self.magnitude)


Layer = LowRank | Dense | Tucker | Hadamard | Kronecker
AnyLayer = TypeVar("AnyLayer", bound=Layer)


class LayerOutline(NamedTuple):
    """The sizes of a `LowRank` that is yet to be made, which are enough to plan its file."""

    shape: tuple[int, int]
    rank: int
    kernel: tuple[int, ...]
    magnitude: None = None


_PART_NAMES = {
    LowRank: ("up", "down"),
    Dense: ("delta",),
    Tucker: ("up", "core", "down"),
    Hadamard: ("first", "second"),
    Kronecker: ("outer", "inner"),
}


def factors(layer: Layer) -> Iterator[Tensor]:
    """The tensors that ΔW is made of. It is linear in each."""
    for _, part in _parts(layer):
        if isinstance(part, Layer):
            yield from factors(part)
        else:
            yield part


def map_factors(layer: AnyLayer, change: Callable[[Tensor], Tensor]) -> AnyLayer:
    """The layer with `change` applied to each of its `factors`, in their order."""
    changed: dict[str, Any] = {
        name: map_factors(part, change) if isinstance(part, Layer) else change(part)
        for name, part in _parts(layer)
    }
    return replace(layer, **changed)


def is_stored_as(layer: Layer, dtype: torch.dtype) -> bool:
    """Whether a file of this dtype holds the layer as it is."""
    if isinstance(layer, LowRank):
        return layer.scale == 1 and layer.up.dtype == layer.down.dtype == dtype
    return layer.scale == 1 and all(factor.dtype == dtype for factor in factors(layer))


def _parts(layer: Layer) -> Iterator[tuple[str, Tensor | Layer]]:
    return ((name, getattr(layer, name)) for name in _PART_NAMES[type(layer)])


def _kron(a: Tensor, b: Tensor) -> Tensor:
    return _wide(a).contiguous().kron(_wide(b).contiguous())


def _wide(x: Tensor) -> Tensor:
    """The tensor in float32. One in float64 stays so, because its caller needs more digits."""
    return x if x.itemsize == 8 else x.float()


def inner_product(a: Layer, b: Layer) -> float:
    """Of two layers of any kinds. It is computed in float64 if their factors are in that."""
    a, b = (x.low_rank() if isinstance(x, Tucker) else x for x in (a, b))
    if isinstance(a, LowRank) and isinstance(b, LowRank):
        return a.scale * b.scale * float(((a.up.T @ b.up) * (a.down @ b.down.T)).sum())
    if isinstance(a, Kronecker) and isinstance(b, Kronecker) and a.outer.shape == b.outer.shape:
        parts = inner_product(a.outer, b.outer) * inner_product(a.inner, b.inner)
        return a.scale * b.scale * parts
    a, b = (b, a) if isinstance(a, LowRank) else (a, b)
    if isinstance(a, Kronecker) and isinstance(b, LowRank):
        # This applies the Kronecker product to each row of `down`, without forming it.
        outer, inner = a.outer.dense(), a.inner.dense()
        applied = outer @ (b.down.reshape(b.rank, outer.shape[1], inner.shape[1]) @ inner.T)
        return a.scale * b.scale * float((applied.flatten(1) * b.up.T).sum())
    return float((a.dense() * b.dense()).sum())
