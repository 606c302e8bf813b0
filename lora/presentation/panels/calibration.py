"""The panels of the verbs that run a model: calibrate, refit and measure."""

from base64 import b64encode
from collections.abc import Sequence

from ...core.reports import CalibrateReport, MeasureReport, RefitReport
from ..words import count, percent
from . import Panel, panel_of, views


def calibrated(report: CalibrateReport) -> Panel:
    title = f"{report['inputs'][0]}: calibrated on {count(report['runs'], 'run')}"
    if not any(block["effect_share"] for block in report["blocks"]):
        return panel_of(title, report)
    return panel_of(title, report, views.effect_shares(report))


def refitted(report: RefitReport) -> Panel:
    before, after = percent(report["prediction_error_before"]), percent(report["prediction_error"])
    change = f"{before} → {after}" if report["improved"] else f"stays at {before}"
    return panel_of(f"{report['inputs'][0]}: prediction error {change}", report)


def measured(report: MeasureReport, rows: Sequence[Sequence[bytes]]) -> Panel:
    """Each row has three JPEG files: of no LoRA, of the reference and of the candidate."""
    answer = "0% is the reference's image, and 100% is as far from it as no LoRA."
    shown = views.view(
        "pictures",
        "Pictures",
        answer,
        columns=["no LoRA", "reference", "candidate"],
        rows=[[b64encode(image).decode() for image in row] for row in rows],
    )
    return panel_of(
        f"{report['inputs'][0]}: {percent(report['picture_error'])} picture error", report, shown
    )
