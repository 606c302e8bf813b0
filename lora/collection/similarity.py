"""How alike two LoRAs are: estimated from their sketches, or computed exactly from their tensors.

A sketch is 1,024 numbers, and the cosine of two sketches estimates that of the LoRAs' changes. It
is Σ Lᵀ · ΔW · R over the layers, for random matrices L and R of 32 columns that depend only on the
weight's name and size. So it does not depend on a file's factors, dialect or dtype.
"""

import zlib
from functools import cache

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..core.errors import LoraError
from ..core.layers import Dense, Hadamard, Kronecker, Layer, inner_product, map_factors
from ..core.value import Lora
from ..families import common_form, rows
from ..families.family import family_of, flat
from ..files.metadata import training_step

Sketch = NDArray[np.float32]

_SIDE = 32
_POOL_ROWS = 2**16
# Rounding both factors of both files moves a layer by about 0.43 of the dtype's epsilon.
_ROUNDING = 0.6
_FLOAT32_NOISE = 2e-5  # This much comes from factoring the same change anew in float32.
# The rounding of fp8 is some percent, which would hide real differences. We allow only bf16's.
_LARGEST_EPSILON = torch.finfo(torch.bfloat16).eps


@torch.no_grad()
def sketch(lora: Lora) -> Sketch:
    """The sketch of a LoRA on the CPU, scaled to length 1. It is zero if nothing changes."""
    family, total = family_of(lora), torch.zeros(_SIDE, _SIDE, dtype=torch.float64)
    for name, layer in lora.layers.items():
        # A separate q, k or v gets the rows of L that it would get inside the fused weight.
        own, (height, width) = family.slice(name), layer.shape
        whole, spans = own.weight, own.rows(width)
        if rows.count(spans) != height:
            spans = [(0, height)]
        left = torch.cat([_probes(f"out {flat(whole)}", *span) for span in spans])
        total += _project(left, layer, _probes(f"in {width} {flat(whole)}", 0, width))
    return (total / total.norm()).nan_to_num(0, 0, 0).flatten().float().numpy()


def total_inner_product(first: Lora, second: Lora) -> float | None:
    """Σ ⟨ΔW₁, ΔW₂⟩ over the layers, or None if the two are for different models."""
    try:
        a, b = common_form([first, second], fuse=True)
    except LoraError:
        return None
    return sum(
        _inner(layer, b.layers[name]) for name, layer in a.layers.items() if name in b.layers
    )


def are_copies(first: Lora, second: Lora) -> bool:
    """Whether two LoRAs change a model alike, in every tensor, except for rounding."""
    # Late checkpoints of a run can be as close as rounding, but their metadata tells them apart.
    steps = zip(training_step(first.metadata), training_step(second.metadata), strict=True)
    if any(None not in pair and pair[0] != pair[1] for pair in steps):
        return False
    if any(x.code == "other_tensors" for x in (*first.messages, *second.messages)):
        return False  # A torch file holds more than we have read.
    try:
        a, b = common_form([first, second], fuse=True)
    except LoraError:
        return False
    tolerance = max(_ROUNDING * _epsilon(a.dtype, b.dtype), _FLOAT32_NOISE)
    return all(
        _are_close(a.layers.get(name), b.layers.get(name), tolerance)
        for name in {*a.layers, *b.layers}
    ) and all(
        _are_equal_tensors(ours.get(name), theirs.get(name))
        for ours, theirs in ((a.vectors, b.vectors), (a.carried, b.carried))
        for name in {*ours, *theirs}
    )


def _are_close(a: Layer | None, b: Layer | None, tolerance: float) -> bool:
    """Whether two layers differ by at most this relative error. A missing layer is zero."""
    if a is None or b is None:
        return all(x.magnitude is None and not _inner(x, x) for x in (a, b) if x)
    squares = _inner(a, a), _inner(b, b)
    is_close = sum(squares) - 2 * _inner(a, b) <= tolerance**2 * max(squares)
    return is_close and _are_equal_tensors(a.magnitude, b.magnitude)


def _are_equal_tensors(a: Tensor | None, b: Tensor | None) -> bool:
    """Whether each value is the same, or differs only because the two have different dtypes."""
    if a is None or b is None:
        return a is b
    if a.shape[:1] != b.shape[:1] or a.numel() != b.numel():
        return False
    x, y = a.flatten().double(), b.flatten().double()
    if a.dtype == b.dtype or not (a.is_floating_point() and b.is_floating_point()):
        return torch.equal(x, y)
    # The absolute tolerance is for values that are too small for fp16 to hold with all digits.
    return torch.allclose(x, y, rtol=_ROUNDING * _epsilon(a.dtype, b.dtype), atol=2**-25)


def _epsilon(*dtypes: torch.dtype) -> float:
    return min(max(torch.finfo(dtype).eps for dtype in dtypes), _LARGEST_EPSILON)


def _inner(a: Layer, b: Layer) -> float:
    """⟨ΔW₁, ΔW₂⟩ in float64. In float32, a difference under 0.1% would be lost in the noise."""
    return inner_product(map_factors(a, Tensor.double), map_factors(b, Tensor.double))


def _project(left: Tensor, layer: Layer, right: Tensor) -> Tensor:
    """leftᵀ · ΔW · right, without building ΔW where the layer's kind allows that."""
    if isinstance(layer, Kronecker):
        outer, inner = layer.outer.dense().float(), layer.inner.dense().float()
        product = outer @ (inner @ right.view(outer.shape[1], -1, _SIDE)).flatten(1)
        return layer.scale * (left.T @ product.view(-1, _SIDE)).double()
    if isinstance(layer, Dense | Hadamard):
        return (left.T @ layer.dense().float() @ right).double()
    pair = layer.low_rank()
    return pair.scale * (left.T @ pair.up.float()).double() @ (pair.down.float() @ right).double()


def _probes(name: str, start: int, stop: int) -> Tensor:
    """Rows of L or R. They come from one random table, which is faster than generating them."""
    offset = zlib.crc32(name.encode(errors="replace"))
    return _pool()[(offset + torch.arange(start, stop)) % _POOL_ROWS]


@cache
def _pool() -> Tensor:
    # Cached sketches need the same numbers every time, which NumPy promises for this generator.
    signs = np.random.RandomState(0).randint(2, size=(_POOL_ROWS, _SIDE), dtype=np.int8)
    return torch.from_numpy(2 * signs.astype(np.float32) - 1)
