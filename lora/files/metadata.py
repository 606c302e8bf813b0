"""The text fields in a LoRA file's header: reading them, and updating them for a new file.

Fields that start with `ss_` come from kohya's training scripts, and those that start with
`modelspec.` from Stability AI's ModelSpec. A saved file keeps its input's fields. Some of them
describe the tensors, and loaders act on those, so `true_metadata` updates them.
"""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping

from ..core.layers import LowRank
from ..core.recipe import shortened
from ..core.spelling import Key
from ..core.value import Lora
from ..families.encoders import shortest_path
from ..families.names import PEFT_PREFIX, split_prefix
from . import peft_folder
from .kinds import alpha_rank

RECIPE_FIELD = "lora_spectra_recipe"
TRIGGERS_FIELD = "modelspec.trigger_phrase"
NETWORK_ARGUMENTS = "ss_network_args"  # A JSON object with the trainer's settings for the layers.
# We save each layer's scale inside its factors, so its alpha always equals its rank.
RANK_FIELDS = (
    *("ss_network_dim", "ss_network_alpha", "network_dim", "network_alpha"),
    *("lora_rank", "lora_alpha", "rank", "alpha"),
)
_RANKS_BY_BLOCK = ("block_dims", "block_alphas", "conv_block_dims", "conv_block_alphas")
_RECIPE_FORMAT = 1
_MOST_TRIGGERS_FROM_TAGS = 5
_TRIGGER_PERCENT = 90  # A tag counts as a trigger word only if so many of the captions have it.


def json_object(text: str | None) -> Mapping[str, object]:
    """The JSON object in a field. It is empty if the field holds anything else."""
    try:
        value = json.loads(text or "{}")
    except (ValueError, RecursionError):
        return {}
    return value if isinstance(value, dict) else {}


def stated_triggers(metadata: Mapping[str, str]) -> list[str]:
    """The trigger words that the file states, without repeats."""
    words = map(str.strip, metadata.get(TRIGGERS_FIELD, "").split(","))
    return [*dict.fromkeys(filter(None, words))]


