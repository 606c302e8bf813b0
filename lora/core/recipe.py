"""The steps that made a LoRA, as JSON objects with the oldest first."""

import json
from collections.abc import Mapping, Sequence

Step = Mapping[str, object]

# A merge takes over the steps of all its inputs, so merging related files would double them.
_MOST_BYTES = 16_000
_OMITTED = "omitted"


def shortened(steps: Sequence[Step]) -> tuple[Step, ...]:
    """The latest steps that fit the limit, at least one, after a step that counts the rest."""
    room, first = _MOST_BYTES, len(steps)
    for step in reversed(steps):
        room -= len(json.dumps(dict(step)))
        if room < 0 and first < len(steps):
            omitted = sum(map(_stands_for, steps[:first]))
            return ({"command": _OMITTED, "steps": min(omitted, 2**53)}, *steps[first:])
        first -= 1
    return tuple(steps)


def _stands_for(step: Step) -> int:
    number = step.get("steps")
    return number if step.get("command") == _OMITTED and isinstance(number, int) else 1
