"""The node for `align`."""

from ..lora.core.notes import warning
from ..lora.core.reports import build_report
from ..lora.core.value import Lora
from ..lora.families import common_form
from ..lora.operations.align import align_lora
from ..lora.presentation import panels
from .host.work import host_run, spectra
from .schema import LORA, REPORT, Node, Result, field, result


class Align(Node):
    """Rotates a LoRA's factors to match those of a reference as closely as they can. Neither
    LoRA's effect changes."""

    title = "Align LoRA"
    menu = "edit"
    required = {
        "lora": field(LORA, "The LoRA to rotate."),
        "reference": field(LORA, "The LoRA whose factors it should match."),
    }
    outputs = {
        "aligned": (LORA, "The same change, with factors that match the reference's."),
        "reference": (LORA, "The reference with balanced factors, which the aligned ones match."),
        "report": REPORT,
    }

    def run(self, lora: Lora, reference: Lora) -> Result:
        first, second = common_form([lora, reference])
        if first.layers.keys().isdisjoint(second.layers):  # A later Merge may still need both.
            text = "They have no layer in common, so both are passed on as they are."
            empty = build_report("align", [lora, reference], [warning("nothing_shared", text)])
            return result(panels.panel_of("Nothing to align", empty), lora, reference, report=empty)
        with host_run() as run:
            aligned, balanced, report = align_lora(lora, reference, run)
        panel = panels.aligned(report, [spectra(each) for each in (lora, reference)])
        return result(panel, aligned, balanced, report=report)
