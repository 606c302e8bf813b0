"""The node that writes a LoRA where ComfyUI's loaders find it."""

from pathlib import Path
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from ..lora.core.value import Lora
from ..lora.families import DIALECTS
from ..lora.files import DTYPES
from ..lora.files.loaders import LOADERS
from ..lora.files.publishing import published
from ..lora.operations.check import check
from ..lora.operations.convert import convert
from ..lora.operations.save import save
from ..lora.presentation import panels
from .host.folders import Stamp, Watch, new_lora_path, stamp
from .host.pictures import thumbnail
from .host.work import work
from .schema import KEEP, LORA, REPORT, Node, Result, dtype_input, field, result


class _Saved(NamedTuple):
    path: Path
    stamp: Stamp
    result: Result


# Once any saved file is deleted, every Save runs again; one whose file is intact writes nothing.
_watch = Watch()
_saved: WeakKeyDictionary[Lora, dict[tuple[Any, ...], _Saved]] = WeakKeyDictionary()


class Save(Node):
    """Saves a LoRA in output/loras, where every LoRA loader finds it. It never replaces a file."""

    title = "Save LoRA"
    OUTPUT_NODE = True
    required = {
        "lora": field(LORA, "The LoRA to save."),
        "filename_prefix": field(
            "STRING",
            "The file's name, with any subfolder or %date:yyyy-MM-dd%. A number is added.",
            default="spectra",
        ),
        "dtype": dtype_input("The precision of the file; keep is that of the first input."),
        "dialect": field(
            [KEEP, *DIALECTS], "How keys are spelled; keep is as the first input, if that loads."
        ),
    }
    optional = {
        "title": field("STRING", "The name that model managers show.", default=""),
        "trigger_words": field("STRING", "The words that call it up, between commas.", default=""),
        "strip_training": field(
            "BOOLEAN", "Leaves out dataset names, paths, tags and settings.", default=False
        ),
        "preview": field("IMAGE", "A picture for model managers, stored small in the file."),
        "loader": field(
            [KEEP, *(name for name in LOADERS if name != "peft")],
            "In place of a dialect: write what this program applies whole, or fail.",
        ),
    }
    outputs = {"report": REPORT}

    @classmethod
    def IS_CHANGED(cls, **_: Any) -> int:
        return _watch.changes()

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
        prefix = filename_prefix.strip().removesuffix(".safetensors") or "spectra"
        picture = None if preview is None else thumbnail(preview)
        settings = (prefix, dtype, dialect, title, trigger_words, strip_training, picture, loader)
        earlier = _saved.setdefault(lora, {})
        if settings in earlier and stamp(earlier[settings].path) == earlier[settings].stamp:
            return earlier[settings].result
        lora = published(
            lora,
            title=title,
            triggers=trigger_words.split(","),
            preview=picture,
            strip_training=strip_training,
        )
        path, name = new_lora_path(prefix)
        spelling = None if dialect == KEEP else dialect
        lora = lora if loader == KEEP else convert(lora, spelling, loader=loader)
        report = work(save, lora, path, dtype=DTYPES.get(dtype), dialect=spelling)
        _watch.add(path)
        verdicts = check(path, ["comfyui" if loader == KEEP else loader])
        panel = panels.with_verdicts(panels.saved(report, name), verdicts)
        earlier[settings] = _Saved(path, stamp(path), result(panel, report=report))
        return earlier[settings].result
