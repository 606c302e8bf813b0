"""Merging the tensors that are no additive change, such as trained heads and bundled embeddings.

A trained tensor T replaces a weight W, so a merge should have W + Σ wᵢ · (Tᵢ − W). That needs the
base model, unless the weights add up to 1, or all inputs set the same values at a weight of 1.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ...core.accounting import leave_out, with_omissions_scaled
from ...core.errors import LoraError
from ...core.spelling import Spelling
from ...core.value import Lora
from ...files import peft_folder
from ...files.checkpoints import Checkpoint
from ..trained_tensors import NEEDS_BASE, as_changes, trained_tensors

_NOT_IN_BASE = "it cannot be weighted, because it replaces no whole weight of the base"
_SCALES_OTHERS = (
    "it would scale the other LoRAs' part of its layer too. Convert this LoRA for ComfyUI first"
)
_TOKENS = "trainable_token_indices"


def mergeable(
    loras: Sequence[Lora],
    weights: Sequence[float],
    averages: bool,
    rescaled: bool,
    base: Checkpoint | None,
    partial: bool,
) -> list[Lora]:
    """The inputs with only such carried tensors as `merged_carried` can combine.

    With `averages`, a tensor's weights are divided by their sum. With `rescaled`, the inputs will
    get further factors.
    """
    pairs = [(lora, weight) for lora, weight in zip(loras, weights, strict=True) if weight]
    changed = {name for lora, _ in pairs for name in (*lora.layers, *lora.vectors)}
    causes: dict[str, str] = {}
    for name in dict.fromkeys(name for lora, _ in pairs for name in lora.carried):
        owners, shares = zip(*((x, w) for x, w in pairs if name in x.carried), strict=True)
        agree = all(_equal(x.carried[name], owners[0].carried[name]) for x in owners)
        if (path := trained_tensors(owners[0]).get(name)) is None:
            if not agree:
                causes[name] = "it is not an additive change, and the inputs differ in it"
            elif _would_scale_others(name, owners[0], [lora for lora, _ in pairs]):
                causes[name] = _SCALES_OTHERS
        elif len({(x.carried[name].shape, _tokens(x, name)) for x in owners}) > 1:
            causes[name] = "the inputs have it in different shapes, or for different tokens"
        elif not changed.isdisjoint((path, f"{path}.weight")) and len(pairs) > 1:
            causes[name] = "it replaces a weight that another tensor changes"
        elif rescaled or not (averages or _is_whole(shares) or (agree and {*shares} == {1})):
            causes[name] = NEEDS_BASE

    results = []
    for lora, weight in zip(loras, weights, strict=True):
        weighted = [name for name in lora.carried if weight and causes.get(name) == NEEDS_BASE]
        if weighted and base is not None:
            lora = as_changes(lora, base, weighted)
        elif weighted and not partial:
            code = "needs_replaced_weight"
            raise LoraError(NEEDS_BASE, file=lora.name, layer=weighted[0], code=code)
        own = {name: causes[name] for name in lora.carried if weight and name in causes}
        if base is not None:
            own |= dict.fromkeys(own.keys() & weighted, _NOT_IN_BASE)
        share = weight / math.fsum(weights) if averages else weight
        results.append(leave_out(with_omissions_scaled(lora, share), own, partial, share))
    return results


def merged_carried(loras: Sequence[Lora], weights: Sequence[float]) -> dict[str, Tensor]:
    """Of `mergeable` inputs: the tensor that they agree on, or else their weighted mean."""
    merged = {}
    for name in dict.fromkeys(name for lora in loras for name in lora.carried):
        terms = [
            (x.carried[name], w) for x, w in zip(loras, weights, strict=True) if name in x.carried
        ]
        merged[name] = first = terms[0][0]
        if not all(_equal(tensor, first) for tensor, _ in terms):
            total = math.fsum(weight for _, weight in terms)
            parts = [x.to(first.device).float() * (weight / total) for x, weight in terms]
            merged[name] = torch.stack(parts).sum(0).to(first.dtype)
    return merged


def merged_spelling(first: Lora, loras: Sequence[Lora]) -> Spelling:
    """The first input's spelling, with what PEFT must know of the others' trained tensors."""
    config, spellings = dict(first.spelling.adapter_config), [x.spelling for x in loras]
    for other in (x.adapter_config for x in spellings):
        if saved := other.get("modules_to_save"):
            config["modules_to_save"] = sorted({*(config.get("modules_to_save") or ()), *saved})
        if other.get(_TOKENS):
            config[_TOKENS] = other[_TOKENS]
    # The report's error does not cover biases and norms, so their sums are never stored as fp8.
    dtypes = (x.vector_dtype for x in (first.spelling, *spellings) if x.vector_dtype)
    return replace(
        first.spelling,
        vector_dtype=next((x for x in dtypes if x.itemsize > 1), None),
        adapter_config=config,
        originals={name: x for spelling in spellings for name, x in spelling.originals.items()},
        parameters={name: x for spelling in spellings for name, x in spelling.parameters.items()},
        companions=peft_folder.needed_for_loading(first.spelling.companions),
    )


def _would_scale_others(name: str, owner: Lora, loras: Sequence[Lora]) -> bool:
    """Whether this is a `.scalar` that has lost its layer, which another input has."""
    layer, _, role = name.rpartition(".")
    is_shared = any(layer in x.layers and name not in x.carried for x in loras)
    return role == "scalar" and is_shared and bool((owner.carried[name].float() != 1).any())


def _is_whole(weights: Sequence[float]) -> bool:
    return math.isclose(math.fsum(weights), 1, rel_tol=1e-6)


def _tokens(lora: Lora, name: str) -> str:
    return str(lora.spelling.adapter_config.get(_TOKENS)) if "_tokens_delta" in name else ""


def _equal(a: Tensor, b: Tensor) -> bool:
    return a is b or a.cpu().double().equal(b.cpu().double())
