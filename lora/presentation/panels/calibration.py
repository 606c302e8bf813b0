"""The panels of the verbs that run a model: calibrate, refit and measure."""

from base64 import b64encode
from collections.abc import Sequence

from ...core.reports import CalibrateReport, MeasureReport, RefitReport
from ..meanings import of_distance
from ..words import count, megabytes, percent
from . import Panel, panel_of, views, with_meaning


def calibrated(report: CalibrateReport) -> Panel:
    title = f"{report['inputs'][0]}: calibrated on {count(report['runs'], 'run')}"
    if not any(block["effect_share"] for block in report["blocks"]):
        return panel_of(title, report)
    return panel_of(title, report, views.effect_shares(report))


def refitted(report: RefitReport) -> Panel:
    before, after = percent(report["prediction_error_before"]), percent(report["prediction_error"])
    change = f"{before} → {after}" if report["improved"] else f"stays at {before}"
    panel = panel_of(f"{report['inputs'][0]}: prediction error {change}", report)
    return with_meaning(panel, of_distance(report["prediction_error"], "predictions"))


def measured(report: MeasureReport, rows: Sequence[Sequence[bytes]], sizes: Sequence[int]) -> Panel:
    """Each row has three JPEG files: of no LoRA, of the reference and of the candidate.

    `sizes` are the bytes of the candidate and of the reference.
    """
    candidate, reference = map("{}, {}".format, report["inputs"], map(megabytes, sizes))
    shown = views.view(
        "pictures",
        "Images",
        "",
        columns=["no LoRA", f"reference: {reference}", f"candidate: {candidate}"],
        rows=[[b64encode(image).decode() for image in row] for row in rows],
    )
    error = report["picture_error"]
    panel = panel_of(f"{report['inputs'][0]}: {percent(error)} image error", report, shown)
    return with_meaning(panel, of_distance(error, "images"))
