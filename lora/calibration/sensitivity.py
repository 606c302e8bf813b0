"""Estimating how much each layer of a LoRA changes the model's output.

A probe repeats a recorded call with some layers switched off, and measures how far the output
moves. There are too many layers to probe each one. So we probe each block, and each kind of layer
across all blocks. A layer's effect is first guessed from how much it changes its own module's
output. Those guesses are then scaled, in turn, to add up to the measured effect of each kind and of
each block. That is iterative proportional fitting.
"""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor, nn

from ..attachment.attachment import Attachment
from ..attachment.placement import Term
from ..core.limits import Floats, Ints
from ..core.notes import Note, warning
from ..families.family import Slice
from .calls import Call, Recording

# Calibration should take less time than ten images of 20 steps. So the user's run and the probes
# share this many passes through the model. A pass of the run counts more, because it is watched.
_PASSES = 185
_WATCHED_PASS = 1.15
_LEAST_PROBES, _MOST_PROBES = 90, 112
_LEAST_STEPS = 2  # Each block and each kind is probed at this many steps of the sampler, or more.
_MOST_KINDS = 14
# In half precision, rounding alone moves the output as much as a weak block does. We measure that
# noise with a strength that is almost 1, and subtract most of it. A little of it always remains.
_ALMOST_ON = 1 - 2**-7
_NOISE_SUBTRACTED, _NOISE_REMAINING = 0.85, 0.05
# A step's effects are divided by this power of their total, so that no single step dominates.
_BALANCING_POWER = 0.5
_FITTING_ROUNDS = 5
# This splits a path such as "blocks.3.attn.q" into its block "blocks.3" and its kind "attn.q".
_BLOCK = re.compile(r"(.*?\.\d+(?:\..*?\.\d+)?)\.(\D.*)")


class Effects(NamedTuple):
    squared: Floats  # for each term
    probes: int  # how many were made
    warnings: list[Note]


def effects(
    model: nn.Module,
    attachment: Attachment,
    terms: Sequence[Term],
    shares: Floats,
    recording: Recording,
    advance: Callable[[int], None],
) -> Effects:
    """The effect of each of the attachment's `terms`, which are the layers of the LoRA.

    `shares` is the first guess: the energy of each term's output over that of its module's output.
    `advance` is called before each probe, with the number of all probes.
    """
    calls = recording.calls
    allowed = int(np.clip(_PASSES - _WATCHED_PASS * recording.passes, _LEAST_PROBES, _MOST_PROBES))
    # A probe is cheapest for a single image, but not every call can be split into its images.
    one_by_one = bool(calls) and _repeats(model, calls[-1].of_image(-1))
    if not (one_by_one or (calls and _repeats(model, calls[-1]))):
        text = (
            "The model's calls could not be repeated with the same result, as with a cache or "
            "dropout. So the blocks' importance is estimated from their outputs."
        )
        return Effects(shares, 0, [warning("calls_not_repeatable", text)])
    allowed //= 1 if one_by_one else calls[-1].batch

    blocks, kinds = _groups(terms, allowed // _LEAST_STEPS - 2)
    # This marks the terms of each block and of each kind. Each step needs two more probes: one with
    # all terms on, and one for the noise.
    members = [groups == n for groups in (blocks, kinds) for n in range(groups.max() + 1)]
    count = min((len(calls) + 1) // 2, max(1, allowed // (len(members) + 2)))
    # We skip the sampler's first steps, which see only noise, and its last, which change little.
    places = (0.15 + 0.75 * (np.arange(count) + 0.5) / count) * len(calls)
    probes, totals = count * (len(members) + 2), np.zeros(len(members))

    def predict(call: Call, strengths: Floats) -> Tensor:
        advance(probes)
        attachment.set_gains(dict(zip(terms, strengths.tolist(), strict=True)))
        return call(model)

    for number, place in enumerate(places.astype(int)):
        call = calls[place].of_image(number) if one_by_one else calls[place]
        on = predict(call, np.ones(len(terms)))
        trials = [np.full(len(terms), _ALMOST_ON), *(1.0 - off for off in members)]
        noise, *changes = (float((predict(call, x) - on).square().mean()) for x in trials)
        moved = np.maximum(np.array(changes) - _NOISE_SUBTRACTED * noise, _NOISE_REMAINING * noise)
        totals += moved / (moved.sum() or 1) ** _BALANCING_POWER / count
    by_block, by_kind = np.split(totals, [blocks.max() + 1])
    for groups, wanted in [(kinds, by_kind), (blocks, by_block)] * _FITTING_ROUNDS:
        sums = np.bincount(groups, shares)
        shares = shares * (wanted / np.where(sums > 0, sums, np.inf))[groups]
    return Effects(shares, probes, [])


def _repeats(model: nn.Module, call: Call) -> bool:
    try:
        return call.gives(call(model))
    except Exception:  # A model may raise any error for a part of a batch, or for a used cache.
        return False


def _groups(terms: Sequence[Term], most: int) -> tuple[Ints, Ints]:
    """The number of each term's block, and of its kind. There are about `most` groups in all.

    To stay within that, rare kinds count as one kind, and neighbouring blocks as one block.
    """
    paths = (Slice(x.path, Slice.parse(x.slice_name or x.name).part).name for x in terms)
    parts = [match.groups() if (match := _BLOCK.fullmatch(x)) else (x, "") for x in paths]
    common = Counter(kind for _, kind in parts).most_common(max(0, min(_MOST_KINDS, most // 3) - 1))
    numbers = {kind: number for number, (kind, _) in enumerate(common)}
    kinds = np.array([numbers.get(kind, len(numbers)) for _, kind in parts])
    order = {block: n for n, block in enumerate(dict.fromkeys(block for block, _ in parts))}
    room = int(np.clip(most - kinds.max() - 1, 1, len(order)))
    return np.array([order[block] * room // len(order) for block, _ in parts]), kinds
