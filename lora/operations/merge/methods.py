"""The merge methods. Each turns the same layers of several inputs into one batch of factors."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from itertools import combinations_with_replacement
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from ....kernels.backend import Backend
from ....kernels.ragged import Ragged, to_device
from ...spectral.forms import Factors, crosses, entry_sum
from ...spectral.rotation import best_rotation, polar

# Directions that inputs share give small eigenvalues, whose inverse would inflate their noise.
_TSV_FLOOR = 0.3


@dataclass(frozen=True)
class Inputs:
    """The inputs' factors for one batch of layers, and how they lie side by side."""

    backend: Backend
    parts: list[Factors]
    weights: list[float]
    width: int  # of all parts together
    density: float

    @property
    def device(self) -> torch.device:
        return self.parts[0].up.device

    def weighted(self) -> list[Factors]:
        return [part.weighted(w) for part, w in zip(self.parts, self.weights, strict=True)]

    def join(self, sides: Sequence[Sequence[Ragged]]) -> tuple[Ragged, Ragged]:
        """Each part's two sides, as wide as its factors, to two sides of all."""
        up, down = (self.backend.join(side, self.width) for side in zip(*sides, strict=True))
        return up, down

    def join_rows(self, values: Sequence[Tensor]) -> Tensor:
        """Each part's (batch, its width or 1, n), to (batch, width, n) in the order of `join`."""
        (batch, _, n), each = values[0].shape, self.parts[0].up.width
        rows = [value.expand(batch, each, n) for value in values]
        if min(part.up.widths.min() for part in self.parts) == each == self.width / len(rows):
            return torch.cat(rows, 1)  # there is no padding to close up
        return pad(torch.cat(rows, 1), (0, 0, 0, 1)).gather(1, self._source.expand(-1, -1, n))

    def join_columns(self, values: Sequence[Tensor]) -> Tensor:
        """One value for each column of each part, or for all of them, to (batch, width)."""
        return self.join_rows([value[:, :, None] for value in values])[:, :, 0]

    def owned_by(self, part: int) -> Tensor:
        """(batch, width, 1): whether a joined column comes from this part."""
        return self._source // self.parts[0].up.width == part

    def stacked(self) -> tuple[Ragged, Tensor, Ragged]:
        """U, s and V of the weighted parts, side by side."""
        forms = [part.decompose() for part in self.weighted()]
        u, v = self.join([form.bases() for form in forms])
        return u, self.join_columns([form.s for form in forms]), v

    @cached_property
    def _source(self) -> Tensor:
        """For each joined column, its place among the padded parts; past them for padding."""
        part_width = self.parts[0].up.width
        widths = np.stack([part.up.widths for part in self.parts], 1)
        ends = to_device(widths.cumsum(1), self.device)
        columns = torch.arange(self.width, device=self.device).repeat(len(ends), 1)
        owner = torch.searchsorted(ends, columns, right=True)
        source = owner * part_width + columns - pad(ends, (1, 0)).gather(1, owner)
        return source.clamp_(max=len(self.parts) * part_width)[:, :, None]


class Merged(NamedTuple):
    factors: Factors
    # Of a method that approximates the mean: ⟨ΔWᵢ, ΔWⱼ⟩ as (batch, parts, parts), and as
    # (batch, 2) the squared norms of what it misses and of the mean.
    inner: Tensor | None = None
    miss: Tensor | None = None


def exact_sum(inputs: Inputs) -> Merged:
    parts = inputs.weighted()
    up = inputs.backend.side_by_side([part.up for part in parts], inputs.width)
    down = inputs.backend.side_by_side([part.down for part in parts], inputs.width)
    return Merged(Factors(inputs.backend, up, down, inputs.join_columns([p.scale for p in parts])))


def tsv(inputs: Inputs) -> Merged:
    """Make the inputs' singular vectors orthogonal to each other; the weak give way most."""
    backend, (u, s, v) = inputs.backend, inputs.stacked()

    def spread(x: Ragged) -> Ragged:
        p, eigenvalues, _ = backend.svd(backend.cross(x, x))
        root = eigenvalues.clamp(min=_TSV_FLOOR).sqrt()[:, None, :]
        turn = polar(backend, s.sqrt()[:, :, None] * p * root)
        return backend.multiply(x, backend.matmul(p / root, turn.mT), x.widths)

    return Merged(Factors(backend, spread(u), spread(v), s))


