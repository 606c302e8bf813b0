"""The ComfyUI nodes. Saved workflows hold their ids and the order of their inputs."""

from .applying import Apply
from .bridges import FromLoraModel, ToLoraModel
from .editing import Align, BlockWeights, Merge, Resize
from .extracting import DoraToLora, ExtractFiles, ExtractModels
from .loading import Load
from .saving import Save
from .viewing import Analyse, Compare

NODE_CLASS_MAPPINGS = {
    f"LoraSpectra{node.__name__}": node
    for node in (
        Load,
        Analyse,
        Compare,
        Resize,
        Align,
        Merge,
        BlockWeights,
        ExtractFiles,
        ExtractModels,
        DoraToLora,
        Apply,
        Save,
        FromLoraModel,
        ToLoraModel,
    )
}
NODE_DISPLAY_NAME_MAPPINGS = {
    name: f"{node.title} (Spectra)" for name, node in NODE_CLASS_MAPPINGS.items()
}
