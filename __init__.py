"""LoRA Spectra: inspect, shrink, align and merge LoRAs on their factors.

ComfyUI imports this folder as a node pack; pip installs it as ``lora_spectra``. Names resolve on
first use, so that importing the package loads neither torch nor ComfyUI.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # for editors and type checkers
    from .lora.collection.history import history as history
    from .lora.collection.scan import scan as scan
    from .lora.collection.scan import similar as similar
    from .lora.core.errors import LoraError as LoraError
    from .lora.core.value import Lora as Lora
    from .lora.files.calibration_file import load_calibration as load_calibration
    from .lora.files.calibration_file import save_calibration as save_calibration
    from .lora.files.loading import load as load
    from .lora.operations.align import align as align
    from .lora.operations.attach import attach as attach
    from .lora.operations.bake.baking import bake as bake
    from .lora.operations.calibrate import calibrate as calibrate
    from .lora.operations.check import check as check
    from .lora.operations.compare import compare as compare
    from .lora.operations.convert import convert as convert
    from .lora.operations.dora_to_lora import dora_to_lora as dora_to_lora
    from .lora.operations.extract import extract as extract
    from .lora.operations.inspect import inspect as inspect
    from .lora.operations.measure import measure as measure
    from .lora.operations.merge.merging import merge as merge
    from .lora.operations.refit import refit as refit
    from .lora.operations.resize import resize as resize
    from .lora.operations.reweight import reweight as reweight
    from .lora.operations.save import save as save
    from .lora.operations.save import to_state_dict as to_state_dict

__version__ = "0.3.0"

WEB_DIRECTORY = "./web"

# Every public name, with the module that defines it.
_HOMES = {
    "Lora": ".lora.core.value",
    "LoraError": ".lora.core.errors",
    "load": ".lora.files.loading",
    "save": ".lora.operations.save",
    "to_state_dict": ".lora.operations.save",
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
    "attach": ".lora.operations.attach",
    "bake": ".lora.operations.bake.baking",
    "calibrate": ".lora.operations.calibrate",
    "save_calibration": ".lora.files.calibration_file",
    "load_calibration": ".lora.files.calibration_file",
    "measure": ".lora.operations.measure",
    "refit": ".lora.operations.refit",
    "scan": ".lora.collection.scan",
    "similar": ".lora.collection.scan",
    "history": ".lora.collection.history",
}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name in ("NODE_CLASS_MAPPINGS", "NODE_DISPLAY_NAME_MAPPINGS"):
        return getattr(import_module(".nodes", __name__), name)
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name], __name__), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
