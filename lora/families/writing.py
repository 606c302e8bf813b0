"""From a layer's name to the stem of its keys in a file."""

from itertools import product

from ..core.spelling import B_A, COMFY, DOTTED, KOHYA, PROCESSOR, UP_DOWN, Key, Spelling, Style
from . import encoders
from .family import KINDS, NATIVE, Family, flat
from .stems import COMPONENTS, PEFT_PREFIX, family_of, split_prefix, unwrapped


def write_stem(
    name: str, old: Key | None, style: Style, family: Family | None, *, weight: bool = True
) -> Key:
    """A layer's key in this style, or in the nearest one that ComfyUI takes.

    `weight` is False for what may be a parameter of its own, which has no name with underscores.
    """
    pair, loads = style.pair, True
    if old and unwrapped(old.stem) != old.stem:
        old = old._replace(stem=unwrapped(old.stem), loads=True)
    if encoders.is_text_encoder(name):
        stem = encoders.write(name, old.stem if old and old.loads else None, style, family)
    elif family and name in family.paths:
        stem, loads = _known_stem(name, style, family)
        if family.processors and style.diffusers and pair in (B_A, PROCESSOR, DOTTED):
            # For such a model, these are the only endings that both ComfyUI and diffusers take.
            pair = PROCESSOR if ".processor." in stem else DOTTED
    elif old and not split_prefix(old.stem)[0].endswith((*NATIVE, "lora_unet__")):
        stem = old.stem  # its native path is not known
    elif style.prefix == KOHYA.prefix and weight:
        stem = KOHYA.prefix + flat(name)
    else:
        stem = old.stem if old and "." not in old.stem else COMFY.prefix + name
    if pair in (PROCESSOR, DOTTED) and encoders.is_text_encoder(name):
        pair = B_A
    return Key(stem, pair if "." in stem else UP_DOWN, style.alpha, loads=loads)


def _known_stem(name: str, style: Style, family: Family) -> tuple[str, bool]:
    """The stem nearest to this style that ComfyUI takes, and whether it takes any at all."""
    first = "diffusers" if style.diffusers else "original" if style.original else "native"
    for kind in (first, "native") if style.diffusers else (first, "native", "original"):
        if stem := family.stems(style.prefix, kind).get(name):
            return stem, True
    # Rows that could not be fused have no native name, so they need one of the other prefixes.
    prefixes = [*NATIVE, *family.prefixes, *(x for alias in family.aliases for x in alias[0])]
    prefixes.sort(key=lambda prefix: prefix.endswith("_") != style.flat)
    for prefix, kind in product(prefixes, KINDS):
        if stem := family.stems(prefix, kind).get(name):
            return stem, True
    return COMPONENTS[0] + (family.paths[name] or name.replace(":", "_")), False


def peft_path(name: str, spelling: Spelling) -> str | None:
    """The path of a layer's module in the model that PEFT wraps; None if that is not known."""
    key, family = spelling.keys.get(name), family_of(spelling)
    if key and key.stem.startswith(PEFT_PREFIX):
        return key.stem.removeprefix(PEFT_PREFIX)
    if family and name in family.paths:
        return family.paths[name] or None
    flattened = key is not None and "." not in key.stem
    return None if flattened or encoders.is_text_encoder(name) else spelling.wrapper + name
