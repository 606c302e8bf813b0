"""LoRA Spectra: inspect, shrink, align and merge LoRAs on their factors.

ComfyUI imports this folder as a node pack; pip installs it as ``lora_spectra``. Names resolve on
first use, so that importing the package loads neither torch nor ComfyUI.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # for editors and type checkers
    from .lora.collection.history import history
    from .lora.collection.scan import scan
    from .lora.collection.similar import similar
    from .lora.core.errors import LoraError
    from .lora.core.value import Lora
    from .lora.files import load
    from .lora.operations.align import align
    from .lora.operations.bake.baking import bake
    from .lora.operations.calibrate import calibrate
    from .lora.operations.check import check
    from .lora.operations.compare import compare
    from .lora.operations.convert import convert
    from .lora.operations.dora_to_lora import dora_to_lora
    from .lora.operations.extract import extract
    from .lora.operations.inspect import inspect
    from .lora.operations.measure import measure
    from .lora.operations.merge.merging import merge
    from .lora.operations.refit import refit
    from .lora.operations.resize import resize
    from .lora.operations.reweight import reweight
    from .lora.operations.save import save

__version__ = "0.2.0"

__all__ = [
    "Lora",
    "LoraError",
    "align",
    "bake",
    "calibrate",
    "check",
    "compare",
    "convert",
    "dora_to_lora",
    "extract",
    "history",
    "inspect",
    "load",
    "measure",
    "merge",
    "refit",
    "resize",
    "reweight",
    "save",
    "scan",
    "similar",
]

WEB_DIRECTORY = "./web"

_HOMES = {
    "NODE_CLASS_MAPPINGS": ".nodes",
    "NODE_DISPLAY_NAME_MAPPINGS": ".nodes",
    "Lora": ".lora.core.value",
    "LoraError": ".lora.core.errors",
    "load": ".lora.files",
    "save": ".lora.operations.save",
    "convert": ".lora.operations.convert",
    "check": ".lora.operations.check",
    "inspect": ".lora.operations.inspect",
    "resize": ".lora.operations.resize",
    "align": ".lora.operations.align",
    "merge": ".lora.operations.merge.merging",
    "compare": ".lora.operations.compare",
    "reweight": ".lora.operations.reweight",
    "extract": ".lora.operations.extract",
    "dora_to_lora": ".lora.operations.dora_to_lora",
    "bake": ".lora.operations.bake.baking",
    "calibrate": ".lora.operations.calibrate",
    "measure": ".lora.operations.measure",
    "refit": ".lora.operations.refit",
    "scan": ".lora.collection.scan",
    "similar": ".lora.collection.similar",
    "history": ".lora.collection.history",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name], __name__), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
