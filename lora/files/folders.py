"""A LoRA as PEFT's folder holds it."""

from dataclasses import replace
from typing import Any

from ..core.errors import LoraError
from ..core.layers import Layer, LowRank
from ..core.spelling import B_A, EMBEDDING, Key
from ..core.value import Lora
from ..families import fusion
from ..families.stems import PEFT_PREFIX, family_of
from ..families.writing import peft_path
from . import peft

MAGNITUDE = ".lora_magnitude_vector"
# The target modules are listed in full, so nothing may narrow them further.
_SELECTORS = ("layers_to_transform", "layers_pattern", "exclude_modules")


def as_peft(lora: Lora) -> tuple[Lora, dict[str, Any]]:
    """A rounded LoRA under PEFT's keys, and the configuration that gives it a scale of 1."""
    family, old = family_of(lora.spelling), lora.spelling.keys
    layers = fusion.split(lora.layers, family) if family else dict(lora.layers)
    if family:
        lora = replace(lora, vectors=fusion.split_vectors(lora.vectors, family))
    dora = any(layer.magnitude is not None for layer in layers.values())
    keys, ranks = {}, {}
    for name, layer in layers.items():
        module = peft_path(name, lora.spelling)
        if module is None:
            raise _unfit("PEFT's path for it is not known", name)
        layers[name] = _plain(layer, name, dora)
        pair = EMBEDDING if name in old and old[name].pair == EMBEDDING else B_A
        keys[name], ranks[module] = Key(PEFT_PREFIX + module, pair, False), layer.rank
    if not layers:
        raise _unfit("it has no layers", None)
    biases = {f"{name}.bias" for name in layers}
    if lora.vectors and lora.vectors.keys() != biases:
        raise _unfit(
            "PEFT takes a bias for every layer or for none", min(lora.vectors.keys() ^ biases)
        )
    keys |= {name: keys[name[:-5]]._replace(ending=".lora_B.bias") for name in lora.vectors}
    for name in lora.carried:
        if not name.startswith(PEFT_PREFIX):
            raise _unfit("PEFT has no place for this tensor", name)
        keys[name] = Key(name)

    config = dict(lora.spelling.adapter_config)
    if config.get("peft_type", "LORA") != "LORA":
        config = {
            key: config[key] for key in ("base_model_name_or_path", "task_type") & config.keys()
        }
    config = {key: value for key, value in config.items() if key not in _SELECTORS}
    config |= peft.unit_scale_config(ranks) | {"use_dora": dora, "init_lora_weights": True}
    if lora.vectors or "lora_bias" in config:
        config["lora_bias"] = bool(lora.vectors)
    return replace(lora, layers=layers, spelling=replace(lora.spelling, keys=keys)), config


def _plain(layer: Layer, name: str, dora: bool) -> LowRank:
    if not isinstance(layer, LowRank):
        raise _unfit("it is no plain LoRA layer; resizing makes it one", name)
    if not dora:
        return layer
    if layer.magnitude is None or len(layer.magnitude) != layer.shape[0]:
        raise _unfit("PEFT's DoRA has a magnitude for every output of every layer", name)
    shape = (1, -1, *[1] * len(layer.kernel)) if layer.kernel else (-1,)
    return replace(layer, magnitude=layer.magnitude.reshape(shape))


def _unfit(cause: str, layer: str | None) -> LoraError:
    return LoraError(f"no PEFT folder can hold it: {cause}. Save it as .safetensors", layer=layer)
