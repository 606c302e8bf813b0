"""Reports as `web/panel.js` shows them, in a node or on a page: plain words, and what to draw."""

from collections.abc import Sequence
from typing import Any

from ...core.reports import (
    AlignReport,
    CompareReport,
    CutReport,
    InspectReport,
    MergeReport,
    Report,
)
from . import views
from .spectra import pack
from .views import View
from .words import count, megabytes, percent

Panel = dict[str, Any]

_GROWN = 1.05  # less is only a longer header


def message(title: str, *, warnings: Sequence[str] = (), notes: Sequence[str] = ()) -> Panel:
    return {"title": title, "warnings": [*warnings], "notes": [*notes], "layers": [], "views": []}


def _panel(title: str, report: Report, *shown: View) -> Panel:
    return message(title, warnings=report["warnings"], notes=report["notes"]) | {"views": [*shown]}


def inspected(report: InspectReport) -> Panel:
    title = (
        f"{report['inputs'][0]}: {count(len(report['layers']), 'layer')}, "
        f"rank {views.ranks(report['layers'])}, {megabytes(report['bytes'])} in {report['dtype']}"
    )
    if not report["layers"]:
        return _panel(f"{title}. Biases and norms, if it has any, have no spectrum.", report)
    if not report["norm"]:
        return _panel(f"{title}. No layer changes anything.", report)
    shown = views.spectra(report), views.block_map(report), views.sizes(report)
    panel = _panel(title, report, *shown, views.channels(report))
    return panel | {"layers": [pack(layer) for layer in report["layers"]]}


def resized(report: CutReport, before: InspectReport, size: int, inputs: dict[str, Any]) -> Panel:
    """`size` is the result's, in bytes; `inputs` are the node's widgets that led to it."""
    title = (
        f"{report['inputs'][0]}: {megabytes(before['bytes'])} → {megabytes(size)}, "
        f"{percent(report['error'])} error"
    )
    if before["dtype"].startswith("fp8"):
        title += f" before rounding to {before['dtype']}"  # which adds several percent
    if size > _GROWN * before["bytes"]:
        title += ": larger than before"
    if not before["norm"]:
        return _panel(title, report)
    kept = {layer["name"]: layer["rank"] for layer in report["layers"]}
    layers = [pack(layer) | {"kept": kept[layer["name"]]} for layer in before["layers"]]
    shown = views.cut(report, before, size, inputs), views.kept_spectra(report, before)
    return _panel(title, report, *shown, views.errors(report)) | {"layers": layers}


def aligned(report: AlignReport, inputs: Sequence[InspectReport]) -> Panel:
    title = "{} aligned to {}".format(*report["inputs"])
    spectra = views.overlay("Alignment changes neither LoRA's effect, nor its spectrum.", inputs)
    return _panel(title, report, views.agreement(report), spectra)


def merged(report: MergeReport, inputs: Sequence[InspectReport], result: InspectReport) -> Panel:
    title = (
        f"{report['method']} of {count(len(inputs), 'LoRA')}: rank "
        f"{views.ranks(report['layers'])}, {megabytes(result['bytes'])}"
    )
    # The error is the limit's alone: only a sum is exact without it.
    if report["error"]:
        title += f", {percent(report['error'])} error from the limit"
    elif report["method"] == "sum":
        title += ", exact"
    weights = ", ".join(f"{weight:g}" for weight in report["weights"])
    answer = f"The merged LoRA beside its inputs, before their weights ({weights})."
    if report["distance"] is not None:
        answer += f" It is {percent(report['distance'])} away from their exact mean."
    spectra = views.overlay(answer, inputs, result)
    return _panel(title, report, spectra, *([views.errors(report)] if report["error"] else []))


def compared(report: CompareReport, inputs: Sequence[InspectReport]) -> Panel:
    names = report["inputs"]
    return _panel(
        " and ".join(names) if len(names) == 2 else count(len(names), "LoRA"),
        report,
        views.likeness_by_block(report),
        views.likeness(report),
        views.shared_components(report),
        views.overlay("A higher line is a stronger LoRA, a steeper one shrinks better.", inputs),
    )


def extracted(report: CutReport, result: InspectReport) -> Panel:
    title = (
        f"{count(len(result['layers']), 'layer')}, rank {views.ranks(result['layers'])}, "
        f"{megabytes(result['bytes'])}, {percent(report['error'])} error"
    )
    if not result["norm"]:
        return _panel(title, report)
    shown = views.spectra(result), views.block_map(result), views.errors(report)
    return _panel(title, report, *shown) | {"layers": [pack(layer) for layer in result["layers"]]}
