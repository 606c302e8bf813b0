"""A family of models: the paths of its layers, as its file in data/ lists them."""

import re
from collections.abc import Collection, Mapping
from functools import cache, cached_property
from typing import Any

from ..core.spelling import COMFY, KOHYA, Control
from .rules import DATA, expand, pairs, read_data

Shape = tuple[int, int]  # (out, in)
Shapes = Mapping[str, Shape | None]  # by path; None where the shape is not known

# The piece that is a whole weight with its two halves exchanged, as diffusers keeps some.
SWAPPED = "swapped"
NATIVE = (COMFY.prefix, KOHYA.prefix)  # ComfyUI takes these before any model's native paths
KINDS = ("native", "diffusers", "original")  # of path; the last is that of a family's aliases
_NO_LETTER = re.compile(r"[^a-zA-Z]")
_NUMBER = re.compile(r"\d+")


def flat(path: str) -> str:
    """The path as kohya's scripts write it, with underscores for dots."""
    return path.replace(".", "_")


def pattern(path: str) -> str:
    """The path without its numbers: what the same layer of different blocks has in common."""
    return _NUMBER.sub("#", flat(path))


def first_word(path: str) -> str:
    """The letters with which a path starts."""
    return _NO_LETTER.split(path, maxsplit=1)[0]


def as_processor(path: str) -> str:
    """A diffusers path as old diffusers had it, with attention's layers inside a processor."""
    return path.replace(".to_", ".processor.to_").removesuffix(".0") if ".to_" in path else path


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
        self.processors: bool = fields.get("processors", False)
        # Each piece's runs of rows as (start, stop), counted in 1 / `unit` of the input width.
        self.unit: int = fields.get("piece_unit", 1)
        pieces = {SWAPPED: [1, 2, 0, 1]} | fields.get("pieces", {})
        self.pieces = {tag: list(zip(x[::2], x[1::2], strict=True)) for tag, x in pieces.items()}
        self._stems: dict[tuple[str, str], dict[str, str]] = {}
        self._taken: dict[str, set[str]] = {}

    @cached_property
    def parameters(self) -> frozenset[str]:
        """The paths of the tensors that are no module's weight or bias."""
        return frozenset(expand(self.fields.get("parameters", ())))

    @cached_property
    def paths(self) -> dict[str, str]:
        """Each native path's diffusers path; "" where we know of no such weight in diffusers."""
        paths = dict(pairs(self.fields["layers"], self.fields["parts"]))
        return {path.partition(":")[0]: "" for path in (*paths, *self.parameters)} | paths

    @cached_property
    def aliases(self) -> list[tuple[list[str], list[tuple[str, str]]]]:
        """Other sets of paths, as (native, other), each with the prefixes that ComfyUI takes."""
        return [
            (alias["prefixes"], [x for x in self._pairs(alias["layers"]) if x[0] in self.paths])
            for alias in self.fields.get("aliases", ())
        ]

    @cached_property
    def own_natives(self) -> dict[str, str]:
        """The native path for each flat path of the native model and of diffusers'."""
        natives = {flat(other): path for path, other in self.paths.items() if other}
        return natives | {flat(path): path for path in self.paths}

    @cached_property
    def natives(self) -> dict[str, str]:
        """The native path for every flat path that a file may use."""
        others = {flat(other): path for _, paths in self.aliases for path, other in paths}
        return others | self.own_natives

    @cached_property
    def patterns(self) -> frozenset[str]:
        """The patterns of `natives`, found without listing every block."""
        own = self._pairs([*self.fields["layers"], *self.fields.get("parameters", ())], sample=True)
        found = {pattern(x) for pair in own for x in (*pair, pair[0].partition(":")[0]) if x}
        for alias in self.fields.get("aliases", ()):
            aliased = self._pairs(alias["layers"], sample=True)
            found |= {pattern(other) for path, other in aliased if pattern(path) in found}
        return frozenset(found)

    def may_have(self, words: Collection[str]) -> bool:
        """False only if none of its paths has one of these as its `first_word`. This is quick."""
        return any(word in self._text for word in words)

    @cached_property
    def _text(self) -> str:
        return str([self.fields.get(x) for x in ("layers", "parameters", "aliases", "parts")])

    def stems(self, prefix: str, kind: str) -> dict[str, str]:
        """By native path, the stems that ComfyUI takes with this prefix and one of `KINDS`."""
        if (prefix, kind) not in self._stems:
            self._stems[prefix, kind] = dict(self._taken_pairs(prefix, kind))
        return self._stems[prefix, kind]

    def takes(self, prefix: str, stem: str) -> bool:
        """Whether ComfyUI takes this stem, which starts with this prefix."""
        if prefix not in self._taken:
            found = (pair for kind in KINDS for pair in self._taken_pairs(prefix, kind))
            self._taken[prefix] = {other for _, other in found}
        return stem in self._taken[prefix]

    def _taken_pairs(self, prefix: str, kind: str) -> list[tuple[str, str]]:
        found: list[tuple[str, str]] = []
        if kind == "original":
            found = [x for prefixes, paths in self.aliases if prefix in prefixes for x in paths]
        elif kind == "diffusers" and prefix in self.prefixes:
            unmapped = expand(self.fields.get("unmapped", ()))
            found = [x for x in self.paths.items() if x[1] and not x[1].startswith(unmapped)]
        elif kind == "native" and prefix in (*NATIVE, *self.fields.get("native_prefixes", ())):
            unnamed = frozenset() if prefix == COMFY.prefix else self.parameters
            found = [(path, path) for path in self.paths if ":" not in path and path not in unnamed]
        if prefix.endswith("_"):
            return [(path, prefix + flat(other)) for path, other in found]
        if self.processors and kind == "diffusers":
            found = [(path, as_processor(other)) for path, other in found]
        return [(path, prefix + other) for path, other in found]

    def _pairs(self, rules: list[str], *, sample: bool = False) -> list[tuple[str, str]]:
        return list(pairs(rules, self.fields["parts"], sample=sample))

    def native(self, path: str, shape: Shape | None) -> str | None:
        """The native path of a layer spelled in any way, or None if the model has no such layer."""
        native = self.natives.get(flat(path))
        if native is None and path.endswith(listed_by_any("stored_weights")):
            native = self.natives.get(flat(path.rpartition(".")[0]))  # a checkpoint's name for it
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
    files = map(read_data, sorted(DATA.glob("*.json"), key=lambda path: path.stem))
    return {x["name"]: Family(x) for x in sorted(files, key=lambda x: x["generation"])}


@cache
def listed_by_any(field: str) -> tuple[str, ...]:
    """All that any family lists in this field, for rules that hold for unknown models too."""
    lists = (family.fields.get(field, ()) for family in families().values())
    return expand(sorted({text for texts in lists for text in texts}))


def control_of(keys: Collection[str]) -> Control | None:
    """The kind of control LoRA that has these keys, or None for any other file."""
    kinds = (Control(**kind) for x in families().values() if (kind := x.fields.get("control")))
    return next((kind for kind in kinds if all(mark in keys for mark in kind.marks)), None)


@cache
def replaced_endings() -> tuple[str, ...]:
    """The endings of the keys under which diffusers takes a weight to replace the model's own."""
    rules = (family.fields.get("diffusers") or {} for family in families().values())
    return tuple({f".{end}.weight" for x in rules for end in expand(x.get("replaces", ()))})
