"""Sorting a file's keys by layer and by role: what the ending of a key says about its tensor."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from ..core.errors import LoraError
from ..core.spelling import EMBEDDING, Control
from ..families.family import control_of, replaced_endings
from . import limits

_LYCORIS = {f"{kind}_w{n}_{side}" for kind in ("hada", "lokr") for n in "12" for side in "ab"}
FACTORS = {"up", "down", "mid", "diff", "hada_t1", "hada_t2", "lokr_w1", "lokr_w2", "lokr_t2"}
FACTORS |= _LYCORIS
# The roles of additive changes that are no matrix, each with the last part of such a vector's name.
VECTORS = {
    "diff": "weight",
    "w_norm": "weight",
    "diff_b": "bias",
    "b_norm": "bias",
    "up_bias": "bias",
    "diff_m": "diff_m",
}
CARRIED = ("set_weight", "reshape_weight", "scalar")  # roles that pass through unchanged

_PLAIN = {*FACTORS, *VECTORS, *CARRIED, "alpha"} - {"up", "down", "mid", "up_bias"}
_COMMON = {"lora_up": "up", "lora_down": "down", "lora_B": "up", "lora_A": "down"}
_ADAPTER = r"(?:\.[\w-]+)?"  # PEFT's name for it, when that was left in
_SIDE = r"(?:\.lora_|[._]lora\.|\.lora_linear_layer\.|(?<=_lora\d)\.)"
_ENDING = re.compile(
    rf"(?:(?P<up>{_SIDE}up\.weight|\.lora_B(?:{_ADAPTER}\.weight)?|\.lora_embedding_A{_ADAPTER})"
    rf"|(?P<down>{_SIDE}down\.weight|\.lora_A(?:{_ADAPTER}\.weight)?|\.lora_embedding_B{_ADAPTER})"
    r"|(?P<mid>\.lora_mid\.weight)"
    rf"|(?P<up_bias>\.lora_(?:up|B{_ADAPTER})\.bias)"
    rf"|(?P<magnitude>\.dora_scale|\.magnitude|\.lora_magnitude_vector{_ADAPTER}(?:\.weight)?))\Z"
)
_REFUSED = {
    r"\.boft_[Rs]\b": "BOFT",
    r"\.oft_(blocks|diag|[rR])\b": "OFT or BOFT",
    r"\.[ab][12]\.weight$": "GLoRA",
    r"\.(ia3_l|on_input)\b": "IA³",
    r"\.vera_lambda_": "VeRA",
}
_CONTROLNET = "lora_controlnet"  # an empty tensor that marks such a file
_DOWN_ROLES = {"down", "hada_w1_b", "hada_w2_b", "lokr_w1_b", "lokr_w2_b"}
_ADAPTER_PART = re.compile(r"\.(lora|hada|lokr|dora)[._]")


@dataclass(slots=True)
class Keys:
    """A file's keys by what they are."""

    modules: dict[str, dict[str, str]] = field(default_factory=dict)  # stem -> role -> key
    others: list[str] = field(default_factory=list)
    control: Control | None = None


def sort_keys(keys: Collection[str]) -> Keys:
    """Group the keys by layer. Refuses what is no LoRA, or has a part that would be misread."""
    if len(longest := max(keys, key=len, default="")) > limits.KEY_LENGTH:
        raise LoraError(
            f"the key {longest[:40]}… is over the limit of {limits.KEY_LENGTH:,} letters"
        )
    found = Keys(control=control_of(keys))
    for key in keys:
        stem, _, last = key.rpartition(".")
        module, _, side = stem.rpartition(".")
        # The commonest endings are told first: the full pattern takes ten times as long.
        if last == "weight" and side in _COMMON and module:
            stem, role = module, _COMMON[side]
        elif last in _PLAIN and stem:
            role = last
        elif match := _ENDING.search(key, max(1, key.rfind(".", 0, -40))):
            stem, role = key[: match.start()], match.lastgroup or ""
        elif found.control and key.endswith(found.control.replaces):
            role = "set_weight"
        else:
            found.others.append(key)
            continue
        roles = found.modules.setdefault(stem, {})
        if role in roles:
            raise LoraError(f"{roles[role]} and {key} are the same part of it", layer=stem)
        roles[role] = key
    if _CONTROLNET in keys:
        raise LoraError("it is a ControlNet in Control-LoRA form: load it as a ControlNet")
    for key in found.others:
        _check_other(key)
    changes = FACTORS | VECTORS.keys() | {"set_weight"}
    if keys and not any(changes.intersection(roles) for roles in found.modules.values()):
        weights = sum(key.endswith((".weight", ".bias")) for key in keys)
        what = "a full checkpoint: extract a LoRA from it" if 2 * weights > len(keys) else "no LoRA"
        raise LoraError(f"it is {what} (no key is a LoRA's; the first is {next(iter(keys))})")
    # diffusers' form of a control LoRA has whole weights for some norms, as a checkpoint has.
    for key in [key for key in found.others if key.endswith(replaced_endings())]:
        found.modules.setdefault(key.removesuffix(".weight"), {})["set_weight"] = key
        found.others.remove(key)
    return found


def check_ranks(keys: Keys, shapes: Mapping[str, Sequence[int]]) -> None:
    """Refuse a rank over the limit from a file's header, before its tensors are read."""
    for stem, roles in keys.modules.items():
        for role in _DOWN_ROLES & roles.keys():
            shape, transposed = (
                shapes[roles[role]],
                roles[role].startswith(EMBEDDING.down, len(stem)),
            )
            if len(shape) > 1 and (rank := shape[transposed]) > limits.RANK:
                raise LoraError(f"its rank is {rank:,}; the limit is {limits.RANK:,}", layer=stem)


def _check_other(key: str) -> None:
    for pattern, kind in _REFUSED.items():
        if match := re.search(pattern, key):
            cause = f"it is {kind} ({key}), which is no additive change to the weight"
            raise LoraError(cause, layer=key[: match.start()])
    if match := _ADAPTER_PART.search(key):
        cause = f"{key} is a part of an adapter that cannot be read"
        raise LoraError(cause, layer=key[: match.start()])
