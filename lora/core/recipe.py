"""A LoRA's recipe: the steps that made it, oldest first. Each step is a JSON object.

A step names its inputs, each with a hash. That is a file's hash, or else the `digest` of the
earlier step that made the input. So the steps can be followed back to the files.
"""

import hashlib
import json
import math
from collections.abc import Mapping, Sequence
from itertools import takewhile
from pathlib import PurePath
from typing import Any

from .notes import Note, warning
from .value import Lora

Step = Mapping[str, object]

# A merge takes over the steps of all its inputs, so merging related files would double them.
_MOST_BYTES = 16_000
_OMITTED = "omitted"
# These steps leave the LoRA's change as it is, except for the `error` that they record.
_KEEP_THE_CHANGE = ("resize", "save", "align")


def digest(value: object) -> str:
    """A short hash of a JSON value, such as a step."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def hash_of(lora: Lora) -> str:
    """What a step that takes this LoRA records as its hash."""
    if lora.read_as and lora.read_as.recipe == lora.recipe:
        return lora.read_as.hash
    return digest(lora.recipe[-1] if lora.recipe else lora.name)


def recorded_name(name: str) -> str:
    """A node may name a LoRA with its folders. Those can be private, so a recipe omits them."""
    return PurePath(name).name


def new_step(command: str, *inputs: Lora) -> dict[str, object]:
    """If an input is a file with a recipe, `made_by` has the digest of that recipe's last step."""
    names, hashes = [recorded_name(x.name) for x in inputs], [*map(hash_of, inputs)]
    step: dict[str, object] = {"command": command, "inputs": names, "hashes": hashes}
    made_by = [digest(x.recipe[-1]) if x.recipe else hash_of(x) for x in inputs]
    return step if made_by == hashes else step | {"made_by": made_by}


def inputs_in(step: Any) -> list[tuple[str, str, str]]:
    """Each input's name, its hash, and the digest of the step that made it, if one did.

    A step from before 0.3.0 has no hashes, and gives no inputs here.
    """
    hashes = step.get("hashes", ())
    return list(zip(step.get("inputs", ()), hashes, step.get("made_by", hashes), strict=False))


def own_steps(lora: Lora) -> Sequence[Any]:
    """The steps since the LoRA was loaded. If it has no file, they start at its last merge."""
    merges = [i for i, step in enumerate(lora.recipe) if step.get("command") == "merge"]
    return lora.recipe[len(lora.read_as.recipe) if lora.read_as else max(merges, default=0) :]


def shortened(steps: Sequence[Step]) -> tuple[Step, ...]:
    """The latest steps that fit in 16 kB, and before them a step that counts the omitted ones."""
    room, first = _MOST_BYTES, len(steps)
    for step in reversed(steps):
        room -= len(json.dumps(dict(step)))
        if room < 0 and first < len(steps):
            omitted = sum(map(_stands_for, steps[:first]))
            return ({"command": _OMITTED, "steps": min(omitted, 2**53)}, *steps[first:])
        first -= 1
    return tuple(steps)


def size_limit(steps: Sequence[Step]) -> float | None:
    """The `size_mb` of the last step before any saving, if it had that limit."""
    made = [step for step in steps if step.get("command") != "save"]
    limit = made[-1].get("size_mb") if made else None
    return limit if isinstance(limit, int | float) else None


def earlier_error(steps: Sequence[Step]) -> float:
    """An upper bound on the error that the LoRA has from earlier resizes. It is 0 without any.

    Only the steps since its last real change count. In the worst case, their errors add up.
    """
    lossy = [*takewhile(lambda step: step.get("command") in _KEEP_THE_CHANGE, reversed(steps))]
    errors = (step.get("error") for step in lossy)
    total = sum(error for error in errors if isinstance(error, int | float) and 0 < error <= 1)
    return total if any(step["command"] == "resize" for step in lossy) else 0.0


def resized_before_warning(earlier: float, error: float) -> list[Note]:
    """The warning for a resize with this `error`, if the LoRA has an `earlier_error`."""
    before, total = (math.ceil(1e4 * x) / 1e4 for x in (earlier, earlier + error))
    text = (
        f"It was shrunk before, by up to {before:.2%}, so the error against the first original is "
        f"at most {total:.2%}. Shrinking that original loses less."
    )
    return [warning("resized_before", text)] if earlier else []


def _stands_for(step: Step) -> int:
    """How many steps this one is: 1, unless it replaces omitted ones."""
    number = step.get("steps")
    return number if step.get("command") == _OMITTED and isinstance(number, int) else 1
