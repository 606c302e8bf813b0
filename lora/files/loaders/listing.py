"""A file's manifest, sorted into modules with their names and strengths, for loaders to judge.

Names depend on the family. So a file that may be for several has several readings: a listing each.
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from ...core.errors import LoraError
from ...core.layers import Layer, LowRank
from ...core.spelling import Manifest
from ...core.value import Lora
from ...families.encoders import is_text_encoder
from ...families.family import Family, families
from ...families.model import Model
from ...families.stems import Naming, read_stems, split_prefix
from ..keys import Keys, sort_keys
from ..modules import ModuleReader
from ..parsing import parse


class Module(NamedTuple):
    """All the tensors whose keys have one stem."""

    stem: str
    prefix: str
    path: str
    name: str  # of the layer that it is for
    taken: bool | None  # whether ComfyUI takes the stem for the family; None if that is not known
    roles: Mapping[str, str]  # its keys, by their roles
    layer: Layer | None  # of the right kind, shape and scale, but with no values

    @property
    def keys(self) -> list[str]:
        return list(self.roles.values())

    @property
    def in_encoder(self) -> bool:
        return is_text_encoder(self.name)

    def ending(self, role: str) -> str:
        """Of the key with this role; "" if it has none."""
        return self.roles.get(role, "")[len(self.stem) :]


class Listing(NamedTuple):
    """A file as read for one family, or for none."""

    manifest: Manifest
    keys: Keys
    modules: list[Module]
    faults: dict[str, str]  # by stem, why a module makes no layer
    family: Family | None
    families: tuple[str, ...]  # all that the file's own names and shapes fit
    model: Model | None

    @property
    def denoiser(self) -> list[Module]:
        """The modules that are no text encoder's."""
        return [module for module in self.modules if not module.in_encoder]


def listings(
    manifest: Manifest, model: Model | None = None, family: Family | None = None
) -> list[Listing]:
    """The file read for the model, for `family`, or else for each family that it may have."""
    keys = sort_keys(manifest.shapes.keys())
    reader = ModuleReader(_blanks(manifest), keys, manifest, finite=True)
    layers: dict[str, Layer | None] = {}
    faults = {}
    for stem, roles in keys.modules.items():
        try:
            if "alpha" in roles and stem not in manifest.alphas:
                raise LoraError("its alpha is not one number")
            layers[stem] = reader.module(stem, roles).layer
        except LoraError as error:
            faults[stem] = error.cause
    shapes = {stem: layer.shape if layer else None for stem, layer in layers.items()}
    own = read_stems(shapes, family)

    def listing(naming: Naming) -> Listing:
        modules = [
            Module(k, *split_prefix(k), naming.names[k], naming.taken[k], keys.modules[k], layer)
            for k, layer in layers.items()
        ]
        return Listing(manifest, keys, modules, faults, naming.family, own.families, model)

    if model:
        return [listing(read_stems(shapes, model.family, recognise=False))]
    if own.family or not own.families:
        return [listing(own)]
    return [listing(read_stems(shapes, families()[name])) for name in own.families]


def blank_lora(listing: Listing) -> Lora:
    """A LoRA with the file's layers and keys, in which every factor is all ones."""
    tensors = _blanks(listing.manifest)
    tensors |= {f"{stem}.alpha": torch.tensor(x) for stem, x in listing.manifest.alphas.items()}
    lora = parse(tensors, listing.keys, "", listing.manifest, finite=True)
    # Fusing layers makes real tensors, which at a rank of 1 are small.
    thin = {
        name: replace(x, up=x.up[:, :1], down=x.down[:1])
        for name, x in lora.layers.items()
        if isinstance(x, LowRank)
    }
    return replace(lora, layers={**lora.layers, **thin})


def _blanks(manifest: Manifest) -> dict[str, Tensor]:
    """Tensors of the file's shapes that take no memory."""
    blank = cache(torch.ones(()).expand)
    return {key: blank(tuple(shape)) for key, shape in manifest.shapes.items()}
