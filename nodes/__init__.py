"""The ComfyUI nodes. Saved workflows hold their ids and the order of their inputs."""

from .align import Align
from .analyse import Analyse
from .apply import Apply
from .bake import Bake
from .block_weights import BlockWeights
from .calibrate import Calibrate
from .check import Check
from .compare import Compare
from .dora_to_lora import DoraToLora
from .extract import ExtractFiles, ExtractModels
from .from_patches import FromPatches
from .history import History
from .host.routes import add_routes
from .library import Library
from .load import Load
from .lora_model import FromLoraModel, ToLoraModel
from .measure import Measure
from .merge import Merge
from .refit import Refit
from .resize import Resize
from .save import Save
from .stack import Stack
from .sweep import Sweep
from .to_hooks import ToHooks
from .to_stack import ToStack
from .trigger_words import TriggerWords

add_routes()

NODE_CLASS_MAPPINGS = {
    f"LoraSpectra{node.__name__}": node
    for node in (
        *(Load, Check, Analyse, Compare, Resize, Align, Merge, BlockWeights),
        *(ExtractFiles, ExtractModels, DoraToLora, Apply, Save, FromLoraModel, ToLoraModel),
        *(Library, History),
        *(Sweep, FromPatches, ToHooks, ToStack, TriggerWords),
        *(Calibrate, Refit, Measure, Bake, Stack),
    )
}
NODE_DISPLAY_NAME_MAPPINGS = {
    name: f"{node.title} (Spectra)" for name, node in NODE_CLASS_MAPPINGS.items()
}
