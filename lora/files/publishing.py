"""The metadata that model managers show, and what a trainer leaves there that is private.

The field names are those of Stability AI's ModelSpec and of kohya's scripts.
"""

from base64 import b64encode
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath, PureWindowsPath

from ..core.errors import LoraError, in_file
from ..core.value import Lora
from . import peft
from .metadata import NETWORK_ARGUMENTS, RANK_FIELDS, TRIGGERS_FIELD
from .writer import HASH_FIELDS, LEGACY_HASH_FIELD

PREVIEW_BYTES = 2_000_000  # every loader reads the whole header
_THUMBNAIL = "modelspec.thumbnail"
_SPEC = ("sai_model_spec", "architecture", "implementation", "resolution", "prediction_type")
_CREDITS = (
    "title",
    "author",
    "description",
    "license",
    "usage_hint",
    "trigger_phrase",
    "thumbnail",
)
# Each trainer has its own private fields, so stripping lists those that stay.
_PUBLIC = {
    *(f"modelspec.{field}" for field in (*_SPEC, *_CREDITS)),
    *(*RANK_FIELDS, *HASH_FIELDS, LEGACY_HASH_FIELD, NETWORK_ARGUMENTS, peft.HEADER_FIELD),
    *("format", "ss_network_module", "ss_base_model_version", "ss_v2", "ss_clip_skip"),
}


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
        triggers: The words that call it up.
        preview: The bytes of a PNG, JPEG or WebP file.
        strip_training: Drop all but the fields above, the credits, and what describes the tensors.
    """
    if strip_training:
        lora = _stripped(lora)
    phrase = ", ".join(filter(None, map(str.strip, triggers)))
    thumbnail = "" if preview is None else _data_url(preview)
    given = {"modelspec.title": title.strip(), TRIGGERS_FIELD: phrase, _THUMBNAIL: thumbnail}
    given = {field: value for field, value in given.items() if value}
    spec = {"modelspec.sai_model_spec": "1.0.0"} if given else {}
    return replace(lora, metadata={**spec, **lora.metadata, **given})


def read_preview(path: Path) -> bytes:
    """An image file's bytes, once they are known to do as a preview."""
    with in_file(str(path)), path.open("rb") as file:
        _data_url(picture := file.read(PREVIEW_BYTES + 1))
    return picture


def _stripped(lora: Lora) -> Lora:
    """The recipe goes too: it names the files that went in."""
    metadata = {field: value for field, value in lora.metadata.items() if field in _PUBLIC}
    if "/" in (arguments := metadata.get(NETWORK_ARGUMENTS, "")) or "\\\\" in arguments:
        del metadata[NETWORK_ARGUMENTS]
    config = dict(lora.spelling.adapter_config)
    base = str(config.get("base_model_name_or_path"))
    # A name on a model hub has one slash at most.
    if (
        len(PureWindowsPath(base).parts) > 2
        or PurePosixPath(base).is_absolute()
        or base[:1] in ".~"
    ):
        config["base_model_name_or_path"] = None
    spelling = replace(lora.spelling, adapter_config=config)
    return replace(lora, metadata=metadata, spelling=spelling, recipe=())


def _data_url(picture: bytes) -> str:
    marks = {"png": picture[:4] == b"\x89PNG", "jpeg": picture[:3] == b"\xff\xd8\xff"}
    marks["webp"] = picture[:4] == b"RIFF" and picture[8:12] == b"WEBP"
    kind = next((kind for kind, found in marks.items() if found), None)
    if kind is None:
        raise LoraError("the preview must be a PNG, JPEG or WebP image")
    if len(picture) > PREVIEW_BYTES:
        raise LoraError(f"the preview must be under {PREVIEW_BYTES / 1e6:g} MB: make it smaller")
    return f"data:image/{kind};base64,{b64encode(picture).decode()}"
