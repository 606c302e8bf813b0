"""Turning reports into panels, which `web/panel.js` draws in a node or on a page.

A panel is a JSON object with a title, warnings, notes, and a view from `views.py` for each tab.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from ...core import reports
from ...core.notes import first_few
from ...core.reports import AlignReport, CompareReport, InspectReport, ResizeReport, worded
from ...core.spelling import Spelling
from ...core.value import Lora
from ...families import is_text_encoder
from .. import verdicts
from ..meanings import Meaning, of_error
from ..words import count, fine_percent, leading_error, megabytes, percent, ranks, survival
from . import views
from .spectra import pack
from .views import View

Panel = dict[str, Any]


def message(title: str, *, warnings: Sequence[str] = (), notes: Sequence[str] = ()) -> Panel:
    return {"title": title, "warnings": [*warnings], "notes": [*notes], "layers": [], "views": []}


def panel_of(title: str, report: reports.Report, *shown: View, details: str = "") -> Panel:
    """A panel with the report's notes and warnings. Any `details` come before the notes."""
    warnings, notes = worded(report, "warning", "node"), worded(report, "note", "node")
    notes = [details, *notes] if details else notes
    return message(title, warnings=warnings, notes=notes) | {"views": [*shown]}


def with_meaning(panel: Panel, meaning: Meaning) -> Panel:
    return panel | {"meaning": meaning.text, "warnings": [*meaning.warnings, *panel["warnings"]]}


def inspected(
    report: InspectReport, spelling: Spelling | None = None, switched_off: Sequence[str] = ()
) -> Panel:
    title = (
        f"{report['inputs'][0]}: {count(len(report['layers']), 'layer')}, "
        f"rank {ranks(report['layers'])}, {megabytes(report['bytes'])} in {report['dtype']}"
    )
    if not report["layers"]:
        return panel_of(f"{title}. Biases and norms, if it has any, have no spectrum.", report)
    if not report["norm"]:
        return panel_of(f"{title}. No layer changes anything.", report)
    shown = views.spectra(report), views.block_map(report, switched_off), views.sizes(report)
    panel = panel_of(title, report, *shown, views.channels(report))
    return panel | {"layers": [pack(layer, spelling) for layer in report["layers"]]}


def aligned(report: AlignReport, inputs: Sequence[InspectReport]) -> Panel:
    title = "{} aligned to {}".format(*report["inputs"])
    spectra = views.overlay("Alignment changes neither LoRA's effect, nor its spectrum.", inputs)
    return panel_of(title, report, views.agreement(report), spectra)


def merged(
    report: reports.MergeReport, inputs: Sequence[InspectReport], result: InspectReport
) -> Panel:
    title = (
        f"{report['method']} of {count(len(inputs), 'LoRA')}: rank "
        f"{ranks(report['layers'])}, {megabytes(result['bytes'])}"
    )
    # An error comes from the limit, except that a mean of LoKr layers has one without a limit.
    if report["error"]:
        cause = "" if report["method"] == "mean" else " from the limit"
        title += f", {leading_error(report)}{cause}"
    elif report["method"] in ("sum", "mean"):
        title += ", exact"
    weights = ", ".join(f"{weight:g}" for weight in report["weights"])
    answer = f"The merged LoRA beside its inputs, before their weights ({weights})."
    if report["distance"] is not None:
        answer += f" It is {percent(report['distance'])} away from their exact mean."
    spectra = views.overlay(answer, inputs, result)
    panel = panel_of(title, report, spectra, *([views.errors(report)] if report["error"] else []))
    return with_meaning(panel, of_error(report))


def compared(report: CompareReport, inputs: Sequence[InspectReport]) -> Panel:
    names = report["inputs"]
    calibrated = all("effect_share" in block for x in inputs for block in x["blocks"])
    return panel_of(
        " and ".join(names) if len(names) == 2 else count(len(names), "LoRA"),
        report,
        views.matrix(report, calibrated),
        views.likeness_by_block(report),
        views.likeness(report),
        views.shared_components(report),
        views.overlay("A higher line is a stronger LoRA, a steeper one shrinks better.", inputs),
    )


