"""The node for `history`."""

from fnmatch import fnmatchcase
from pathlib import Path

from ..lora.collection.history import history
from ..lora.core.errors import LoraError
from ..lora.presentation.panels import collections
from .host.folders import lora_paths, stamp
from .host.work import host_run
from .schema import REPORT, Node, Result, field, result


class History(Node):
    """Plots how a LoRA changed over the checkpoints of its training, and marks where it settled."""

    title = "Training History"
    menu = "inspect"
    OUTPUT_NODE = True
    required = {
        "files": field(
            "STRING",
            "LayerPart of the checkpoints' names or folder; * stands for anything.",
            default="",
        )
    }
    outputs = {"report": REPORT}

    @classmethod
    def IS_CHANGED(cls, files: str | None) -> str:
        # A text that comes through a link is not known yet, and then all files are watched.
        return str({path: stamp(path) for path in _matching(files or "")})

    def run(self, files: str) -> Result:
        paths = _matching(files)
        if not files.strip() or len(paths) < 2:
            raise LoraError(f"files must be part of two or more LoRAs' names, not {files!r}")
        with host_run() as run:
            report = history(paths, **vars(run))
        return result(collections.trained(report), report=report)


def _matching(text: str) -> list[Path]:
    def plain(name: str) -> str:
        return name.casefold().replace("\\", "/")

    pattern = f"*{plain(text.strip()).replace('[', '[[]')}*"
    return [path for name, path in lora_paths().items() if fnmatchcase(plain(name), pattern)]
