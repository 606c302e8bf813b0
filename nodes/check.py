"""The node for `check`."""

from typing import Any

from ..lora.core.value import Lora
from ..lora.files.loaders import LOADERS
from ..lora.operations.check import check
from ..lora.operations.convert import convert
from ..lora.presentation import panels
from .host.models import describe
from .schema import LORA, REPORT, Node, Result, field, result

_ALL = "all"


class Check(Node):
    """Tells which model a LoRA is for and whether each loader loads it completely. With a MODEL it
    checks names and shapes too, and passes the LoRA on under that model's names."""

    title = "Check LoRA"
    menu = "inspect"
    required = {
        "lora": field(LORA, "The LoRA to check."),
        "loader": field([_ALL, *LOADERS], "The program that should load it."),
    }
    optional = {
        "model": field("MODEL", "The model that it should fit. Needed if its family is unknown."),
        "clip": field("CLIP", "The model's text encoders, to check their layers too."),
    }
    outputs = {
        "lora": (LORA, "The LoRA; with a MODEL, under its names, ready to merge and save."),
        "report": REPORT,
    }

    def run(self, lora: Lora, loader: str, model: Any = None, clip: Any = None) -> Result:
        target = None if model is None else describe(model, clip).model
        report = check(lora, None if loader == _ALL else [loader], model=target)
        matched = convert(lora, model=target) if target and not report["warnings"] else lora
        return result(panels.checked(report), matched, report=report)
