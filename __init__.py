"""LoRA Spectra: inspect, shrink, align and merge LoRAs on their factors.

ComfyUI imports this folder as a node pack; pip installs it as ``lora_spectra``. Names resolve on
first use, so that importing the package loads neither torch nor ComfyUI.
"""

from importlib import import_module
from typing import Any

__version__ = "0.1.0"

WEB_DIRECTORY = "./web"

_HOMES = {
    "NODE_CLASS_MAPPINGS": ".nodes",
    "NODE_DISPLAY_NAME_MAPPINGS": ".nodes",
    "Lora": ".lora.value",
    "LoraError": ".lora.errors",
    "load": ".lora.files",
    "save": ".lora.saving",
    "convert": ".lora.conversion",
    "inspect": ".lora.analysis",
    "resize": ".lora.resizing",
    "align": ".lora.alignment",
    "merge": ".lora.merging",
    "compare": ".lora.comparison",
    "reweight": ".lora.weighting",
    "extract": ".lora.extraction",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name], __name__), name)