def ties(inputs: Inputs) -> Merged:
    """TIES on the inputs' coordinates in one basis of their outputs (KnOTS).

    All layers of the batch have one input size.
    """
    backend, width, (u, s, v) = inputs.backend, inputs.width, inputs.stacked()
    batch, size = len(v), int(v.heights[0])
    # [ΔW₁ … ΔWₙ] has the left singular vectors Q of U·diag(s), and Qᵀ·U·diag(s) = σ·Rᵀ.
    identity = Ragged([torch.eye(width, dtype=s.dtype, device=s.device)] * batch, width=width)
    sigma, to_q, r = backend.product_svd(u, identity, s)
    masks = [inputs.owned_by(part) for part in range(len(inputs.parts))]
    changing = reduce(torch.add, [(mask[:, :, 0] & (s > 0)).any(1).int() for mask in masks])
    counts = (sigma > 0).sum(1).cpu().numpy() * size
    kept = np.where(changing.cpu().numpy() > 1, np.round(inputs.density * counts), counts)

    sides = [backend.multiply(v, r * sigma[:, None, :] * mask) for mask in masks]
    entries = [side.buffer.view(batch, -1)[:, : width * size] for side in sides]
    for x in entries:
        _trim(x, np.maximum(kept, 1).astype(np.int64))
    sign = reduce(torch.add, entries).sign()
    agreeing = reduce(torch.add, [(x * sign > 0).float() for x in entries])
    mean = reduce(torch.add, [x * (x * sign > 0) for x in entries]) / agreeing.clamp(min=1)
    entries[0].copy_(mean)
    return Merged(Factors(backend, backend.multiply(u, to_q), sides[0], torch.ones_like(s)))


def _trim(x: Tensor, kept: np.ndarray) -> None:
    """Zero all but the `kept[i]` largest entries of row i."""
    size, least = x.abs(), x.new_empty(len(x))
    for count in np.unique(kept).tolist():
        rows = to_device(np.flatnonzero(kept == count), x.device)
        least[rows] = size[rows].kthvalue(x.shape[1] - count + 1, dim=1).values
    x.masked_fill_(size < least[:, None], 0)


def aligned_mean(inputs: Inputs) -> Merged:
    """Rotate all inputs' balanced factors to those of one, and take their weighted mean."""
    backend, count = inputs.backend, len(inputs.parts)
    forms = [part.decompose() for part in inputs.parts]
    sides = [form.balanced(form.up.widths) for form in forms]
    ranks = torch.stack([(form.s > 0).sum(1) for form in forms])
    tops = torch.stack([form.s[:, 0].sqrt() for form in forms])
    # A layer of zeros is no opinion, and would shrink both factors of the mean.
    shares = [w * (rank > 0).float() for w, rank in zip(inputs.weights, ranks, strict=True)]
    all_shares = reduce(torch.add, shares)
    shares = [torch.where(all_shares > 0, share / all_shares, 0) for share in shares]

    cross = tops.new_empty(count, count, *forms[0].to_u.shape)
    inner = tops.new_empty(count, count, tops.shape[1])
    for i, j in combinations_with_replacement(range(count), 2):
        ups, downs = crosses(backend, sides[i], sides[j])
        cross[i, j] = ups + downs
        cross[j, i] = (ups + downs).mT
        inner[i, j] = inner[j, i] = entry_sum(backend, ups * downs)
    # The frame is that of the input of highest rank with the largest part in the mean, which does
    # not depend on their order.
    part_in_mean = torch.stack(shares) * reduce(
        torch.add, [inner[j] * shares[j] for j in range(count)]
    )
    rank = ranks.amax(0)
    frame = torch.where(ranks == rank, part_in_mean, -torch.inf).argmax(0)
    rows = torch.arange(len(frame), device=inputs.device)
    turns = [
        best_rotation(backend, cross[i, frame, rows], tops[i] * tops[frame, rows], rank)
        * shares[i][:, None, None]
        for i in range(count)
    ]

    (up, down), mix = inputs.join(sides), inputs.join_rows(turns)
    widths = np.max([part.up.widths for part in inputs.parts], axis=0)
    mean = [backend.multiply(side, mix, widths) for side in (up, down)]
    exact = torch.diag_embed(inputs.join_columns([share[:, None] for share in shares]))
    missed = backend.multiply(up, exact - backend.matmul(mix, mix.mT), up.widths)
    miss = entry_sum(backend, torch.mul(*crosses(backend, (missed, down), (missed, down))))
    factors = Factors(backend, mean[0], mean[1], torch.ones_like(tops[0])[:, None])
    return Merged(factors, inner.permute(2, 0, 1), torch.stack([miss, part_in_mean.sum(0)], 1))


class Method(NamedTuple):
    merge: Callable[[Inputs], Merged]
    linear: bool = False  # so it takes negative weights, and how layers are fused is all the same
    averages: bool = False  # weights count only relative to each other
    same_input_size: bool = False


METHODS = {
    "sum": Method(exact_sum, linear=True),
    "procrustes": Method(aligned_mean, averages=True),
    "tsv": Method(tsv),
    "ties": Method(ties, same_input_size=True),
}
