"""What `refit` tunes toward: each full LoRA, with the weights that it got on its way to the start.

Without that, refitting would train the user's block weights and merge weights away again. The
start's recipe says what those were.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from ..core.errors import LoraError
from ..core.recipe import digest, hash_of, inputs_in
from ..core.value import Lora
from ..families.blocks import matching
from .merge.methods import METHODS
from .reweight import reweight


class _Source(NamedTuple):
    """A LoRA that went into the start."""

    name: str
    hash: str
    weightings: tuple[Any, ...]  # the `reweight` steps since then
    is_summed: bool  # whether it was added to others


def as_weighted(start: Lora, teachers: Sequence[Lora]) -> list[Lora]:
    """The teachers as they are weighted in `start`. It is an error if a summed one is missing."""
    by_hash = {hash_of(x): x for x in teachers}
    first = _Source(start.name, hash_of(start), (), is_summed=False)
    sources = []
    with suppress(LookupError, TypeError, AttributeError):  # A file's recipe may be damaged.
        sources = list(_sources(start.recipe, len(start.recipe) - 1, first, {*by_hash}, set()))
    missing = [x.name for x in sources if x.is_summed and x.hash not in by_hash]
    weightings = {x.hash: x.weightings for x in sources}
    if len(missing) > len(by_hash.keys() - weightings.keys()):
        cause = f"it was merged from {' and '.join(missing)} too, which refitting would spoil"
        raise LoraError(f"{cause}. Give every LoRA of the merge, calibrated", file=start.name)
    return [_weighted(x, weightings.get(hash_of(x), ())) for x in teachers]


def _sources(
    steps: Sequence[Any], last: int, result: _Source, wanted: set[str], seen: set[str]
) -> Iterator[_Source]:
    """Follows the recipe back from `result`, which `steps[last]` made, to the `wanted` hashes."""
    if result.hash in seen:
        cause = f"it has {result.name} more than once, so refit cannot tell what to tune toward"
        raise LoraError(cause)
    seen.add(result.hash)
    while last >= 0 and steps[last]["command"] == "save":
        last -= 1
    inputs = inputs_in(steps[last]) if last >= 0 else []
    if result.hash in wanted or not inputs:
        yield result
        return
    step, weights, adds = steps[last], [1.0], False
    if step["command"] == "merge":
        adds = not METHODS[step["method"]].averages
        weights = [weight if adds else float(weight != 0) for weight in step["weights"]]
    elif step["command"] == "align":
        inputs = [inputs[step.get("output", 0)]]
    later = (step, *result.weightings) if step["command"] == "reweight" else result.weightings
    places = {digest(x): index for index, x in enumerate(steps[:last])}
    for (name, own, made_by), weight in zip(inputs, weights, strict=False):
        scaling = {"strength_model": weight, "strength_clip": weight, "blocks": {}}
        source = _Source(name, own, (scaling, *later), result.is_summed or adds)
        if weight:
            yield from _sources(steps, places.get(made_by, -1), source, wanted, seen)


def _weighted(lora: Lora, weightings: Sequence[Any]) -> Lora:
    for step in weightings:
        names = [*lora.layers, *lora.vectors]
        blocks = {x: weight for x, weight in step["blocks"].items() if matching(x, names)}
        strengths = {side: step[side] for side in ("strength_model", "strength_clip")}
        lora = reweight(lora, blocks=blocks, **strengths)
    return lora
