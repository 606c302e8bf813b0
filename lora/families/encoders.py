"""The names of text encoders' layers: `text_encoders.<encoder>.transformer.<path>`, as in ComfyUI.

data/encoders/ has a file for each architecture, with its paths and the prefixes that trainers use.
"""

import re
from functools import cache
from typing import Any

from ..core.spelling import Style
from .family import Family, flat
from .rules import DATA, expand, read_data

PREFIX = "text_encoders."
_NAME = re.compile(r"text_encoders\.(\w+)\.transformer\.(.+)")
_TRAINED = re.compile(r"(lora_(?:prior_)?te(\d?)_|text_encoder(?:_(\d))?\.)(.+)")


@cache
def architectures() -> list[dict[str, Any]]:
    """The fields of each file in data/encoders/."""
    return [read_data(path) for path in sorted((DATA / "encoders").glob("*.json"))]


def is_text_encoder(name: str) -> bool:
    """Whether this is the name of a text encoder's layer."""
    return name.startswith(PREFIX)


def layer_name(encoder: str, path: str) -> str:
    """The name of the layer at this path of this encoder."""
    return f"{PREFIX}{encoder}.transformer.{path}"


def read(stem: str) -> tuple[str, bool] | None:
    """A text encoder layer's name and whether ComfyUI takes this stem; None for other layers."""
    if match := _NAME.fullmatch(stem):
        # Trainers' keys do not tell some encoders apart, so those share a name.
        fields, _ = _layers().get(flat(match[2]), ({}, ""))
        return layer_name(fields.get("synonyms", {}).get(match[1], match[1]), match[2]), True
    if is_text_encoder(stem):
        return stem, True
    bare = stem.replace("base_model.model.", "")
    if not (match := _TRAINED.fullmatch(bare)):
        return None
    prefix, number, path = match[1], match[2] or match[3] or "1", match[4]
    fields, dotted = _layers().get(flat(path), ({}, ""))
    for field in ("names", "unloaded"):
        for encoder, prefixes in fields.get(field, {}).items():
            if prefix in _expanded(*prefixes):
                return layer_name(encoder, dotted), field == "names" and bare == stem
    return f"{PREFIX}te{number}.{path}", True


def write(name: str, stem: str | None, style: Style, family: Family | None) -> str:
    """The layer's stem in this style. `stem` is the present one, if ComfyUI takes that."""
    match = _NAME.fullmatch(name)
    encoder, path = match.groups() if match else ("", "")
    usual = _layers().get(flat(path), ({}, ""))[0].get("names", {}).get(encoder, [])
    prefixes = family.encoders.get(encoder, usual) if family and usual else usual
    dotted = [prefix for prefix in prefixes if prefix.endswith(".")]
    if not dotted:
        return stem or name
    if style.diffusers and not style.flat:
        return dotted[0] + path
    if stem and stem.startswith("lora_" if style.flat else ("lora_", PREFIX)):
        return stem
    return prefixes[0] + flat(path)


@cache
def _layers() -> dict[str, tuple[dict[str, Any], str]]:
    """For each flat path, its architecture and the path with its dots."""
    return {flat(path): (x, path) for x in architectures() for path in expand(x["layers"])}


@cache
def _expanded(*texts: str) -> tuple[str, ...]:
    return expand(texts)
