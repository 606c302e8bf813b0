"""One checkpoint, from a path or from memory."""

import os
import re
from collections.abc import Iterable, KeysView, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from ...core.arguments import check_checkpoint
from ...core.errors import LoraError, in_file
from .container import Container, Slot
from .layout import Place, by_lora_names
from .quantised import Quantisation
from .shards import Fetch, Stored, stored_tensors

# A file, a folder or an index of shards; or a mapping, which may make each tensor when asked.
Checkpoint = str | os.PathLike[str] | Mapping[str, Tensor]

_LORA_KEY = re.compile(r"[._]lora[._](up|B)\b|\.(hada|lokr)_w1")
_USUAL_BYTES = 2**21  # of a tensor, where only making it would tell


@dataclass(frozen=True)
class Weights:
    """Keys are a model's paths with no prefix, and ComfyUI's names for text encoders."""

    name: str
    places: Mapping[str, Place]  # by key
    others: list[str]  # the stored tensors that no LoRA changes
    native: bool  # whether the model's paths are known to be native ones
    wrapper: str  # as `Layout` has it
    transposed: set[str]  # as `Layout` has it; `read` gives these as (out, in), like all others
    quantisation: Quantisation
    containers: list[Container]  # its files; none in memory, or for what torch wrote
    values: int  # roughly, in all

    @classmethod
    def open(cls, checkpoint: Checkpoint, role: str) -> "Weights":
        """Reads only headers. `role` is what messages call a mapping."""
        check_checkpoint(checkpoint)
        if not isinstance(checkpoint, Mapping):
            checkpoint = Path(os.path.abspath(checkpoint))
        name = checkpoint.name if isinstance(checkpoint, Path) else role
        with in_file(name):
            if isinstance(checkpoint, Path):
                stored = stored_tensors(checkpoint)
            else:
                stored = Stored(_held(checkpoint), [], _USUAL_BYTES * len(checkpoint))
            refuse_lora(stored.tensors)
            metadata = {k: x for file in stored.containers for k, x in file.metadata.items()}
            quantisation = Quantisation(stored.tensors, metadata)
            layout = by_lora_names(quantisation.weight_keys(), stored.shape_of)
        return cls(name, *layout, quantisation, stored.containers, stored.size // 2)

    @property
    def keys(self) -> KeysView[str]:
        return self.places.keys()

    @property
    def scaled(self) -> bool:
        """Whether some weights have a scale, and so come as float32."""
        return bool(self.quantisation.scales)

    @cached_property
    def slots(self) -> dict[str, Slot]:
        """By the key that each tensor has in its file."""
        return {key: x for file in self.containers for key, x in file.slots.items()}

    def stored_like(self, other: "Weights") -> "Weights":
        """Transposed wherever `other` is too: a few square weights alone do not show it."""
        keys = self.transposed | (other.transposed & self.keys)
        places = {**self.places, **{key: self.places[key].transposed() for key in keys}}
        return replace(self, places=places, transposed=keys)

    def in_integers(self, key: str) -> bool:
        """Whether a file has the weight as scaled integers, which are read as float32."""
        slot = self.slots.get(self.places[key].key)
        return slot is not None and (isinstance(slot.kind, str) or slot.kind == torch.int8)

    def in_fp8(self, key: str, tensor: Tensor) -> bool:
        """Whether a tensor that `read` gave was stored in fp8."""
        widened = self.scaled and tensor.dtype == torch.float32 and tensor.ndim > 1
        return tensor.dtype.itemsize == 1 or (widened and not self.in_integers(key))

    def read(self, key: str, device: torch.device) -> Tensor:
        """Never to be changed in place: it may be the caller's."""
        place = self.places[key]
        with in_file(self.name):
            return place.view(self.quantisation.read(place.key, device))


def refuse_lora(keys: Iterable[str]) -> None:
    """Raises if these are the keys of a LoRA, and so of no checkpoint."""
    if key := next(filter(_LORA_KEY.search, keys), None):
        raise LoraError(f"it is a LoRA ({key}), where a full checkpoint is needed")


def _held(tensors: Mapping[str, Tensor]) -> dict[str, Fetch]:
    def fetch(key: str) -> Fetch:
        return lambda device: tensors[key].detach().to(device)

    return {key: fetch(key) for key in tensors}
