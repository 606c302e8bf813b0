"""A forecast: what resizing a file would give under any limit, without reading the file again.

It holds the tables from which `resize` chooses the ranks, and the index stores it as bytes.
"""

import json
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy
import torch

from ..core.limits import Floats, Limits, relative
from ..core.recipe import compounding, earlier_error
from ..core.reports import InspectReport, Report, build_report, notes_of, with_notes
from ..core.value import Lora
from ..families.blocks import Blocks
from ..families.names import dialect_of
from ..operations.convert import convert
from ..operations.inspect import spectra_of
from ..operations.resize import resize_budget
from ..runtime.dtypes import DTYPES, dtype_name
from ..runtime.table import Table
from ..spectral.budget import UNCHANGED, Budget, Kinds, RoundingCosts
from ..spectral.ledger import Ledger
from ..spectral.rank_allocation import allocate, size_curve, uniform
from ..spectral.rounding import combined_error
from .marks import marked

_TABLES = ("required", "least_ranks", "bytes", "lost")
_ROUNDING_TABLES = ("expected_rounding", "measured_rounding")


class Forecast(NamedTuple):
    budget: Budget  # The bytes and the lost energy of each layer at each rank.
    curve: Floats  # (points, 2): sizes from small to large, each with its least error.
    facts: dict[str, Any]  # The rest of what a report needs.

    @classmethod
    def of(cls, lora: Lora, inspected: InspectReport, dtype: torch.dtype) -> "Forecast":
        """The forecast for a LoRA that is saved as `dtype`, given its report from `inspect`."""
        blank = "0" * 64  # The result's mark takes the same room, whatever it says.
        budget = resize_budget(marked(lora, blank, blank, blank), spectra_of(inspected), dtype)
        rounding = float(relative(budget.rounding.expected[:, 0].sum(), budget.energy))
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
        arrays = {name: getattr(self.budget, name) for name in _TABLES}
        arrays |= zip(_ROUNDING_TABLES, self.budget.rounding, strict=True)
        facts = np.frombuffer(json.dumps(self.facts).encode(), np.uint8)
        arrays |= {**self.budget.kinds._asdict(), "curve": self.curve, "facts": facts}
        return safetensors.numpy.save({name: np.ascontiguousarray(x) for name, x in arrays.items()})

    @classmethod
    def decode(cls, data: bytes) -> "Forecast":
        arrays = safetensors.numpy.load(data)
        facts = json.loads(arrays["facts"].tobytes())
        budget = Budget(
            name=facts["name"],
            dtype=DTYPES[facts["dtype"]],
            kinds=Kinds(*(arrays[name] for name in Kinds._fields)),
            rounding=RoundingCosts(*(arrays[name] for name in _ROUNDING_TABLES)),
            fixed_bytes=facts["fixed_bytes"],
            **{name: arrays[name] for name in _TABLES},
        )
        return cls(budget, arrays["curve"], facts)

    def report(self, limits: Limits, common: Report) -> dict[str, Any] | None:
        """The report of `resize`, with an estimate of the rounding and an upper bound on the size.

        Returns None if only a real attempt can tell whether `max_error` is possible.
        """
        budget, facts = self.budget, self.facts
        plan = allocate(budget, limits)
        if not plan.feasible:
            return None
        names, shapes = [*facts["layers"]], np.array([*facts["layers"].values()], np.int64)
        unchanged, energy = plan.ranks == UNCHANGED, budget.lost[:, 0]
        lost = budget.lost[np.arange(len(names)), plan.ranks]
        as_factors, in_own_kind = budget.rounding.expected.T
        kept_share = 1 - relative(lost, energy) ** 2
        rounding = np.where(unchanged, in_own_kind, as_factors) * kept_share
        ranks = np.where(unchanged, budget.kinds.ranks, plan.ranks)
        table = Table((), {}, names, [], ranks[None], shapes)
        report = Ledger(table, Blocks(names), {}, ranks, energy, lost, rounding).report(common)
        notes = [*notes_of(facts), *compounding(facts["earlier_error"], report["error"])]
        return {
            **with_notes(report, notes),
            "bytes": plan.bytes,
            "uniform": uniform(budget, limits) if limits.shared else None,
            "dtype": facts["dtype"],
            "dialect": facts["dialect"],
        }
