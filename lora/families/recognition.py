"""Which family a file is for, from the names and shapes of its layers alone."""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

from .family import Family, Shape, Shapes, families, first_word, flat, listed_by_any, pattern
from .rules import expand

# Toy models have any width. From here up, a width that no family has means a new model.
_REAL_WIDTH = 1024
_WHOLE_FILE = 8  # layers; with fewer, a file's last block says nothing about its model's depth
_FIRST_NUMBER = re.compile(r"(?<=_)\d+(?=_)")


def candidates(shapes: Shapes, native_prefix: str | None = None) -> list[Family]:
    """The families that a file with these layers can be for; none if its model is not known.

    `native_prefix` is the prefix of its keys, if that says that the paths are native ones.
    """
    flats = set(map(flat, shapes))
    known = _best_known(flats)
    found = [family for family, paths in known.items() if _admits(family, paths, flats - paths)]
    if len(found) > 1 and native_prefix:
        found = [x for x in found if native_prefix in x.prefixes or _all_native(x, shapes)]
    if len(found) < 2:
        return [family for family in found if not _is_rare(family, shapes)]
    # A rare family stays a candidate, but gives no reason to drop a common one.
    rare = [family for family in found if _is_rare(family, shapes)]
    common = _those([x for x in found if x not in rare], lambda x: _has_ratios(x, shapes))
    widths = _block_widths(shapes)
    if wide := [family for family in common if _has_width(family, shapes, widths)]:
        common, rare = wide, [x for x in rare if _may_have_width(x, shapes, widths)]
    elif min(widths, default=0) >= _REAL_WIDTH and all("widths" in x.fields for x in common):
        sides = {side for shape in shapes.values() for side in shape or ()}
        common = [family for family in common if sides.intersection(family.fields["widths"])]
    return [family for family in found if family in common or family in rare] if common else []


def likeliest(found: list[Family], shapes: Shapes) -> list[Family]:
    """Those candidates that the file gives a reason to prefer."""
    common = [family for family in found if not _is_rare(family, shapes)]
    common = _those(common, lambda x: _is_marked(x, shapes) and "extends" in x.fields)
    flats = set(map(flat, shapes)) if len(common) > 1 else set()
    own = {family: len(family.own_natives.keys() & flats) for family in common}
    return [family for family in common if own[family] == max(own.values())]


def settled(found: list[Family], shapes: Shapes) -> bool:
    """Whether there are candidates, and all of them read every name alike."""
    return bool(found) and all(
        other.native(*item) == found[0].native(*item)
        for other in found[1:]
        for item in shapes.items()
    )


def less_deeper(found: list[Family], family: Family, shapes: Shapes) -> list[Family]:
    """Without the families that go on where both the file and `family` have their last block."""
    if len(found) < 2 or len(shapes) < _WHOLE_FILE or "uneven_stacks" in family.fields:
        return found
    following = {_FIRST_NUMBER.sub(lambda x: str(int(x[0]) + 1), flat(p), count=1) for p in shapes}
    beyond = following - family.natives.keys()
    return [other for other in found if beyond.isdisjoint(other.natives)]


def _best_known(flats: set[str]) -> dict[Family, set[str]]:
    """The families that list the most of these paths, each with the paths that it lists."""
    by_pattern = Counter(map(pattern, flats))
    words = set(map(first_word, by_pattern))
    bounds = {
        x: sum(by_pattern[found] for found in x.patterns & by_pattern.keys())
        for x in families().values()
        if x.may_have(words)
    }
    # Listing all of a family's blocks takes time, so only those that can still win are listed.
    known, most = {}, 1
    for family in sorted(bounds, key=bounds.__getitem__, reverse=True):
        if bounds[family] >= most:
            known[family] = family.natives.keys() & flats
            most = max(most, len(known[family]))
    return {family: known[family] for family in bounds if len(known.get(family, ())) == most}


def _those(found: list[Family], test: Callable[[Family], bool]) -> list[Family]:
    return [family for family in found if test(family)] or found


def _admits(family: Family, known: set[str], others: set[str]) -> bool:
    """Whether the `others`, which the family does not list, can be additions to its model."""
    strange = set(map(pattern, others))
    if not strange:
        return True
    # A familiar layer in a block that the family lacks means a model of another build.
    if strange & family.patterns:
        return False
    familiar = len(set(map(pattern, known)))
    return familiar >= 3 * len(strange) or len(strange) <= min(2, familiar)


def _all_native(family: Family, shapes: Shapes) -> bool:
    """Whether no path is one that only diffusers' model has."""
    natives = ((flat(path), family.native(path, shape)) for path, shape in shapes.items())
    return all(not x or flat(x) == path or path not in family.own_natives for path, x in natives)


def _is_rare(family: Family, shapes: Shapes) -> bool:
    """Whether the family needs a mark or its width to be believed, and the file shows neither."""
    if "marks" not in family.fields or _is_marked(family, shapes):
        return False
    return "widths" not in family.fields or not _has_width(family, shapes, _block_widths(shapes))


def _is_marked(family: Family, shapes: Shapes) -> bool:
    marks = expand(family.fields.get("marks", ()))
    natives = (family.native(*item) or "" for item in shapes.items()) if marks else ()
    return any(mark in native for native in natives for mark in marks)


def _has_ratios(family: Family, shapes: Shapes) -> bool:
    return all(
        any(
            abs(out - inputs * a / b) <= 0.5 for a, b in zip(ratios[::2], ratios[1::2], strict=True)
        )
        for (out, inputs), ratios in _stated(family, "ratios", shapes)
    )


def _has_width(family: Family, shapes: Shapes, seen: list[int]) -> bool:
    """Whether a third of the layers that show a model's width show one of this family's."""
    if widths := family.fields.get("context_widths"):
        ends = tuple(map(flat, listed_by_any("context_layers")))
        seen = [x[1] for path, x in shapes.items() if x and flat(path).endswith(ends)]
    else:
        widths = family.fields.get("widths", ())
    return bool(seen) and 3 * sum(width in widths for width in seen) >= len(seen)


def _may_have_width(family: Family, shapes: Shapes, seen: list[int]) -> bool:
    stated = family.fields.keys() & {"widths", "context_widths"}
    return not stated or _has_width(family, shapes, seen)


def _block_widths(shapes: Shapes) -> list[int]:
    """The shorter side of each layer in a block, which for most of them is the model's width."""
    return [min(x) for path, x in shapes.items() if x and _FIRST_NUMBER.search(flat(path))]


def _stated(family: Family, field: str, shapes: Shapes) -> Iterator[tuple[Shape, Any]]:
    """The shapes of the layers for which this field of the family has a value, with that value."""
    for path, shape in shapes.items() if field in family.fields else ():
        if shape and (value := family.lookup(field, family.native(path, shape) or "")):
            yield shape, value
