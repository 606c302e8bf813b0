"""The node that writes a LoRA where ComfyUI's loaders find it."""

from functools import partial
from pathlib import Path
from typing import Any

from ..lora.core.value import Lora
from ..lora.families import DIALECTS
from ..lora.files.loaders import LOADERS
from ..lora.files.publishing import published
from ..lora.operations.check import check
from ..lora.operations.convert import convert
from ..lora.operations.resize import with_metadata_within_limit
from ..lora.operations.save import save
from ..lora.presentation import panels
from ..lora.presentation.recipes import file_name
from ..lora.runtime.dtypes import DTYPES
from .host.folders import new_output_path
from .host.thumbnail import thumbnail
from .host.work import host_run
from .host.written import Written
from .schema import (
    KEEP,
    LORA,
    REPORT,
    Node,
    Result,
    dtype_input,
    field,
    prefix_for,
    prefix_input,
    result,
)

_written = Written()


class Save(Node):
    """Saves a LoRA in output/loras, where every LoRA loader finds it. It never replaces a file."""

    title = "Save LoRA"
    required = {
        "lora": field(LORA, "The LoRA to save."),
        "filename_prefix": prefix_input(),
        "dtype": dtype_input("The precision of the file; keep is the LoRA's own."),
        "dialect": field(
            [KEEP, *DIALECTS], "How keys are spelled; keep is as the first input, if that loads."
        ),
    }
    optional = {
        "title": field("STRING", "The name that model managers show.", default=""),
        "trigger_words": field("STRING", "The trigger words, between commas.", default=""),
        "strip_training": field(
            "BOOLEAN", "Leaves out dataset names, paths, tags and settings.", default=False
        ),
        "preview": field("IMAGE", "An image for model managers, stored small in the file."),
        "loader": field(
            [KEEP, *(name for name in LOADERS if name != "peft")],
            "Write what this program loads completely, or fail. It then chooses the dialect.",
        ),
    }
    outputs = {"report": REPORT}

    @classmethod
    def IS_CHANGED(cls, **_: Any) -> int:
        return _written.watch.changes()

    def run(
        self,
        lora: Lora,
        filename_prefix: str,
        dtype: str,
        dialect: str,
        title: str = "",
        trigger_words: str = "",
        strip_training: bool = False,
        preview: Any = None,
        loader: str = KEEP,
    ) -> Result:
        prefix = prefix_for(filename_prefix, file_name(lora), ".safetensors")
        jpeg = None if preview is None else thumbnail(preview)
        spelling = dialect if loader == KEEP != dialect else None

        def write() -> tuple[Path, Result]:
            words = trigger_words.split(",")
            publish = partial(
                published,
                title=title,
                triggers=words,
                preview=jpeg,
                strip_training=strip_training,
            )
            path, name = new_output_path("loras", prefix)
            with host_run() as run:
                made = with_metadata_within_limit(lora, publish, run) if jpeg else publish(lora)
                made = made if loader == KEEP else convert(made, spelling, loader=loader)
                report = save(made, path, dtype=DTYPES.get(dtype), dialect=spelling, **vars(run))
            verdicts = check(path, ["comfyui" if loader == KEEP else loader])
            panel = panels.with_verdicts(panels.saved(report, name), verdicts)
            return path, result(panel, report=report)

        settings = prefix, dtype, dialect, title, trigger_words, strip_training, jpeg, loader
        return _written.once([lora], settings, write)
