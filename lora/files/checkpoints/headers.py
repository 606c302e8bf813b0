"""A model's weights by name and shape, from its checkpoint's header alone."""

import math
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from ...core.arguments import check_checkpoint
from ...core.errors import LoraError, in_file
from ...families.model import Model
from ..pickles import read_pickle
from ..reader import open_file
from .layout import by_lora_names
from .shards import Fetch, shard_paths
from .weights import Checkpoint, refuse_lora

Stored = tuple[tuple[int, ...], torch.dtype]  # a tensor's shape and dtype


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


def _model(name: str, stored: Mapping[str, Stored]) -> Model:
    refuse_lora(stored)

    def blank(shape: tuple[int, ...], dtype: torch.dtype) -> Fetch:
        return lambda _: torch.empty((), dtype=dtype).expand(shape)

    tensors = by_lora_names({key: blank(*found) for key, found in stored.items()}).tensors
    cpu = torch.device("cpu")
    return Model(name, {k.removesuffix(".weight"): shape_of(x(cpu)) for k, x in tensors.items()})


def shape_of(weight: Tensor) -> tuple[int, int] | None:
    """As a layer has it: (out, in). None for integers, which may be packed several to a byte."""
    shape = weight.shape or (1,)
    return (shape[0], math.prod(shape[1:])) if weight.is_floating_point() else None


def _stored(path: Path) -> dict[str, Stored]:
    with in_file(path.name):
        if path.is_file():
            with path.open("rb") as file:
                if file.read(4) == b"GGUF":
                    return _gguf(path)
        _, header = open_file(path)
        found = header.entries if header else read_pickle(path, mapped=True).tensors
        return {key: (x.shape, x.dtype) for key, x in found.items()}


def _gguf(path: Path) -> dict[str, Stored]:
    try:
        from gguf import GGUFReader
    except ImportError as error:
        raise LoraError("reading a GGUF file needs the gguf package: pip install gguf") from error
    try:
        reader = GGUFReader(path)
    except Exception as error:  # damage shows as almost any exception of the reader
        raise LoraError(f"it is a damaged or cut-off GGUF file ({error})") from error
    stored: dict[str, Stored] = {}
    for tensor in reader.tensors:
        # GGUF lists sizes last to first. One converter reshapes some, and notes the true shape.
        noted = reader.get_field(f"comfy.gguf.orig_shape.{tensor.name}")
        shape = noted.contents() if noted else reversed(tensor.shape)
        stored[tensor.name] = tuple(map(int, shape)), torch.float16
    return stored
