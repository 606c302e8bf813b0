"""The node for `bake`."""

from pathlib import Path
from typing import Any

from ..lora.operations.bake.baking import bake
from ..lora.presentation import panels
from ..lora.presentation.recipes import file_name
from ..lora.runtime.dtypes import DTYPES
from .host.dora import AUTO, chosen_meaning
from .host.folders import checkpoint_names, checkpoint_path, new_output_path, stamp
from .host.work import host_run
from .host.written import Written
from .schema import (
    DORA,
    PARTIAL,
    REPORT,
    Inputs,
    Result,
    dtype_input,
    field,
    prefix_for,
    prefix_input,
    result,
)
from .several import WEIGHTS, SeveralLoras, stack_stamps

_written = Written()


class Bake(SeveralLoras):
    """Writes a copy of a model's file with LoRAs added to its weights, in fp8, int8 and GGUF too.
    The model does not have to fit in memory."""

    title = "Bake LoRAs"
    outputs = {"report": REPORT}

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Inputs]:
        required = {
            "checkpoint": field(checkpoint_names(), "The model's file, which stays as it is."),
            "weights": WEIGHTS,
            "filename_prefix": prefix_input(),
            "dtype": dtype_input("The precision of the weights that change; keep is their own."),
        }
        return {
            "required": required,
            "optional": {**cls.optional, "dora": DORA, "partial": PARTIAL},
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
        **sockets: Any,
    ) -> Result:
        loras, factors = self.weighted(sockets, weights, lora_stack)
        base = checkpoint_path(checkpoint)
        folder = "checkpoints" if checkpoint.startswith("checkpoints/") else "diffusion_models"
        suffix = ".gguf" if base.suffix == ".gguf" else ".safetensors"
        sources = "+".join([base.stem, *map(file_name, loras)])
        prefix = prefix_for(filename_prefix, sources, suffix)

        def write() -> tuple[Path, Result]:
            path, name = new_output_path(folder, prefix, suffix)
            with host_run() as run:
                report = bake(
                    *(base, loras, path, factors),
                    dtype=DTYPES.get(dtype),
                    dora=chosen_meaning(dora, loras),
                    partial=partial,
                    **vars(run),
                )
            return path, result(panels.baked(report, name), report=report)

        files = str(stamp(base)), stack_stamps(lora_stack)
        settings = checkpoint, weights, prefix, dtype, dora, partial, files
        return _written.once(self.connected(sockets).values(), settings, write)
