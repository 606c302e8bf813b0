"""ComfyUI's LoRA loader, as of 0.30: `comfy/lora.py` and `comfy/weight_adapter/`.

It looks up a fixed set of stems for each weight of the model, and only logs every other key.
"""

from collections.abc import Iterator

from ...core.layers import LowRank
from ...core.spelling import COMFY, KOHYA, UP_DOWN
from ...core.value import Lora
from ...families.dialects import respell
from ...families.family import NATIVE, flat
from ...families.renaming import renamed
from ...families.stems import family_of, unwrapped
from ..keys import VECTORS
from ..modules import LOADED_PAIRS
from .findings import Findings
from .listing import Listing, Module
from .shapes import fits_model

TITLE = "ComfyUI"
_ENDING = "ComfyUI reads no key with that ending"
_UNKNOWN = "the model is of no known family; give its checkpoint with --model"


def spellings(lora: Lora) -> Iterator[Lora]:
    """The ways to write a LoRA for this loader, the least changed first."""
    yield respell(lora)
    family = family_of(lora.spelling)
    synonyms = family.fields.get("synonyms", {}) if family else {}

    def rename(name: str) -> str:
        module, _, role = name.rpartition(".")
        return f"{module}.{synonyms[role]}.weight" if role in synonyms else name

    yield respell(renamed(lora, rename), "comfy")


def judge(listing: Listing, found: Findings) -> None:
    """Enter what the loader does with each key."""
    found.ignore(listing.keys.others, "they are no part of a layer")
    applied: dict[tuple[str, str], Module] = {}
    # Of two stems for one weight, the one that comes later in ComfyUI's map replaces the other.
    for module in sorted(
        listing.modules, key=lambda x: (x.prefix not in NATIVE, x.prefix != KOHYA.prefix)
    ):
        if not _has_taken_pair(module, listing, found) or not _is_taken(module, listing, found):
            continue
        _judge_parts(module, listing, found)
        for part in {VECTORS.get(role, "weight") for role in module.roles}:
            if earlier := applied.get((module.name, part)):
                found.ignore(
                    earlier.keys, "another key changes the same weight, and only one applies"
                )
            applied[module.name, part] = module


def _has_taken_pair(module: Module, listing: Listing, found: Findings) -> bool:
    pair = LOADED_PAIRS.get(module.ending("up"))
    if "up" not in module.roles or _is_renamed(module, listing):
        return True
    if pair is None or pair.down != module.ending("down"):
        found.ignore(module.keys, _ENDING)
        return False
    if "mid" in module.roles and pair != UP_DOWN:
        found.ignore([module.roles["mid"]], "ComfyUI reads lora_mid only beside lora_up")
    return True


def _is_renamed(module: Module, listing: Listing) -> bool:
    """Whether ComfyUI knows the file by some keys, and renames this module's before it looks."""
    rules = listing.family.fields.get("renamed", ()) if listing.family else ()
    shapes = listing.manifest.shapes
    return module.prefix in [x["prefix"] for x in rules if all(key in shapes for key in x["marks"])]


def _is_taken(module: Module, listing: Listing, found: Findings) -> bool:
    """Whether ComfyUI may find a weight of the right shape for this stem."""
    model, family = listing.model, listing.family
    # With no family to name it, the model's own map says which weight a stem is for.
    target = model.stems.get(module.stem) if model and not family else None
    named = module._replace(name=target.path) if target else module
    if not (target and target.rows) and not fits_model(named, listing, found):
        return False
    taken = _in_key_map(module, listing)
    if taken is None:
        unknown = f"{family.name} has no such layer that we know of" if family else _UNKNOWN
        found.doubt(unknown, module.stem)
    elif not taken and unwrapped(module.stem) != module.stem:
        found.ignore(module.keys, "a wrapper's name, such as _orig_mod, is in it")
    elif not taken:
        owner = family.name if family else "this model"
        found.ignore(module.keys, f"ComfyUI takes no such name for {owner}")
    return taken is not False


def _in_key_map(module: Module, listing: Listing) -> bool | None:
    """Whether the stem is one that ComfyUI looks up; None if that is not known."""
    model, family = listing.model, listing.family
    if listing.keys.control:
        return not (module.prefix or module.in_encoder)  # it puts its own prefix before every key
    if _is_renamed(module, listing):
        return True
    if model and model.stems and (model.has_encoders or not module.in_encoder):
        return module.stem in model.stems
    if module.taken is not None:
        return module.taken
    if model and (path := model.find(module.name)):
        own = (path,) if module.in_encoder else (COMFY.prefix + path, KOHYA.prefix + flat(path))
        return module.stem in own
    if family and not module.in_encoder:
        # A layer that the family does not list can load only under a prefix for native paths.
        generic = (*NATIVE, *family.fields.get("native_prefixes", ()), *family.prefixes)
        return None if module.prefix in generic else False
    return None


def _judge_parts(module: Module, listing: Listing, found: Findings) -> None:
    roles, layer, control = module.roles, module.layer, listing.keys.control
    unread = {"scalar", "diff_m"} | (set() if control else {"up_bias"})
    unread |= set() if "w_norm" in roles else {"b_norm"}
    unread |= set() if "up" in roles else {"reshape_weight"}
    unread |= {"magnitude"} if module.ending("magnitude") != ".dora_scale" else set()
    unread |= (
        {"set_weight"} if module.ending("set_weight") != ".set_weight" and not control else set()
    )
    found.ignore([roles[role] for role in unread & roles.keys()], _ENDING)
    if bias := roles.get("diff_b"):
        if listing.family and ":" in module.name:
            found.ignore([bias], "ComfyUI takes no bias for a part of a fused weight")
        elif (
            listing.model
            and not module.in_encoder
            and not listing.model.find(f"{module.name}.bias")
        ):
            found.ignore([bias], f"{listing.model.name} has no such bias")
    if (
        "magnitude" in roles.keys() - unread
        and len(listing.manifest.shapes[roles["magnitude"]]) == 1
    ):
        found.misapply(module.stem, "ComfyUI needs a DoRA's magnitudes as a column")
    if layer and layer.scale != 1 and "alpha" not in roles:
        cause = f"the strength should be {layer.scale:.3g} by PEFT's settings, and ComfyUI uses 1"
        found.misapply(module.stem, cause)
    if isinstance(layer, LowRank) and layer.rank == 0 and "alpha" in roles:
        found.ignore(module.keys, "ComfyUI divides its alpha by a rank of 0")
