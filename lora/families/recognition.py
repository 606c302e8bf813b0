"""Which family a file is for, from the names and shapes of its layers alone."""

from collections.abc import Iterator

from .family import Family, Shape, Shapes, families, flat, pattern


def candidates(shapes: Shapes, native_prefix: str | None = None) -> list[Family]:
    """The families that a file with these layers can be for; none if its model is not known.

    `native_prefix` is the prefix of its keys, if that says that the paths are native ones.
    """
    flats = set(map(flat, shapes))
    patterns = set(map(pattern, flats))
    known = {x: x.natives.keys() & flats for x in families().values() if x.patterns & patterns}
    most = max(map(len, known.values()), default=0)
    found = [
        family
        for family, paths in known.items()
        if most and len(paths) == most and _admits(family, paths, flats - paths)
    ]
    if len(found) > 1 and native_prefix:
        found = [x for x in found if native_prefix in x.prefixes or _all_native(x, shapes)]
    for test in (_has_ratios, _has_widths):
        if len(found) > 1:
            found = [family for family in found if test(family, shapes)] or found
    return found


def settled(found: list[Family], shapes: Shapes) -> Family | None:
    """The first candidate, if all of them read every name alike."""
    for other in found[1:]:
        if any(other.native(*item) != found[0].native(*item) for item in shapes.items()):
            return None
    return found[0] if found else None


def _admits(family: Family, known: set[str], others: set[str]) -> bool:
    """Whether the `others`, which the family does not list, can be additions to its model."""
    strange = set(map(pattern, others))
    # A familiar layer in a block that the family lacks means a model of another build.
    if strange & family.patterns:
        return False
    familiar = len(set(map(pattern, known)))
    return familiar >= 3 * len(strange) or len(strange) <= min(2, familiar)


def _all_native(family: Family, shapes: Shapes) -> bool:
    return all(flat(family.native(*item) or item[0]) == flat(item[0]) for item in shapes.items())


def _has_ratios(family: Family, shapes: Shapes) -> bool:
    return all(
        abs(out - inputs * ratio[0] / ratio[1]) <= 0.5
        for (out, inputs), ratio in _stated(family, "ratios", shapes)
    )


def _has_widths(family: Family, shapes: Shapes) -> bool:
    return next((shape[1] in widths for shape, widths in _stated(family, "widths", shapes)), False)


def _stated(family: Family, field: str, shapes: Shapes) -> Iterator[tuple[Shape, list[int]]]:
    """The shapes of the layers for which this field of the family has a value, with that value."""
    for path, shape in shapes.items():
        if shape and (value := family.lookup(field, family.native(path, shape) or "")):
            yield shape, value
