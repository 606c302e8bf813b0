"""A family of models: the paths of its layers, as its file in data/ lists them."""

import re
from collections.abc import Collection, Mapping
from functools import cache, cached_property
from typing import Any

from ..core.spelling import Control
from .rules import DATA, expand, pairs, read_data

Shape = tuple[int, int]  # (out, in)
Shapes = Mapping[str, Shape | None]  # by path; None where the shape is not known

# The piece that is a whole weight with its two halves exchanged, as diffusers keeps some.
SWAPPED = "swapped"
_NUMBER = re.compile(r"\d+")


def flat(path: str) -> str:
    """The path as kohya's scripts write it, with underscores for dots."""
    return path.replace(".", "_")


def pattern(path: str) -> str:
    """The path without its numbers: what the same layer of different blocks has in common."""
    return _NUMBER.sub("#", flat(path))


class Family:
    """The models that name their layers alike. docs/formats.md explains the fields of its file.

    A layer's native path is the one in ComfyUI's model. Where diffusers keeps apart what that
    model fuses, a piece has a path of its own: `qkv:k` is the k rows of `qkv`.
    """

    def __init__(self, fields: Mapping[str, Any]) -> None:
        self.fields = fields
        self.name: str = fields["name"]
        self.prefixes: list[str] = fields.get("prefixes", [])
        self.encoders: dict[str, list[str]] = fields.get("encoders", {})
        self.unmapped = expand(fields.get("unmapped", ()))
        self.processors: bool = fields.get("processors", False)
        # Each piece's runs of rows, as (start, stop) in multiples of the layer's input width.
        self.pieces = {tag: [(a, b)] for tag, (a, b) in fields.get("pieces", {}).items()}
        self.pieces[SWAPPED] = [(1, 2), (0, 1)]

    @cached_property
    def paths(self) -> dict[str, str]:
        """Each native path's diffusers path; "" where diffusers has no such weight."""
        paths = dict(pairs(self.fields["layers"], self.fields["parts"]))
        return {path.partition(":")[0]: "" for path in paths} | paths

    @cached_property
    def natives(self) -> dict[str, str]:
        """The native path for every flat path that a file may use."""
        aliases = pairs(self.fields.get("aliases", ()), self.fields["parts"])
        natives = {flat(other): path for path, other in (*self.paths.items(), *aliases) if other}
        return natives | {flat(path): path for path in self.paths}

    @cached_property
    def patterns(self) -> frozenset[str]:
        """The patterns of `natives`, found without listing every block."""
        rules = [*self.fields["layers"], *self.fields.get("aliases", ())]
        paths = {x for pair in pairs(rules, self.fields["parts"], sample=True) for x in pair if x}
        return frozenset(pattern(x) for path in paths for x in (path, path.partition(":")[0]))

    def native(self, path: str, shape: Shape | None) -> str | None:
        """The native path of a layer spelled in any way, or None if the model has no such layer."""
        native = self.natives.get(flat(path))
        whole, _, tag = (native or "").partition(":")
        # Where both forms have one diffusers path, only a layer of two halves is the swapped one.
        if tag == SWAPPED and self.paths[whole] and not (shape and shape[0] == 2 * shape[1]):
            return whole
        return native

    def lookup(self, field: str, name: str) -> Any:
        """The value for this layer in a field that is keyed by the ends of paths, or None."""
        return next((value for ends, value in _by_ends(self, field) if name.endswith(ends)), None)


@cache
def _by_ends(family: Family, field: str) -> list[tuple[tuple[str, ...], Any]]:
    return [(expand([ends]), value) for ends, value in family.fields.get(field, {}).items()]


@cache
def families() -> dict[str, Family]:
    """Every family by its name. Each comes after the one that it extends, and so yields to it."""
    files = map(read_data, sorted(DATA.glob("*.json")))
    return {x["name"]: Family(x) for x in sorted(files, key=lambda x: x["generation"])}


@cache
def listed_by_any(field: str) -> tuple[str, ...]:
    """All that any family lists in this field, for rules that hold for unknown models too."""
    lists = (family.fields.get(field, ()) for family in families().values())
    return expand(sorted({text for texts in lists for text in texts}))


def control_of(keys: Collection[str]) -> Control | None:
    """The kind of control LoRA that has these keys, or None for any other file."""
    kinds = (Control(**x.fields["control"]) for x in families().values() if "control" in x.fields)
    return next((kind for kind in kinds if all(mark in keys for mark in kind.marks)), None)
