"""The nodes for `extract`: from two files, and from two loaded models."""

from typing import Any

from ..lora.core.errors import LoraError
from ..lora.core.limits import Limits
from ..lora.files.checkpoints import Checkpoint
from ..lora.operations.extract import extract_lora
from ..lora.presentation import panels
from .host.folders import checkpoint_names, checkpoint_path, stamp
from .host.weights import PatchedWeights
from .host.work import host_run, spectra
from .schema import LORA, PARTIAL, REPORT, Inputs, Node, Result, field, limit_inputs, limits, result


def _extract(base: Checkpoint, tuned: Checkpoint, chosen: Limits, partial: bool) -> Result:
    with host_run() as run:
        lora, report = extract_lora(base, tuned, chosen, run, partial=partial)
    return result(panels.extracted(report, spectra(lora)), lora, report=report)


class ExtractFiles(Node):
    """Makes a LoRA of the difference between two checkpoint files. It reads them layer by layer,
    so neither has to fit in memory."""

    title = "Extract LoRA from Files"
    menu = "extract"
    outputs = {"lora": (LORA, "What turns the base into the tuned model."), "report": REPORT}

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Inputs]:
        names = checkpoint_names()
        files = {
            "base": field(names, "The model that the LoRA will be applied to."),
            "tuned": field(names, "The model that it should then behave like."),
        }
        return {"required": {**files, **limit_inputs()}, "optional": {"partial": PARTIAL}}

    @classmethod
    def IS_CHANGED(cls, base: str | None, tuned: str | None, **_: Any) -> str:
        return str([stamp(checkpoint_path(name)) for name in (base, tuned) if name])

    def run(self, base: str, tuned: str, partial: bool = False, **limit: Any) -> Result:
        return _extract(checkpoint_path(base), checkpoint_path(tuned), limits(**limit), partial)


class ExtractModels(Node):
    """Makes a LoRA of the difference between two MODELs, two CLIPs, or both. LoRAs and merges
    applied to them count."""

    title = "Extract LoRA from Models"
    menu = "extract"
    required = limit_inputs()
    optional = {
        "base_model": field("MODEL", "The model that the LoRA will be applied to."),
        "tuned_model": field("MODEL", "The model that it should then behave like."),
        "base_clip": field("CLIP", "The text encoders that the LoRA will be applied to."),
        "tuned_clip": field("CLIP", "The text encoders that they should then behave like."),
        "partial": PARTIAL,
    }
    outputs = ExtractFiles.outputs

    def run(self, **inputs: Any) -> Result:
        base_model, tuned_model, base_clip, tuned_clip, partial = (
            inputs.pop(x, None) for x in self.optional
        )
        pairs = (base_model, tuned_model), (base_clip, tuned_clip)
        missing = {sum(part is None for part in pair) for pair in pairs}
        if 1 in missing or 0 not in missing:
            raise LoraError("connect both a base and a tuned MODEL, both CLIPs, or all four")
        base, tuned = PatchedWeights(base_model, base_clip), PatchedWeights(tuned_model, tuned_clip)
        base.drop_shared(tuned)
        if not tuned:
            raise LoraError("the base and the tuned model are the same: nothing to extract")
        chosen = limits(**inputs, dtype=None if base_model is None else base.dtype)
        return _extract(base, tuned, chosen, bool(partial))
