"""Which of a checkpoint's tensors are the model's and the text encoders', and their names there."""

import re
from collections.abc import Callable, Mapping
from itertools import pairwise

from torch import Tensor

from ...core.spelling import COMFY
from ...families.encoders import PREFIX
from .shards import Fetch

_UNPATCHED = ("first_stage_model.", "vae.", "model_ema.", "cond_stage_model.", "conditioner.")
_CLIP = re.compile(
    r"(?:cond_stage_model|conditioner\.embedders\.0)\.transformer\.(?:text_model\.)?(.+)"
    r"|text_model\.(.+)"
)
_OPEN_CLIP = re.compile(r"(cond_stage_model|conditioner\.embedders\.(\d))\.model\.(.+)")
_OPEN_CLIP_BLOCK = re.compile(r"transformer\.resblocks\.(\d+)\.(.+)[._](weight|bias)")
_OPEN_CLIP_LEAVES = {
    "ln_1": "layer_norm1",
    "ln_2": "layer_norm2",
    "mlp.c_fc": "mlp.fc1",
    "mlp.c_proj": "mlp.fc2",
    "attn.out_proj": "self_attn.out_proj",
}
_OPEN_CLIP_ENDS = {
    "positional_embedding": "text_model.embeddings.position_embedding.weight",
    "token_embedding.weight": "text_model.embeddings.token_embedding.weight",
    "ln_final.weight": "text_model.final_layer_norm.weight",
    "ln_final.bias": "text_model.final_layer_norm.bias",
    "text_projection.weight": "text_projection.weight",
}
_DEPTH = re.compile(r"(?:resblocks|layers)\.(\d+)\.")


def by_lora_names(tensors: Mapping[str, Fetch]) -> tuple[dict[str, Fetch], list[str], bool]:
    """The tensors that a LoRA can change, the keys of the others, and whether the model's paths
    are known to be native. Those paths come without their prefix, whatever it was."""
    named: dict[str, Fetch] = {}
    model, others = {}, []
    lone, open_clip = (_by_depth(tensors, start) for start in ("text_model.", ".model."))
    for key, fetch in tensors.items():
        if key.startswith(PREFIX):
            named[key] = fetch
        elif match := _CLIP.fullmatch(key):
            encoder = "clip_l" if match[1] else lone
            named[f"{PREFIX}{encoder}.transformer.text_model.{match[1] or match[2]}"] = fetch
        elif (match := _OPEN_CLIP.fullmatch(key)) and (parts := _open_clip(match[3], fetch)):
            encoder = "clip_g" if match[2] == "1" or open_clip == "clip_g" else "clip_h"
            named |= {f"{PREFIX}{encoder}.transformer.{path}": x for path, x in parts.items()}
        elif key.startswith(_UNPATCHED):
            others.append(key)
        else:
            model[key] = fetch
    native = any(COMFY.prefix in key for key in model)
    wrapper = _wrapper(list(model))
    for key, fetch in model.items():
        path = key.partition(COMFY.prefix)[2] if native else key[len(wrapper) :]
        if path:
            # Flux's files call a norm's weight its scale; ComfyUI does not.
            named[re.sub(r"(?<=_norm\.)scale$", "weight", path)] = fetch
        else:
            others.append(key)
    return named, others, native


def _wrapper(keys: list[str]) -> str:
    """What all keys start with, short of a stack of blocks or a layer."""
    wrapper = ""
    columns = list(zip(*(key.split(".") for key in keys), strict=False))
    for steps, following in pairwise(columns):
        if len(set(steps)) > 1 or following[0].isdigit() or following[0] in ("weight", "bias"):
            break
        wrapper += f"{steps[0]}."
    return wrapper


def _by_depth(tensors: Mapping[str, Fetch], mark: str) -> str:
    """The three CLIPs have 12, 24 and 32 blocks."""
    found = (_DEPTH.search(key) for key in tensors if mark in key)
    last = max((int(match[1]) for match in found if match), default=0)
    return "clip_g" if last >= 24 else "clip_h" if last >= 12 else "clip_l"


def _open_clip(path: str, fetch: Fetch) -> dict[str, Fetch]:
    """Under the paths that ComfyUI converts it to."""

    def changed(how: Callable[[Tensor], Tensor]) -> Fetch:
        return lambda device: how(fetch(device))

    def third(index: int) -> Fetch:
        return changed(lambda tensor: tensor.tensor_split(3)[index])

    if path == "text_projection":
        return {"text_projection.weight": changed(Tensor.t)}
    if not (match := _OPEN_CLIP_BLOCK.fullmatch(path)):
        return {_OPEN_CLIP_ENDS[path]: fetch} if path in _OPEN_CLIP_ENDS else {}
    block, leaf, end = f"text_model.encoder.layers.{match[1]}", match[2], match[3]
    if leaf == "attn.in_proj":
        return {f"{block}.self_attn.{x}_proj.{end}": third(i) for i, x in enumerate("qkv")}
    return {f"{block}.{_OPEN_CLIP_LEAVES[leaf]}.{end}": fetch} if leaf in _OPEN_CLIP_LEAVES else {}
