"""A forecast: what resizing a file would give under any limit, without reading the file again.

It holds the tables from which `resize` chooses the ranks, and the index stores it as bytes.
"""

import json
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy
import torch

from ..core.limits import Floats, Limits, relative
from ..core.recipe import earlier_error, resized_before_warning
from ..core.reports import InspectReport, Report, build_report, notes_of, with_notes
from ..core.value import Lora
from ..families.names import dialect_of
from ..operations.convert import convert
from ..operations.inspect import spectra_of
from ..operations.resize import resize_budget
from ..runtime.dtypes import DTYPES, dtype_name
from ..spectral.budget import UNCHANGED, Budget
from ..spectral.rank_allocation import allocate, size_curve, uniform_rank
from ..spectral.rounding import combined_error
from ..spectral.truncation import Outcome
from .marks import marked


class Forecast(NamedTuple):
    budget: Budget  # The bytes and the lost energy of each layer at each rank.
    curve: Floats  # (points, 2): sizes from small to large, each with its least error.
    facts: dict[str, Any]  # The rest of what a report needs.

    @classmethod
    def of(cls, lora: Lora, inspected: InspectReport, dtype: torch.dtype) -> "Forecast":
        """The forecast for a LoRA that is saved as `dtype`, given its report from `inspect`."""
        blank = "0" * 64  # The result's mark takes the same room, whatever it says.
        budget = resize_budget(marked(lora, blank, blank, blank), spectra_of(inspected), dtype)
        rounding = float(relative(budget.expected_rounding[:, 0].sum(), budget.energy))
        curve = [(x["bytes"], combined_error(x["error"], rounding)) for x in size_curve(budget)]
        facts = {
            "name": lora.name,
            "dtype": dtype_name(dtype),
            "fixed_bytes": budget.fixed_bytes,
            "dialect": dialect_of(convert(lora).spelling.style),
            "layers": {layer["name"]: layer["shape"] for layer in inspected["layers"]},
            "messages": build_report("resize", [lora])["messages"],
            "earlier_error": earlier_error(lora.recipe),
        }
        return cls(budget, np.array(curve, float).reshape(-1, 2), facts)

    def encode(self) -> bytes:
        arrays = {name: x for name, x in vars(self.budget).items() if isinstance(x, np.ndarray)}
        facts = np.frombuffer(json.dumps(self.facts).encode(), np.uint8)
        arrays |= {"curve": self.curve, "facts": facts}
        return safetensors.numpy.save({name: np.ascontiguousarray(x) for name, x in arrays.items()})

    @classmethod
    def decode(cls, data: bytes) -> "Forecast":
        arrays = safetensors.numpy.load(data)
        curve, facts = arrays.pop("curve"), json.loads(arrays.pop("facts").tobytes())
        budget = Budget(facts["name"], DTYPES[facts["dtype"]], facts["fixed_bytes"], **arrays)
        return cls(budget, curve, facts)

    def report(self, limits: Limits, common: Report) -> dict[str, Any] | None:
        """The report of `resize`, with an estimate of the rounding and an upper bound on the size.

        Returns None if only a real attempt can tell whether `max_error` is possible.
        """
        budget, facts = self.budget, self.facts
        allocated, feasible = allocate(budget, limits)
        if not feasible:
            return None
        names, shapes = [*facts["layers"]], np.array([*facts["layers"].values()], np.int64)
        unchanged, energy = allocated == UNCHANGED, budget.lost[:, 0]
        lost = budget.lost[np.arange(len(names)), allocated]
        as_factors, in_own_kind = budget.expected_rounding.T
        kept_share = 1 - relative(lost, energy) ** 2
        rounding = np.where(unchanged, in_own_kind, as_factors) * kept_share
        ranks = np.where(unchanged, budget.full_ranks, allocated)
        report = Outcome(names, shapes, ranks, energy, lost, rounding).report(common)
        notes = [*notes_of(facts), *resized_before_warning(facts["earlier_error"], report["error"])]
        return {
            **with_notes(report, notes),
            "bytes": budget.size(allocated),
            "uniform": uniform_rank(budget, limits) if limits.shares_budget else None,
            "dtype": facts["dtype"],
            "dialect": facts["dialect"],
        }
