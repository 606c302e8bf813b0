"""The panel of a resize: the curve of size against error, with the point that was chosen."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from ...core.reports import InspectReport, ResizeReport
from ...core.value import Lora
from ...operations.inspect import spectra_of
from ...operations.resize import resize_budget
from ...runtime.dtypes import DTYPES
from ...spectral.budget import Budget, expected_rounding
from ...spectral.rounding import combined_error
from ..meanings import of_error
from ..words import count, leading_error, megabytes, ranks
from . import Panel, panel_of, views, with_meaning
from .spectra import pack

_ERRORS = "error", "effect_error"
_GROWN = 1.05  # A file that grows by less than this only has a longer header.


def resized(
    report: ResizeReport,
    lora: Lora,
    before: InspectReport,
    widgets: dict[str, Any],
) -> Panel:
    """The panel of the Resize node.

    `before` is the report of `inspect` for `lora`, as if it had the result's dtype. `widgets` has
    the values of the node's widgets in this run.
    """
    spectra, typed = spectra_of(before), replace(lora, dtype=DTYPES[before["dtype"]])
    # The report has a size only under `size_mb` and `max_error`.
    size = report["bytes"] or _size(report, resize_budget(typed, spectra))
    if typed.dtype != lora.dtype:  # The size before is that of the file in its own dtype.
        before = {**before, "bytes": resize_budget(lora, spectra).full_size()}
    title = f"{lora.name}: {megabytes(before['bytes'])} → {megabytes(size)}, "
    title += leading_error(report)
    if size > _GROWN * before["bytes"]:
        title += ": larger than before"
    if not before["norm"]:
        return panel_of(title, report)

    kept = {layer["name"]: layer["rank"] for layer in report["layers"]}
    whole = count(sum(layer["rank"] for layer in before["layers"]), "component")
    spectrum = views.view("spectra", "Spectrum", f"{sum(kept.values()):,} of {whole} were kept.")
    sizes = _size_view(report, before, size, _rounding(report, before, kept)) | {"ran": widgets}
    layers = [
        pack(layer, lora.spelling) | {"kept": kept[layer["name"]]} for layer in before["layers"]
    ]
    panel = panel_of(title, report, sizes, spectrum, views.errors(report)) | {"layers": layers}
    return with_meaning(panel, of_error(report))


def _size(report: ResizeReport, budget: Budget) -> int:
    kept = np.array([layer["rank"] for layer in report["layers"]], np.int64)
    return budget.size(budget.unchanged_where_smaller(kept))


def _rounding(report: ResizeReport, before: InspectReport, kept: dict[str, int]) -> float:
    """The relative error of rounding alone. It is the part of the error not due to truncation."""
    if "effect_error" in report:  # The singular values do not say what a calibrated resize lost.
        return expected_rounding(DTYPES[before["dtype"]])
    dropped = (s for x in before["layers"] for s in x["singular_values"][kept[x["name"]] :])
    lost = (math.hypot(*dropped) / before["norm"]) ** 2
    exact = before["dtype"] == "fp32" or lost >= 1
    return 0.0 if exact else math.sqrt(max(report["error"] ** 2 - lost, 0) / (1 - lost))


def _size_view(
    report: ResizeReport, before: InspectReport, size: int, rounding: float
) -> views.View:
    def with_rounding(point: Any) -> Any:
        return point | {x: combined_error(point[x], rounding) for x in _ERRORS if x in point}

    answer = f"The result has rank {ranks(report['layers'])}"
    if report["dropped"]:
        answer += f", and {count(len(report['dropped']), 'layer')} fewer"
    if uniform := report["uniform"]:
        answer += f". One rank for all ({uniform['rank']}) would give {megabytes(uniform['bytes'])}"
        answer += f" and {leading_error(with_rounding(uniform))}"
    # The curves leave out rounding, so we add the rounding that this run measured to each point.
    curves = views.curves(before)
    curves |= {name: [*map(with_rounding, curves[name])] for name in ("size_curve", "rank_curve")}
    chosen = {"bytes": size, **{x: report.get(x) for x in _ERRORS if x in report}}
    return views.view("sizes", "Size", f"{answer}.", chosen=chosen, rounding=rounding, **curves)
