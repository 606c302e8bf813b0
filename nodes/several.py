"""Inputs for any number of LoRAs: numbered sockets, and other packs' LORA_STACK."""

from typing import Any

from ..lora.core.errors import LoraError
from ..lora.core.value import Lora
from ..lora.operations.reweight import reweight
from .host.folders import Watch, path_of
from .load import load_listed
from .schema import LORA, Node, field

_stacked_files = Watch()


class SeveralLoras(Node):
    """`web/comfy/sockets.js` adds `lora_3` and on; ComfyUI passes links that are not declared."""

    OUTPUT_NODE = True
    optional = {
        "lora_stack": field("LORA_STACK", "More LoRAs, with strengths, from another node pack."),
        "lora_1": field(LORA, "A LoRA."),
        "lora_2": field(LORA, "Another LoRA. A new socket appears when the last is taken."),
    }

    @classmethod
    def IS_CHANGED(cls, **inputs: Any) -> int:
        return _stacked_files.changes() if "lora_stack" in inputs else 0

    def connected(self, sockets: dict[str, Any]) -> dict[str, Lora]:
        """The LoRAs by their numbered sockets, in the order of those."""
        names = sorted(sockets, key=lambda name: int(name.removeprefix("lora_")))
        for name in names:
            if not isinstance(sockets[name], Lora):
                raise LoraError(f"{name} must come from a Spectra node, such as Load LoRA")
        return {name: sockets[name] for name in names}

    def stacked(self, stack: Any) -> list[tuple[Lora, float]]:
        """The LoRAs of a stack, each with its weight."""
        entries = [_entry(entry) for entry in stack or () if entry is not None]
        loras = []
        for name, model, clip in entries:
            if name in (None, "None") or model == clip == 0:
                continue
            _stacked_files.add(path_of("loras", name))
            weight = model or clip
            lora = load_listed(name)
            if model != clip:
                lora = reweight(lora, strength_model=model / weight, strength_clip=clip / weight)
            loras.append((lora, weight))
        return loras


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
