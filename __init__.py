"""LoRA Spectra: inspect, shrink, align and merge LoRAs on their factors.

ComfyUI imports this folder as a node pack; pip installs it as ``lora_spectra``. Names resolve on
first use, so that importing the package loads neither torch nor ComfyUI.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # for editors and type checkers
    from .lora.alignment import align
    from .lora.analysis import inspect
    from .lora.comparison import compare
    from .lora.conversion import convert
    from .lora.dora import dora_to_lora
    from .lora.errors import LoraError
    from .lora.extraction import extract
    from .lora.files import load
    from .lora.merging import merge
    from .lora.resizing import resize
    from .lora.saving import save
    from .lora.value import Lora
    from .lora.weighting import reweight

__version__ = "0.1.0"

__all__ = [
    "Lora",
    "LoraError",
    "align",
    "compare",
    "convert",
    "dora_to_lora",
    "extract",
    "inspect",
    "load",
    "merge",
    "resize",
    "reweight",
    "save",
]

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
    "dora_to_lora": ".lora.dora",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name], __name__), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
