"""Carried tensors that take the place of a weight: trained heads, biases, norms and tokens.

PEFT saves what it trained whole under the weight's own path. ComfyUI's ending for that is
`.set_weight`. Such a tensor is a change only together with the weight that it replaces.
"""

from __future__ import annotations

import re
from enum import IntEnum
from typing import TYPE_CHECKING, NamedTuple

from ..core.value import Lora
from .family import Spans
from .names import PEFT_PREFIX

if TYPE_CHECKING:
    from torch import Tensor

# The modules that PEFT wraps around a trained one. Some files also have the adapter's name.
_WRAPPERS = re.compile(r"\.(?:base_layer|token_adapter|modules_to_save(?:\.[\w-]+(?=\.))?)(?=\.)")
_TOKENS = re.compile(r"(.+)\.token_adapter\.trainable_tokens_delta(?:\.[\w-]+)?")
_EMBEDDINGS = ("embed_tokens", "embed_in", "wte", "word_embeddings", "shared")
_OTHER_TABLES = (
    *("wpe", "position_embeddings", "token_type_embeddings", "relative_attention_bias"),
    *("token_embedding", "position_embedding", "embed_positions", "embedding_table"),
)
_HEADS = ("lm_head", "embed_out")


class Stage(IntEnum):
    """The order in which the changes to one weight apply. Within a stage they apply in turn."""

    BASE = 0  # PEFT saves the weight under a LoRA layer too, if that is an embedding or a head.
    TOKENS = 1
    LORAS = 2


class Replacement(NamedTuple):
    path: str  # as in a `Model`, where a weight's path has no `.weight`
    values: Tensor
    stage: Stage = Stage.LORAS
    rows: Spans | None = None  # of the trained tokens


def replacement(lora: Lora, name: str) -> Replacement | None:
    """What this carried tensor replaces, or None if it is not of that kind."""
    values = lora.carried[name]
    if name.endswith(".set_weight"):
        return Replacement(name.removesuffix(".set_weight"), values)
    if not name.startswith(PEFT_PREFIX) or not values.is_floating_point():
        return None
    path = name.removeprefix(PEFT_PREFIX)
    if match := _TOKENS.fullmatch(path):
        rows = [(index, index + 1) for index in _token_indices(lora, match[1])]
        return Replacement(match[1], values, Stage.TOKENS, rows) if rows else None
    stage = Stage.BASE if path.endswith(".base_layer.weight") else Stage.LORAS
    return Replacement(_WRAPPERS.sub("", path).removesuffix(".weight"), values, stage)


def is_embedding(path: str) -> bool:
    """Whether this is the table of a language model's tokens."""
    return path.rpartition(".")[2] in _EMBEDDINGS


def is_lookup_table(path: str) -> bool:
    """Whether this is a name that transformers or diffusers gives to a `torch.nn.Embedding`."""
    return path.rpartition(".")[2] in (*_EMBEDDINGS, *_OTHER_TABLES)


def has_a_row_per_token(path: str) -> bool:
    """Whether a weight gets more or fewer rows when the vocabulary changes."""
    return path.removesuffix(".bias").rpartition(".")[2] in (*_EMBEDDINGS, *_HEADS)


def is_new_head(lora: Lora, path: str) -> bool:
    """Whether this is a head for another task, such as a classifier, which the base may lack."""
    config, module = lora.spelling.adapter_config, path.removesuffix(".bias")
    has_own_head = config.get("task_type") in ("SEQ_CLS", "TOKEN_CLS", "QUESTION_ANS")
    heads = ("classifier", "pre_classifier", "score", "qa_outputs")
    return has_own_head and module.partition(".")[0] in heads


def _token_indices(lora: Lora, module: str) -> list[int]:
    """PEFT's configuration has one list, or a list for each embedding."""
    stated = lora.spelling.adapter_config.get("trainable_token_indices")
    if isinstance(stated, dict):
        stated = next((x for end, x in stated.items() if f".{module}".endswith(f".{end}")), None)
    is_valid = isinstance(stated, list) and all(type(x) is int and x >= 0 for x in stated)
    return list(stated or ()) if is_valid else []
