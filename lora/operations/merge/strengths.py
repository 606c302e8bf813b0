"""How strong a merge's inputs are: evening that out, and noticing where a sum multiplies it."""

from collections.abc import Sequence
from itertools import accumulate
from operator import itemgetter
from statistics import fmean
from typing import Any

import numpy as np
import torch

from ...core.layers import Layer, LowRank
from ...core.notes import Note, warning
from ...core.reports import CutReport
from ...core.value import Lora
from ...runtime.table import Table
from ...spectral.relations import cosines, relation
from ..compare import compare
from ..inspect import inspect
from ..reweight import reweight

# Near copies are first looked for in a few entries, which costs a merge next to nothing.
_SAMPLED_SIDE = 32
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


def copy_warnings(
    table: Table, weights: Sequence[float], report: CutReport, **running: Any
) -> list[Note]:
    """For the sum that has this report: a warning if it makes one LoRA stronger than it is."""
    loras, shares = table.loras, np.array(weights)
    if len(loras) < 2 or not table.names or shares[shares > 0].sum() < _MULTIPLIED:
        return []
    alike = _sample_cosines(table, report)
    if np.count_nonzero(alike >= _ALIKE_IN_SAMPLE) == np.count_nonzero(alike.diagonal()):
        return []  # as nearly always, each is like itself alone
    alike *= np.outer(shares > 0, shares > 0)
    groups = alike >= _ALIKE_IN_SAMPLE
    strengths = groups @ shares * (groups.sum(1) > 1)
    i = int(strengths.argmax())
    if strengths[i] < _MULTIPLIED:
        return []
    alike[i, i] = 0
    pair = [loras[k] for k in sorted((i, int(alike[i].argmax())))]
    cosine = compare(pair, **running)["cosine"][0][1]
    text = (
        f"{pair[0].name} and {pair[1].name} are near copies (cosine {cosine:.3f}), and a sum "
        f"multiplies their strength, here by about {strengths[i]:.2g}. Use mean to average them."
    )
    return [warning("near_copies", text)] if relation(cosine) == "near copies" else []


@torch.no_grad()
def _sample_cosines(table: Table, report: CutReport) -> np.ndarray:
    """Over some entries of the strongest layer that most inputs have; 0 for one that lacks it."""
    counts, count = (table.ranks > 0).sum(0), len(table.loras)
    norms = np.array(list(map(itemgetter("norm"), report["layers"])))
    row = np.where(counts == counts.max(), norms, -1).argmax()
    owners = table.ranks[:, row].nonzero()[0]
    layers = [table.columns[i].layers[row] for i in owners]
    found = _entries(layers)
    grids = np.zeros((count, found.shape[1]))
    grids[owners] = found
    return cosines(np.einsum("ik,jk->ij", grids, grids))


@np.errstate(all="ignore")
def _entries(layers: Sequence[Layer]) -> np.ndarray:
    """For each layer, a row with an even grid of the entries of its change.

    Waiting for a GPU, or waking a library's threads, takes far longer than so small a product. So
    the samples come to the CPU together, and `einsum` multiplies them.
    """
    rows, columns = (slice(None, None, -(-size // _SAMPLED_SIDE)) for size in layers[0].shape)
    plain = [x for x in layers if type(x) is LowRank]
    if len(plain) < len(layers):
        return np.array([x.dense()[rows, columns].cpu().double().numpy().ravel() for x in layers])
    ups, downs = [x.up[rows] for x in plain], [x.down[:, columns] for x in plain]
    if len({(x.dtype, x.device) for x in (*ups, *downs)}) > 1:
        ups, downs = ([x.cpu().float() for x in side] for side in (ups, downs))
    both = torch.cat([torch.cat(ups, 1).T, torch.cat(downs)], 1).cpu().double().numpy()
    height, ends = len(ups[0]), accumulate(map(len, downs))
    parts = (both[end - len(down) : end] for down, end in zip(downs, ends, strict=True))
    grids = (np.einsum("ri,rj->ij", x[:, :height], x[:, height:]).ravel() for x in parts)
    return np.array([x.scale * grid for x, grid in zip(plain, grids, strict=True)])
