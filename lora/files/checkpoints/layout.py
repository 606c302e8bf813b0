"""Which of a checkpoint's tensors are the model's and the text encoders', and their names there."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from torch import Tensor

from ...core.spelling import COMFY
from ...families import encoders
from ...families.family import listed_by_any
from ...families.rules import expand, pairs
from ...families.stems import unwrapped
from .transposed import transposed_weights

_UNPATCHED = ("first_stage_model.", "vae.", "model_ema.", "cond_stage_model.", "conditioner.")
_BLOCK_NUMBER = re.compile(r"\.(\d+)\.")


class Place(NamedTuple):
    """Where a weight is stored."""

    key: str
    part: str = ""  # "transposed", or "1/3" for the second third of the stored tensor

    def view(self, stored: Tensor) -> Tensor:
        if "/" in self.part:
            index, count = map(int, self.part.split("/"))
            return stored.tensor_split(count)[index]
        return stored.t() if self.part else stored

    def transposed(self) -> "Place":
        return Place(self.key, "transposed")


class Layout(NamedTuple):
    places: dict[str, Place]  # of those that a LoRA can change; the model's have no prefix
    others: list[str]  # the keys of the rest
    native: bool  # whether the model's paths are known to be native ones
    wrapper: str  # what led all of the model's keys, such as `model.` in a language model
    transposed: set[str]  # the model's weights that are stored as (in, out), by their new names


def by_lora_names(keys: Iterable[str], shape_of: Callable[[str], Sequence[int]]) -> Layout:
    """Sort a checkpoint's tensors, and name them as ComfyUI does once it has loaded them.

    `shape_of` gives the shape of a stored tensor.
    """
    left = {unwrapped(key): Place(key) for key in keys}
    named = {key: left.pop(key) for key in list(left) if encoders.is_text_encoder(key)}
    for architecture in encoders.architectures():
        for place in architecture.get("checkpoints", ()):
            named |= _take_encoder(left, place, architecture["parts"])
    model = [key for key in left if not key.startswith(_UNPATCHED)]
    native = any(COMFY.prefix in key for key in model)
    wrapper, weights = "" if native else _wrapper(model), listed_by_any("stored_weights")
    for key in model:
        if path := key.partition(COMFY.prefix)[2] if native else key[len(wrapper) :]:
            path = f"{path.rpartition('.')[0]}.weight" if path.endswith(weights) else path
            named[path] = left.pop(key)
    own = {name for name in named if not encoders.is_text_encoder(name)}
    transposed = transposed_weights(own, lambda name: shape_of(named[name].key))
    named |= {name: named[name].transposed() for name in transposed}
    # `module.` comes from training on several GPUs, and is no step of the model's own paths.
    return Layout(named, list(left), native, wrapper.removeprefix("module."), transposed)


def _wrapper(keys: list[str]) -> str:
    """The prefix that all keys share, short of the name of a stack of blocks or of a layer."""
    wrapper = ""
    columns = list(zip(*(key.split(".") for key in keys), strict=False))
    for steps, following in pairwise(columns):
        if len(set(steps)) > 1 or following[0].isdigit() or following[0] in ("weight", "bias"):
            break
        wrapper += f"{steps[0]}."
    return wrapper


def _take_encoder(
    left: dict[str, Place], place: Mapping[str, Any], parts: Mapping[str, list[str]]
) -> dict[str, Place]:
    """Move out of `left` the text encoder that checkpoints keep at this place, if there is one."""
    prefixes = expand(place["prefixes"])
    keys = {  # by the path that follows the first prefix that fits
        key.removeprefix(next(filter(key.startswith, prefixes))): key
        for key in left
        if key.startswith(prefixes)
    }
    if not keys or place.get("mark", min(keys)) not in keys:
        return {}
    if "tensors" in place:
        sources = {ours: keys[x] for ours, x in pairs(place["tensors"], parts) if x in keys}
    else:
        sources = {place["under"] + path: key for path, key in keys.items()}
    # Encoders of one architecture are told apart by their number of blocks.
    last = max((int(x[1]) for x in map(_BLOCK_NUMBER.search, sources) if x), default=0)
    depths = place["depths"]
    encoder = next((name for name in depths if last < depths[name]), [*depths][-1])
    stored = {key: left.pop(key) for key in set(sources.values())}
    return {
        encoders.layer_name(encoder, path.partition(":")[0]): Place(
            stored[key].key, path.partition(":")[2]
        )
        for path, key in sources.items()
    }
