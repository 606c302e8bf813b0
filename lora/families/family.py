"""A model's layer names in its two spellings, and how a file is matched to a model."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

Shape = tuple[int, int]
# A layer's path, with the shape of its weight where that is known.
Shapes = Mapping[str, Shape | None]

SWAPPED = ":swapped"
_WINDOWED = ("in_layers.2", "out_layers.3", ".op", ".conv", "input_blocks.0.0", "out.2")
_NUMBER = re.compile(r"\d+")


def flat(path: str) -> str:
    return path.replace(".", "_")


def pattern(path: str) -> str:
    """What the layers at one place in different blocks have in common."""
    return _NUMBER.sub("#", flat(path))


@dataclass(frozen=True, eq=False)
class Family:
    """`table` gives each native path the diffusers one, or "" where diffusers has no such weight.

    Where diffusers keeps apart what the native model fuses, `qkv:k` names those rows of `qkv`.
    """

    name: str
    table: Callable[[], dict[str, str]]
    # What ComfyUI takes before a diffusers path, and the paths that it has no map for.
    prefixes: tuple[str, ...] = ()
    unmapped: tuple[str, ...] = ()
    aliases: Callable[[], dict[str, str]] = dict  # other trainers' paths, to native ones
    # These tell apart models that share names: out / in of a layer, and the `in` that it may have.
    ratios: Mapping[str, float] = field(default_factory=dict)
    widths: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    encoders: tuple[str, ...] = ()  # which of clip_l and clip_g it has
    unet: bool = False

    @cached_property
    def paths(self) -> dict[str, str]:
        return self.table()

    @cached_property
    def _natives(self) -> dict[str, str]:
        natives = {flat(other): path for path, other in self.paths.items() if other}
        natives.update((flat(other), path) for other, path in self.aliases().items())
        natives.update((flat(path), path) for path in self.paths)
        return natives

    @cached_property
    def _patterns(self) -> frozenset[str]:
        return frozenset(map(pattern, self._natives))

    def native(self, path: str, shape: Shape | None) -> str | None:
        """The native path of a layer spelled in any way, or None if the model has no such layer."""
        native = self._natives.get(flat(path))
        if native and native.endswith(SWAPPED):
            # Of a row of like modulations, only the last one, of two halves, is swapped.
            whole = native.removesuffix(SWAPPED)
            if self.paths[whole] and not (shape and shape[0] == 2 * shape[1]):
                return whole
        return native

    def window(self, name: str) -> tuple[int, ...]:
        """Of a layer that is a convolution in every version of the model."""
        if self.unet and name.endswith(_WINDOWED):
            return (3, 3)
        return (1, 1) if self.unet and name.endswith("skip_connection") else ()

    def known(self, flats: Iterable[str]) -> set[str]:
        return self._natives.keys() & flats

    def admits(self, known: set[str], others: set[str]) -> bool:
        """Whether layers that are not in the table can be additions to this model."""
        strange = set(map(pattern, others))
        if not strange:
            return True
        # A familiar layer at a place that this model lacks means a model of another build.
        if strange & self._patterns:
            return False
        familiar = len(set(map(pattern, known)))
        return familiar >= 3 * len(strange) or len(strange) <= min(2, familiar)

    def rules_out(self, paths: Iterable[str]) -> bool:
        """Whether these have both more blocks than this model, and layers that it lacks."""
        others = {pattern(path) for path in paths if flat(path) not in self._natives}
        return not self.unet and bool(others & self._patterns) and bool(others - self._patterns)

    def has_paths(self, shapes: Shapes) -> bool:
        """Whether the paths are this model's native ones."""
        return all(flat(self.native(*item) or item[0]) == flat(item[0]) for item in shapes.items())

    def has_shapes(self, shapes: Shapes) -> bool:
        """Whether the layers that tell this model from its kin are all as it has them."""
        for path, shape in shapes.items():
            native = self.native(path, shape)
            if native and shape:
                for end, ratio in self.ratios.items():
                    if native.endswith(end) and abs(shape[0] - ratio * shape[1]) > 0.5:
                        return False
        return True

    def has_widths(self, shapes: Shapes) -> bool:
        for path, shape in shapes.items():
            native = self.native(path, shape)
            if native and shape:
                for end, widths in self.widths.items():
                    if native.endswith(end):
                        return shape[1] in widths
        return False


def candidates(
    families: Iterable[Family], shapes: Shapes, native_prefix: str | None = None
) -> list[Family]:
    """The models that a file with these layers can be for; none if it is for an unknown one.

    `native_prefix` is given if all its keys have one that says that the paths are native.
    """
    flats = set(map(flat, shapes))
    known = {family: family.known(flats) for family in families}
    most = max(map(len, known.values()))
    found = [
        family
        for family, paths in known.items()
        if most and len(paths) == most and family.admits(paths, flats - paths)
    ]
    if len(found) > 1 and native_prefix:
        found = [x for x in found if native_prefix in x.prefixes or x.has_paths(shapes)]
    for test in (Family.has_shapes, Family.has_widths):
        if len(found) > 1:
            found = [family for family in found if test(family, shapes)] or found
    return found


def settled(found: list[Family], shapes: Shapes) -> Family | None:
    """The first candidate, if all of them read every name alike."""
    for other in found[1:]:
        if any(other.native(*item) != found[0].native(*item) for item in shapes.items()):
            return None
    return found[0] if found else None
