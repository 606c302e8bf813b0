"""The names of text encoders' layers: `text_encoders.<encoder>.transformer.<path>`, as in ComfyUI.

data/encoders/ has a file for each architecture, with its paths and the prefixes that trainers use.
Where a key does not say which encoder it is for, the name has none: `text_encoders.transformer.`.
"""

import re
from functools import cache
from typing import Any, NamedTuple

from ..core.spelling import Style
from .family import Family, flat
from .rules import DATA, expand, pairs, read_data

PREFIX = "text_encoders."
UNNAMED = f"{PREFIX}transformer."
_STARTS = ("text_encoder", "lora_te_", "lora_prior_te_", *(f"lora_te{n}_" for n in range(10)))
_NAME = re.compile(r"text_encoders\.(?:(\w+)\.)??transformer\.(.+)")
_TRAINED = re.compile(r"(lora_(?:prior_)?te(\d?)_|text_encoder(?:_(\d))?\.)(.+)")


class Path(NamedTuple):
    """A layer of one architecture."""

    fields: dict[str, Any]  # of the architecture's file
    native: str
    trained: str  # what ComfyUI takes after a trainer's prefix; "" if it takes nothing there


class Reading(NamedTuple):
    name: str
    taken: bool | None  # by ComfyUI, as it stands; None where that is not known


@cache
def architectures() -> list[dict[str, Any]]:
    """The fields of each file in data/encoders/."""
    return [read_data(path) for path in sorted((DATA / "encoders").glob("*.json"))]


def is_text_encoder(name: str) -> bool:
    """Whether this is the name of a text encoder's layer."""
    return name.startswith(PREFIX)


def is_encoder_stem(stem: str) -> bool:
    """Whether this stem, in any trainer's spelling, is of a text encoder's layer."""
    return stem.removeprefix("base_model.model.").startswith(_STARTS)


def layer_name(encoder: str, path: str) -> str:
    """The name of the layer at this path of this encoder, which may be ""."""
    return f"{PREFIX}{encoder}.transformer.{path}" if encoder else UNNAMED + path


def split_name(name: str) -> tuple[str, str]:
    """The encoder and the path of a layer's name; two empty texts if it has no such form."""
    match = _NAME.fullmatch(name)
    return (match[1] or "", match[2]) if match else ("", "")


def read(stem: str, family: Family | None) -> Reading:
    """The name of a text encoder's layer in a file for this family, and whether it loads."""
    if is_text_encoder(stem):
        return _read_name(stem, family)
    bare = stem.replace("base_model.model.", "")
    for fields in architectures():
        if name := fields.get("stems", {}).get(bare):
            return Reading(PREFIX + name, bare == stem)
    if not (match := _TRAINED.fullmatch(bare)):
        return Reading(PREFIX + bare, None)
    prefix, number, written = match[1], match[2] or match[3] or "1", match[4]
    if (path := _path(written, family)) is None or not path.trained:
        return Reading(f"{PREFIX}te{number}.{written}", None)
    encoder, taken = _owner(prefix, path.fields, family)
    exact = stem == prefix + (flat(path.trained) if prefix.endswith("_") else path.trained)
    return Reading(layer_name(encoder, path.native), exact and taken)


def write(name: str, stem: str | None, style: Style, family: Family | None) -> str:
    """The layer's stem in this style. `stem` is the present one, if ComfyUI takes that."""
    encoder, native = split_name(name)
    path = _path(native, family)
    if not path or not path.trained or not path.fields.get("numbered"):
        return stem or name
    usual = path.fields["names"].get(encoder, [])
    if not (prefixes := family.encoders.get(encoder, usual) if family else usual):
        return stem or name
    if style.diffusers and not style.flat:
        return prefixes[-1] + path.trained
    if stem and stem.startswith("lora_" if style.flat else ("lora_", PREFIX)):
        return stem
    return prefixes[0] + flat(path.trained)


def shortest_path(path: str) -> str:
    """The path without any root module that only some versions of transformers have."""
    found = _path(path, None)
    return path.removeprefix(found.fields.get("root", "")) if found else path


def _read_name(stem: str, family: Family | None) -> Reading:
    encoder, native = split_name(stem)
    path = _path(native, family)
    if path is None or (
        native != path.native and not (encoder and encoder in path.fields["names"])
    ):
        return Reading(stem, None)
    exact, numbered = native == path.native, path.fields.get("numbered", False)
    present = _present(path.fields, family)
    # Trainers' keys do not tell some encoders apart, so those share a name.
    same = path.fields.get("synonyms", {}).get(encoder, encoder)
    if encoder:
        name = layer_name(same if path.trained else encoder, path.native)
        return Reading(name, exact and (same in present or None))
    if family and not numbered:
        present = [x for x in present if UNNAMED in family.encoders[x]] or present
    name = layer_name(present[0] if len(present) == 1 else "", path.native)
    return Reading(name, exact and (bool(present) or None))


def _owner(prefix: str, fields: dict[str, Any], family: Family | None) -> tuple[str, bool | None]:
    """The encoder that a trainer means by this prefix, and whether ComfyUI takes the prefix."""
    present = _present(fields, family)
    if family and (owners := [x for x in present if prefix in family.encoders[x]]):
        return owners[0] if len(owners) == 1 else "", True
    if len(present) == 1 and not fields.get("numbered"):
        return present[0], False
    for field in ("names", "unloaded"):
        for encoder, prefixes in fields.get(field, {}).items():
            if prefix in prefixes:
                return encoder, None if field == "names" and not family else False
    return "", False


def _present(fields: dict[str, Any], family: Family | None) -> list[str]:
    """The family's encoders of this architecture."""
    return [name for name in family.encoders if name in fields["names"]] if family else []


def _path(written: str, family: Family | None) -> Path | None:
    """The layer that is known under this path. Of several, that of an encoder of the family."""
    found = _paths().get(flat(written), [])
    if len(found) > 1 and (own := [x for x in found if _present(x.fields, family)]):
        return own[0]
    return found[0] if found else None


@cache
def _paths() -> dict[str, list[Path]]:
    """Every layer of every architecture, by each flat path under which it is known."""
    found: dict[str, list[Path]] = {}
    # A trainer's key that fits several is likeliest to be for the encoders that trainers number.
    for fields in sorted(architectures(), key=lambda x: not x.get("numbered")):
        own = dict(pairs(fields["layers"], fields["parts"]))
        own |= dict.fromkeys(expand(fields.get("unprefixed", ())), "")
        others = [*own.items(), *pairs(fields.get("aliases", ()), fields["parts"])]
        natives = {flat(x): native for native, other in others for x in (native, other) if x}
        for written, native in natives.items():
            found.setdefault(written, []).append(Path(fields, native, own[native]))
    return found
