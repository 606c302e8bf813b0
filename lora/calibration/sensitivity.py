"""How much each layer changes the model's output, from passes with parts of the LoRA switched off.

There are too many layers to try each. So each block is switched off, and then each kind of layer
across all blocks. A layer's effect starts as its share of its own module's output, and is scaled
in turn to the totals of both (iterative proportional fitting).
"""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor, nn

from ..attachment.attachment import Attachment
from ..attachment.branches import Term
from ..core.limits import Floats, Ints
from ..core.notes import Note, warning
from ..families.family import Slice
from .calls import Call, Recording

# With the run itself, calibration should cost under ten pictures of 20 steps.
_PASSES = 185
_WATCHED_PASS = 1.15  # what a pass of the run costs, in plain ones
_LEAST_PROBES = 90  # a probe is one more pass, with a block or a kind of layer switched off
_MOST_PROBES = 112  # on a fast GPU, watching a pass takes twice as long as the pass itself
_LEAST_STEPS = 2  # of the sampler, at which each of those is probed
_MOST_KINDS = 14
# Rounding moves a half-precision model's output as much as a weak block does. This is measured at
# a strength that changes nothing else, and taken off.
_ALMOST_ON = 1 - 2**-7
_NOISE_SHARE = 0.85
_LEAST_SHARE = 0.05  # of the noise
# A step at which the LoRA does little counts for more than its share, by this power.
_EVENING = 0.5
_ROUNDS = 5
_BLOCK = re.compile(r"(.*?\.\d+(?:\..*?\.\d+)?)\.(\D.*)")


class Effects(NamedTuple):
    squared: Floats  # for each term
    probes: int  # the passes that it took
    warnings: list[Note]


def effects(
    model: nn.Module,
    attachment: Attachment,
    terms: Sequence[Term],
    shares: Floats,
    recording: Recording,
    advance: Callable[[int], None],
) -> Effects:
    """`shares` has each term's energy over its module's. `advance` gets the number of probes."""
    calls = recording.calls
    allowed = int(np.clip(_PASSES - _WATCHED_PASS * recording.passes, _LEAST_PROBES, _MOST_PROBES))
    one_by_one = bool(calls) and _repeats(model, calls[-1].of_picture(-1))
    if not (one_by_one or (calls and _repeats(model, calls[-1]))):
        text = (
            "The model's calls could not be made again with the same result, as with a cache or "
            "dropout. So the blocks' importance is estimated from their outputs."
        )
        return Effects(shares, 0, [warning("calls_not_repeatable", text)])
    allowed //= 1 if one_by_one else calls[-1].batch

    blocks, kinds = _groups(terms, allowed // _LEAST_STEPS - 2)
    # For each block and each kind, its terms. Two more probes go to all on, and to the noise.
    members = [groups == n for groups in (blocks, kinds) for n in range(groups.max() + 1)]
    count = min((len(calls) + 1) // 2, max(1, allowed // (len(members) + 2)))
    # Neither the first steps, which are all noise, nor the last, which change only the grain.
    places = (0.15 + 0.75 * (np.arange(count) + 0.5) / count) * len(calls)
    probes, totals = count * (len(members) + 2), np.zeros(len(members))

    def predict(call: Call, strengths: Floats) -> Tensor:
        advance(probes)
        attachment.set_gains(dict(zip(terms, strengths.tolist(), strict=True)))
        return call(model)

    for number, place in enumerate(places.astype(int)):
        call = calls[place].of_picture(number) if one_by_one else calls[place]
        on = predict(call, np.ones(len(terms)))
        trials = [np.full(len(terms), _ALMOST_ON), *(1.0 - off for off in members)]
        noise, *moved = (float((predict(call, x) - on).square().mean()) for x in trials)
        found = np.maximum(np.array(moved) - _NOISE_SHARE * noise, _LEAST_SHARE * noise)
        totals += found / (found.sum() or 1) ** _EVENING / count
    by_block, by_kind = np.split(totals, [blocks.max() + 1])
    for groups, wanted in [(kinds, by_kind), (blocks, by_block)] * _ROUNDS:
        sums = np.bincount(groups, shares)
        shares = shares * (wanted / np.where(sums > 0, sums, np.inf))[groups]
    return Effects(shares, probes, [])


def _repeats(model: nn.Module, call: Call) -> bool:
    try:
        return call.gives(call(model))
    except Exception:  # a model may refuse a part of a batch, or a used cache, in any way
        return False


def _groups(terms: Sequence[Term], most: int) -> tuple[Ints, Ints]:
    """Each term's block and kind, as numbers from 0. Neighbours share a block if need be."""
    paths = (Slice(x.path, Slice.parse(x.slice_name or x.name).part).name for x in terms)
    parts = [found.groups() if (found := _BLOCK.fullmatch(x)) else (x, "") for x in paths]
    common = Counter(kind for _, kind in parts).most_common(max(0, min(_MOST_KINDS, most // 3) - 1))
    numbers = {kind: number for number, (kind, _) in enumerate(common)}
    kinds = np.array([numbers.get(kind, len(numbers)) for _, kind in parts])
    order = {block: n for n, block in enumerate(dict.fromkeys(block for block, _ in parts))}
    room = int(np.clip(most - kinds.max() - 1, 1, len(order)))
    return np.array([order[block] * room // len(order) for block, _ in parts]), kinds
