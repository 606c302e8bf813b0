"""Merging any number of LoRAs into one."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import PurePath

import torch

from ...core.errors import LoraError
from ...core.limits import Limits
from ...core.reports import CutReport, MergeReport
from ...core.value import Lora
from ...families import common_form
from ...runtime.batching import Batch
from ...runtime.devices import Device
from ...runtime.engine import Job, Progress
from ...spectral.cut import Cut, Form, decompose_alone
from ..reweight import refuse_dora
from .extras import merge_carried, merge_metadata, merge_vectors
from .methods import METHODS, Inputs
from .spread import Spread


def merge(
    loras: Sequence[Lora],
    weights: Sequence[float] | None = None,
    *,
    method: str = "sum",
    density: float = 0.2,
    rank: int | None = None,
    energy: float | None = None,
    max_error: float | None = None,
    size_mb: float | None = None,
    dtype: torch.dtype | None = None,
    device: Device = None,
    backend: str = "auto",
    progress: Progress = None,
) -> tuple[Lora, MergeReport]:
    """Merge by `sum`, `procrustes`, `tsv` or `ties`, then cut to any limit as `resize` does.

    Weights are 1 each unless given. `density` is the share of entries that `ties` keeps.
    """
    limits = Limits(rank, energy, max_error, size_mb)
    weights = [1.0] * len(loras) if weights is None else [float(w) for w in weights]
    _check(loras, weights, method, density)
    chosen, names = METHODS[method], [lora.name for lora in loras]
    ready = all(weights) and _named_alike(loras)
    forms = loras if ready else common_form(loras, fuse=not chosen.linear)
    used = [x for x, weight in zip(forms, weights, strict=True) if weight]
    strengths = [weight for weight in weights if weight]
    for lora in used:
        refuse_dora(lora, "merged")

    job = Job(used, device, backend, progress)
    step = {"command": "merge", "inputs": names, "weights": weights, "method": method}
    draft = replace(
        forms[0],
        layers=job.layers,
        vectors=merge_vectors(used, strengths, chosen.averages),
        carried=merge_carried(used),
        metadata=merge_metadata(used),
        name=" + ".join(PurePath(name).stem for name in names),
        notes=(),
        recipe=(
            *(earlier for lora in used for earlier in lora.recipe),
            {**step, **({"density": density} if method == "ties" else {})},
        ),
    )
    spread = Spread(len(used))

    def alone(batch: Batch) -> float:
        return 1.0 if chosen.averages else strengths[batch.inputs[0]]

    def decompose(batch: Batch, keep: int | None) -> Form:
        if len(batch.inputs) == 1:
            return decompose_alone(job, batch, keep, alone(batch))
        own = [strengths[i] for i in batch.inputs]
        merged = chosen.merge(Inputs(batch.backend, job.parts(batch), own, batch.width, density))
        spread.add(batch, merged)
        return merged.factors.decompose(keep)

    def work() -> tuple[Lora, CutReport]:
        cap = rank if chosen.linear else None  # the others form each input's whole bases
        batches = job.batches(joined=True, same_input_size=chosen.same_input_size, cap=cap)
        spread.clear()
        layers = dict(job.layers)
        for batch in (b for b in batches if len(b.inputs) == 1 and not b.plain):
            for name, layer in zip(batch.names, batch.layers[0], strict=True):
                layers[name] = replace(layer, scale=layer.scale * alone(batch))
        cut = Cut(job, batches, decompose, replace(draft, layers=layers), limits, dtype)
        return cut.result("merge")

    result, report = job.run(work)
    report["inputs"] = names
    report["warnings"] += spread.warnings(used)
    if result.carried:
        report["notes"].append(
            f"{len(result.carried)} tensors are no additive change, and were kept without a weight."
        )
    distance = spread.distance(report) if chosen.averages else None
    return result, {**report, "method": method, "weights": weights, "distance": distance}


def _check(loras: Sequence[Lora], weights: list[float], method: str, density: float) -> None:
    if method not in METHODS:
        raise LoraError(f"method must be one of {', '.join(METHODS)}, not {method!r}")
    if not loras:
        raise LoraError("there is nothing to merge: no LoRA was given")
    if len(weights) != len(loras):
        raise LoraError(f"there are {len(loras)} LoRAs but {len(weights)} weights")
    if not 0 < density <= 1:
        raise LoraError(f"density must be above 0 and at most 1, not {density}")
    for lora, weight in zip(loras, weights, strict=True):
        if not math.isfinite(weight):
            raise LoraError(f"its weight is {weight}, which is not finite", file=lora.name)
        if weight < 0 and not METHODS[method].linear:
            cause = f"{method} cannot take the negative weight {weight:g}: subtract with sum"
            raise LoraError(cause, file=lora.name)
    if not any(weights):
        raise LoraError("there is nothing to merge: no LoRA has a weight other than 0")


def _named_alike(loras: Sequence[Lora]) -> bool:
    """Whether `common_form` would only compare the layers' shapes, which a `Job` does faster."""
    return all(
        (x is loras[0] or x.layers.keys() == loras[0].layers.keys())
        and x.spelling.families == loras[0].spelling.families
        and not (x.vectors or x.carried)
        for x in loras
    )
