"""One checkpoint, from a path or from memory, with its weights under the names that LoRAs use."""

import os
import re
from collections.abc import Collection, Iterable, KeysView, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...core.arguments import check_checkpoint
from ...core.errors import LoraError, in_file
from ...core.recipe import digest
from ...core.spelling import COMFY
from ...core.value import Lora
from ...families import encoders, transposed
from ...families.family import Family, any_family
from ...families.model import Model, match, shape_of
from ...families.names import unwrapped
from ...families.rules import Parts, expand, pairs
from ...runtime.devices import CPU
from . import model_folder
from .container import Container, Slot
from .formats.format import Format
from .model_folder import Tie
from .quantised import KnowsRounding, Quantisation
from .shards import Stored, stored_tensors

# A file, a folder or an index of shards. Or a mapping, which may make each tensor when asked.
Checkpoint = str | os.PathLike[str] | Mapping[str, Tensor]

_LORA_KEY = re.compile(r"[._]lora[._](up|B)\b|\.(hada|lokr)_w1")
_NEVER_PATCHED: tuple[str, ...] = (
    "first_stage_model.",
    "vae.",
    "audio_vae.",
    "vocoder.",
    "model_ema.",
)
_NEVER_PATCHED += ("cond_stage_model.", "conditioner.")
_PROJECTION = "text_projection.weight"
_USUAL_BYTES = 2**21  # our guess for a tensor in a mapping, where asking for it could be slow


class Place(NamedTuple):
    """Where a weight is stored."""

    key: str
    part: str = ""  # "transposed", or "1/3" for the second third of the stored tensor

    def view(self, stored: Tensor) -> Tensor:
        if "/" in self.part:
            index, count = map(int, self.part.split("/"))
            return stored.tensor_split(count)[index]
        return stored.t() if self.part and stored.ndim == 2 else stored


class _Layout(NamedTuple):
    """`Weights` explains these fields."""

    places: dict[str, Place]
    others: list[str]
    native: bool
    wrapper: str
    outside: frozenset[str]


