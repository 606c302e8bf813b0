"""Layers that a loader fuses with each other, so that a file must have all of them or none."""

from collections.abc import Collection, Iterator

from .family import Family

_ATTENTION = ("q", "k", "v")


def missing_companions(names: Collection[str], family: Family) -> dict[str, str]:
    """The layers that these need and lack, each with one that needs it."""
    return {
        other: name
        for name, other in _needs(names, family)
        if other not in names and other.partition(":")[0] not in names
    }


def companions(names: Collection[str], family: Family | None) -> list[tuple[str, str]]:
    """Each pair of these layers in which the first needs the second."""
    return [
        (name, present)
        for name, other in _needs(names, family)
        for present in {other, other.partition(":")[0]}
        if present in names
    ]


def _needs(names: Collection[str], family: Family | None) -> Iterator[tuple[str, str]]:
    """Each of these layers with each that it needs, whether or not that is among them."""
    if family is None or not (rules := family.fields.get("nunchaku")):
        return
    for name in names:
        whole, _, tag = name.partition(":")
        if tag in _ATTENTION:
            yield from ((name, f"{whole}:{other}") for other in _ATTENTION if other != tag)
        for ending, other in rules["needs"].items():
            if name.endswith(ending):
                yield name, name.removesuffix(ending) + other
