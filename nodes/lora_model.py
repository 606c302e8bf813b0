"""To and from LORA_MODEL, the state dict that ComfyUI's own training nodes pass around."""

import torch
from torch import Tensor

from ..lora.core.value import Lora
from ..lora.files.loading import from_state_dict
from ..lora.operations.save import to_state_dict
from .schema import LORA, Node, field


class FromLoraModel(Node):
    """Takes ComfyUI's own in-memory LoRA, such as the result of Train LoRA."""

    title = "From LORA_MODEL"
    menu = "connect"
    OUTPUT_NODE = False  # It has no panel.
    required = {"lora_model": field("LORA_MODEL", "A LoRA from ComfyUI's own nodes.")}
    outputs = {"lora": (LORA, "The same LoRA, for the Spectra nodes.")}

    def run(self, lora_model: dict[str, Tensor]) -> tuple[Lora]:
        tensors = {key: tensor.detach().cpu() for key, tensor in lora_model.items()}
        return (from_state_dict(tensors, name="LORA_MODEL"),)


class ToLoraModel(Node):
    """Hands a LoRA to ComfyUI's own in-memory nodes, such as Load LoRA Model."""

    title = "To LORA_MODEL"
    menu = "connect"
    OUTPUT_NODE = False  # It has no panel.
    required = {"lora": field(LORA, "A LoRA from a Spectra node.")}
    outputs = {"lora_model": ("LORA_MODEL", "The same LoRA, for ComfyUI's own nodes.")}

    def run(self, lora: Lora) -> tuple[dict[str, Tensor]]:
        return (to_state_dict(lora, dtype=torch.float32),)
