"""From the stems of a file's keys to layer names, and which stems ComfyUI loads.

For a known model, a layer's name is its native path. For any other, it is the stem without its
prefix. dialects.py goes the other way, from names to keys.
"""

import re
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from functools import cache, lru_cache
from typing import Any, NamedTuple, get_args

from ..core.accounting import all_names
from ..core.errors import LoraError
from ..core.spelling import B_A, COMFY, KOHYA, BaseModel, PathKind, Style
from ..core.value import Lora
from . import encoders, recognition, rows
from .family import UNKNOWN, Family, Shape, Shapes, flat
from .rules import expand

DIALECTS = ("kohya", "diffusers", "comfy")
NATIVE_PREFIXES = (COMFY.prefix, KOHYA.prefix)  # ComfyUI loads these for every model.
PEFT_PREFIX = "base_model.model."
DIFFUSERS_PREFIXES = ("transformer.", "unet.")
_PREFIX = re.compile(
    r"(?:lora_(?:unet|transformer|prior_unet)|lycoris)_+"
    r"|(?:base_model\.model\.|transformer\.|unet\.|pipe\.dit\.)*"
    r"(?:(?:model\.)?diffusion_model\.)?"
)
# torch adds the first ones anywhere in a path. PEFT adds the last inside a pipeline.
_WRAPPER = re.compile(
    r"(?<![^._])_?(?:orig_mod|(?:checkpoint|fsdp)_wrapped_module)[._]"
    r"|(?<=^transformer\.)base_model\.model\."
)


class Naming(NamedTuple):
    """What the stems of one file mean."""

    names: dict[str, str]  # by stem
    loads: dict[str, bool | None]  # by stem, whether ComfyUI loads it; None if that is not known
    style: Style  # the file's most common style, or the nearest one that ComfyUI loads
    family: Family
    candidates: tuple[str, ...] = ()  # the names of all the families that the file fits

    @property
    def base(self) -> BaseModel:
        return BaseModel(self.family.name or None, self.candidates)


def unwrapped(key: str) -> str:
    """The key without the names of modules that only wrap others. No loader expects those."""
    return _WRAPPER.sub("", key) if "_mod" in key else key


@lru_cache(maxsize=2**13)
def split_prefix(stem: str) -> tuple[str, str]:
    """A stem's prefix and its path. An attention processor's layer gets the path it changes."""
    stem = unwrapped(stem)
    end = match.end() if (match := _PREFIX.match(stem)) else 0
    path = stem[end:]
    if ".processor.to_" in path:
        path = path.replace(".processor.to_", ".to_")
        path += ".0" if path.endswith(".to_out") else ""
    return stem[:end], path


def recognise(shapes: Shapes, *, is_model: bool = False) -> Naming:
    """Find the family of a file whose stems have these shapes, and name its layers.

    If the likeliest families would give the layers different names, the family is `UNKNOWN`.
    """
    parts = {x: split_prefix(x) for x in shapes if not encoders.is_encoder_stem(unwrapped(x))}
    paths = {path: shapes[stem] for stem, (_, path) in parts.items()}
    layers = {path: shape for path, shape in paths.items() if shape} or paths
    prefixes = {prefix for prefix, _ in parts.values()}
    proven = recognition.candidates(layers, prefixes, is_model)
    candidates = list(proven)
    likely = recognition.likeliest([family for family in candidates if proven[family]], layers)
    if not recognition.name_alike(likely, layers):
        return read_stems(shapes, UNKNOWN)._replace(candidates=tuple(x.name for x in candidates))
    # The file is most likely for the family in which ComfyUI loads the most of it.
    best = read_stems(shapes, likely[0])
    for family in likely[1:] if not all(best.loads.values()) else ():
        best = max(best, read_stems(shapes, family), key=lambda x: sum(map(bool, x.loads.values())))
    candidates = recognition.without_deeper(candidates, best.family, layers)
    candidates.sort(key=lambda family: family is not best.family)
    return best._replace(candidates=tuple(x.name for x in candidates))


