"""The LoRA that the patches of a MODEL and a CLIP add up to, made from their own factors."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ...lora.core.accounting import is_setting
from ...lora.core.errors import LoraError
from ...lora.core.layers import LowRank
from ...lora.core.notes import note
from ...lora.core.value import Lora
from ...lora.files.loading import from_state_dict
from .weights import bypass_patches, parameter

NAME = "patches"
# For each of ComfyUI's adapters, the key that each of its `weights` had in a file.
_ENDINGS = {
    "lora": "lora_up.weight lora_down.weight alpha lora_mid.weight dora_scale reshape_weight",
    "loha": "hada_w1_a hada_w1_b alpha hada_w2_a hada_w2_b hada_t1 hada_t2 dora_scale",
    "lokr": "lokr_w1 lokr_w2 alpha lokr_w1_a lokr_w1_b lokr_w2_a lokr_w2_b lokr_t2 dora_scale",
}


def lora_of_patches(model: Any, clip: Any) -> Lora:
    """Either may be None. A patch that is no additive change is a LoraError."""
    tensors: dict[str, Tensor] = {}
    notes: list[str] = []
    for patcher, prefix in ((model, ""), (clip and clip.patcher, "text_encoders.")):
        if patcher is None:
            continue
        if patcher.injections.keys() - {"bypass_lora"} or patcher.hook_patches:
            notes = ["Hooks patch no weight, and are not included."]
        bypassed = bypass_patches(patcher)
        for key in {**patcher.patches, **bypassed}:
            patches = [*patcher.patches.get(key, ()), *bypassed.get(key, ())]
            active = [patch for patch in patches if patch[0] or patch[2] != 1]  # see `_factors`
            if (weight := parameter(patcher.model, key)) is not None:
                tensors |= _entries(prefix + key, weight.shape, active)
            elif active and not is_setting(key):
                raise _needs_the_base(key)
    if not tensors:
        raise LoraError(" ".join(["nothing is patched: connect this after a LoRA loader.", *notes]))
    lora = from_state_dict(tensors, name=NAME)
    return lora.with_notes(*(note("hooks_left_out", text) for text in notes))


def _entries(key: str, shape: torch.Size, patches: list[Any]) -> Iterator[tuple[str, Tensor]]:
    """One weight's keys and tensors in a LoRA file: factors side by side, or else a difference."""
    import comfy.lora

    factors = [_factors(key, shape, *patch) for patch in patches]
    stem, _, part = key.rpartition(".")
    if None in factors:
        ending = {"weight": "diff", "bias": "diff_b"}.get(part, f"{part}.diff")
        yield f"{stem}.{ending}", comfy.lora.calculate_weight(patches, torch.zeros(shape), key)
    elif pairs := [pair for pair in factors if pair]:
        up, down = torch.cat([x.up for x in pairs], 1), torch.cat([x.down for x in pairs])
        stem = stem if part == "weight" else key
        yield f"{stem}.lora_up.weight", up.reshape(*up.shape, *[1] * (len(shape) - 2))
        yield f"{stem}.lora_down.weight", down.reshape(-1, *shape[1:])


def _factors(
    key: str, shape: torch.Size, strength: float, patch: Any, kept: float, part: Any, function: Any
) -> LowRank | None:
    """Of a change to the whole weight, with the strength in `up`; None if it is a dense change.

    The last five arguments are a patch as ComfyUI keeps it. `kept` scales the weight itself, `part`
    is (dimension, start, length) in a fused weight, and `function` rearranges the change.
    """
    endings = _ENDINGS.get(getattr(patch, "name", ""), "").split()
    weights = zip(endings, patch.weights, strict=True) if endings else ()
    held = {ending: weight for ending, weight in weights if weight is not None}
    is_difference = isinstance(patch, tuple) and (len(patch) == 1 or patch[0] == "diff")
    if kept != 1 or not (held or is_difference) or held.keys() & {"dora_scale", "reshape_weight"}:
        raise _needs_the_base(key)
    if is_difference:
        if not part and (patch[0] if len(patch) == 1 else patch[1][0]).shape != shape:
            raise _needs_the_base(key)
        return None
    file = {f"layer.{ending}": torch.as_tensor(x).detach().cpu() for ending, x in held.items()}
    (layer,) = from_state_dict(file, name=NAME).layers.values()
    pair, (axis, start, length) = layer.low_rank(), part or (0, 0, shape[0])
    if axis or function:
        return None
    if pair.shape != (length, math.prod(shape[1:])):
        cause = "a patch is {}×{}, which the weight is not, so ComfyUI skips it".format(*pair.shape)
        raise LoraError(cause, layer=key)
    up = torch.zeros(shape[0], pair.rank)
    up[start : start + length] = pair.up.float() * (strength * pair.scale)
    return LowRank(up, pair.down.float())


def _needs_the_base(key: str) -> LoraError:
    cause = (
        "its patch depends on the model's own weights, as a DoRA or a model merge does. "
        "Use Extract LoRA from Models"
    )
    return LoraError(cause, layer=key)
