"""A family is a group of models whose layers have the same names. Each has a file in data/.

A layer's name is its native path: the path of its weight in ComfyUI's model.
"""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from itertools import accumulate
from typing import Any, Literal, NamedTuple

from ..core.spelling import B_A, UP_DOWN, PathKind, Style
from ..core.value import Lora
from .rules import DATA, Parts, expand, pairs, read_data, with_expanded
from .shapes import Shape as Shape
from .shapes import Size, Weight

Shapes = Mapping[str, Shape | None]  # by path; None where the shape is not known
Spans = Sequence[tuple[int, int]]  # some rows of a weight, in order, as (start, stop)

# diffusers stores some weights with their two halves exchanged. That counts as a slice too.
_SWAPPED = "swapped"
# diffusers can fuse these layers of attention, and a trainer then saves the fused one.
_JOINED = {
    "to_qkv": ("to_q", "to_k", "to_v"),
    "to_kv": ("to_k", "to_v"),
    "to_added_qkv": ("add_q_proj", "add_k_proj", "add_v_proj"),
}
_NUMBER = re.compile(r"\d+")
_PAIRS = {"lora_B": B_A, "lora_up": UP_DOWN}


def flat(path: str) -> str:
    """The path as kohya's scripts write it, with underscores in place of dots."""
    return path.replace(".", "_")


def pattern(path: str) -> str:
    """The path without its numbers, which is the same for one layer in every block."""
    return _NUMBER.sub("#", flat(path))


