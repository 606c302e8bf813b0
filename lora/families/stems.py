"""From the stems of a file's keys to layer names, and to the style in which it spells them.

A layer's name is its path in the original model, with dots: what ComfyUI has after
`diffusion_model.`. For a model that is not known, it is the stem without its prefix.
"""

import re
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from ..core.errors import LoraError
from ..core.spelling import B_A, COMFY, KOHYA, Spelling, Style
from . import encoders
from .family import NATIVE, Family, Shapes, families, flat
from .recognition import candidates, less_deeper, likeliest, settled

DIALECTS = ("kohya", "diffusers", "comfy")
PEFT_PREFIX = "base_model.model."
COMPONENTS = ("transformer.", "unet.")  # diffusers' prefixes for the model itself
_PREFIX = re.compile(
    r"lora_unet_+|lora_(?:transformer|prior_unet)_|lycoris_"
    r"|(?:base_model\.model\.|transformer\.|unet\.|pipe\.dit\.)*"
    r"(?:(?:model\.)?diffusion_model\.)?"
)
# What torch.compile adds anywhere in a path, and what PEFT adds inside a pipeline's component.
_WRAPPER = re.compile(r"(?<![^._])_?orig_mod[._]|(?<=^transformer\.)base_model\.model\.")


class Naming(NamedTuple):
    """What the stems of one file say."""

    names: dict[str, str]  # by stem
    taken: dict[str, bool | None]  # by stem, whether ComfyUI takes it; None where that is not known
    style: Style  # the commonest, or the nearest to it that ComfyUI takes
    family: Family | None  # None unless the likeliest of `families` read the stems alike
    families: tuple[str, ...]


def unwrapped(key: str) -> str:
    """The key without the names of modules that only wrap others, which no loader expects."""
    return _WRAPPER.sub("", key) if "orig_mod" in key or ".base_model" in key else key


def split_prefix(stem: str) -> tuple[str, str]:
    """A stem's prefix and its path. An attention processor's layer gets the path it changes."""
    stem = unwrapped(stem)
    end = match.end() if (match := _PREFIX.match(stem)) else 0
    path = stem[end:]
    if ".processor.to_" in path:
        path = path.replace(".processor.to_", ".to_")
        path += ".0" if path.endswith(".to_out") else ""
    return stem[:end], path


def read_stems(shapes: Shapes, family: Family | None = None, *, recognise: bool = True) -> Naming:
    """Name every stem. With no `family`, those with a shape say which it is, if `recognise`."""
    parts = {x: split_prefix(x) for x in shapes if not encoders.is_encoder_stem(unwrapped(x))}
    if family or not recognise:
        return _read(shapes, parts, family)
    paths = {path: shapes[stem] for stem, (_, path) in parts.items()}
    evidence = {path: shape for path, shape in paths.items() if shape} or paths
    prefixes = {prefix for prefix, _ in parts.values()}
    found = candidates(evidence, min(prefixes, default=None) if prefixes <= {*NATIVE} else None)
    likely = likeliest(found, evidence)
    if not settled(likely, evidence):
        return _read(shapes, parts, None)._replace(families=tuple(x.name for x in found))
    # Of the families that read it alike, a file is likeliest to be for one in which it loads.
    best = _read(shapes, parts, likely[0])
    for other in likely[1:] if not all(best.taken.values()) else ():
        best = max(best, _read(shapes, parts, other), key=_taken_count)
    found = less_deeper(found, best.family or likely[0], evidence)
    found.sort(key=lambda x: x is not best.family)
    return best._replace(families=tuple(x.name for x in found))


def _taken_count(naming: Naming) -> int:
    return sum(map(bool, naming.taken.values()))


def _read(shapes: Shapes, parts: Mapping[str, tuple[str, str]], family: Family | None) -> Naming:
    """`parts` has the prefix and the path of each stem that is no text encoder's."""
    names: dict[str, str] = {}
    taken: dict[str, bool | None] = {}
    styles: Counter[tuple[str, bool]] = Counter()
    for stem, shape in shapes.items():
        if stem not in parts:
            names[stem], taken[stem] = encoders.read(unwrapped(stem), family)
        elif family and (native := family.native(parts[stem][1], shape)):
            prefix, spelled = parts[stem][0], flat(parts[stem][1])
            names[stem], taken[stem] = native, family.takes(prefix, stem)
            diffusers = prefix not in NATIVE or flat(native) != spelled
            styles[prefix, diffusers and flat(family.paths[native]) == spelled] += 1
        else:
            names[stem], taken[stem] = parts[stem][1], None
            styles[parts[stem][0], False] += not family
        if unwrapped(stem) != stem:
            taken[stem] = False
    prefix = styles.most_common(1)[0][0][0] if styles.total() else COMFY.prefix
    # Many paths are the same in both models, so one that is diffusers' alone decides.
    style = Style(prefix, (prefix, True) in styles)
    if family:
        style = _loading_style(style, family)
    return Naming(names, taken, style, family, (family.name,) if family else ())


def _loading_style(style: Style, family: Family) -> Style:
    """The style, or the nearest one that ComfyUI takes for this family."""
    if style.diffusers and style.prefix in family.prefixes:
        return style
    native = family.stems(style.prefix, "native")
    if native or (not style.diffusers and _mostly_aliases(style.prefix, family)):
        return style._replace(diffusers=False)
    dialect = "kohya" if style.flat else "diffusers" if style.diffusers else "comfy"
    return dialect_style(dialect, family)


def _mostly_aliases(prefix: str, family: Family) -> bool:
    return prefix not in family.prefixes and bool(family.stems(prefix, "original"))


def family_of(spelling: Spelling) -> Family | None:
    """The family whose native paths a LoRA's names are, if that is known."""
    return families().get(spelling.family or "")


def dialect_style(dialect: str, family: Family | None) -> Style:
    """The style that one of `DIALECTS` stands for in this family."""
    if dialect not in DIALECTS:
        raise LoraError(f"the dialect must be one of {', '.join(DIALECTS)}, not {dialect!r}")
    if dialect == "comfy":
        return COMFY
    if dialect == "kohya":
        diffusers = family is not None and family.fields.get("kohya_uses_diffusers_paths", False)
        return KOHYA._replace(diffusers=diffusers)
    prefixes = [x for x in family.prefixes if x in COMPONENTS] if family else COMPONENTS
    # Where ComfyUI knows no diffusers path of a model, diffusers often reads the native ones.
    return (
        Style(prefixes[0], True, B_A, False) if prefixes else COMFY._replace(pair=B_A, alpha=False)
    )


def dialect_of(spelling: Spelling) -> str:
    """The dialect that is nearest to this spelling."""
    prefix = spelling.style.prefix
    return "kohya" if prefix.endswith("_") else "comfy" if prefix == COMFY.prefix else "diffusers"
