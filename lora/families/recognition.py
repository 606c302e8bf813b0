"""Which family a file is for, judged by the paths and shapes of its layers."""

import re
from collections import Counter

from ..core.spelling import COMFY, KOHYA
from .family import Family, Shapes, families, flat, pattern
from .shapes import BLOCK, Size

# A model whose layers are all narrower than this is a toy for tests, and can have any width.
_TOY_WIDTH = 512
# With fewer layers than this, a file's last block says nothing about the depth of its model.
_WHOLE_FILE = 8
_BLOCK_NUMBER = re.compile(r"(?<=_)\d+(?=_)")


def candidates(shapes: Shapes, prefixes: set[str], is_model: bool) -> dict[Family, bool]:
    """The families that these layers can be for, each with whether the file gives evidence for it.

    Args:
        shapes: The shape of each layer, by its path.
        prefixes: What the file's keys have before those paths.
        is_model: Whether these are all the weights of a model, whose names then say enough.
    """
    named = _by_paths(shapes)
    native_prefix = min(prefixes, default="") if prefixes <= {COMFY.prefix, KOHYA.prefix} else ""
    if len(named) > 1 and native_prefix:
        named = [x for x in named if native_prefix in x.prefixes or _is_native(x, shapes)]
    misfits = {x: count for x in named if (count := _misfits(x, shapes)) is not None}
    if misfits:
        fitting = [x for x in misfits if misfits[x] == min(misfits.values())]
    else:
        fitting = [x for x in named if _has_proportions(x, shapes)]
        if all(min(shape) < _TOY_WIDTH for shape in shapes.values() if shape):
            fitting = fitting or named
        else:
            fitting = [
                x for x in fitting if is_model and all(flat(path) in x.names for path in shapes)
            ]

    def is_proven(family: Family) -> bool:
        if not family.marks or _is_marked(family, shapes):
            return True
        # Other networks have its names and shapes too, but their adapters have no prefix or PEFT's.
        common = {x for x in prefixes if not x or x.startswith("base_model")}
        is_apart = not family.extends or bool(native_prefix and _is_native(family, shapes))
        return bool(misfits) and common.issubset(family.native_prefixes) and is_apart

    result = {family: is_proven(family) for family in fitting}
    return result if any(result.values()) else {}


def likeliest(possible: list[Family], shapes: Shapes) -> list[Family]:
    """The families that have a mark in the file, and that need the fewest aliases to read it."""
    likely = [x for x in possible if x.extends and _is_marked(x, shapes)] or possible
    flats = set(map(flat, shapes))
    own = {family: len(family.own_names.keys() & flats) for family in likely}
    return [family for family in likely if own[family] == max(own.values())]


def name_alike(possible: list[Family], shapes: Shapes) -> bool:
    """Whether there are candidates, and all of them give each layer the same name."""
    return bool(possible) and all(
        other.name_of(*item) == possible[0].name_of(*item)
        for other in possible[1:]
        for item in shapes.items()
    )


def without_deeper(possible: list[Family], family: Family, shapes: Shapes) -> list[Family]:
    """If the file ends at the last block of `family`, drop the families that have more blocks."""
    if len(possible) < 2 or len(shapes) < _WHOLE_FILE or family.uneven_stacks:
        return possible
    following = {_BLOCK_NUMBER.sub(lambda x: str(int(x[0]) + 1), flat(p), count=1) for p in shapes}
    beyond = following - family.names.keys()
    return [other for other in possible if beyond.isdisjoint(other.names)]


def _by_paths(shapes: Shapes) -> list[Family]:
    """The families that know the most of these paths, if the rest can be extra layers."""
    paths = set(map(flat, shapes))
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
    # Where families read the familiar paths differently, those paths are too common to count.
    common = most < len(paths) and not name_alike([x for x in best if not x.marks] or best, shapes)
    return [family for family in best if _can_be_extra(family, known[family], paths, common)]


def _can_be_extra(family: Family, known: set[str], paths: set[str], common: bool) -> bool:
    """Whether the paths that the family does not know can be additions to its model."""
    if not (strange := {pattern(path) for path in paths - known if not family.joined(path)}):
        return True
    # A familiar layer in a block that the family does not have means another model.
    if strange & family.patterns or (common and any("_#_" in x for x in strange)):
        return False
    familiar = len(set(map(pattern, known)))
    return familiar >= 3 * len(strange) or len(strange) <= min(2, familiar)


def _is_native(family: Family, shapes: Shapes) -> bool:
    """Whether the file has a path that is only ComfyUI's, or none that is only diffusers'."""
    names = {flat(path): name for path, x in shapes.items() if (name := family.name_of(path, x))}
    native = {path for path, name in names.items() if flat(name) == path}
    is_only_ours = any(flat(family.paths[names[path]]) != path for path in native)
    return is_only_ours or family.own_names.keys().isdisjoint(names.keys() - native)


def _is_marked(family: Family, shapes: Shapes) -> bool:
    names = (family.name_of(*item) or "" for item in shapes.items())
    return bool(family.marks) and any(mark in name for name in names for mark in family.marks)


def _misfits(family: Family, shapes: Shapes) -> int | None:
    """How many layers do not fit the nearest size of the family. None if it is another model."""
    layers = {name: x for path, x in shapes.items() if x and (name := family.name_of(path, x))}
    counts = []
    for size in family.shapes:
        known = {name: weights for name in layers if (weights := family.weights(name, size))}
        fit = {name for name, weights in known.items() for x in weights if x.shape == layers[name]}
        wrong = known.keys() - filter(size.has_block, fit)
        if not wrong and fit:
            return 0
        # Variants of a model differ outside its blocks, and damage spoils single layers. But a
        # layer that has another shape in every block belongs to another model.
        if fit and len(fit) >= len(wrong) and _kinds(wrong) <= _kinds(fit):
            counts.append(len(wrong))
    return min(counts, default=None)


def _kinds(names: set[str]) -> set[str]:
    """The names of the layers that are in blocks, without the number of the block."""
    return {block[1] + name[block.end() :] for name in names if (block := BLOCK.match(name))}


def _has_proportions(family: Family, shapes: Shapes) -> bool:
    """Whether the layers in blocks are those of a released size, made narrower or wider."""
    layers = {name: x for path, x in shapes.items() if x and (name := family.name_of(path, x))}

    def is_like(name: str, size: Size) -> bool:
        (out, inputs), released = layers[name], [x.shape for x in family.weights(name, size)]
        return not released or any(abs(out - inputs * a / b) < 1 for a, b in released)

    in_blocks = list(filter(BLOCK.match, layers))
    return any(all(is_like(name, size) for name in in_blocks) for size in family.shapes)
