"""The node for `history`."""

import json
import os
from fnmatch import fnmatchcase
from pathlib import Path

from ..lora.collection.history import history_of
from ..lora.core.errors import LoraError
from ..lora.core.value import Lora
from ..lora.files.loading import load
from ..lora.presentation.panels import collections
from .host.folders import lora_paths, stamp
from .host.work import host_run
from .schema import LORA, REPORT, Deferred, Node, Result, field, result


class History(Node):
    """Plots how a LoRA changed over the checkpoints of its training, marks where it settled,
    and gives the checkpoint that you click."""

    title = "Training History"
    menu = "inspect"
    required = {
        "files": field(
            "STRING",
            "Part of the checkpoints' names or folder; * stands for anything.",
            default="",
        )
    }
    optional = {
        "checkpoint": field(
            "STRING",
            "The file to give: click one in the panel. Empty is the last.",
            default="",
        )
    }
    outputs = {"report": REPORT, "lora": (LORA, "The chosen checkpoint.")}

    @classmethod
    def IS_CHANGED(cls, files: str | None, **_: object) -> str:
        # A text that comes through a link is not known yet, and then all files are watched.
        return str({path: stamp(path) for path in _matching(files or "")})

    def run(self, files: str, checkpoint: str = "") -> Result:
        paths = _matching(files)
        if not files.strip() or len(paths) < 2:
            raise LoraError(f"files must be part of two or more LoRAs' names, not {files!r}")
        with host_run() as run:
            report = history_of(paths, run, were_named=False)
        chosen = checkpoint or report["inputs"][-1]

        def read() -> Lora:
            if chosen not in report["inputs"]:
                raise LoraError(f"{chosen} is not in this run: click a checkpoint in the panel")
            return load(Path(os.path.commonpath([x.parent for x in paths]), chosen))

        return result(collections.trained(report, chosen), json.dumps(report), Deferred(read))


def _matching(text: str) -> list[Path]:
    def plain(name: str) -> str:
        return name.casefold().replace("\\", "/")

    pattern = f"*{plain(text.strip()).replace('[', '[[]')}*"
    return [path for name, path in lora_paths().items() if fnmatchcase(plain(name), pattern)]
