"""The weights of a MODEL and a CLIP with their patches, made one at a time as they are read."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...lora.core.errors import LoraError


class _Source(NamedTuple):
    key: str  # in its module
    weight: Tensor
    dequantise: Callable[..., Tensor] | None
    patches: list[Any]


class PatchedWeights(Mapping[str, Tensor]):
    """In float32, under the names that LoRA keys use."""

    def __init__(self, model: Any, clip: Any) -> None:
        self._sources: dict[str, _Source] = {}
        if model is not None:
            self._sources |= {x.key: x for x in _sources(model, "diffusion_model.")}
        if clip is not None:
            self._sources |= {f"text_encoders.{x.key}": x for x in _sources(clip.patcher, "")}

    def __getitem__(self, name: str) -> Tensor:
        import comfy.lora

        key, weight, dequantise, patches = self._sources[name]
        if key.endswith(".weight") and not (dequantise or weight.is_floating_point()):
            cause = "its weights are packed, as in GGUF or NF4: load the model unquantised"
            raise LoraError(cause, layer=name)
        weight = weight.to("cpu", torch.float32, copy=True)
        if dequantise:
            weight = dequantise(weight, inplace=True)
        return comfy.lora.calculate_weight(patches, weight, key)

    def __iter__(self) -> Iterator[str]:
        return iter(self._sources)

    def __len__(self) -> int:
        return len(self._sources)

    def drop_shared(self, other: "PatchedWeights") -> None:
        """Takes out of both the weights that are one unpatched tensor, which cannot differ."""
        for name in self._sources.keys() & other._sources.keys():
            mine, theirs = self._sources[name], other._sources[name]
            if mine.weight is theirs.weight and not mine.patches and not theirs.patches:
                del self._sources[name], other._sources[name]


def _sources(patcher: Any, prefix: str) -> Iterator[_Source]:
    """What ComfyUI's `get_key_patches` gives. That itself raises on a quantised model."""
    import comfy.model_patcher
    import comfy.utils

    for key in patcher.model_state_dict(prefix):
        path, _, attribute = key.rpartition(".")
        quantised = path and hasattr(comfy.utils.get_attr(patcher.model, path), "convert_weight")
        if quantised and attribute not in ("weight", "bias"):
            continue  # its scales, which dequantising applies
        weight, _, dequantise = comfy.model_patcher.get_key_weight(patcher.model, key)
        # Clones share one module, which holds the patches of whichever was loaded last.
        if key in patcher.backup:
            weight = patcher.backup[key].weight
        if key in patcher.hook_backup:
            weight = patcher.hook_backup[key][0]
        yield _Source(key, weight, dequantise, patcher.patches.get(key, []))
