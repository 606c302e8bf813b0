"""Which family a file is for, judged by the paths and shapes of its layers."""

import re
from collections import Counter
from collections.abc import Callable

from .family import Family, Shapes, any_family, by_ending, families, flat, pattern

# Test models can have any width. From this width up, one that no family has means a new model.
_REAL_WIDTH = 1024
# With fewer layers than this, a file's last block says nothing about the depth of its model.
_WHOLE_FILE = 8
_BLOCK_NUMBER = re.compile(r"(?<=_)\d+(?=_)")


def candidates(shapes: Shapes, native_prefix: str | None = None) -> list[Family]:
    """The families that a file with these layers can be for. It is empty for an unknown model.

    `native_prefix` is the prefix of the file's keys, if that prefix stands for native paths.
    """
    found = _by_paths(set(map(flat, shapes)))
    if len(found) > 1 and native_prefix:
        found = [x for x in found if native_prefix in x.prefixes or _all_native(x, shapes)]
    # An unproven family stays a candidate beside others, but it is no reason to drop them.
    unproven = [family for family in found if _is_unproven(family, shapes)]
    likely = [family for family in found if family not in unproven]
    if len(found) < 2:
        return likely
    likely = _prefer(likely, lambda x: _has_ratios(x, shapes))
    if wide := [family for family in likely if _has_width(family, shapes)]:
        stated = [x for x in unproven if x.widths or x.context_widths]
        likely, unproven = wide, [x for x in unproven if x not in stated or _has_width(x, shapes)]
    elif min(_block_widths(shapes), default=0) >= _REAL_WIDTH and all(x.widths for x in likely):
        sides = {side for shape in shapes.values() for side in shape or ()}
        likely = [family for family in likely if sides.intersection(family.widths)]
    return [family for family in found if family in likely + unproven] if likely else []


def likeliest(found: list[Family], shapes: Shapes) -> list[Family]:
    """The candidates that have a mark in the file, and that need the fewest aliases to read it."""
    likely = [family for family in found if not _is_unproven(family, shapes)]
    likely = _prefer(likely, lambda x: bool(x.extends) and _is_marked(x, shapes))
    flats = set(map(flat, shapes))
    own = {family: len(family.own_names.keys() & flats) for family in likely}
    return [family for family in likely if own[family] == max(own.values())]


def name_alike(found: list[Family], shapes: Shapes) -> bool:
    """Whether there are candidates, and all of them give each layer the same name."""
    return bool(found) and all(
        other.name_of(*item) == found[0].name_of(*item)
        for other in found[1:]
        for item in shapes.items()
    )


def without_deeper(found: list[Family], family: Family, shapes: Shapes) -> list[Family]:
    """If the file ends at the last block of `family`, drop the families that have more blocks."""
    if len(found) < 2 or len(shapes) < _WHOLE_FILE or family.uneven_stacks:
        return found
    following = {_BLOCK_NUMBER.sub(lambda x: str(int(x[0]) + 1), flat(p), count=1) for p in shapes}
    beyond = following - family.names.keys()
    return [other for other in found if beyond.isdisjoint(other.names)]


def _by_paths(paths: set[str]) -> list[Family]:
    """The families that know the most of these flat paths, if the rest can be extra layers."""
    counts = Counter(map(pattern, paths))
    # Most families are ruled out quickly, because no path starts with a word from their rules.
    words = {re.split("[^a-zA-Z]", path)[0] for path in counts}
    possible = [x for x in families().values() if any(word in x.text for word in words)]
    bounds = {x: sum(map(counts.__getitem__, x.patterns & counts.keys())) for x in possible}
    # Listing every block of a family takes time, so we only list the families that can still win.
    known, most = {}, 1
    for family in sorted(bounds, key=bounds.__getitem__, reverse=True):
        if bounds[family] >= most:
            known[family] = family.names.keys() & paths
            most = max(most, len(known[family]))
    best = [family for family in bounds if len(known.get(family, ())) == most]
    return [family for family in best if _can_be_extra(family, known[family], paths)]


def _can_be_extra(family: Family, known: set[str], paths: set[str]) -> bool:
    """Whether the paths that the family does not know can be additions to its model."""
    if not (strange := set(map(pattern, paths - known))):
        return True
    # A familiar layer in a block that the family does not have means another model.
    if strange & family.patterns:
        return False
    familiar = len(set(map(pattern, known)))
    return familiar >= 3 * len(strange) or len(strange) <= min(2, familiar)


def _prefer(found: list[Family], test: Callable[[Family], bool]) -> list[Family]:
    return [family for family in found if test(family)] or found


def _all_native(family: Family, shapes: Shapes) -> bool:
    """Whether the file has no path that exists only in diffusers' model."""
    names = ((flat(path), family.name_of(path, shape)) for path, shape in shapes.items())
    return all(not x or flat(x) == path or path not in family.own_names for path, x in names)


def _is_unproven(family: Family, shapes: Shapes) -> bool:
    """A family with `marks` has very common names. So a file must show a mark, or its width."""
    if not family.marks or _is_marked(family, shapes):
        return False
    return not (family.widths and _has_width(family, shapes))


def _is_marked(family: Family, shapes: Shapes) -> bool:
    names = (family.name_of(*item) or "" for item in shapes.items())
    return bool(family.marks) and any(mark in name for name in names for mark in family.marks)


def _has_ratios(family: Family, shapes: Shapes) -> bool:
    """Whether each layer has one of the ratios of outputs to inputs that the family states."""
    for path, shape in shapes.items() if family.ratios else ():
        if shape and (numbers := by_ending(family.ratios, family.name_of(path, shape) or "")):
            ratios = zip(numbers[::2], numbers[1::2], strict=True)
            if all(abs(shape[0] - shape[1] * out / inputs) > 0.5 for out, inputs in ratios):
                return False
    return True


def _has_width(family: Family, shapes: Shapes) -> bool:
    """Whether at least a third of the layers that show a width show one of this family's."""
    if family.context_widths:
        ends = tuple(map(flat, any_family().context_layers))
        seen = [x[1] for path, x in shapes.items() if x and flat(path).endswith(ends)]
    else:
        seen = _block_widths(shapes)
    widths = family.context_widths or family.widths
    return bool(seen) and 3 * sum(width in widths for width in seen) >= len(seen)


def _block_widths(shapes: Shapes) -> list[int]:
    """The shorter side of each layer in a block. For most layers, that is the model's width."""
    return [min(x) for path, x in shapes.items() if x and _BLOCK_NUMBER.search(flat(path))]
