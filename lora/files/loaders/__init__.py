"""What each program that loads LoRAs does with a file, and how to write one for it.

A loader is a module here, with a `TITLE` and two functions: `judge` enters what the program does
with each key of a listing, and `spellings` gives the ways to write a LoRA for it, the best first.
"""

from collections.abc import Sequence

from ...core.errors import LoraError
from . import comfyui, diffusers, nunchaku, peft
from .findings import Findings
from .listing import Listing

LOADERS = {"comfyui": comfyui, "diffusers": diffusers, "peft": peft, "nunchaku": nunchaku}


def check_loader(loader: str) -> str:
    """The name, if it is one of `LOADERS`."""
    if loader not in LOADERS:
        raise LoraError(f"the loader must be one of {', '.join(LOADERS)}, not {loader!r}")
    return loader


def findings(readings: Sequence[Listing], loader: str) -> Findings:
    """What a loader does with a file, as far as all the readings of that file agree."""
    results = [_judged(listing, loader) for listing in readings]
    if len({x.verdict()["loads"] for x in results}) == 1:
        return results[0]
    found = Findings()
    names = " or ".join(readings[0].families)
    found.doubt(f"it depends on whether the model is {names}; give its checkpoint with --model")
    return found


def _judged(listing: Listing, loader: str) -> Findings:
    found = Findings()
    for stem, cause in listing.faults.items():
        found.ignore(listing.keys.modules[stem].values(), cause)
    LOADERS[loader].judge(listing, found)
    ignored = {key for keys in found.ignored.values() for key in keys}
    found.void = all(ignored.issuperset(module.keys) for module in listing.modules)
    return found