def trigger_words(metadata: Mapping[str, str]) -> list[str]:
    """The stated trigger words, or else the tags in nearly every caption of a training folder."""
    if words := stated_triggers(metadata):
        return words
    folders = json_object(metadata.get("ss_dataset_dirs"))
    for folder, counts in json_object(metadata.get("ss_tag_frequency")).items():
        if isinstance(counts, dict) and all(type(n) is int for n in counts.values()):
            about = folders.get(folder)
            images = about.get("img_count") if isinstance(about, dict) else None
            # Captions that are whole sentences each occur once. They may be private.
            least = max(2 if len(counts) > 1 else 1, *counts.values(), 0)
            least = max(least, images * _TRIGGER_PERCENT // 100) if type(images) is int else least
            words += [tag.strip() for tag, n in counts.items() if n >= least]
    return [*dict.fromkeys(filter(None, words))][:_MOST_TRIGGERS_FROM_TAGS]


def training_step(metadata: Mapping[str, str]) -> tuple[int | None, int | None]:
    """The step and the epoch at which a trainer saved the file. Each is None if not stated."""

    def number(value: object) -> int | None:
        return int(str(value)) if re.fullmatch("[0-9]{1,15}", str(value)) else None

    ai_toolkit = json_object(metadata.get("training_info"))
    step = metadata.get("ss_steps", ai_toolkit.get("step"))
    epoch = metadata.get("ss_epoch", ai_toolkit.get("epoch"))
    return number(step), number(epoch)


def read_recipe(text: str) -> tuple[dict[str, object], ...] | None:
    """The steps in a recipe field, or None if it is damaged or of a later format."""
    recipe = json_object(text)
    steps = recipe.get("steps")
    if recipe.get("format") != _RECIPE_FORMAT or not isinstance(steps, list):
        return None
    try:
        json.dumps(steps, allow_nan=False)  # We must be able to write the steps again.
    except (ValueError, RecursionError):
        return None
    return tuple(steps) if all(isinstance(step, dict) for step in steps) else None


def is_as_read(lora: Lora) -> bool:
    """Whether nothing has changed the LoRA. A change adds to its recipe, or drops its `source`."""
    steps = lora.source and read_recipe(lora.source.metadata.get(RECIPE_FIELD, ""))
    return lora.source is not None and (steps or ()) == lora.recipe


def recipe_text(lora: Lora) -> str:
    """The recipe field for this LoRA."""
    recipe = {"format": _RECIPE_FORMAT, "steps": [dict(step) for step in shortened(lora.recipe)]}
    return json.dumps(recipe, separators=(",", ":"))


def true_metadata(lora: Lora, *, folder: bool) -> dict[str, str]:
    """The metadata to save with a LoRA, as a single file or in a PEFT `folder`.

    Its layers must already have their keys, and a scale of 1. The writer updates the hash fields.
    """
    metadata = {"format": "pt", **lora.metadata, **_kohya_fields(lora)}
    # Without this field, diffusers gives layers of different ranks one alpha, which is wrong.
    has_several_ranks = len({alpha_rank(layer) for layer in lora.layers.values()}) > 1
    had_field = metadata.pop(peft_folder.HEADER_FIELD, None) is not None
    if (folder or had_field or has_several_ranks) and (config := _diffusers_config(lora)):
        metadata[peft_folder.HEADER_FIELD] = json.dumps(config, separators=(",", ":"))
    return metadata | {RECIPE_FIELD: recipe_text(lora)}


def _kohya_fields(lora: Lora) -> dict[str, str]:
    """New values for the fields that state the ranks and the kind of the layers."""
    old = json_object(lora.metadata.get(NETWORK_ARGUMENTS))
    # With `conv_dim`, convolutions that are larger than 1×1 have a rank of their own.
    convolutions: list[int | None] = []
    others: list[int | None] = []
    for layer in lora.layers.values():
        has_own_rank = "conv_dim" in old and max(layer.kernel, default=1) > 1
        (convolutions if has_own_rank else others).append(alpha_rank(layer))

    rank = _rank_text(others)
    fields = {field: rank for field in RANK_FIELDS if field in lora.metadata and rank}

    new = {name: value for name, value in old.items() if name not in _RANKS_BY_BLOCK}
    if conv_rank := _rank_text(convolutions):
        new |= {"conv_dim": conv_rank, "conv_alpha": conv_rank}
    is_plain = all(isinstance(layer, LowRank) for layer in lora.layers.values())
    if is_plain and new.get("algo") in ("loha", "lokr", "full"):
        new["algo"] = "locon"
    if new != old:
        fields[NETWORK_ARGUMENTS] = json.dumps(new, ensure_ascii=False)
    return fields


def _rank_text(ranks: Iterable[int | None]) -> str:
    """The rank that the layers share, kohya's word for several, or nothing if they have none."""
    distinct = set(filter(None, ranks))
    return "Dynamic" if len(distinct) > 1 else "".join(map(str, distinct))


def _diffusers_config(lora: Lora) -> dict[str, object]:
    """PEFT's settings as diffusers stores them in a header, with names such as `unet.r`."""
    ranks: dict[str, dict[str, int]] = defaultdict(dict)  # by component, then by module
    for name, layer in lora.layers.items():
        if isinstance(layer, LowRank) and (place := adapter_module(lora.spelling.keys[name])):
            component, module = place
            ranks[component][module] = layer.rank
    config = {
        f"{component}.{setting}".lstrip("."): value
        for component, modules in ranks.items()
        for setting, value in peft_folder.unit_scale_config(modules).items()
    }
    for key in map(lora.spelling.keys.get, lora.vectors):
        if key and key.ending == ".lora_B.bias" and (place := adapter_module(key)):
            config[f"{place[0]}.lora_bias".lstrip(".")] = True
    return config


def adapter_module(key: Key) -> tuple[str, str] | None:
    """Where PEFT finds a layer: the pipeline's component, such as `unet`, and the module in it.

    The component is empty for a model that is in no pipeline. The result is None for a layer that
    needs no settings, because it has an alpha of its own or PEFT does not load it.
    """
    if key.alpha:
        return None
    if key.stem.startswith(PEFT_PREFIX):
        return "", key.stem.removeprefix(PEFT_PREFIX)
    component, module = peft_folder.split_component(key.stem)
    if ".processor.to_" in module:
        module = split_prefix(module)[1]
    if component.startswith("text_encoder"):
        # PEFT matches the ends of paths, and new versions of transformers have shorter paths.
        module = shortest_path(module)
    return (component, module) if component else None
