"""Converting a LoRA to another trainer's spelling."""

from ..core.arguments import check_lora
from ..core.value import Lora
from ..families.dialects import respell


def convert(lora: Lora, dialect: str | None = None) -> Lora:
    """Return the LoRA as it is written in a dialect.

    Every change to a weight stays as it was, and every layer keeps its kind. q, k and v are fused
    or split as the dialect has them.

    Args:
        lora: The LoRA to convert.
        dialect: "kohya", "diffusers" or "comfy". With None, each key that ComfyUI takes stays.
    """
    check_lora(lora)
    return respell(lora, dialect)
