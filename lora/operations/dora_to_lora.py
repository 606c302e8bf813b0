"""A DoRA as a plain LoRA, for one base model."""

import math

import torch
from torch import Tensor

from ..core.arguments import check_lora
from ..core.dtypes import dtype_name
from ..core.errors import LoraError
from ..core.layers import map_factors
from ..core.limits import Limits
from ..core.reports import CutReport
from ..core.value import Lora
from ..families import fusion, rows
from ..families.family import Family, flat
from ..families.stems import family_of, read_stems
from ..files.checkpoints import Checkpoint, Weights
from ..runtime.devices import Device
from ..runtime.job import Job, Progress, run
from ..spectral import dense
from ..spectral.dora import division_notes, rescaled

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
    device: Device = None,
    backend: str = "auto",
    progress: Progress = None,
) -> tuple[Lora, CutReport]:
    """The plain LoRA that changes `base` as this DoRA does, which can be scaled and merged.

    The magnitudes rescale the base's own weights, so the change has full rank and a limit costs
    some of it. With none given, the rank is at most 128, or twice the DoRA's if that is more.
    `base`, the other arguments and the result are as for `extract`.
    """
    check_lora(lora)
    if all(layer.magnitude is None for layer in lora.layers.values()):
        raise LoraError("it is no DoRA, and needs no base weights", file=lora.name)
    dtype_name(dtype or lora.dtype)
    limits = Limits(rank, energy, max_error, size_mb)
    if not limits.given():
        highest = max(layer.rank for layer in lora.layers.values())
        limits = Limits(max(_LEAST_DEFAULT_RANK, 2 * highest))
    weights = Weights.open(base, "the base")
    files = f"{lora.name} and {weights.name}"
    places = _places(lora, weights, files)
    other_way: dict[str, Tensor] = {}

    def change(name: str, device: torch.device) -> Tensor:
        layer = lora.layers[name]
        delta = map_factors(layer, lambda factor: factor.to(device)).dense()
        if layer.magnitude is None:
            return delta.unflatten(1, (-1, *layer.kernel))
        key, piece, family = places[name]
        weight = weights.read(key, device).float()
        if piece and family and weight.ndim == 2:
            weight = rows.take(weight, fusion.spans_of(piece, weight.shape[1], family))
        fits = weight.ndim >= 2 and (len(weight), weight[0].numel()) == layer.shape
        if not fits or layer.magnitude.numel() not in weight.shape[:2]:
            cause = f"its shape is {layer.shape} in the DoRA, {tuple(weight.shape)} in the base"
            raise LoraError(cause, file=files, layer=name)
        delta, other_way[name] = rescaled(weight, delta, layer.magnitude)
        return delta

    search = dense.Search(change, limits, seed, [lora.name, weights.name])

    def work(job: Job) -> tuple[Lora, CutReport]:
        search.first_pass(job, lora.layers)
        return search.cut(job, {name: name for name in lora.layers}, dtype, lora, "dora_to_lora")

    values = sum(math.prod(layer.shape) for layer in lora.layers.values())
    plain, report = run(work, dense.workload(values), device, backend, progress)
    norm = math.hypot(*(layer["norm"] for layer in report["layers"]))
    report["notes"] += division_notes(other_way.values(), norm)
    return plain, report


def _places(lora: Lora, weights: Weights, files: str) -> dict[str, tuple[str, str, Family | None]]:
    """For each layer, the key of its weight in the base, and its name if it is a piece of that."""
    stems = [key.removesuffix(".weight") for key in weights.keys if key.endswith(".weight")]
    naming = read_stems(dict.fromkeys(stems))
    keys = {flat(naming.names[stem]): f"{stem}.weight" for stem in stems}
    family, places = family_of(lora.spelling) or naming.family, {}
    for name, layer in lora.layers.items():
        native = (family and family.native(name, layer.shape)) or name
        whole = fusion.whole_of(native, family) if family else native
        if flat(native) in keys:
            places[name] = keys[flat(native)], "", family
        elif flat(whole) in keys:
            places[name] = keys[flat(whole)], native, family
        elif layer.magnitude is not None:
            cause = "the base has no such weight: it is another model, or lacks a text encoder"
            raise LoraError(cause, file=files, layer=name)
    return places
