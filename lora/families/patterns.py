"""Which layers a pattern such as `blocks.[20-37]` means, and the block vectors people share."""

import re
from collections.abc import Sequence
from fnmatch import translate

from ..core.errors import LoraError
from ..core.value import Lora
from . import is_text_encoder, place
from .blocks import block_of
from .family import families
from .rules import expand

# A range with a number of two digits. `[0-4]` is one character, so that `1[0-4]` is 10 to 14.
_RANGE = re.compile(r"\[(?!\d-\d\])(\d{1,9})-(\d{1,9})\]")
_ATTENTION = re.compile(r"attn|attention", re.IGNORECASE)


def matching(pattern: str, names: Sequence[str]) -> list[str]:
    """Those of these layers that the pattern means. `reweight` explains patterns."""
    if alone := _RANGE.fullmatch(pattern):
        # Within a name, a number could as well be that of a part of the block.
        low, high = int(alone[1]), int(alone[2])
        ends = ((name, re.search(r"\d+$", block_of(name))) for name in names)
        return [
            x for x, end in ends if end and low <= int(end[0]) <= high and not is_text_encoder(x)
        ]
    match = _compiled(pattern, names).match
    found = [x for x in names if match(f".{x.replace(':', '.')}.") or match(f".{block_of(x)}.")]
    if not found and pattern == "attn":
        return [name for name in names if _ATTENTION.search(place(name)[1])]
    return found or [name for name in names if pattern in (name, place(name)[1])]


def _compiled(pattern: str, names: Sequence[str]) -> re.Pattern[str]:
    """Each range goes through `translate` as a null character, then becomes a choice of numbers."""
    expression = translate(f"*.{_RANGE.sub(chr(0), pattern.replace(chr(0), '?'))}.*")
    for low, high in _RANGE.findall(pattern):
        numbers = set(re.findall(r"\d+", " ".join(names)))
        choice = "|".join(x for x in numbers if int(low) <= int(x[:18]) <= int(high)) or "(?!)"
        expression = expression.replace(chr(0), rf"(?<!\d)(?:{choice})(?!\d)", 1)
    return re.compile(expression)


def vector_patterns(lora: Lora, length: int) -> tuple[str, ...]:
    """The pattern for each place in a block vector of this length, by the LoRA's family."""
    known = [families()[name].fields.get("block_vectors", ()) for name in lora.spelling.families]
    layouts = {len(patterns): patterns for rules in known for patterns in map(expand, rules)}
    if length not in layouts:
        lengths = " or ".join(map(str, sorted(layouts)))
        cause = f"a block vector for this model has {lengths} numbers, not {length}"
        unknown = "no block vector is known for this model: write pattern=weight, such as attn=0.5"
        raise LoraError(cause if layouts else unknown, file=lora.name)
    return layouts[length]