def extracted(report: ResizeReport, result: InspectReport) -> Panel:
    title = (
        f"{count(len(result['layers']), 'layer')}, rank {ranks(result['layers'])}, "
        f"{megabytes(result['bytes'])}, {percent(report['error'])} error"
    )
    if not result["norm"]:
        return panel_of(title, report)
    # The components that were left out are not drawn, so a steep line does not show spare rank.
    answer = "The components that were kept. A higher limit keeps more, and lowers the error."
    shown = views.view("spectra", "Spectrum", answer), views.block_map(result), views.errors(report)
    return panel_of(title, report, *shown) | {"layers": [pack(layer) for layer in result["layers"]]}


def saved(report: reports.SaveReport, name: str) -> Panel:
    details = f"{megabytes(report['bytes'])}, {report['dtype']}, {report['dialect']} keys."
    if report["error"]:
        details += f" Rounding added {fine_percent(report['error'])} error."
    return written(report, name, details)


def written(report: Any, name: str, details: str) -> Panel:
    """The panel of a new file, which ComfyUI's loaders list by this name."""
    panel = panel_of(f"Saved {name}", report, details=details)
    return panel | {"meaning": f"It is at {report['output']}", "written": True}


def baked(report: reports.BakeReport, name: str) -> Panel:
    details = f"{count(len(report['layers']), 'tensor')} changed, {megabytes(report['bytes'])}."
    panel = written(report, name, f"{details} It is at {report['output']}")
    return panel | {"meaning": survival(report)}


def checked(report: reports.CheckReport) -> Panel:
    return with_verdicts(message(verdicts.heading(report), warnings=report["warnings"]), report)


def with_verdicts(panel: Panel, report: reports.CheckReport) -> Panel:
    """The panel, with what each loader of a check does with the LoRA."""
    warnings, notes = verdicts.remarks(report)
    return panel | {"warnings": warnings + panel["warnings"], "notes": notes + panel["notes"]}


def applied(lora: Lora, fitting: Lora, misfits: Mapping[str, str], *, has_clip: bool) -> Panel:
    """`fitting` is the part of `lora` that was applied. `misfits` had the wrong shape."""
    names, taken = [*lora.layers, *lora.vectors], {*fitting.layers, *fitting.vectors}
    left = [name for name in names if name not in taken and name not in misfits]
    lacking = [name for name in left if has_clip or not is_text_encoder(name)]
    warnings = []
    if misfits:
        each = first_few([f"{name} ({cause})" for name, cause in misfits.items()], 20)
        warnings.append(f"{count(len(misfits), 'layer')} did not fit: {each}.")
    if lacking:
        warnings.append(
            f"The model lacks {count(len(lacking), 'layer')}: {first_few(lacking, 20)}."
        )
    if unused := len(left) - len(lacking):
        warnings.append(f"Connect a CLIP to apply {count(unused, 'text-encoder layer')}.")
    title = f"Applied {len(taken):,} of {count(len(names), 'layer')}"
    return message(title, warnings=warnings, notes=fitting.notes)


def weighted(before: InspectReport, rules: Mapping[str, float]) -> Panel:
    """`rules` has the weight of each pattern in the text of Block Weights."""
    title = f"{before['inputs'][0]}: {count(len(before['blocks']), 'block')}"
    return message(title) | {"views": [views.sliders(before, rules)] if before["blocks"] else []}


def swept(lora: Lora, labels: Sequence[str]) -> Panel:
    rows = [[label, str(number)] for number, label in enumerate(labels, 1)]
    answer = "The nodes after this one run once for each, in this order. Each run gives one batch."
    listing = views.view("table", "Variants", answer, columns=["variant", "run"], rows=rows)
    return message(f"{lora.name}: {count(len(labels), 'variant')}") | {"views": [listing]}


def gathered(lora: Lora) -> Panel:
    """The panel of a LoRA that was made from a model's patches."""
    layers = count(len(lora.layers) + len(lora.vectors), "layer")
    return message(f"Took the patches of {layers}, exactly", notes=lora.notes)
