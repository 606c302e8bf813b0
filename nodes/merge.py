"""The node for `merge`."""

from typing import Any

from ..lora.core.errors import LoraError
from ..lora.operations.merge.merging import merge
from ..lora.operations.merge.methods import METHODS
from ..lora.presentation import panels
from .host.work import spectra, work
from .schema import LORA, REPORT, Result, field, limit_inputs, limits, result
from .several import SeveralLoras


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
        self, weights: str, method: str, density: float, lora_stack: Any = None, **others: Any
    ) -> Result:
        chosen = limits(*map(others.pop, limit_inputs()))
        loras = self.connected(others)
        inputs = [*zip(loras, _weights(weights, len(loras)), strict=True)]
        inputs += self.stacked(lora_stack)
        loras, factors = [lora for lora, _ in inputs], [weight for _, weight in inputs]
        # A limit must hold for the saved file, so it counts the rounding. Without one, all is kept.
        chosen |= {"dtype": loras[0].dtype} if chosen and loras else {}
        merged, report = work(merge, loras, factors, method=method, density=density, **chosen)
        panel = panels.merged(report, [spectra(lora) for lora in loras], spectra(merged))
        return result(panel, merged, report=report)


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
