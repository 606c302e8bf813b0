"""Writing a LoRA where ComfyUI's loaders find it."""

from pathlib import Path

from ..lora.core.value import Lora
from ..lora.families import DIALECTS
from ..lora.files import DTYPES
from ..lora.operations.save import save
from ..lora.presentation import panels
from ..lora.presentation.panels.words import megabytes
from .schema import KEEP, LORA, REPORT, Node, Result, dtype_input, field, result
from .work import work


class Save(Node):
    """Saves a LoRA in output/loras, where every LoRA loader finds it. It never replaces a file."""

    title = "Save LoRA"
    OUTPUT_NODE = True
    required = {
        "lora": field(LORA, "The LoRA to save."),
        "filename_prefix": field(
            "STRING", "The file's name, with any subfolder. A number is added.", default="spectra"
        ),
        "dtype": dtype_input("The precision of the file; keep is that of the first input."),
        "dialect": field(
            [KEEP, *DIALECTS], "How keys are spelled; keep is as the first input, if that loads."
        ),
    }
    outputs = {"report": REPORT}

    def run(self, lora: Lora, filename_prefix: str, dtype: str, dialect: str) -> Result:
        import folder_paths

        root = Path(folder_paths.get_output_directory(), "loras")
        prefix = filename_prefix.strip().removesuffix(".safetensors") or "spectra"
        # ComfyUI refuses a prefix that leaves `root`.
        folder, name, number, *_ = folder_paths.get_save_image_path(prefix, str(root))
        path = Path(folder, f"{name}_{number:05}_.safetensors")
        spelling = None if dialect == KEEP else dialect
        saved = work(save, lora, path, dtype=DTYPES.get(dtype), dialect=spelling)
        details = f"{megabytes(saved['bytes'])}, {saved['dtype']}, {saved['dialect']} keys."
        if saved["error"]:
            details += f" Rounding added {saved['error']:.2%} error."
        title = f"Saved {path.relative_to(root.parent).as_posix()}"
        panel = panels.message(title, warnings=saved["warnings"], notes=[details, *saved["notes"]])
        return result(panel, report=saved)
