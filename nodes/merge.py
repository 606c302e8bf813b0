"""The node for `merge`."""

import re
from typing import Any

from ..lora.core.errors import LoraError
from ..lora.operations.merge.merging import merge
from ..lora.operations.merge.methods import METHODS
from ..lora.presentation import panels
from .host.work import spectra, work
from .schema import LORA, REPORT, Result, field, limit_inputs, limits, result
from .several import SeveralLoras

# A word such as 0,7 or 1,25. `web/maths/weights.js` has the same expression.
_DECIMAL_COMMA = re.compile(r"(-?0,\d*[1-9]\d*,?)+|-?\d+,([3-9]|\d\d+),?")


class Merge(SeveralLoras):
    """Merges any number of LoRAs into one, whatever trained them. The default, sum, gives exactly
    what stacking them in loaders gives."""

    title = "Merge LoRAs"
    menu = "edit"
    required = {
        "weights": field(
            "STRING",
            "The strengths above, as text: lora_1=0.7, lora_2=0.3, or just 0.7, 0.3. Empty is 1 "
            "for each. A stack brings its own.",
            default="",
        ),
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
            **{"default": 1.0, "min": 0.01, "max": 1.0, "step": 0.01},
        ),
        "match_strengths": field(
            "BOOLEAN", "Scale the LoRAs to their mean norm before weighting them.", default=False
        ),
    }
    outputs = {"lora": (LORA, "The merged LoRA."), "report": REPORT}

    def run(
        self, weights: str, method: str, density: float, lora_stack: Any = None, **others: Any
    ) -> Result:
        chosen = limits(*map(others.pop, limit_inputs()))
        ema = others.pop("ema", 1.0)
        options = {"match_strengths": others.pop("match_strengths", False)}
        options |= {"method": method, "density": density, "ema": ema if method == "mean" else None}
        sockets = self.connected(others)
        inputs = [*zip(sockets.values(), _weights(weights, [*sockets]), strict=True)]
        inputs += self.stacked(lora_stack)
        loras, factors = [lora for lora, _ in inputs], [weight for _, weight in inputs]
        # A limit must hold for the saved file, so it counts the rounding. Without one, all is kept.
        chosen |= {"dtype": loras[0].dtype} if chosen and loras else {}
        merged, report = work(merge, loras, factors, **options, **chosen)
        panel = panels.merged(report, [spectra(lora) for lora in loras], spectra(merged))
        return result(panel, merged, report=report)


def _weights(text: str, sockets: list[str]) -> list[float]:
    """A number for each socket, from `lora_2=0.5` entries or from numbers in the sockets' order."""
    if doubtful := next(filter(_DECIMAL_COMMA.fullmatch, text.split()), None):
        raise LoraError(
            f"the weights {doubtful!r} can be read in two ways. Write a fraction with a point, as "
            "in 0.7, and put a space after a comma between two weights"
        )
    words = re.sub(r"\s*=\s*", "=", text).replace(",", " ").split()
    try:
        if all(re.match(r"lora_\d+=", word) for word in words):
            # An entry for a socket that is muted or empty goes unused.
            named = {name: float(number) for name, number in (x.split("=") for x in words)}
            return [named.get(socket, 1.0) for socket in sockets]
        if len(words) == len(sockets):
            return [float(word) for word in words]
    except ValueError:
        pass
    raise LoraError(
        f"weights must be one number for each connected LoRA ({len(sockets)}), written like "
        f"0.7, 0.3 or lora_1=0.7, lora_2=0.3; not {text!r}"
    )
