"""Nodes that make a new LoRA from others."""

from dataclasses import replace
from typing import Any

from ..lora.core.errors import LoraError
from ..lora.core.limits import Limits
from ..lora.core.value import Lora
from ..lora.files import DTYPES
from ..lora.operations.align import align
from ..lora.operations.merge.merging import merge
from ..lora.operations.merge.methods import METHODS
from ..lora.operations.resize import drafted, resize
from ..lora.operations.reweight import parse_blocks, reweight
from ..lora.presentation import panels
from ..lora.presentation.panels.spectra import table
from ..lora.spectral.budgets import Budget
from .schema import (
    LORA,
    REPORT,
    Node,
    Result,
    dtype_input,
    field,
    limit_inputs,
    limits,
    result,
    strength,
)
from .several import SeveralLoras
from .work import spectra, work


class Resize(Node):
    """Shrinks a LoRA to a rank, a file size or an error, and says exactly what that costs. After
    a run, drag the cut on the curve to choose another size."""

    title = "Resize LoRA"
    OUTPUT_NODE = True
    required = {
        "lora": field(LORA, "The LoRA to shrink."),
        **limit_inputs(),
        "dtype": dtype_input("What it will be saved as; sizes are counted in it."),
    }
    outputs = {"lora": (LORA, "The smaller LoRA."), "report": REPORT}

    def run(self, lora: Lora, dtype: str, **limit: Any) -> Result:
        typed, cut = replace(lora, dtype=DTYPES.get(dtype, lora.dtype)), limits(**limit)
        (resized, report), before = work(resize, typed, **cut), spectra(typed)
        values = table(before)
        # Only a budget reports a size. Other limits are priced as the curves are.
        size = report["bytes"] or Budget(drafted(typed), values).plan(Limits(**cut)).bytes
        if typed.dtype != lora.dtype:  # the saving is counted from the file as it came
            before["bytes"] = Budget(drafted(lora), values).uncut_bytes()
        panel = panels.resized(report, before, size, limit | {"dtype": dtype})
        return result(panel, resized, report=report)


class Align(Node):
    """Rotates a LoRA's factors to match those of a reference as closely as they can. Neither
    LoRA's effect changes."""

    title = "Align LoRA"
    OUTPUT_NODE = True
    required = {
        "lora": field(LORA, "The LoRA to rotate."),
        "reference": field(LORA, "The LoRA whose frame it takes."),
    }
    outputs = {
        "aligned": (LORA, "The same change, with factors in the reference's frame."),
        "reference": (LORA, "The reference with balanced factors, which the aligned ones match."),
        "report": REPORT,
    }

    def run(self, lora: Lora, reference: Lora) -> Result:
        aligned, balanced, report = work(align, lora, reference)
        panel = panels.aligned(report, [spectra(each) for each in (lora, reference)])
        return result(panel, aligned, balanced, report=report)


class Merge(SeveralLoras):
    """Merges any number of LoRAs into one, whatever trained them. The default, sum, gives exactly
    what stacking them in loaders gives."""

    title = "Merge LoRAs"
    required = {
        "weights": field(
            "STRING",
            "One number for each connected LoRA, such as 0.7, 0.3. Empty is 1 for each. A stack "
            "brings its own.",
            default="",
        ),
        "method": field(
            [*METHODS],
            "sum: exact. procrustes: the aligned mean, for runs of one concept. tsv: takes out the "
            "interference between different concepts. ties: trims, then votes on signs.",
        ),
        "density": field(
            "FLOAT", "For ties: the share kept.", default=0.2, min=0.01, max=1.0, step=0.01
        ),
        **limit_inputs(optional=True),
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
        **sockets: Any,
    ) -> Result:
        loras = self.connected(sockets)
        inputs = [*zip(loras, _weights(weights, len(loras)), strict=True)]
        inputs += self.stacked(lora_stack)
        loras, factors = [lora for lora, _ in inputs], [weight for _, weight in inputs]
        cut = limits(limit, value, max_rank)
        merged, report = work(merge, loras, factors, method=method, density=density, **cut)
        *theirs, own = [spectra(lora) for lora in (*loras, merged)]
        return result(panels.merged(report, theirs, own), merged, report=report)


def _weights(text: str, count: int) -> list[float]:
    words = text.replace(",", " ").split() or ["1"] * count
    try:
        if len(words) == count:
            return [float(word) for word in words]
    except ValueError:
        pass
    raise LoraError(
        f"weights must be one number for each of the {count} connected LoRAs, written like "
        f"0.7, 0.3; not {text!r}"
    )


class BlockWeights(Node):
    """Scales a LoRA block by block, with separate strengths for the model and the text encoders.
    The map in Analyse LoRA names the blocks."""

    title = "LoRA Block Weights"
    required = {
        "lora": field(LORA, "The LoRA to scale."),
        "strength_model": strength("Scales every layer of the diffusion model."),
        "strength_clip": strength("Scales every layer of the text encoders."),
        "blocks": field(
            "STRING",
            "One pattern=weight on each line. A pattern is a block, or any part of a layer's name.",
            default="",
            multiline=True,
            placeholder="middle_block=0.5\nattn2=0",
        ),
    }
    outputs = {"lora": (LORA, "The scaled LoRA.")}

    def run(self, lora: Lora, blocks: str, **strengths: float) -> tuple[Lora]:
        return (reweight(lora, blocks=parse_blocks(blocks), **strengths),)
