"""The mean of the inputs' balanced factors, once all are rotated to match those of one.

It is for runs of one concept, and keeps their rank. The rotation solves the orthogonal Procrustes
problem (Schönemann, Psychometrika 31, 1966).
"""

from functools import reduce
from itertools import combinations_with_replacement

import numpy as np
import torch
from torch.nn.functional import pad

from ...spectral.forms import Factors, crosses, entry_sum
from ...spectral.rotation import best_rotation
from ...spectral.sums import condense, exact
from .inputs import Crowd, Inputs, Merged, MergedCrowd


def merge(inputs: Inputs) -> Merged:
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
    rotations = [
        best_rotation(backend, cross[i, frame, rows], tops[i] * tops[frame, rows], rank)
        * shares[i][:, None, None]
        for i in range(count)
    ]

    (up, down), mix = inputs.join(sides), inputs.join_rows(rotations)
    widths = np.max([part.up.widths for part in inputs.parts], axis=0)
    mean = [backend.multiply(side, mix, widths) for side in (up, down)]
    exact = torch.diag_embed(inputs.join_columns([share[:, None] for share in shares]))
    missed = backend.multiply(up, exact - backend.matmul(mix, mix.mT), up.widths)
    miss = entry_sum(backend, torch.mul(*crosses(backend, (missed, down), (missed, down))))
    factors = Factors(backend, mean[0], mean[1], torch.ones_like(tops[0])[:, None])
    return Merged(factors, inner.permute(2, 0, 1), torch.stack([miss, part_in_mean.sum(0)], 1))


def merge_crowd(crowd: Crowd) -> MergedCrowd:
    """As `merge`, but that each input is compared only with the mean, the frame and the first."""
    form = crowd.decompose()
    ranks, tops, width = (form.s > 0).sum(1), form.s[:, 0].sqrt(), form.s.shape[1]
    if not ranks.any():
        return MergedCrowd(crowd.plain_sum())
    # (inputs, height, width)
    up, down = (
        exact(torch.stack([pad(x, (0, width - x.shape[1])) for x in side.tall()]))
        for side in form.balanced(form.up.widths)
    )
    shares = up.new_tensor([w / max(crowd.weights) for w in crowd.weights]) * (ranks > 0).to(up)
    shares /= shares.sum()
    ups, downs = (x.transpose(0, 1).flatten(1) for x in (up * shares[:, None, None], down))
    mean = crowd.result(ups, downs)

    def products(other_up: torch.Tensor, other_down: torch.Tensor) -> torch.Tensor:
        """⟨ΔWᵢ, other⟩ for each input."""
        return (up.mT @ exact(other_up) * (down.mT @ exact(other_down))).sum((1, 2))

    part_in_mean = shares * products(mean.up, mean.down.T) * mean.scale
    frame = int(torch.where(ranks.to(up) == int(ranks.max()), part_in_mean, -torch.inf).argmax())
    cross = (up.mT @ up[frame] + down.mT @ down[frame]).to(tops)
    rotations = best_rotation(form.backend, cross, tops * tops[frame], ranks.max().expand_as(ranks))
    mix = exact(rotations) * shares[:, None, None]
    layer = crowd.result((up @ mix).sum(0), (down @ mix).sum(0))

    inner = up.new_full((len(up), len(up)), torch.nan)
    inner[0] = inner[:, 0] = products(up[0], down[0])
    inner.diagonal().copy_(form.s.square().sum(1))
    miss = up.new_tensor([condense([mean, layer], [1, -1]).scale ** 2, float(part_in_mean.sum())])
    return MergedCrowd(layer, inner[None], miss[None])
