"""The node for `scan` and `similar`, on ComfyUI's LoRA folders."""

from functools import partial

from ..lora.collection.scan import browse
from ..lora.presentation.panels import collections
from .host.folders import lora_paths, stamp
from .host.work import host_run
from .load import load_listed, lora_name_input
from .schema import LORA, REPORT, Deferred, Inputs, Node, Result, result


class Library(Node):
    """Lists all your LoRAs with their copies and relatives, and gives the one that you
    click. Only the first run reads every file."""

    title = "LoRA Library"
    menu = "inspect"
    outputs = {"lora": (LORA, "The chosen LoRA."), "report": REPORT}

    @classmethod
    def IS_CHANGED(cls, lora_name: str | None) -> str:
        return str({name: stamp(path) for name, path in lora_paths().items()})

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Inputs]:
        return {"required": lora_name_input()}

    def run(self, lora_name: str) -> Result:
        with host_run() as run:
            report = browse(lora_paths(), lora_name, run)
        # The list is shown even if the chosen file cannot be read.
        lora = Deferred(partial(load_listed, lora_name))
        return result(collections.scanned(report, lora_name), lora, report=report)
