"""Turning a DoRA into a plain LoRA, for one base model.

Each layer's change is computed as a dense matrix from the base's weight. The LoRA is then extracted
from those matrices, just as from the difference of two checkpoints.
"""

import math
from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from ..core.arguments import check_lora, dora_layers
from ..core.errors import LoraError, in_file
from ..core.layers import map_factors
from ..core.limits import Limits
from ..core.recipe import hash_of
from ..core.reports import ResizeReport, with_notes
from ..core.value import Lora
from ..families import rows
from ..families.family import family_of
from ..families.model import LayerPart, Model, shape_of
from ..files.checkpoints import Checkpoint, Weights
from ..runtime.devices import Device
from ..runtime.dtypes import dtype_name
from ..runtime.job import Job, Progress, Run, run_job
from ..spectral import dense
from ..spectral.dora import check_meaning, meaning_notes, rescaled

_LEAST_DEFAULT_RANK = 128


def dora_to_lora(
    lora: Lora,
    base: Checkpoint,
    *,
    rank: int | None = None,
    energy: float | None = None,
    max_error: float | None = None,
    size_mb: float | None = None,
    dtype: torch.dtype | None = None,
    seed: int = 0,
    dora: str | None = None,
    device: Device = None,
    backend: str = "auto",
    progress: Progress = None,
) -> tuple[Lora, ResizeReport]:
    """The plain LoRA that changes `base` as this DoRA does, which can be scaled and merged.

    The magnitudes rescale the base's own weights, so the change has full rank and a limit costs
    some of it. With none given, the rank is at most 128, or twice the DoRA's if that is more.
    `dora` is as for `bake`. `base`, the other arguments and the result are as for `extract`.
    """
    limits = Limits(rank, energy, max_error, size_mb, dtype=dtype)
    return plain_lora(lora, base, limits, Run(device, backend, progress), seed, dora)


def plain_lora(
    lora: Lora, base: Checkpoint, limits: Limits, run: Run, seed: int = 0, dora: str | None = None
) -> tuple[Lora, ResizeReport]:
    check_lora(lora)
    check_meaning(dora)
    if not dora_layers(lora):
        raise LoraError("it is not a DoRA, and needs no base weights", file=lora.name)
    dtype_name(limits.dtype or lora.dtype)
    if not limits.given():
        highest = max(layer.rank for layer in lora.layers.values())
        limits = replace(limits, rank=max(_LEAST_DEFAULT_RANK, 2 * highest))
    weights = Weights.open(base, "the base").as_seen_by(lora)
    with in_file(weights.name):
        weights.quantisation.check_readable_names()
    parts = _parts(lora, base, weights)
    distances: dict[str, Tensor] = {}  # by layer, from the other meaning of the DoRA

    def change(name: str, device: torch.device) -> Tensor:
        layer = lora.layers[name]
        delta = map_factors(layer, lambda factor: factor.to(device)).dense()
        if layer.magnitude is None:
            return delta.unflatten(1, (-1, *layer.kernel))
        weight = _base_weight(lora, name, parts[name], weights, device)
        delta, distances[name] = rescaled(weight, delta, layer.magnitude, dora)
        return delta

    about = {
        "hashes": [hash_of(lora), weights.hash],
        **({"dora": dora} if dora == "comfyui" else {}),
    }
    search = dense.Search(change, limits, seed, [lora.name, weights.name], about)

    def work(job: Job) -> tuple[Lora, ResizeReport]:
        search.first_pass(job, lora.layers)
        return search.truncate(job, {name: name for name in lora.layers}, lora, "dora_to_lora")

    values = sum(math.prod(layer.shape) for layer in lora.layers.values())
    plain, report = run_job(work, dense.workload(values), run)
    norm = math.hypot(*(layer["norm"] for layer in report["layers"]))
    return plain, with_notes(report, meaning_notes(distances.values(), norm, dora))


def _parts(lora: Lora, base: Checkpoint, weights: Weights) -> dict[str, list[LayerPart]]:
    """For each layer with a magnitude, the weights of the base that it changes."""
    # A mapping may compute each tensor on request, so we use only its names here, and no shapes.
    paths = dict.fromkeys(key.removesuffix(".weight") for key in weights.keys)
    model = Model(weights.name, paths) if isinstance(base, Mapping) else weights.model
    model, parts = replace(model, known_family=family_of(lora)), {}
    # For the same reason, only a file is searched for signs of transposed weights.
    doubts = {} if isinstance(base, Mapping) else weights.may_be_transposed(lora)
    for name in dora_layers(lora):
        if name in doubts:
            raise LoraError(doubts[name], file=f"{lora.name} and {weights.name}", layer=name)
        shape = lora.layers[name].shape
        native = model.family.name_of(name, shape)
        parts[name] = model.parts(native or name, shape)
        keys = {f"{part.target.path}.weight" for part in parts[name]}
        if not keys or not weights.keys >= keys:
            cause = "the base has no such weight: it is another model, or lacks a text encoder"
            raise LoraError(cause, file=f"{lora.name} and {weights.name}", layer=name)
    return parts


def _base_weight(
    lora: Lora, name: str, parts: list[LayerPart], weights: Weights, device: torch.device
) -> Tensor:
    """The weight that a layer changes, in float32 and with the layer's own rows."""
    layer, pieces = lora.layers[name], []
    assert layer.magnitude is not None
    for part in parts:
        weight = weights.read(f"{part.target.path}.weight", device).float()
        fits = weight.ndim >= 2 and part.fits(shape_of(weight), layer.shape)
        if not fits or layer.magnitude.numel() not in (layer.shape[0], weight.shape[1]):
            cause = f"its shape is {layer.shape} in the DoRA, {tuple(weight.shape)} in the base"
            raise LoraError(cause, file=f"{lora.name} and {weights.name}", layer=name)
        pieces.append(rows.take(weight, part.placed) if part.target.rows else weight)
    if parts[0].taken == [(0, layer.shape[0])]:
        return pieces[0]
    return rows.add_rows(pieces, [part.taken for part in parts], layer.shape[0])
