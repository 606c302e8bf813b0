"""A model's weights by name and shape, from its checkpoint's header alone."""

import math
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from ...core.arguments import check_checkpoint
from ...core.errors import in_file
from ...families.model import Model
from ..pickles import read_pickle
from .layout import by_lora_names
from .shards import open_container, shard_paths
from .weights import Checkpoint, refuse_lora

_Described = tuple[tuple[int, ...], torch.dtype]  # a tensor's shape and dtype


def read_model(checkpoint: Checkpoint | Model) -> Model:
    """The model in a file, a folder or an index of shards, or in a mapping of names to tensors."""
    if isinstance(checkpoint, Model):
        return checkpoint
    check_checkpoint(checkpoint)
    if isinstance(checkpoint, Mapping):
        return _model("the model", {key: (x.shape, x.dtype) for key, x in checkpoint.items()})
    path = Path(os.path.abspath(checkpoint))
    with in_file(path.name):
        stored = {k: x for shard in shard_paths(path) for k, x in _stored(shard).items()}
        return replace(_model(path.name, stored), path=os.fspath(checkpoint))


def _model(name: str, stored: Mapping[str, _Described]) -> Model:
    refuse_lora(stored)

    blanks = {key: torch.empty((), dtype=x).expand(shape) for key, (shape, x) in stored.items()}
    layout = by_lora_names(stored, lambda key: stored[key][0])
    views = {key: x.view(blanks[x.key]) for key, x in layout.places.items()}
    shapes = {key.removesuffix(".weight"): shape_of(x) for key, x in views.items()}
    return Model(name, shapes, wrapper=layout.wrapper)


def shape_of(weight: Tensor) -> tuple[int, int] | None:
    """As a layer has it: (out, in). None for integers, which may be packed several to a byte."""
    shape = weight.shape or (1,)
    return (shape[0], math.prod(shape[1:])) if weight.is_floating_point() else None


def _stored(path: Path) -> dict[str, _Described]:
    with in_file(path.name):
        if container := open_container(path):
            return {
                key: (x.shape, x.kind if isinstance(x.kind, torch.dtype) else torch.float32)
                for key, x in container.slots.items()
            }
        return {
            key: (x.shape, x.dtype) for key, x in read_pickle(path, mapped=True).tensors.items()
        }
