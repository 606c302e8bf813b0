"""Which metadata a LoRA takes along when it is published or merged, and which is private."""

import re
from base64 import b64decode
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import PurePosixPath, PureWindowsPath

from ..core.notes import Note, note, warning
from ..core.recipe import Step, recorded_name
from ..core.value import Lora
from . import peft_folder
from .metadata import NETWORK_ARGUMENTS, RANK_FIELDS, TRIGGERS_FIELD, stated_triggers, trigger_words
from .preview import data_url
from .safetensors import HASH_FIELDS, LEGACY_HASH_FIELD

_LONGEST_CREDIT = 500  # A recipe has little room, and some files hold a whole licence.
_TITLE, _THUMBNAIL = "modelspec.title", "modelspec.thumbnail"
_SPEC_VERSION = "modelspec.sai_model_spec"
_SPEC_REQUIRES = {_TITLE, "modelspec.architecture", "modelspec.implementation"}
# Each trainer has private fields of its own, so we list the fields that may stay.
_TECHNICAL = {
    *(*RANK_FIELDS, *HASH_FIELDS, LEGACY_HASH_FIELD, NETWORK_ARGUMENTS, peft_folder.HEADER_FIELD),
    *("format", "ss_network_module", "ss_base_model_version", "ss_v2", "ss_clip_skip"),
    *(f"modelspec.{x}" for x in ("architecture", "implementation", "resolution")),
    "modelspec.prediction_type",
}
_FOR_READERS = {f"modelspec.{x}" for x in ("author", "description", "license", "usage_hint")}


def published(
    lora: Lora,
    *,
    title: str = "",
    triggers: Sequence[str] = (),
    preview: bytes | None = None,
    strip_training: bool = False,
) -> Lora:
    """The LoRA with other metadata. What is not given stays as it is.

    Args:
        lora: The LoRA. Its tensors are not touched.
        title: Its name in a model manager.
        triggers: Its trigger words.
        preview: The bytes of a PNG, JPEG or WebP file. Any prompt or workflow in it is removed.
        strip_training: Remove everything that may be private.
    """
    if strip_training:
        words = () if stated_triggers(lora.metadata) else trigger_words(lora.metadata)
        lora = _stripped(lora)
        if words and not any(map(str.strip, triggers)):
            text = (
                f"It states no trigger words, so it keeps the tags that its captions share as its "
                f"trigger words: {', '.join(words)}. To store others, give them yourself."
            )
            lora = lora.with_notes(warning("triggers_from_tags", text))
    given = {
        _TITLE: title.strip(),
        TRIGGERS_FIELD: ", ".join(filter(None, map(str.strip, triggers))),
        _THUMBNAIL: "" if preview is None else data_url(preview),
    }
    given = {field: value for field, value in given.items() if value}
    metadata = {**lora.metadata, **given}
    # A file may declare ModelSpec only if it has all the fields that the standard requires.
    if given and metadata.keys() >= _SPEC_REQUIRES:
        metadata.setdefault(_SPEC_VERSION, "1.0.0")
    elif given:
        metadata.pop(_SPEC_VERSION, None)
    return replace(lora, metadata=metadata)


def merged_metadata(loras: Sequence[Lora], weights: Sequence[float]) -> tuple[dict[str, str], Step]:
    """The metadata of a merge, and the fields to add to its step in the recipe.

    A merge is a new work, so it takes only technical fields and the trigger words of the LoRAs
    that it adds. The authors and licences of all inputs are recorded in the recipe.
    """
    metadata: dict[str, str] = {}
    for lora in reversed(loras):
        metadata |= _technical(lora.metadata)
    added = [lora for lora, weight in zip(loras, weights, strict=True) if weight > 0]
    if words := dict.fromkeys(word for lora in added for word in trigger_words(lora.metadata)):
        metadata[TRIGGERS_FIELD] = ", ".join(words)

    credits: list[dict[str, str]] = []
    for lora in loras:
        credits += _earlier_credits(lora.recipe)
        credit = {
            field: text[:_LONGEST_CREDIT]
            for field in ("author", "license")
            if (text := lora.metadata.get(f"modelspec.{field}") or lora.metadata.get(field))
        }
        if credit:
            credits.append({"input": recorded_name(lora.name), **credit})
    return metadata, {"credits": _distinct(credits)} if credits else {}


def notes_on_tags(loras: Sequence[Lora], weights: Sequence[float]) -> Iterator[Note]:
    """Names the tags that a merge states as its trigger words. Stripping it will keep those."""
    for lora, weight in zip(loras, weights, strict=True):
        words = [] if stated_triggers(lora.metadata) else trigger_words(lora.metadata)
        if words and weight > 0:
            text = (
                f"{lora.name} states no trigger words, so the merge takes the tags that its "
                f"captions share: {', '.join(words)}."
            )
            yield note("triggers_from_tags", text)


def without_hashes(metadata: Mapping[str, str]) -> dict[str, str]:
    """For a file whose tensors have changed. Model managers trust a hash that a file states."""
    hashes = {*HASH_FIELDS, LEGACY_HASH_FIELD}
    return {field: text for field, text in metadata.items() if field not in hashes}


def _stripped(lora: Lora) -> Lora:
    """The title goes too, because trainers fill it with the private name of the run."""
    metadata = _technical(lora.metadata)
    metadata |= {field: text for field, text in lora.metadata.items() if field in _FOR_READERS}
    if words := trigger_words(lora.metadata):
        metadata[TRIGGERS_FIELD] = ", ".join(words)
    with suppress(ValueError):  # A preview that we cannot clean is left out.
        encoded = lora.metadata.get(_THUMBNAIL, "").partition(",")[2]
        metadata[_THUMBNAIL] = data_url(b64decode(encoded))

    config = dict(lora.spelling.adapter_config)
    if _is_local_path(str(config.get("base_model_name_or_path"))):
        config["base_model_name_or_path"] = None
    # The recipe names the input files. Of all that it says, only the credits stay.
    credits = _distinct(
        {field: text for field, text in credit.items() if field != "input"}
        for credit in _earlier_credits(lora.recipe)
    )
    companions = peft_folder.needed_for_loading(lora.spelling.companions)
    return replace(
        lora,
        metadata=metadata,
        spelling=replace(lora.spelling, adapter_config=config, companions=companions),
        recipe=({"command": "credits", "credits": credits},) if credits else (),
        read_as=None,
    )


def _technical(metadata: Mapping[str, str]) -> dict[str, str]:
    """The fields that describe the base model and the tensors, unless they hold a path."""
    fields = {field: text for field, text in metadata.items() if field in _TECHNICAL}
    if re.search(r"/|\\\\", fields.get(NETWORK_ARGUMENTS, "")):
        del fields[NETWORK_ARGUMENTS]
    return fields


def _is_local_path(model: str) -> bool:
    """A name on a model hub, such as `org/model`, is not one."""
    has_folders = len(PureWindowsPath(model).parts) > 2 or "\\" in model
    return has_folders or PurePosixPath(model).is_absolute() or model.startswith((".", "~"))


def _earlier_credits(recipe: Sequence[Step]) -> Iterator[dict[str, str]]:
    for step in recipe:
        if isinstance(credits := step.get("credits"), list):
            yield from (credit for credit in credits if isinstance(credit, dict))


def _distinct(credits: Iterable[dict[str, str]]) -> list[dict[str, str]]:
    return [*{str(credit): credit for credit in credits}.values()]
