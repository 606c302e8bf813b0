"""From the stems of a file's keys to layer names, and back.

A layer's name is its path in the original model, with dots: what ComfyUI has after
`diffusion_model.`. For a model that is not known, it is the stem without its prefix.
"""

import re
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from ..core.errors import LoraError
from ..core.spelling import B_A, COMFY, DOTTED, PROCESSOR, UP_DOWN, Key, Spelling, Style
from . import encoders
from .family import Family, Shapes, families, flat
from .recognition import candidates, settled

DIALECTS = ("kohya", "diffusers", "comfy")
PEFT_PREFIX = "base_model.model."
_KOHYA = Style("lora_unet_")
_NATIVE = (COMFY.prefix, _KOHYA.prefix)
_PREFIX = re.compile(
    r"lora_unet_+|lora_(?:transformer|prior_unet)_|lycoris_"
    r"|(?:base_model\.model\.|transformer\.|unet\.|pipe\.dit\.|_orig_mod\.)*"
    r"(?:(?:model\.)?diffusion_model\.)?"
)


class Naming(NamedTuple):
    """What the stems of one file say."""

    names: dict[str, str]  # by stem
    unloaded: set[str]  # the stems that ComfyUI is known not to take
    style: Style  # the commonest, or the nearest to it that ComfyUI takes
    family: Family | None  # None unless all of `families` read the stems alike
    families: tuple[str, ...]


def split_prefix(stem: str) -> tuple[str, str]:
    """A stem's prefix and its path. An attention processor's layer gets the path it changes."""
    end = match.end() if (match := _PREFIX.match(stem)) else 0
    path = stem[end:]
    if ".processor.to_" in path:
        path = path.replace(".processor.to_", ".to_")
        path += ".0" if path.endswith(".to_out") else ""
    return stem[:end], path


def read_stems(shapes: Shapes) -> Naming:
    """Name every stem. Those with a shape say which model the file is for."""
    names, unloaded, parts = {}, set(), {}
    for stem in shapes:
        if encoder := encoders.read(stem):
            names[stem], loads = encoder
            if not loads:
                unloaded.add(stem)
        else:
            parts[stem] = split_prefix(stem)
    paths = {path: shapes[stem] for stem, (_, path) in parts.items()}
    evidence = {path: shape for path, shape in paths.items() if shape} or paths
    prefixes = {prefix for prefix, _ in parts.values()}
    native_prefix = min(prefixes, default=None) if prefixes <= {*_NATIVE} else None
    found = candidates(evidence, native_prefix)
    family = settled(found, evidence)

    styles: Counter[tuple[str, bool]] = Counter()
    for stem, (prefix, path) in parts.items():
        native = family.native(path, shapes[stem]) if family else None
        names[stem] = native or path
        if family and native:
            spelled = flat(path)
            diffusers = prefix not in _NATIVE or flat(native) != spelled
            diffusers = diffusers and flat(family.paths[native]) == spelled
            styles[prefix, diffusers] += 1
            if stem != _stem(native, prefix, diffusers, family):
                unloaded.add(stem)
        elif not family:
            styles[prefix, False] += 1
    prefix = styles.most_common(1)[0][0][0] if styles else COMFY.prefix
    # Many paths are the same in both models, so one that is diffusers' alone decides.
    style = Style(prefix, (prefix, True) in styles)
    if family and style.prefix not in (family.prefixes if style.diffusers else _NATIVE):
        dialect = "kohya" if style.flat else "diffusers" if style.diffusers else "comfy"
        style = dialect_style(dialect, family)
    return Naming(names, unloaded, style, family, tuple(family.name for family in found))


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
        return _KOHYA._replace(diffusers=diffusers)
    if family and not family.prefixes:
        # ComfyUI knows no diffusers path of this model, and diffusers reads the native ones too.
        return Style(COMFY.prefix, False, B_A, False)
    return Style(family.prefixes[0] if family else "transformer.", True, B_A, False)


def write_stem(
    name: str, old: Key | None, style: Style, family: Family | None, *, weight: bool = True
) -> Key:
    """A layer's key in this style, or in the nearest one that ComfyUI takes.

    `weight` is False for what may be a parameter of its own, which has no name with underscores.
    """
    pair = style.pair
    if encoders.is_text_encoder(name):
        stem = encoders.write(name, old.stem if old and old.loads else None, style, family)
    elif family and name in family.paths:
        stem = _stem(name, style.prefix, style.diffusers, family)
        if family.processors and style.diffusers and pair in (B_A, PROCESSOR, DOTTED):
            # For such a model, these are the only endings that both ComfyUI and diffusers take.
            pair = PROCESSOR if ".processor." in stem else DOTTED
    elif old and not split_prefix(old.stem)[0].endswith((*_NATIVE, "lora_unet__")):
        stem = old.stem  # its native path is not known
    elif style.prefix == _KOHYA.prefix and weight:
        stem = _KOHYA.prefix + flat(name)
    else:
        stem = old.stem if old and "." not in old.stem else COMFY.prefix + name
    if pair in (PROCESSOR, DOTTED) and encoders.is_text_encoder(name):
        pair = B_A
    return Key(stem, pair if "." in stem else UP_DOWN, style.alpha)


def _stem(name: str, prefix: str, diffusers: bool, family: Family) -> str:
    """The stem with this prefix and kind of path, or the nearest one that ComfyUI takes."""
    flattened = prefix.endswith("_")
    path = family.paths[name]
    mapped = bool(path) and not path.startswith(family.unmapped)
    if ":" in name and not (diffusers and mapped):
        # Rows that could not be fused have no native name.
        if not path:
            return COMFY.prefix + name.replace(":", "_")
        prefix, diffusers = "lycoris_" if flattened else "transformer.", True
    if not (diffusers and mapped and prefix in family.prefixes):
        return _KOHYA.prefix + flat(name) if flattened else COMFY.prefix + name
    if flattened:
        return prefix + flat(path)
    if family.processors and ".to_" in path:
        path = path.replace(".to_", ".processor.to_").removesuffix(".0")
    return prefix + path


def peft_path(name: str, keys: Mapping[str, Key], family: Family | None) -> str | None:
    """The path of a layer's module in the model that PEFT wraps; None if that is not known."""
    key = keys.get(name)
    if key and key.stem.startswith(PEFT_PREFIX):
        return key.stem.removeprefix(PEFT_PREFIX)
    if family and name in family.paths:
        return family.paths[name] or None
    flattened = key is not None and "." not in key.stem
    return None if flattened or encoders.is_text_encoder(name) else name


def dialect_of(spelling: Spelling) -> str:
    """The dialect that is nearest to this spelling."""
    prefix = spelling.style.prefix
    return "kohya" if prefix.endswith("_") else "comfy" if prefix == COMFY.prefix else "diffusers"
