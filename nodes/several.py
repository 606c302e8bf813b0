"""Inputs for any number of LoRAs: numbered sockets, and other packs' LORA_STACK."""

import re
from typing import Any

from ..lora.core.errors import LoraError
from ..lora.core.value import Lora
from ..lora.operations.reweight import reweight
from .host.folders import Watch, path_of, stamp
from .load import load_listed
from .schema import LORA, Node, field

WEIGHTS = field(
    "STRING",
    "The strengths above, as text: lora_1=0.7, lora_2=0.3, or just 0.7, 0.3. Empty is 1 for each. "
    "A stack brings its own.",
    default="",
)

# A word such as 0,7 or 1,25. `web/maths/weights.js` has the same expression.
_DECIMAL_COMMA = re.compile(r"(-?0,\d*[1-9]\d*,?)+|-?\d+,([3-9]|\d\d+),?")
_stacked_files = Watch()


class SeveralLoras(Node):
    """`web/comfy/sockets.js` adds `lora_3` and on; ComfyUI passes links that are not declared."""

    optional = {
        "lora_stack": field("LORA_STACK", "More LoRAs, with strengths, from another node pack."),
        "lora_1": field(LORA, "A LoRA."),
        "lora_2": field(LORA, "Another LoRA. A new socket appears when the last is taken."),
    }

    @classmethod
    def IS_CHANGED(cls, **inputs: Any) -> object:
        return _stacked_files.changes() if "lora_stack" in inputs else 0

    def connected(self, sockets: dict[str, Any]) -> dict[str, Lora]:
        """The LoRAs by their numbered sockets, in the order of those."""
        names = sorted(sockets, key=lambda name: int(name.removeprefix("lora_")))
        for name in names:
            if not isinstance(sockets[name], Lora):
                raise LoraError(f"{name} must come from a Spectra node, such as Load LoRA")
        return {name: sockets[name] for name in names}

    def weighted(
        self, sockets: dict[str, Any], text: str, stack: Any
    ) -> tuple[list[Lora], list[float]]:
        """All LoRAs and their weights: the sockets' from the text of `WEIGHTS`, then a stack's."""
        connected = self.connected(sockets)
        inputs = [*zip(connected.values(), _weights(text, [*connected]), strict=True)]
        inputs += self.stacked(stack)
        return [lora for lora, _ in inputs], [weight for _, weight in inputs]

    def stacked(self, stack: Any) -> list[tuple[Lora, float]]:
        """The LoRAs of a stack, each with its weight."""
        loras = []
        for name, model, clip in stack_entries(stack):
            _stacked_files.add(path_of("loras", name))
            weight = model or clip
            lora = load_listed(name)
            if model != clip:
                lora = reweight(lora, strength_model=model / weight, strength_clip=clip / weight)
            loras.append((lora, weight))
        return loras


def stack_stamps(stack: Any) -> str:
    """A value that changes when a stack does, or one of its files."""
    return str([(entry, stamp(path_of("loras", entry[0]))) for entry in stack_entries(stack)])


def stack_entries(stack: Any) -> list[tuple[str, float, float]]:
    """The entries that name a file and give it a strength."""
    entries = (_entry(entry) for entry in stack or () if entry is not None)
    return [(x, model, clip) for x, model, clip in entries if x and x != "None" and (model or clip)]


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


def _entry(entry: Any) -> tuple[str | None, float, float]:
    match entry:
        case [str() | None as name, int() | float() as model, int() | float() as clip]:
            return name, model, clip
        case {"lora_name": name, "strength_model": model, "strength_clip": clip}:
            return name, model, clip
    raise LoraError(
        "each entry of lora_stack must be (file name, model strength, CLIP strength), "
        f"not {entry!r:.200}"
    )
