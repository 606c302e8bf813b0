"""The folder of a transformers model or a diffusers pipeline: what lies beside its weights."""

import json
import os
import re
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ...core.errors import LoraError
from .. import limits

CONFIG = "config.json"
_PIPELINE_INDEX = "model_index.json"
_DENOISER = re.compile(r"(unet|transformer|prior|decoder)(_\d)?")
_ENCODER = re.compile(r"text_encoder(_\d)?")
# The names that transformers and diffusers give to weights, to their shards and to their index.
_STANDARD_NAME = re.compile(r"(diffusion_)?(pytorch_)?model[.-].*|.*-of-\d+\..*|.*\.index\.json")
_WEIGHTS = re.compile(
    r".*\.(safetensors|sft|bin|pth?|ckpt|gguf|h5|msgpack|ot|onnx|onnx_data|tflite)"
    r"(\.index(\.\w+)?\.json)?",
    re.IGNORECASE,
)
_OTHER_FORMATS = re.compile(r"original|onnx|openvino|coreml|checkpoint-\d+")
_EMBEDDING = re.compile(
    r"(language_model\.)?(?:(?:model|transformer)\.)?(?:language_model\.|decoder\.)?"
    r"(?:embed_tokens|wte|word_embeddings)\.weight"
)
_WITH_HEAD = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")


class Tie(NamedTuple):
    """The keys of a head that is not stored, and of the embedding whose weight it shares."""

    head: str
    embedding: str


def folder_of(checkpoint: Path) -> Path | None:
    """The model's own folder. None for a file that may lie among those of other models."""
    if checkpoint.is_dir():
        return checkpoint
    has_config = checkpoint.with_name(CONFIG).is_file()
    return checkpoint.parent if has_config and _STANDARD_NAME.fullmatch(checkpoint.name) else None


def components(folder: Path) -> list[Path]:
    """Of a pipeline, the denoiser's folder and then the text encoders'. Empty for other folders."""
    if not (folder / _PIPELINE_INDEX).is_file():
        return []
    parts = sorted(x for x in folder.iterdir() if x.is_dir())
    denoisers = [x for x in parts if _DENOISER.fullmatch(x.name)]
    if len(denoisers) != 1:
        names = " and ".join(x.name for x in denoisers) or "no unet or transformer"
        raise LoraError(f"it is a pipeline with {names}: name the folder of one of its models")
    return [*denoisers, *(x for x in parts if _ENCODER.fullmatch(x.name))]


def read_config(folder: Path | None) -> dict[str, Any]:
    """The model's configuration, or nothing if it has none."""
    if folder is None or not (path := folder / CONFIG).is_file():
        return {}
    try:
        if path.stat().st_size > limits.CONFIG_BYTES:
            raise ValueError(f"it is over the limit of {limits.CONFIG_BYTES:,} bytes")
        config = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise LoraError(f"its {CONFIG} cannot be read: {error}") from error
    return config if isinstance(config, dict) else {}


def tie_of(config: Mapping[str, Any], keys: Collection[str]) -> Tie | None:
    """transformers stores no head for a language model that uses its embedding as the head."""
    has_head = any(name in str(config.get("architectures")) for name in _WITH_HEAD)
    stated = [x["tie_word_embeddings"] for x in _sections(config) if "tie_word_embeddings" in x]
    if not has_head or config.get("is_encoder_decoder") or (stated and not any(stated)):
        return None
    embeddings = [match for key in keys if (match := _EMBEDDING.fullmatch(key))]
    if len(embeddings) != 1 or any(key.endswith("lm_head.weight") for key in keys):
        return None
    return Tie(f"{embeddings[0][1] or ''}lm_head.weight", embeddings[0][0])


def with_own_head(config: dict[str, Any]) -> None:
    """Makes a configuration say that the head no longer shares the embedding's weight."""
    for section in _sections(config):
        section["tie_word_embeddings"] = False


def with_new_shape(config: dict[str, Any], old: tuple[int, ...], new: tuple[int, ...]) -> None:
    """Makes a configuration follow a weight that has gained tokens or input channels."""
    for section in _sections(config):
        if section.get("vocab_size") == old[0]:
            section["vocab_size"] = new[0]
    if old[1:2] != new[1:2] and config.get("in_channels") == old[1]:
        config["in_channels"] = new[1]
        if "out_channels" in config and config["out_channels"] is None:  # It meant "the same".
            config["out_channels"] = old[1]


def other_files(
    folder: Path, weights: Collection[Path], output: Path
) -> tuple[list[Path], list[Path]]:
    """The files that go along with changed `weights`, and those that hold the old weights again.

    Those would be loaded in place of the new ones, as a variant or by another program.
    """
    changed = {folder, *(path.parent for path in weights)}
    along, stale = list[Path](), list[Path]()
    for path in _files_below(folder, {os.path.realpath(output)}):
        is_copy = path.parent in changed or any(
            map(_OTHER_FORMATS.fullmatch, path.relative_to(folder).parts[:-1])
        )
        if path not in weights:
            (stale if is_copy and _WEIGHTS.fullmatch(path.name) else along).append(path)
    return along, stale


def _files_below(folder: Path, visited: set[str]) -> Iterator[Path]:
    """It follows links, as a model hub's cache needs, and skips hidden files such as `.git`."""
    visited = visited | {os.path.realpath(folder)}
    for path in sorted(x for x in folder.iterdir() if not x.name.startswith(".")):
        if path.is_file():
            yield path
        elif path.is_dir() and os.path.realpath(path) not in visited:
            yield from _files_below(path, visited)


def _sections(config: Any) -> list[Any]:
    """A model that also sees images has the settings of its language model in a section."""
    return [x for x in (config, config.get("text_config")) if isinstance(x, Mapping)]
