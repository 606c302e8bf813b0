"""The weights of a MODEL and a CLIP with their patches, made one at a time as they are read."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor


class PatchedWeights(Mapping[str, Tensor]):
    """Under the names that LoRA keys use.

    Clones share one module, which holds the patches of whichever was loaded last. Only
    `get_key_patches` gives the original weight whatever is loaded: [(weight, convert), *patches].
    """

    def __init__(self, model: Any, clip: Any) -> None:
        self._recipes: dict[str, list[Any]] = {}
        if model is not None:
            self._recipes |= model.get_key_patches("diffusion_model.")
        if clip is not None:
            self._recipes |= {f"text_encoders.{k}": v for k, v in clip.get_key_patches().items()}

    def __getitem__(self, key: str) -> Tensor:
        import comfy.lora

        (weight, convert), *patches = self._recipes[key]
        weight = convert(weight.detach().to("cpu", torch.float32, copy=True), inplace=True)
        return comfy.lora.calculate_weight(patches, weight, key)

    def __iter__(self) -> Iterator[str]:
        return iter(self._recipes)

    def __len__(self) -> int:
        return len(self._recipes)

    def drop_shared(self, other: "PatchedWeights") -> None:
        """Takes out of both the weights that are one unpatched tensor, which cannot differ."""
        for key in self._recipes.keys() & other._recipes.keys():
            mine, theirs = self._recipes[key], other._recipes[key]
            if len(mine) == len(theirs) == 1 and mine[0][0] is theirs[0][0]:
                del self._recipes[key], other._recipes[key]