def read_stems(shapes: Shapes, family: Family) -> Naming:
    """Name the layers of a file for this family."""
    names: dict[str, str] = {}
    loads: dict[str, bool | None] = {}
    styles: Counter[tuple[str, bool]] = Counter()  # by prefix, and whether the path is diffusers'
    wrapper = _wrapper(shapes, family)
    for stem, shape in shapes.items():
        prefix, path = split_prefix(stem)
        path = path.removeprefix(wrapper)
        if encoders.is_encoder_stem(bare := unwrapped(stem)):
            names[stem], loads[stem] = encoders.read(bare, family)
        elif name := family.name_of(path, shape):
            names[stem], loads[stem] = name, stem in loaded_stems(family, prefix)
            # Some checkpoints have this weight fused, and others in slices. A key that reaches only
            # one of those forms may load or not.
            if family.has_two_forms(name):
                is_whole = not family.slice(name).part
                if is_whole if loads[stem] else prefix in NATIVE_PREFIXES:
                    loads[stem] = None
            is_native = prefix in NATIVE_PREFIXES and flat(name) == flat(path)
            styles[prefix, not is_native and flat(family.paths[name]) == flat(path)] += 1
        else:
            names[stem], loads[stem] = path, False if family.joined(path) else None
            styles[prefix, False] += not family
        if bare != stem:
            loads[stem] = False
    prefix = styles.most_common(1)[0][0][0] if styles.total() else COMFY.prefix
    # Many paths are the same in both models, so one path that only diffusers has decides.
    style = Style(prefix, "diffusers" if (prefix, True) in styles else "native")
    if not family:
        return Naming(names, loads, style, family)
    return Naming(names, loads, _nearest_that_loads(style, family), family, (family.name,))


def _wrapper(stems: Collection[str], family: Family) -> str:
    """A trainer may wrap the model in modules of its own, whose names then start every path."""
    paths = [split_prefix(x)[1] for x in stems if family and not encoders.is_encoder_stem(x)]
    wrapper = ""
    while paths and not any(flat(path.removeprefix(wrapper)) in family.names for path in paths):
        step, *others = {path.removeprefix(wrapper).partition(".")[0] for path in paths}
        if others or step.isdigit() or not paths[0].startswith(wrapper := f"{wrapper}{step}."):
            return ""
    return wrapper


@cache
def comfyui_stems(family: Family, prefix: str, kind: PathKind) -> dict[str, str]:
    """By layer name, the stem with this prefix and kind of path, if ComfyUI loads one."""
    return dict(_stems(family, prefix, kind))


@cache
def loaded_stems(family: Family, prefix: str) -> set[str]:
    """All the stems with this prefix that ComfyUI loads."""
    return {stem for kind in get_args(PathKind) for _, stem in _stems(family, prefix, kind)}


def _stems(family: Family, prefix: str, kind: PathKind) -> list[tuple[str, str]]:
    paths: list[tuple[str, str]] = []
    if kind == "alias":
        aliases = (family.alias_paths(x) for x in family.aliases if prefix in x.prefixes)
        paths = [(name, path) for alias in aliases for path, name in alias.items()]
    elif kind == "diffusers" and prefix in family.prefixes:
        paths = [x for x in family.paths.items() if x[1] and not x[1].startswith(family.unmapped)]
        if family.processors and not prefix.endswith("_"):
            paths = [(name, _in_processor(path)) for name, path in paths]
    elif kind == "native" and prefix in (*NATIVE_PREFIXES, *family.native_prefixes):
        # Only ComfyUI's own prefix reaches a parameter that is not a weight or a bias.
        skipped = set() if prefix == COMFY.prefix else set(expand(family.parameters))
        paths = [(x, x) for x in family.paths if not family.slice(x).part and x not in skipped]
    return [(name, prefix + (flat(path) if prefix.endswith("_") else path)) for name, path in paths]


def _in_processor(path: str) -> str:
    """The path as old diffusers had it, with the layers of attention inside a processor."""
    return path.replace(".to_", ".processor.to_").removesuffix(".0") if ".to_" in path else path


