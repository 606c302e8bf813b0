"""Which of a DoRA's two meanings the running ComfyUI has. lora/spectral/dora.py explains them."""

from collections.abc import Iterable

import torch

from ...lora.core.value import Lora

AUTO = "auto"


def chosen_meaning(choice: str, loras: Iterable[Lora]) -> str:
    """The value of a node's `dora` input, as the argument of a verb."""
    if choice != AUTO:
        return choice
    magnitudes = (layer.magnitude for lora in loras for layer in lora.layers.values())
    by_output = any(x is not None and len(x) > 1 for x in magnitudes)
    return host_meaning() if by_output else "trainer"  # The two agree on all other DoRAs.


def host_meaning() -> str:
    """ComfyUI applies a tiny DoRA that doubles a weight. A trainer's norms would undo that."""
    import comfy.lora

    parts = {"lora_up.weight": torch.eye(2), "lora_down.weight": torch.eye(2)}
    tensors = {f"a.{ending}": x for ending, x in (parts | {"dora_scale": torch.ones(2, 1)}).items()}
    (patch,) = comfy.lora.load_lora(tensors, {"a": "a.weight"}).values()
    weight = comfy.lora.calculate_weight([(1.0, patch, 1.0, None, None)], torch.eye(2), "a.weight")
    return "comfyui" if weight[0, 0] > 1.5 else "trainer"
