"""A sketch: 1,024 numbers whose cosine with another LoRA's estimates that of their changes.

It is Σ Lᵀ · ΔW · R over the layers, for random L and R of 32 columns that depend only on a weight's
name and size. So it is linear in the changes, and blind to their factors, dialect and dtype.
"""

import zlib
from functools import cache

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..core.layers import Dense, Hadamard, Kronecker, Layer
from ..core.value import Lora
from ..families import fusion, rows
from ..families.family import flat
from ..families.stems import family_of

Sketch = NDArray[np.float32]

_SIDE = 32
SIZE = _SIDE**2
_POOL_ROWS = 2**16


@torch.no_grad()
def sketch(lora: Lora) -> Sketch:
    """Of length 1; all zero for a LoRA that changes nothing. Its tensors must be on the CPU."""
    family, total = family_of(lora.spelling), torch.zeros(_SIDE, _SIDE, dtype=torch.float64)
    for name, layer in lora.layers.items():
        # A piece of a fused weight meets the rows of L that it would meet as a part of the whole.
        whole, (height, width) = fusion.whole_of(name, family) if family else name, layer.shape
        spans = fusion.spans_of(name, width, family) if family and whole != name else [(0, height)]
        if rows.count(spans) != height:
            spans = [(0, height)]
        left = torch.cat([_probes(f"out {flat(whole)}", *span) for span in spans])
        total += _between(left, layer, _probes(f"in {width} {flat(whole)}", 0, width))
    return (total / total.norm()).nan_to_num(0, 0, 0).flatten().float().numpy()


def _between(left: Tensor, layer: Layer, right: Tensor) -> Tensor:
    """leftᵀ · ΔW · right."""
    if isinstance(layer, Kronecker):
        outer, inner = layer.outer.dense().float(), layer.inner.dense().float()
        product = outer @ (inner @ right.view(outer.shape[1], -1, _SIDE)).flatten(1)
        return layer.scale * (left.T @ product.view(-1, _SIDE)).double()
    if isinstance(layer, Dense | Hadamard):
        return (left.T @ layer.dense().float() @ right).double()
    pair = layer.low_rank()
    return pair.scale * (left.T @ pair.up.float()).double() @ (pair.down.float() @ right).double()


def _probes(name: str, start: int, stop: int) -> Tensor:
    """Rows of one random table, from a place that the name decides. Drawing anew takes longer."""
    offset = zlib.crc32(name.encode(errors="replace"))
    return _pool()[(offset + torch.arange(start, stop)) % _POOL_ROWS]


@cache
def _pool() -> Tensor:
    # NumPy promises that this generator's numbers never change, and stored sketches rely on that.
    signs = np.random.RandomState(0).randint(2, size=(_POOL_ROWS, _SIDE), dtype=np.int8)
    return torch.from_numpy(2 * signs.astype(np.float32) - 1)
