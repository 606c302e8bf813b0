"""A saved file's metadata: the input's, with what describes the tensors made true."""

import json
import re
from collections.abc import Mapping, Sequence

from ..core.layers import LowRank
from ..core.recipe import shortened
from ..core.spelling import Key
from ..core.value import Lora
from ..families.encoders import shortest_path
from ..families.stems import PEFT_PREFIX, split_prefix
from . import peft
from .kinds import alpha_rank

RECIPE_FIELD = "lora_spectra_recipe"
# What a folder's resize records: the SHA-256 of the first original, and which run made the file.
ORIGINAL_FIELD, RUN_FIELD = "lora_spectra_original_sha256", "lora_spectra_run"
TRIGGERS_FIELD, TAGS_FIELD = "modelspec.trigger_phrase", "ss_tag_frequency"
_RECIPE_FORMAT = 1
# With the scale in the factors, every layer's alpha is its rank.
RANK_FIELDS = (
    *("ss_network_dim", "ss_network_alpha", "network_dim", "network_alpha"),
    *("lora_rank", "lora_alpha", "rank", "alpha"),
)
NETWORK_ARGUMENTS = "ss_network_args"
_BLOCK_RANKS = ("block_dims", "block_alphas", "conv_block_dims", "conv_block_alphas")
_MOST_GUESSED = 5


def true_metadata(lora: Lora, *, folder: bool) -> dict[str, str]:
    """For a LoRA whose scales are 1 and whose every layer has its key. Hashes are the writer's."""
    metadata = {"format": "pt", **lora.metadata}
    ranks = {name: alpha_rank(layer) for name, layer in lora.layers.items()}
    windows = {name for name, layer in lora.layers.items() if max(layer.kernel, default=1) > 1}
    arguments = json_object(metadata.get(NETWORK_ARGUMENTS))
    apart = windows if "conv_dim" in arguments else set()
    rank = _one_rank([rank for name, rank in ranks.items() if name not in apart])
    metadata |= {field: rank for field in RANK_FIELDS if field in metadata and rank}

    changed = {key: value for key, value in arguments.items() if key not in _BLOCK_RANKS}
    if window_rank := _one_rank([ranks[name] for name in apart]):
        changed |= {"conv_dim": window_rank, "conv_alpha": window_rank}
    plain = all(isinstance(layer, LowRank) for layer in lora.layers.values())
    if plain and changed.get("algo") in ("loha", "lokr", "full"):
        changed["algo"] = "locon"
    if changed != arguments:
        metadata[NETWORK_ARGUMENTS] = json.dumps(changed, ensure_ascii=False)

    metadata.pop(peft.HEADER_FIELD, None)
    if folder or peft.HEADER_FIELD in lora.metadata or len(set(ranks.values())) > 1:
        metadata |= _adapter_field(lora)
    return metadata | {RECIPE_FIELD: recipe_text(lora)}


def recipe_text(lora: Lora) -> str:
    recipe = {"format": _RECIPE_FORMAT, "steps": [dict(step) for step in shortened(lora.recipe)]}
    return json.dumps(recipe, separators=(",", ":"))


def read_recipe(text: str) -> tuple[dict[str, object], ...] | None:
    """Its steps; None if it is damaged or of a later format."""
    recipe = json_object(text)
    steps = recipe.get("steps")
    if recipe.get("format") != _RECIPE_FORMAT or not isinstance(steps, list):
        return None
    try:
        json.dumps(steps, allow_nan=False)
    except (ValueError, RecursionError):
        return None
    return tuple(steps) if all(isinstance(step, dict) for step in steps) else None


def stated_triggers(metadata: Mapping[str, str]) -> list[str]:
    """The trigger words that the file states, each once."""
    words = map(str.strip, metadata.get(TRIGGERS_FIELD, "").split(","))
    return [*dict.fromkeys(filter(None, words))]


def trigger_words(metadata: Mapping[str, str]) -> list[str]:
    """Those that the file states. Else the tags that each training folder's captions have most."""
    if words := stated_triggers(metadata):
        return words
    for counts in json_object(metadata.get(TAGS_FIELD)).values():
        if isinstance(counts, dict) and all(type(n) is int for n in counts.values()):
            most = max(counts.values(), default=0)
            words += [tag.strip() for tag, n in counts.items() if n == most][:_MOST_GUESSED]
    return [*dict.fromkeys(filter(None, words))][:_MOST_GUESSED]


def training_step(metadata: Mapping[str, str]) -> tuple[int | None, int | None]:
    """The step and the epoch at which it was saved, as kohya's tools or ai-toolkit state them."""
    stated = json_object(metadata.get("training_info"))
    found = (
        str(metadata.get(field, stated.get(key)))
        for field, key in (("ss_steps", "step"), ("ss_epoch", "epoch"))
    )
    step, epoch = (int(text) if re.fullmatch("[0-9]{1,15}", text) else None for text in found)
    return step, epoch


def adapter_module(key: Key) -> tuple[str, str] | None:
    """The component and the module of a layer that PEFT would load with no alpha of its own."""
    if key.alpha:
        return None
    if key.stem.startswith(PEFT_PREFIX):
        return "", key.stem.removeprefix(PEFT_PREFIX)
    component, module = peft.split_component(key.stem)
    if ".processor.to_" in module:
        module = split_prefix(module)[1]
    if component.startswith("text_encoder"):
        # PEFT matches the ends of paths, and transformers has dropped the first step from some.
        module = shortest_path(module)
    return (component, module) if component else None


def _adapter_field(lora: Lora) -> dict[str, str]:
    """Left to guess, diffusers gives layers of several ranks one alpha, and so several scales."""
    ranks: dict[str, dict[str, int]] = {}
    for name, layer in lora.layers.items():
        if isinstance(layer, LowRank) and (place := adapter_module(lora.spelling.keys[name])):
            ranks.setdefault(place[0], {})[place[1]] = layer.rank
    fields = {
        f"{component}.{field}".lstrip("."): value
        for component, modules in ranks.items()
        for field, value in peft.unit_scale_config(modules, compact=True).items()
    }
    for key in map(lora.spelling.keys.get, lora.vectors):
        if key and key.ending == ".lora_B.bias" and (place := adapter_module(key)):
            fields[f"{place[0]}.lora_bias".lstrip(".")] = True
    return {peft.HEADER_FIELD: json.dumps(fields, separators=(",", ":"))} if fields else {}


def _one_rank(ranks: Sequence[int | None]) -> str:
    found = set(filter(None, ranks))
    return "Dynamic" if len(found) > 1 else "".join(map(str, found))


def json_object(text: str | None) -> Mapping[str, object]:
    try:
        value = json.loads(text or "{}")
    except (ValueError, RecursionError):
        return {}
    return value if isinstance(value, dict) else {}
