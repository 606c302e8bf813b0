"""The data files, and the rules in which they list paths. docs/contributing.md has the format."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from itertools import product
from pathlib import Path
from typing import Any

DATA = Path(__file__).with_name("data")
Parts = Mapping[str, list[str]]  # rules that other rules include as "@name"

_BRACES = re.compile(r"\{(.*?)\}")
_RANGE = re.compile(r"(\d+)-(\d+)")


def read_data(path: Path) -> dict[str, Any]:
    """A data file's fields, with those that it inherits. `extends` lists all its ancestors."""
    fields = json.loads(path.read_bytes())
    if "extends" not in fields:
        return fields
    parent = read_data(path.with_stem(fields["extends"]))
    parts = parent.get("parts", {}) | fields.get("parts", {})
    ancestors = (fields["extends"], *parent.get("extends", ()))
    return parent | fields | {"parts": parts, "extends": ancestors}


def expand(texts: Iterable[str]) -> tuple[str, ...]:
    """Each text once for every choice in its braces: "a.{0-1}" is "a.0" and "a.1"."""
    return tuple(left for left, _ in pairs(texts, {}))


def with_expanded(fields: Mapping[str, Any], names: Iterable[str]) -> dict[str, Any]:
    """A copy of the fields in which those with these names are expanded."""
    return {**fields, **{name: expand(fields[name]) for name in names if name in fields}}


def pairs(rules: Iterable[str], parts: Parts, *, sample: bool = False) -> Iterator[tuple[str, str]]:
    """The two sides of each rule "left = right @part", once for every choice in its braces.

    With `sample`, a range gives only its first number, so each stack of blocks gives one block.
    """
    for rule in rules:
        sides, _, part = rule.partition("@")
        inner = list(pairs(parts[part], parts, sample=sample)) if part else []
        for left, right in _choices(sides, sample) if sides else ():
            if not part:
                yield left, right
            for inner_left, inner_right in inner:
                yield f"{left}.{inner_left}", right and inner_right and f"{right}.{inner_right}"
        if not sides:
            yield from inner


def _choices(sides: str, sample: bool) -> Iterator[tuple[str, str]]:
    """The n-th braces on the right use the same position as the n-th braces on the left."""
    left, equals, right = (side.strip() for side in sides.partition("="))
    right = right if equals else left
    lefts = [_options(text, sample) for text in _BRACES.findall(left)]
    rights = [_options(text, False) if text else [] for text in _BRACES.findall(right)]
    left, right = _BRACES.sub("{}", left), _BRACES.sub("{}", right)
    for chosen in product(*(range(len(options)) for options in lefts)):
        ours = [options[index] for options, index in zip(lefts, chosen, strict=True)]
        # Empty braces repeat the left side's choice. Extra braces follow the last on the left.
        steps = [*chosen, *chosen[-1:] * len(rights)]
        theirs = [options[steps[n]] if options else ours[n] for n, options in enumerate(rights)]
        yield left.format(*ours), right.format(*theirs)


def _options(text: str, sample: bool) -> list[str]:
    if not (match := _RANGE.fullmatch(text)):
        return text.split(",")
    return [match[1]] if sample else list(map(str, range(int(match[1]), int(match[2]) + 1)))