def _nearest_that_loads(style: Style, family: Family) -> Style:
    prefix, in_diffusers = style.prefix, style.paths == "diffusers"
    if in_diffusers and prefix in family.prefixes:
        return style
    may_be_alias = not in_diffusers and prefix not in family.prefixes
    kinds: list[PathKind] = ["native", "alias"] if may_be_alias else ["native"]
    if any(comfyui_stems(family, prefix, kind) for kind in kinds):
        return Style(prefix)
    dialect = "kohya" if style.flat else "diffusers" if in_diffusers else "comfy"
    return dialect_style(dialect, family)


def dialect_style(dialect: str, family: Family) -> Style:
    """The style that one of `DIALECTS` stands for in this family. ComfyUI loads it."""
    if dialect not in DIALECTS:
        raise LoraError(f"the dialect must be one of {', '.join(DIALECTS)}, not {dialect!r}")
    if dialect == "comfy":
        return COMFY
    if dialect == "kohya":
        return KOHYA._replace(paths="diffusers") if family.kohya_uses_diffusers_paths else KOHYA
    for prefix in family.prefixes if family else DIFFUSERS_PREFIXES:
        if prefix in DIFFUSERS_PREFIXES:
            return Style(prefix, "diffusers", B_A, alpha=False)
    # ComfyUI knows no diffusers path of this model, but diffusers often reads the native paths.
    return COMFY._replace(pair=B_A, alpha=False)


def dialect_of(style: Style) -> str:
    """The dialect that is nearest to this style."""
    return "kohya" if style.flat else "comfy" if style.prefix == COMFY.prefix else "diffusers"


def renamed(lora: Lora, rename: Callable[[str], str]) -> Lora:
    """The LoRA with `rename` applied to the name of every layer, vector and carried tensor."""

    def apply(items: Mapping[str, Any]) -> dict[str, Any]:
        return {rename(name): item for name, item in items.items()}

    result = replace(
        lora,
        layers=apply(lora.layers),
        vectors=apply(lora.vectors),
        carried=apply(lora.carried),
        spelling=replace(lora.spelling, keys=apply(lora.spelling.keys)),
        calibration=tuple(replace(run, layers=apply(run.layers)) for run in lora.calibration),
    )
    if len(all_names(result)) < len(all_names(lora)):
        raise LoraError("it has two spellings of one layer", file=lora.name)
    return result


def module_of(lora: Lora, name: str) -> str:
    """The layer that a name belongs to: `a.b` for the layer `a.b` and for the bias `a.b.bias`."""
    return name if name in lora.layers else name.rpartition(".")[0]


def stems_of(lora: Lora) -> dict[str, str]:
    """By name, the stem of each layer, and of each single tensor that belongs to a layer."""
    keys = lora.spelling.keys.items()
    return {name: x.stem for name, x in keys if name in lora.layers or (x.stem and x.ending)}


def renamed_by_stem(lora: Lora, names: Mapping[str, str]) -> Lora:
    """The LoRA with the names that `names` gives to its stems. All other names stay."""
    new = {
        name: names[stem] + name.removeprefix(module_of(lora, name))
        for name, stem in stems_of(lora).items()
        if stem in names
    }
    return renamed(lora, lambda name: new.get(name, name))


def as_family(lora: Lora, family: Family) -> Lora:
    """The LoRA as it would have been read if its family had been known."""
    if lora.base.family == family.name:
        return lora
    stems = stems_of(lora)
    shapes: dict[str, Shape | None] = dict.fromkeys(stems.values())
    shapes |= {stems[name]: layer.shape for name, layer in lora.layers.items() if name in stems}
    naming = read_stems(shapes, family)
    lora = renamed_by_stem(lora, naming.names)
    spelling = lora.spelling
    if stems and not spelling.control:
        keys = {}
        for name, key in spelling.keys.items():
            # A vector's key may also fail because of its ending, which no family changes.
            loads = naming.loads.get(key.stem) is not False and (key.loads or name in lora.layers)
            keys[name] = key._replace(loads=loads)
        style = naming.style._replace(pair=spelling.style.pair, alpha=spelling.style.alpha)
        spelling = replace(spelling, keys=keys, style=style)
    vectors, base = rows.fuse_biases(lora.vectors, family), lora.base._replace(family=family.name)
    return replace(lora, vectors=vectors, spelling=spelling, base=base)
