"""The names of text encoders' layers: `text_encoders.<encoder>.transformer.<path>`, as in ComfyUI.

data/encoders/ has a file for each architecture, with its paths and the prefixes that trainers use.
Where a key does not say which encoder it is for, the name has none: `text_encoders.transformer.`.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple

from ..core.spelling import Style
from .family import UNKNOWN, Family, flat
from .rules import DATA, Parts, expand, pairs, read_data
from .shapes import Size

PREFIX = "text_encoders."
UNNAMED = f"{PREFIX}transformer."
_STARTS = ("text_encoder", "lora_te_", "lora_prior_te_", *(f"lora_te{n}_" for n in range(10)))
_NAME = re.compile(r"text_encoders\.(?:(\w+)\.)??transformer\.(.+)")
_TRAINED = re.compile(r"(lora_(?:prior_)?te(\d?)_|text_encoder(?:_(\d))?\.)(.+)")


@dataclass(frozen=True)
class Architecture:
    """The fields of one file in data/encoders/. docs/contributing.md explains each."""

    names: Mapping[str, list[str]]
    layers: Sequence[str]
    parts: Parts = field(default_factory=dict)
    aliases: Sequence[str] = ()
    unprefixed: Sequence[str] = ()
    unloaded: Mapping[str, list[str]] = field(default_factory=dict)
    stems: Mapping[str, str] = field(default_factory=dict)
    synonyms: Mapping[str, str] = field(default_factory=dict)
    numbered: bool = False
    root: str = ""
    checkpoints: Sequence[Mapping[str, Any]] = ()
    shapes: Mapping[str, Sequence[Mapping[str, Any]]] = field(default_factory=dict)

    def encoders_in(self, family: Family) -> list[str]:
        return [name for name in family.encoders if name in self.names]


class _KnownLayer(NamedTuple):
    architecture: Architecture
    native: str  # its path in ComfyUI's encoder
    trained: str  # the path that ComfyUI loads after a trainer's prefix; "" if there is none


@cache
def architectures() -> list[Architecture]:
    return [Architecture(**read_data(path)) for path in sorted((DATA / "encoders").glob("*.json"))]


@cache
def sizes(encoder: str) -> list[Size]:
    """The released sizes of the encoder with this name."""
    return [Size(table) for kind in architectures() for table in kind.shapes.get(encoder, ())]


def is_text_encoder(name: str) -> bool:
    """Whether this is the name of a text encoder's layer."""
    return name.startswith(PREFIX)


def is_encoder_stem(stem: str) -> bool:
    """Whether this stem, in any trainer's spelling, belongs to a text encoder."""
    return stem.removeprefix("base_model.model.").startswith(_STARTS)


def layer_name(encoder: str, path: str) -> str:
    """The name of the layer at this path of this encoder. The encoder may be ""."""
    return f"{PREFIX}{encoder}.transformer.{path}" if encoder else UNNAMED + path


def split_name(name: str) -> tuple[str, str]:
    """The encoder and the path in a layer's name. Both are "" if the name has another form."""
    match = _NAME.fullmatch(name)
    return (match[1] or "", match[2]) if match else ("", "")


def read(stem: str, family: Family) -> tuple[str, bool | None]:
    """The name for a text encoder's stem, and whether ComfyUI loads it (None: not known)."""
    if is_text_encoder(stem):
        return _read_comfyui_stem(stem, family)
    bare = stem.replace("base_model.model.", "")
    for architecture in architectures():
        if bare in architecture.stems:
            return PREFIX + architecture.stems[bare], bare == stem
    if not (match := _TRAINED.fullmatch(bare)):
        return PREFIX + bare, None
    prefix, number, path = match[1], match[2] or match[3] or "1", match[4]
    if (layer := _find(path, family)) is None or not layer.trained:
        return f"{PREFIX}te{number}.{path}", None
    encoder, loads = _encoder_for(prefix, layer.architecture, family)
    exact = stem == prefix + (flat(layer.trained) if prefix.endswith("_") else layer.trained)
    return layer_name(encoder, layer.native), exact and loads


def write(name: str, stem: str | None, style: Style, family: Family) -> str:
    """The layer's stem in this style. `stem` is its present stem, if ComfyUI loads that."""
    encoder, path = split_name(name)
    layer = _find(path, family)
    if not layer or not layer.trained or not layer.architecture.numbered:
        return stem or name
    if not (prefixes := family.encoders.get(encoder, layer.architecture.names.get(encoder))):
        return stem or name
    if style.paths == "diffusers" and not style.flat:
        return prefixes[-1] + layer.trained
    if stem and stem.startswith("lora_" if style.flat else ("lora_", PREFIX)):
        return stem
    return prefixes[0] + flat(layer.trained)


def shortest_path(path: str) -> str:
    """The path without the root module that only some versions of transformers have."""
    layer = _find(path, UNKNOWN)
    return path.removeprefix(layer.architecture.root) if layer else path


def _read_comfyui_stem(stem: str, family: Family) -> tuple[str, bool | None]:
    encoder, path = split_name(stem)
    if (layer := _find(path, family)) is None:
        return stem, None
    architecture, exact = layer.architecture, path == layer.native
    if not exact and not (encoder and encoder in architecture.names):
        return stem, None
    present = architecture.encoders_in(family)
    if encoder:
        # Trainers' keys do not tell some encoders apart, so those encoders share one name.
        same = architecture.synonyms.get(encoder, encoder)
        name = layer_name(same if layer.trained else encoder, layer.native)
        return name, exact and (same in present or None)
    if not architecture.numbered:
        present = [x for x in present if UNNAMED in family.encoders[x]] or present
    name = layer_name(present[0] if len(present) == 1 else "", layer.native)
    return name, exact and (bool(present) or None)


def _encoder_for(prefix: str, kind: Architecture, family: Family) -> tuple[str, bool | None]:
    """The encoder that a trainer means by this prefix, and whether ComfyUI loads the prefix."""
    present = kind.encoders_in(family)
    if owners := [x for x in present if prefix in family.encoders[x]]:
        return owners[0] if len(owners) == 1 else "", True
    if len(present) == 1 and not kind.numbered:
        return present[0], False
    for encoder, prefixes in kind.names.items():
        if prefix in prefixes:
            return encoder, False if family else None
    return next((x for x, prefixes in kind.unloaded.items() if prefix in prefixes), ""), False


def _find(path: str, family: Family) -> _KnownLayer | None:
    """The layer with this path. If several architectures have one, the family's own wins."""
    layers = _known_layers().get(flat(path), [])
    return max(layers, key=lambda x: bool(x.architecture.encoders_in(family)), default=None)


@cache
def _known_layers() -> dict[str, list[_KnownLayer]]:
    """Every layer of every architecture, by each flat path that it can have."""
    layers: dict[str, list[_KnownLayer]] = {}
    # A key that fits several architectures is most likely for the one that trainers number.
    for kind in sorted(architectures(), key=lambda x: not x.numbered):
        trained = dict(pairs(kind.layers, kind.parts)) | dict.fromkeys(expand(kind.unprefixed), "")
        spellings = [*trained.items(), *pairs(kind.aliases, kind.parts)]
        natives = {flat(x): native for native, other in spellings for x in (native, other) if x}
        for path, native in natives.items():
            layers.setdefault(path, []).append(_KnownLayer(kind, native, trained[native]))
    return layers
