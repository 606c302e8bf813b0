"""How strong a merge's inputs are: evening that out, and noticing where a sum multiplies it."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...core.layers import Layer, LowRank
from ...core.value import Lora
from ...spectral.relations import cosines, relation
from ..compare import compare
from ..inspect import inspect
from ..reweight import reweight

# Near copies are first looked for in a few entries, which costs a merge next to nothing.
_SAMPLED_LAYERS, _SAMPLED_SIDE = 3, 48
_ALIKE_IN_SAMPLE = 0.8
_MULTIPLIED = 1.1


def matched(loras: Sequence[Lora], weights: Sequence[float], **running: Any) -> list[Lora]:
    """Each LoRA scaled to the mean norm of those that have a weight and change anything."""
    norms = [
        inspect(lora, channels=False, **running)["norm"] if weight else 0.0
        for lora, weight in zip(loras, weights, strict=True)
    ]
    gains = [fmean(filter(None, norms)) / norm if norm else 1.0 for norm in norms]
    return [
        reweight(lora, strength_model=gain, strength_clip=gain)
        for lora, gain in zip(loras, gains, strict=True)
    ]


def copy_warnings(loras: Sequence[Lora], weights: Sequence[float], **running: Any) -> list[str]:
    """For a sum of LoRAs in a common form: a warning if it makes one LoRA stronger than it is."""
    shares = np.array(weights)
    if len(loras) < 2 or shares[shares > 0].sum() < _MULTIPLIED:
        return []
    alike = _sample_cosines(loras) * np.outer(shares > 0, shares > 0)
    groups = alike >= _ALIKE_IN_SAMPLE
    strengths = groups @ shares * (groups.sum(1) > 1)
    i = int(strengths.argmax())
    if strengths[i] < _MULTIPLIED:
        return []
    alike[i, i] = 0
    pair = [loras[k] for k in sorted((i, int(alike[i].argmax())))]
    cosine = compare(pair, **running)["cosine"][0][1]
    warning = (
        f"{pair[0].name} and {pair[1].name} are near copies (cosine {cosine:.3f}), and a sum "
        f"multiplies their strength, here by about {strengths[i]:.2g}. Use mean to average them."
    )
    return [warning] if relation(cosine) == "near copies" else []


@torch.no_grad()
def _sample_cosines(loras: Sequence[Lora]) -> np.ndarray:
    """Over some entries of a few layers that most have. One without those has cosines of 0."""
    counts = Counter(chain.from_iterable(lora.layers for lora in loras))
    most = max(counts.values(), default=0)
    names = [name for name, count in counts.items() if count == most]
    inner, step = np.zeros((len(loras), len(loras))), max(-(-len(names) // _SAMPLED_LAYERS), 1)
    for name in names[step // 2 :: step]:
        owners = [i for i, lora in enumerate(loras) if name in lora.layers]
        layers = [loras[i].layers[name] for i in owners]
        samples = _together([*map(_entries, layers)])
        samples *= np.array([[layer.scale] for layer in layers])
        inner[np.ix_(owners, owners)] += samples @ samples.T
    return np.nan_to_num(cosines(inner))


def _together(grids: Sequence[Tensor]) -> np.ndarray:
    """A row for each, with one wait for a GPU."""
    return torch.stack([x.to(grids[0].device) for x in grids]).flatten(1).cpu().double().numpy()


def _entries(layer: Layer) -> Tensor:
    """An even grid of the entries of its change, less its scale."""
    rows, columns = (slice(None, None, -(-size // _SAMPLED_SIDE)) for size in layer.shape)
    if isinstance(layer, LowRank):
        return layer.up[rows].float() @ layer.down[:, columns].float()
    return replace(layer, scale=1.0).dense()[rows, columns]
