"""PEFT's `PeftModel.from_pretrained`, as of 0.22. It loads a folder into any torch model."""

from collections.abc import Iterator
from dataclasses import replace

from ...core.layers import LowRank
from ...core.spelling import B_A, EMBEDDING
from ...core.value import Lora
from ...families.stems import PEFT_PREFIX
from .. import folders
from .findings import Findings
from .listing import Listing
from .shapes import fits_model

TITLE = "PEFT"


def spellings(lora: Lora) -> Iterator[Lora]:
    """The one way to write a LoRA for this loader. It must then be saved as a folder."""
    folders.as_peft(lora)  # raises for a layer that no folder can hold
    yield replace(lora, spelling=replace(lora.spelling, loader="peft", steps_read=None))


def judge(listing: Listing, found: Findings) -> None:
    """Enter what the loader does with each key."""
    config, family = listing.manifest.config, listing.family
    if config is None:
        found.refuse("PEFT loads a folder with an adapter_config.json, and this is a single file")
        return
    if listing.manifest.padding:
        found.refuse("the safetensors library takes no bytes after the last tensor")
    targets = config.get("target_modules")
    targets = {*map(str, targets)} if isinstance(targets, list) else None
    for key in listing.keys.others:
        found.doubt("it is no part of a layer", key)
    for module in listing.modules:
        path = module.stem.removeprefix(PEFT_PREFIX)
        ends = {path.split(".", n)[-1] for n in range(path.count(".") + 1)}
        if path == module.stem:
            found.ignore(module.keys, f"PEFT reads only keys that start with {PEFT_PREFIX}")
        elif not isinstance(module.layer, LowRank):
            found.doubt("it is no plain layer", module.stem)
        elif module.ending("up") not in (B_A.up, EMBEDDING.up):
            found.ignore(module.keys, "PEFT reads no key with that ending")
        elif targets is not None and not targets & ends:
            found.ignore(module.keys, "the configuration's target_modules leave that layer out")
        elif fits_model(module, listing, found, fatal=True):
            found.ignore(
                [module.roles[x] for x in ("alpha", "diff_b", "diff_m") if x in module.roles],
                "PEFT reads no key with that ending",
            )
            known = listing.model or (family and family.paths.get(module.name) == path)
            if not known:
                found.doubt("the model is not known; give its checkpoint with --model", module.stem)
            elif targets is None:
                found.doubt("the configuration picks its layers by a pattern")
