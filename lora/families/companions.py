"""Layers that a loader fuses with each other, so that a file must have all of them or none."""

from collections.abc import Collection, Iterator

from .family import Family

_ATTENTION = ("q", "k", "v")


def missing_companions(names: Collection[str], family: Family) -> dict[str, str]:
    """The layers that these need and lack, each with one that needs it."""
    return {
        other: name
        for name in names
        for other in _needed(name, family)
        if other not in names and other.partition(":")[0] not in names
    }


def companions(names: Collection[str], family: Family | None) -> list[tuple[str, str]]:
    """Each pair of these layers in which the first needs the second."""
    pairs = []
    for name in names if family and family.fields.get("nunchaku") else ():
        for other in _needed(name, family) if family else ():
            pairs += [(name, x) for x in {other, other.partition(":")[0]} if x in names]
    return pairs


def _needed(name: str, family: Family) -> Iterator[str]:
    whole, _, tag = name.partition(":")
    if tag in _ATTENTION:
        yield from (f"{whole}:{other}" for other in _ATTENTION if other != tag)
    for ending, other in family.fields["nunchaku"]["needs"].items():
        if name.endswith(ending):
            yield name.removesuffix(ending) + other
