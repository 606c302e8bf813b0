"""Singular values, made small enough to send to a browser."""

from base64 import b64encode
from typing import Any

import numpy as np

from ...core.reports import InspectedLayer, InspectReport
from ...core.spelling import Spelling
from ...operations.inspect import spectra_of

# A value is sent as a 16-bit logarithm. That covers eight powers of ten, to within 0.015%.
_STEPS_PER_DECADE = 8000
_SHOWN = {"name", "block", "kind", "shape", "rank", "norm", "effective_rank", "rank_95"}
_SHOWN |= {"effect_share"}


def pack(layer: InspectedLayer, spelling: Spelling | None = None) -> dict[str, Any]:
    """A layer's figures, with each non-zero singular value as its steps below the largest.

    With its file's `spelling`, the filter finds it by its key too.
    """
    key = spelling.keys.get(layer["name"]) if spelling else None
    values = np.array(layer["singular_values"])
    values = values[values > 0]
    drops = np.rint(np.log10(values[:1] / values) * _STEPS_PER_DECADE).clip(max=2**16 - 1)
    return {
        **{field: value for field, value in layer.items() if field in _SHOWN},
        "key": key.stem if key else "",
        "top": float(values.max(initial=0)),
        "drops": b64encode(drops.astype("<u2").tobytes()).decode(),
    }


def band(name: str, report: InspectReport) -> dict[str, Any]:
    """For each component, the quartiles over the layers that have it."""
    columns = [np.quantile(c[c > 0], [0.25, 0.5, 0.75]) for c in spectra_of(report).T if c.any()]
    low, median, high = np.reshape(columns, (-1, 3)).T.tolist()
    return {"name": name, "low": low, "median": median, "high": high}
