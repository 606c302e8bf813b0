"""The node for `bake`."""

from pathlib import Path
from typing import Any

from ..lora.files.checkpoints.formats.gguf_blocks import BlockFormat
from ..lora.operations.bake.baking import KINDS, bake
from ..lora.presentation import panels
from ..lora.presentation.recipes import file_name
from .host.dora import AUTO, chosen_meaning
from .host.folders import checkpoint_names, checkpoint_path, new_output_path, stamp
from .host.work import host_run
from .host.written import Written
from .schema import (
    DORA,
    KEEP,
    PARTIAL,
    REPORT,
    Inputs,
    Result,
    field,
    prefix_for,
    prefix_input,
    result,
)
from .several import WEIGHTS, SeveralLoras, stack_stamps

_written = Written()


class Bake(SeveralLoras):
    """Writes a copy of a model's file with LoRAs added to its weights, and can quantise it to GGUF
    or NVFP4 as well. The model does not have to fit in memory."""

    title = "Bake LoRAs"
    outputs = {"report": REPORT}

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Inputs]:
        required = {
            "checkpoint": field(checkpoint_names(), "The model's file, which stays as it is."),
            "weights": WEIGHTS,
            "filename_prefix": prefix_input(),
            "dtype": field(
                [KEEP, *KINDS],
                "keep leaves each weight in its format. The types from q4_k on quantise the whole "
                "model, which is best done from a float model. q4_k to q8_0 make a GGUF file.",
            ),
        }
        architecture = field(
            "STRING", "For a new GGUF file of a model that is not known, such as flux.", default=""
        )
        return {
            "required": required,
            "optional": {
                **cls.optional,
                "dora": DORA,
                "partial": PARTIAL,
                "architecture": architecture,
            },
        }

    @classmethod
    def IS_CHANGED(cls, checkpoint: str | None = None, **inputs: Any) -> str:
        base = checkpoint and stamp(checkpoint_path(checkpoint))
        return str((base, super().IS_CHANGED(**inputs), _written.watch.changes()))

    def run(
        self,
        checkpoint: str,
        weights: str,
        filename_prefix: str,
        dtype: str,
        lora_stack: Any = None,
        dora: str = AUTO,
        partial: bool = False,
        architecture: str = "",
        **sockets: Any,
    ) -> Result:
        loras, factors = self.weighted(sockets, weights, lora_stack)
        base = checkpoint_path(checkpoint)
        is_new_gguf = isinstance(KINDS.get(dtype), BlockFormat) and base.suffix != ".gguf"
        is_whole = checkpoint.startswith("checkpoints/") and not is_new_gguf
        folder = "checkpoints" if is_whole else "diffusion_models"
        suffix = ".gguf" if base.suffix == ".gguf" or is_new_gguf else ".safetensors"
        sources = "+".join([base.stem, *map(file_name, loras)])
        prefix = prefix_for(filename_prefix, sources, suffix)

        def write() -> tuple[Path, Result]:
            path, name = new_output_path(folder, prefix, suffix)
            with host_run() as run:
                report = bake(
                    *(base, loras, path, factors),
                    dtype=None if dtype == KEEP else dtype,
                    architecture=architecture.strip() if is_new_gguf else None,
                    dora=chosen_meaning(dora, loras),
                    partial=partial,
                    **vars(run),
                )
            return path, result(panels.baked(report, name), report=report)

        files = str(stamp(base)), stack_stamps(lora_stack)
        settings = checkpoint, weights, prefix, dtype, dora, partial, architecture, files
        return _written.once(self.connected(sockets).values(), settings, write)
