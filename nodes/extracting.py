"""Nodes that make a LoRA from whole weights."""

from pathlib import Path
from typing import Any

from ..lora.core.errors import LoraError
from ..lora.core.reports import CutReport
from ..lora.core.value import Lora
from ..lora.operations.dora_to_lora import dora_to_lora
from ..lora.operations.extract import extract
from ..lora.presentation import panels
from .loading import stamp
from .schema import LORA, REPORT, Inputs, Node, Result, field, limit_inputs, limits, result
from .weights import PatchedWeights
from .work import spectra, work

_FOLDERS = ("checkpoints", "diffusion_models")


def _extracted(lora: Lora, report: CutReport) -> Result:
    return result(panels.extracted(report, spectra(lora)), lora, report=report)


def _checkpoint(name: str) -> Path:
    import folder_paths

    folder, _, file = name.partition("/")
    return Path(folder_paths.get_full_path_or_raise(folder, file))


class ExtractFiles(Node):
    """Makes a LoRA of the difference between two checkpoint files. It reads them layer by layer,
    so neither has to fit in memory."""

    title = "Extract LoRA from Files"
    outputs = {"lora": (LORA, "What turns the base into the tuned model."), "report": REPORT}

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Inputs]:
        import folder_paths

        names = [f"{f}/{name}" for f in _FOLDERS for name in folder_paths.get_filename_list(f)]
        files = {
            "base": field(names, "The model that the LoRA will be applied to."),
            "tuned": field(names, "The model that it should then behave like."),
        }
        return {"required": {**files, **limit_inputs()}}

    @classmethod
    def IS_CHANGED(cls, base: str | None, tuned: str | None, **_: Any) -> str:
        return str(stamp(*(_checkpoint(name) for name in (base, tuned) if name)))

    def run(self, base: str, tuned: str, **limit: Any) -> Result:
        return _extracted(*work(extract, _checkpoint(base), _checkpoint(tuned), **limits(**limit)))


class ExtractModels(Node):
    """Makes a LoRA of the difference between two MODELs, two CLIPs, or both. LoRAs and merges
    applied to them count."""

    title = "Extract LoRA from Models"
    required = limit_inputs()
    optional = {
        "base_model": field("MODEL", "The model that the LoRA will be applied to."),
        "tuned_model": field("MODEL", "The model that it should then behave like."),
        "base_clip": field("CLIP", "The text encoders that the LoRA will be applied to."),
        "tuned_clip": field("CLIP", "The text encoders that they should then behave like."),
    }
    outputs = ExtractFiles.outputs

    def run(
        self,
        base_model: Any = None,
        tuned_model: Any = None,
        base_clip: Any = None,
        tuned_clip: Any = None,
        **limit: Any,
    ) -> Result:
        pairs = (base_model, tuned_model), (base_clip, tuned_clip)
        missing = {sum(part is None for part in pair) for pair in pairs}
        if 1 in missing or 0 not in missing:
            raise LoraError("connect both a base and a tuned MODEL, both CLIPs, or all four")
        base, tuned = PatchedWeights(base_model, base_clip), PatchedWeights(tuned_model, tuned_clip)
        base.drop_shared(tuned)
        if not tuned:
            raise LoraError(
                "the base and the tuned model are the same: there is nothing to extract"
            )
        return _extracted(*work(extract, base, tuned, **limits(**limit)))


class DoraToLora(Node):
    """Turns a DoRA into a plain LoRA for one base model, so that it can be scaled and merged."""

    title = "DoRA to LoRA"
    required = {
        "lora": field(LORA, "A DoRA."),
        "model": field("MODEL", "The model that it was trained on."),
        **limit_inputs(optional=True),
    }
    optional = {"clip": field("CLIP", "Needed if the DoRA has text-encoder layers.")}
    outputs = {"lora": (LORA, "A plain LoRA that changes this model alike."), "report": REPORT}

    def run(self, lora: Lora, model: Any, clip: Any = None, **limit: Any) -> Result:
        return _extracted(*work(dora_to_lora, lora, PatchedWeights(model, clip), **limits(**limit)))
