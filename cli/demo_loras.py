"""The made-up LoRAs of the demo, and the check of their merge against dense matrices."""

from itertools import product

import torch

from ..lora.core.value import Lora
from ..lora.files.loading import from_state_dict

_BLOCKS, _WIDTH, _RANK = 4, 256, 16


def training_run(seed: int) -> Lora:
    """A common concept, some noise of its own, and its own rotation of the factors."""
    concept, own = torch.Generator().manual_seed(0), torch.Generator().manual_seed(seed)

    def factor() -> torch.Tensor:
        common, noise = (torch.randn(_WIDTH, _RANK, generator=g) for g in (concept, own))
        return 0.02 * (common + 0.8 * noise)

    tensors = {}
    for block, part in product(range(_BLOCKS), ("query", "key", "value")):
        strengths = (0.45 + 0.12 * block) ** torch.arange(_RANK)
        rotation = torch.linalg.qr(torch.randn(_RANK, _RANK, generator=own)).Q
        stem = f"diffusion_model.blocks.{block}.attention.{part}"
        tensors[f"{stem}.lora_up.weight"] = factor() * strengths @ rotation
        tensors[f"{stem}.lora_down.weight"] = (factor() @ rotation).T
    return from_state_dict(tensors, name="demo")


def dense(lora: Lora) -> torch.Tensor:
    """The changes of all layers, which have one shape."""
    return torch.stack([lora.layers[name].dense() for name in sorted(lora.layers)])