class Slice(NamedTuple):
    """Rows of a fused weight that diffusers has as a separate layer: `qkv:k` is the k of `qkv`.

    With no `part`, it is the whole weight. A weight that is not fused has no `spans`.
    """

    weight: str
    part: str = ""
    spans: Spans = ()  # counted in 1 / `unit` of the input width, so they suit any model size
    unit: int = 1

    @classmethod
    def parse(cls, name: str) -> "Slice":
        """The weight and the part in a layer's name. `Family.slice` also knows the rows."""
        weight, _, part = name.partition(":")
        return cls(weight, part)

    @property
    def name(self) -> str:
        return f"{self.weight}:{self.part}" if self.part else self.weight

    @property
    def size(self) -> int:
        """The number of rows, in the unit of `spans`."""
        return sum(stop - start for start, stop in self.spans)

    def rows(self, width: int) -> Spans:
        """Its rows in a weight with this many inputs."""
        return [(a * width // self.unit, b * width // self.unit) for a, b in self.spans]

    def height(self, width: int) -> int:
        return self.size * width // self.unit


class Alias(NamedTuple):
    """Other paths that some trainer uses, and the prefixes under which ComfyUI loads them."""

    prefixes: list[str]
    layers: list[str]


class Control(NamedTuple):
    """A control LoRA widens the model's first layer, and replaces some of its weights."""

    marks: list[str]  # the keys by which ComfyUI recognises such a file
    replaces: str  # the ending of the keys whose tensors replace the model's own
    widens: str  # the layer that gets more inputs


class KeyFormat(NamedTuple):
    """One way to spell a file that a diffusers pipeline reads, and its limits."""

    prefix: str
    pairs: Sequence[str] = ("lora_B",)  # the endings that it reads: "lora_B" or "lora_up"
    paths: Sequence[PathKind] = ("native",)
    encoders: bool = False  # whether it also loads the layers of text encoders
    # With "commonest", all attention layers get the most common alpha of the file.
    alpha: Literal["refused", "applied", "required", "commonest", "unknown"] = "refused"
    alpha_only: tuple[str, ...] = ("",)  # the starts of the names that may have an alpha
    trigger: str = ""  # The file is only converted if some key contains this text.
    only: tuple[str, ...] = ("",)  # the starts of the names that it converts
    others: Literal["refused", "ignored", "unknown"] = "refused"  # what happens to other layers
    norms: Literal["refused", "ignored"] = "refused"  # what happens to changes of norms
    biases: bool = False  # whether it reads a `diff_b` beside a layer
    complete: tuple[str, ...] = ()  # the layers that every block must have
    wrong: tuple[str, ...] = ()  # the starts of the names that it converts wrongly

    @property
    def up_endings(self) -> list[str]:
        return [_PAIRS[name].up for name in self.pairs]

    @property
    def style(self) -> Style:
        """The style in which we write this format."""
        pair = _PAIRS[self.pairs[0]]
        return Style(self.prefix, self.paths[0], pair, self.alpha != "refused" and pair == UP_DOWN)


class Pipeline(NamedTuple):
    """How diffusers loads the LoRAs of a family."""

    own: KeyFormat  # diffusers' own format, which it does not need to convert
    reads: Sequence[KeyFormat]  # the formats that it converts
    replaces: Sequence[str] = ()  # the norms whose whole weight a file may hold
    untested: Sequence[str] = ()  # prefixes that it converts by rules that we have not tested
    mixes: bool = False  # whether it reads some files that mix ComfyUI's two prefixes


@dataclass(frozen=True, eq=False)
class Family:
    """The fields of one data file. "A family" in docs/contributing.md explains its rules."""

    name: str = ""
    extends: Sequence[str] = ()  # the files whose fields it inherits. They win where both fit.

    # The layers of the model.
    layers: Sequence[str] = ()
    parts: Parts = field(default_factory=dict)
    parameters: Sequence[str] = ()  # the paths of tensors that are no module's weight or bias
    # The rows of `qkv:k` and the like, counted in the layer's input width over `slice_unit`.
    slices: Mapping[str, Spans] = field(default_factory=dict)
    slice_unit: int = 1
    # Its text encoders with their prefixes. We write the first prefix.
    encoders: Mapping[str, list[str]] = field(default_factory=dict)
    # By the end of a path, the kernel of a convolution that LyCORIS stores flat.
    kernels: Mapping[str, list[int]] = field(default_factory=dict)
    stored_weights: tuple[str, ...] = ()  # what checkpoints call the tensor that is `weight` here
    # Whether some checkpoints have its fused weights in slices. Only slices load into both forms.
    fused_or_not: bool = False

    # How to tell it from other models with the same names.
    shapes: Sequence[Size] = ()  # for each released size
    marks: tuple[str, ...] = ()  # A file must have one of these in a path, or it is another model.
    context_layers: tuple[str, ...] = ()  # the layers whose input comes from the text encoder

    # Its blocks.
    uneven_stacks: tuple[str, ...] = ()  # the stacks whose blocks differ in width
    unnumbered_blocks: tuple[str, ...] = ()
    inner_stacks: tuple[str, ...] = ()  # stacks inside a block, which count as a part of it
    block_vectors: Sequence[list[str]] = ()  # for each shared list of weights, its patterns

    # Quantising the model.
    gguf: str = ""  # ComfyUI-GGUF's name for its architecture, if it has one
    # Parts of the paths that stay wide in ComfyUI's formats. Either ComfyUI knows the model by
    # their stored width, which packing would change, or Comfy-Org's converter keeps them wide.
    unquantised: tuple[str, ...] = ()

    # The keys that trainers write and that loaders read.
    comfyui: str = ""  # the version of ComfyUI that added the model, if that is after 0.30
    prefixes: Sequence[str] = ()  # what ComfyUI loads before a diffusers path
    native_prefixes: Sequence[str] = ()  # what it loads before a native path, besides its own two
    unmapped: tuple[str, ...] = ()  # the starts of the diffusers paths that it does not load
    aliases: Sequence[Alias] = ()
    # Prefixes that ComfyUI loads only in a file that has certain keys, each with those keys.
    renamed: Mapping[str, list[str]] = field(default_factory=dict)
    synonyms: Mapping[str, str] = field(default_factory=dict)  # endings that stand for a parameter
    # The ending of a fused weight that one trainer orders by head, with the rows of a head.
    interleaved: Mapping[str, int] = field(default_factory=dict)
    kohya_uses_diffusers_paths: bool = False
    processors: bool = False  # whether ComfyUI loads diffusers' attention only as `.processor.to_q`
    control: Control | None = None
    diffusers: Pipeline | None = None
    # By the end of a layer's name, the layers that Nunchaku fuses with it.
    nunchaku: Mapping[str, list[str]] = field(default_factory=dict)

    def __bool__(self) -> bool:
        """False for `UNKNOWN`."""
        return bool(self.name)

    @cached_property
    def paths(self) -> dict[str, str]:
        """By layer name, the path in diffusers' model; "" where we know of none."""
        paths = dict(pairs(self.layers, self.parts))
        return {Slice.parse(name).weight: "" for name in (*paths, *expand(self.parameters))} | paths

    def alias_paths(self, alias: Alias) -> dict[str, str]:
        """The names of the layers, by their paths under this alias."""
        return {path: name for name, path in pairs(alias.layers, self.parts) if name in self.paths}

    @cached_property
    def own_names(self) -> dict[str, str]:
        """The layer's name for each flat path in ComfyUI's model or in diffusers' model."""
        names = {flat(path): name for name, path in self.paths.items() if path}
        return names | {flat(name): name for name in self.paths}

    @cached_property
    def names(self) -> dict[str, str]:
        """The layer's name for every flat path that a file may use."""
        aliased = (item for alias in self.aliases for item in self.alias_paths(alias).items())
        return {flat(path): name for path, name in aliased} | self.own_names

    @cached_property
    def text(self) -> str:
        """All its rules as one text, for a quick search."""
        return str([self.layers, self.parts, self.parameters, self.aliases])

    @cached_property
    def patterns(self) -> frozenset[str]:
        """The patterns of the paths in `names`. One block of each stack is enough to list them."""
        own = pairs([*self.layers, *self.parameters], self.parts, sample=True)
        patterns = {pattern(x) for pair in own for x in (*pair, Slice.parse(pair[0]).weight) if x}
        for alias in self.aliases:
            aliased = pairs(alias.layers, self.parts, sample=True)
            patterns |= {pattern(path) for name, path in aliased if pattern(name) in patterns}
        return frozenset(patterns)

    def name_of(self, path: str, shape: Shape | None) -> str | None:
        """The name of the layer with this path of any kind, or None if there is no such layer."""
        name = self.names.get(flat(path))
        if name is None and path.endswith(any_family().stored_weights):
            name = self.names.get(flat(path.rpartition(".")[0]))
        # One diffusers path can mean a weight or its swapped form. Only the shape tells which.
        if name and (own := self._slices.get(name)) and own.part == _SWAPPED:
            has_two_halves = shape and shape[0] == 2 * shape[1]
            return own.weight if self.paths[own.weight] and not has_two_halves else name
        return name

    def slice(self, name: str) -> Slice:
        """The weight that this layer changes, and which rows of it."""
        return self._slices.get(name) or Slice(name)

    def slices_of(self, weight: str) -> list[Slice]:
        """Every slice of a fused weight. They may overlap."""
        names = (Slice(weight, part).name for part in {_SWAPPED: (), **self.slices})
        return [self._slices[name] for name in names if name in self._slices]

    def has_two_forms(self, name: str) -> bool:
        """Whether the layer's weight is fused in some checkpoints, and in slices in others."""
        return self.fused_or_not and len(self.slices_of(self.slice(name).weight)) > 1

    def split(self, name: str, shape: Shape) -> dict[str, Spans]:
        """The diffusers layers that make up a fused layer, with their rows. Empty for any other."""
        own = self.slice(name)
        if (own.part and self.paths[name]) or shape[0] != own.height(shape[1]):
            return {}
        inside = [x for x in self.slices_of(own.weight) if max(x.spans)[1] <= own.size]
        inside = [x for x in inside if self.paths[x.name]]
        covered = sum(x.size for x in inside) == own.size
        return {x.name: x.rows(shape[1]) for x in inside} if covered else {}

    def weights(self, name: str, size: Size) -> list[Weight]:
        """What a layer's weight can be in a model of this size. A slice has only its own rows."""
        own = self.slice(name)
        whole = size.weights(own.weight)
        if own.part in ("", _SWAPPED):
            return whole
        return [x._replace(shape=(own.height(x.shape[1]), x.shape[1])) for x in whole]

    def joined(self, path: str) -> list[str]:
        """The layers that a trainer has joined into one with this path. Empty for any other."""
        for ending, parts in _JOINED.items():
            if path.endswith(ending) and flat(path) not in self.names:
                names = [self.names.get(flat(path.removesuffix(ending) + x), "") for x in parts]
                return names if all(names) else []
        return []

    def rows_of_joined(self, path: str, shape: Shape) -> dict[str, Spans]:
        """The `joined` layers with their rows, if they have the proportions of a released model."""
        names, (height, width) = self.joined(path), shape
        for size in self.shapes if names else ():
            parts = [x.shape for name in names for x in self.weights(name, size)[:1]]
            heights = [out * width // inputs for out, inputs in parts]
            if len(parts) == len(names) and sum(heights) == height:
                stops = accumulate(heights)
                return {x: [(b - n, b)] for x, n, b in zip(names, heights, stops, strict=True)}
        return {}

    def needed_by_nunchaku(self, layers: Collection[str]) -> dict[str, str]:
        """Nunchaku fuses some layers, so a file that has one of them needs the others too.

        Returns each needed layer, present or not, with one of these layers that needs it.
        """
        needs = {}
        for ending, others in self.nunchaku.items():
            for name in (name for name in layers if name.endswith(ending)):
                for other in (self.slice(name.removesuffix(ending) + x) for x in others):
                    needs[other.weight if other.weight in layers else other.name] = name
        return needs

    @cached_property
    def _slices(self) -> dict[str, Slice]:
        spans, slices = {_SWAPPED: [(1, 2), (0, 1)], **self.slices}, dict[str, Slice]()
        for weight, part, *_ in map(Slice.parse, self.paths):
            if part:
                new = Slice(weight, part, spans[part], self.slice_unit)
                size = max(max(new.spans)[1], slices.get(weight, Slice(weight)).size)
                slices[new.name], slices[weight] = new, Slice(weight, "", [(0, size)], new.unit)
        return slices


# It has no layers and no rules, so a model that we do not know needs no code of its own.
UNKNOWN = Family()
_WITH_BRACES = ["stored_weights", "marks", "context_layers", "unmapped", "uneven_stacks"]
_WITH_BRACES += ["unnumbered_blocks", "inner_stacks", "unquantised"]


@cache
def families() -> dict[str, Family]:
    """Every family by name. A family comes after the one that it extends, which wins a tie."""
    every = [_family(read_data(path)) for path in sorted(DATA.glob("*.json"), key=lambda x: x.stem)]
    return {family.name: family for family in sorted(every, key=lambda x: len(x.extends))}


def family_of(lora: Lora) -> Family:
    """The family that the LoRA's layers are named for, or `UNKNOWN`."""
    return families().get(lora.base.family or "", UNKNOWN)


@cache
def any_family() -> Family:
    """The lists of all families together, for the rules that also apply to unknown models."""
    lists: dict[str, Any] = {
        name: tuple(sorted({x for family in families().values() for x in getattr(family, name)}))
        for name in _WITH_BRACES
    }
    return Family(**lists)


def control_of(keys: Collection[str]) -> Control | None:
    """The kind of control LoRA that has these keys, or None for any other file."""
    kinds = (family.control for family in families().values() if family.control)
    return next((kind for kind in kinds if all(mark in keys for mark in kind.marks)), None)


def by_ending(table: Mapping[str, list[int]], name: str) -> list[int]:
    """A layer's entry in a table whose keys are ends of names; empty if it has none."""
    return next((value for ending, value in table.items() if name.endswith(ending)), [])


def _family(data: dict[str, Any]) -> Family:
    fields = with_expanded(data, _WITH_BRACES)
    kernels = data.get("kernels", {}).items()
    fields["kernels"] = {end: kernel for ends, kernel in kernels for end in expand([ends])}
    fields["shapes"] = [Size(table) for table in data.get("shapes", ())]
    fields["aliases"] = [Alias(**alias) for alias in data.get("aliases", ())]
    if control := data.get("control"):
        fields["control"] = Control(**control)
    if pipeline := data.get("diffusers"):
        lists = "only", "alpha_only", "complete", "wrong"
        reads = [KeyFormat(**with_expanded(x, lists)) for x in pipeline.get("reads", ())]
        own = KeyFormat(paths=["diffusers"], **pipeline["own"])
        others = with_expanded(pipeline, ["replaces"])
        others.update(own=own, reads=reads)
        fields["diffusers"] = Pipeline(**others)
    return Family(**fields)