@dataclass(frozen=True)
class Weights:
    """Its keys are the model's paths without a prefix, and ComfyUI's names for text encoders."""

    name: str
    places: Mapping[str, Place]  # by key, for the tensors that a LoRA can change
    others: list[str]  # the stored keys of all other tensors
    native: bool  # whether we know that the model's paths are native ones
    wrapper: str  # the start of all the model's stored keys, such as `model.` in a language model
    outside: frozenset[str]  # the keys of weights beside the model's prefix and the text encoders
    quantisation: Quantisation
    rounding: KnowsRounding  # the same, unless a mapping has dequantised its weights itself
    containers: list[Container]  # its files; none for a mapping or a torch file
    values: int  # roughly how many numbers it holds
    transposed: frozenset[str] = frozenset()  # `read` gives these as (out, in), like all others
    folder: Path | None = None  # if the model has one of its own
    config: Mapping[str, Any] = field(default_factory=dict)  # in that folder
    tie: Tie | None = None  # The head then has a key here, whose place is the embedding's.

    @classmethod
    def open(cls, checkpoint: Checkpoint, role: str) -> "Weights":
        """Reads only headers. Messages call a mapping by its `role`."""
        check_checkpoint(checkpoint)
        name = role if isinstance(checkpoint, Mapping) else Path(os.path.abspath(checkpoint)).name
        with in_file(name):
            if isinstance(checkpoint, Mapping):
                tensors: Any = {key: partial(_fetch, checkpoint, key) for key in checkpoint}
                stored, folder = Stored(tensors, [], _USUAL_BYTES * len(checkpoint)), None
            else:
                path = Path(os.path.abspath(checkpoint))
                stored, folder = stored_tensors(path), model_folder.folder_of(path)
            if key := next(filter(_LORA_KEY.search, stored.tensors), None):
                raise LoraError(f"it is a LoRA ({key}), where a full checkpoint is needed")
            metadata = {k: x for file in stored.containers for k, x in file.metadata.items()}
            slots = {key: x for file in stored.containers for key, x in file.slots.items()}
            quantisation = Quantisation(stored.tensors, metadata, slots)
            keys, config = quantisation.weight_keys(), model_folder.read_config(folder)
            if parts := model_folder.components(folder) if folder else []:
                layout, tie = _pipeline_layout(keys, [f"{part.name}/" for part in parts]), None
            else:
                tie = model_folder.tie_of(config, keys)
                layout = _tied_layout(keys, tie) if tie else _layout(keys)
            rounding = checkpoint if isinstance(checkpoint, KnowsRounding) else quantisation
            weights = cls(
                name, *layout, quantisation, rounding, stored.containers, stored.size // 2
            )
            own = {k: x.key for k, x in weights.places.items() if not encoders.is_text_encoder(k)}
            turned = transposed.shown_by_biases(own, lambda key: stored.shape_of(own[key]))
        return replace(weights, folder=folder, config=config, tie=tie)._with_transposed(turned)

    @property
    def keys(self) -> KeysView[str]:
        return self.places.keys()

    @property
    def hash(self) -> str:
        """For a recipe: of 256 small pieces of each file. It is empty without a container."""
        pieces = [
            file.source.read(start, min(64, file.size - start), CPU).numpy().tobytes().hex()
            for file in self.containers
            for start in range(file.header_size, file.size, file.size // 256 + 1)
        ]
        return digest(pieces) if pieces else ""

    @property
    def slots(self) -> Mapping[str, Slot]:
        """By the key that each tensor has in its file."""
        return self.quantisation.slots

    @cached_property
    def model(self) -> Model:
        """The names and shapes. This reads no weights, but asks a mapping for every tensor."""
        shapes = {}
        for key, place in self.places.items():
            if slot := self.slots.get(place.key):
                dtype = slot.kind if isinstance(slot.kind, torch.dtype) else torch.float32
                stored = torch.empty(slot.shape, dtype=dtype, device="meta")
            else:
                stored = self.quantisation.tensors[place.key](torch.device("meta"))
            with suppress(LoraError):  # Packed values that we cannot read have no known shape.
                if not stored.is_floating_point() and self.quantisation.format_of(place.key):
                    stored = torch.empty(self.quantisation.shape_of(place.key), device="meta")
            shapes[key.removesuffix(".weight")] = shape_of(place.view(stored))
        turned, outside = (
            frozenset(key.removesuffix(".weight") for key in keys)
            for keys in (self.transposed, self.outside)
        )
        return Model(self.name, shapes, wrapper=self.wrapper, transposed=turned, outside=outside)

    @property
    def family(self) -> Family:
        return self.model.family

    def as_seen_by(self, lora: Lora) -> "Weights":
        """The checkpoint with each weight the way round in which this LoRA changes it."""
        stated = bool(lora.spelling.adapter_config.get(transposed.FAN_IN_FAN_OUT))
        if not stated and not self.transposed:
            return self
        shapes = {name: layer.shape for name, layer in match(lora, self.model).layers.items()}
        model = transposed.as_seen_by(self.model, shapes, stated)
        return self._with_transposed(f"{path}.weight" for path in model.transposed)

    def may_be_transposed(self, lora: Lora) -> dict[str, str]:
        """The LoRA's square layers whose weights may be stored as (in, out), each with why."""
        if transposed.FAN_IN_FAN_OUT in lora.spelling.adapter_config:
            return {}
        shapes = {name: layer.shape for name, layer in lora.layers.items()}
        return transposed.in_doubt(self.model, shapes, self.config.get("model_type"))

    def check_readable(self, key: str) -> None:
        """Refuses a stored tensor whose values we cannot compute with."""
        self.quantisation.check_readable(key)
        kind = self.slots[key].kind
        if kind in (torch.float64, "C64"):
            raise LoraError("it is stored in float64 or as complex numbers", layer=key)
        if not self.quantisation.format_of(key) and not getattr(kind, "is_floating_point", False):
            raise LoraError(f"it is stored as {kind}, and is no weight", layer=key)

    def stored_like(self, other: "Weights") -> "Weights":
        """Also transposed where `other` is, since a few square weights alone do not show it."""
        return self._with_transposed(self.transposed | other.transposed)

    def _with_transposed(self, keys: Iterable[str]) -> "Weights":
        new = frozenset(self.keys & keys)
        places = {key: Place(self.places[key].key) for key in self.transposed}
        places |= {key: Place(self.places[key].key, "transposed") for key in new}
        return replace(self, places={**self.places, **places}, transposed=new)

    def file_of(self, key: str) -> Container:
        """The file that has the tensor of this stored key. The last one gets any new tensor."""
        return next((file for file in self.containers if key in file.slots), self.containers[-1])

    def format_of(self, key: str) -> Format | None:
        with in_file(self.name):
            return self.rounding.format_of(self.places[key].key)

    def steps(self, key: str, device: torch.device) -> Tensor:
        """`Quantisation.steps`, or zeros for a weight that is not quantised."""
        if self.format_of(key) is None:
            return torch.zeros_like(self.read(key, device), dtype=torch.float32)
        with in_file(self.name):
            return self.places[key].view(self.rounding.steps(self.places[key].key, device))

    def read(self, key: str, device: torch.device) -> Tensor:
        """One weight. Do not change it in place: it may be the caller's own tensor."""
        with in_file(self.name):
            return self.places[key].view(self.quantisation.read(self.places[key].key, device))


def read_model(checkpoint: Checkpoint | Model) -> Model:
    """The names and shapes of a checkpoint, even of one whose weights we cannot read."""
    if isinstance(checkpoint, Model):
        return checkpoint
    model = Weights.open(checkpoint, "the model").model
    return model if isinstance(checkpoint, Mapping) else replace(model, path=os.fspath(checkpoint))


def _fetch(tensors: Mapping[str, Tensor], key: str, device: torch.device) -> Tensor:
    return tensors[key].detach().to(device)


def _layout(keys: Iterable[str]) -> _Layout:
    """Name the tensors as ComfyUI does after loading."""
    left = {unwrapped(key): key for key in keys}
    places = {key: Place(left.pop(key)) for key in list(left) if encoders.is_text_encoder(key)}
    for architecture in encoders.architectures():
        for location in architecture.checkpoints:
            places |= _take_encoder(left, location, architecture.parts)
    if places and _PROJECTION in left:  # In a CLIP's own file, it is beside the encoder's prefix.
        encoder = encoders.split_name(min(places))[0]
        places[encoders.layer_name(encoder, _PROJECTION)] = Place(left.pop(_PROJECTION))
    model = [key for key in left if not key.startswith(_NEVER_PATCHED)]
    native, wrapper = any(COMFY.prefix in key for key in model), ""
    # The wrapper is what all keys share, up to the name of a stack of blocks or of a layer.
    for steps, after in pairwise(zip(*(key.split(".") for key in model), strict=False)):
        if native or len(set(steps)) > 1 or after[0].isdigit() or after[0] in ("weight", "bias"):
            break
        wrapper += f"{steps[0]}."
    for key in model:
        if path := key.partition(COMFY.prefix)[2] if native else key[len(wrapper) :]:
            is_weight = path.endswith(any_family().stored_weights)
            places[f"{path.rpartition('.')[0]}.weight" if is_weight else path] = Place(
                left.pop(key)
            )
    # A model may have the projection of its text encoder's output beside the model.
    beside = [key for key in model if key in left and key.endswith((".weight", ".bias"))]
    outside = {key: Place(left.pop(key)) for key in beside if key not in places}
    # `module.` comes from training on several GPUs, and is not part of the model's own paths.
    wrapper = wrapper.removeprefix("module.")
    return _Layout(places | outside, list(left), native, wrapper, frozenset(outside))


def _tied_layout(keys: Iterable[str], tie: Tie) -> _Layout:
    layout = _layout([*keys, tie.head])
    places = {k: Place(tie.embedding) if x.key == tie.head else x for k, x in layout.places.items()}
    return layout._replace(places=places)


def _pipeline_layout(keys: Collection[str], prefixes: list[str]) -> _Layout:
    """The first of the `prefixes` is the denoiser's, and the others are the text encoders'."""
    places: dict[str, Place] = {}
    for prefix in prefixes:
        part = _layout(key.removeprefix(prefix) for key in keys if key.startswith(prefix))
        own = {key: x._replace(key=prefix + x.key) for key, x in part.places.items()}
        if prefix == prefixes[0]:
            denoiser = part
        elif not any(map(encoders.is_text_encoder, own)):
            own = {encoders.layer_name("", part.wrapper + key): x for key, x in own.items()}
        elif own.keys() & places.keys():  # Of two CLIPs with as many blocks, the second is G.
            second = next([*x.names][1] for x in encoders.architectures() if x.numbered)
            own = {encoders.layer_name(second, encoders.split_name(k)[1]): own[k] for k in own}
        places = own | places
    used = {place.key for place in places.values()}
    return denoiser._replace(places=places, others=[key for key in keys if key not in used])


def _take_encoder(
    left: dict[str, str], location: Mapping[str, Any], parts: Parts
) -> dict[str, Place]:
    """If the checkpoint has a text encoder at this location, move its tensors out of `left`."""
    prefixes = expand(location["prefixes"]) or ("",)
    prefixed = (key for key in left if key.startswith(prefixes))
    keys = {key.removeprefix(next(filter(key.startswith, prefixes))): key for key in prefixed}
    if not keys or location.get("mark", min(keys)) not in keys:
        return {}
    if "tensors" in location:
        sources = {ours: keys[x] for ours, x in pairs(location["tensors"], parts) if x in keys}
    else:
        sources = {location["under"] + path: key for path, key in keys.items()}
    # The number of blocks tells the encoders of one architecture apart.
    last = max((int(x[1]) for path in sources if (x := re.search(r"\.(\d+)\.", path))), default=0)
    depths = location["depths"]
    encoder = next((name for name in depths if last < depths[name]), [*depths][-1])
    stored, places = {key: left.pop(key) for key in set(sources.values())}, {}
    for source, key in sources.items():
        path, _, part = source.partition(":")
        places[encoders.layer_name(encoder, path)] = Place(stored[key], part)
    return places
