"""The node for `merge`."""

import math
from typing import Any

from ..lora.operations.merge.merging import MergeOptions, merge_loras
from ..lora.operations.merge.methods import METHODS
from ..lora.operations.stack import Shares
from ..lora.presentation import panels
from ..lora.presentation.panels.stack import with_shares
from .host.work import host_run, spectra
from .schema import LORA, PARTIAL, REPORT, Result, field, limit_inputs, limits, result
from .several import WEIGHTS, SeveralLoras


class Merge(SeveralLoras):
    """Merges any number of LoRAs into one, whatever trained them. The default, sum, gives exactly
    what stacking them in loaders gives."""

    title = "Merge LoRAs"
    menu = "edit"
    required = {
        "weights": WEIGHTS,
        "method": field(
            [*METHODS],
            "sum: exact. procrustes: the aligned mean, for runs of one concept. tsv: takes out the "
            "interference between different concepts. ties: trims, then votes on signs. mean: the "
            "weighted average, for checkpoints of one run. fit: a pack of calibrated concepts, "
            "each of which answers to its own trigger.",
        ),
        "density": field(
            "FLOAT", "For ties: the share kept.", default=0.2, min=0.01, max=1.0, step=0.01
        ),
        **limit_inputs(optional=True, effect=True),
    }
    optional = {
        **SeveralLoras.optional,
        "ema": field(
            "FLOAT",
            "For mean, with the oldest first: each counts this many times as much as the next.",
            default=1.0,
            min=0.01,
            max=1.0,
            step=0.01,
        ),
        "match_strengths": field(
            "BOOLEAN", "Scale the LoRAs to their mean norm before weighting them.", default=False
        ),
        "partial": PARTIAL,
    }
    outputs = {"lora": (LORA, "The merged LoRA."), "report": REPORT}

    def run(
        self,
        weights: str,
        method: str,
        density: float,
        limit: str,
        value: float,
        max_rank: int,
        lora_stack: Any = None,
        ema: float = 1.0,
        match_strengths: bool = False,
        partial: bool = False,
        **sockets: Any,
    ) -> Result:
        options = MergeOptions(
            method, density, ema if method == "mean" else None, match_strengths, partial=partial
        )
        loras, factors = self.weighted(sockets, weights, lora_stack)
        with host_run() as run:
            merged, report = merge_loras(
                loras, factors, options, limits(limit, value, max_rank), run
            )
        inputs = [spectra(lora) for lora in loras]
        panel = panels.merged(report, inputs, spectra(merged))
        if method == "sum" and not match_strengths:
            total = math.hypot(*(layer["norm"] for layer in report["layers"]))
            panel = with_shares(panel, report["inputs"], Shares.of(inputs, factors, total))
        return result(panel, merged, report=report)
