"""The node for `scan` and `similar`, on ComfyUI's LoRA folders."""

from ..lora.collection.scan import browse
from ..lora.presentation.panels import collections
from .host.folders import lora_paths, stamp
from .host.work import host_run
from .load import Load, load_listed
from .schema import LORA, REPORT, Result, result


class Library(Load):
    """Lists all your LoRAs with their copies and relatives, shows those nearest to the chosen
    one, and loads it. Only the first run reads every file."""

    title = "LoRA Library"
    menu = "inspect"
    OUTPUT_NODE = True
    outputs = {"lora": (LORA, "The chosen LoRA."), "report": REPORT}

    @classmethod
    def IS_CHANGED(cls, lora_name: str | None) -> str:
        return str({name: stamp(path) for name, path in lora_paths().items()})

    def run(self, lora_name: str) -> Result:
        with host_run() as run:
            report = browse(lora_paths(), lora_name, run)
        lora = load_listed(lora_name)
        return result(collections.scanned(report, lora_name), lora, report=report)
