"""Merging any number of LoRAs into one."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import PurePath
from typing import NamedTuple

import torch

from ...core.arguments import check_loras, refuse_dora, weight_list
from ...core.errors import LoraError
from ...core.limits import Limits
from ...core.notes import Note, note
from ...core.recipe import shortened
from ...core.reports import CutReport, MergeReport, with_notes
from ...core.value import Lora
from ...families import common_form
from ...families.matching import regrouping_notes
from ...files.publishing import merged_metadata
from ...runtime.batching import Batch
from ...runtime.devices import Device
from ...runtime.job import Job, Progress, run
from ...runtime.table import Table, tabulate
from ...spectral.cut import cut
from ...spectral.effect import Metric
from ...spectral.forms import Factors
from ...spectral.source import Source
from .crowded import merge_crowded
from .distances import Distances
from .extras import merge_carried, merge_vectors
from .fit import check_calibrated, fitted
from .inputs import Inputs
from .mean import in_own_kinds, kind_warnings
from .methods import METHODS, Method
from .strengths import copy_warnings, matched

_LONGEST_NAME = 200  # merging merges would double it


def merge(
    loras: Sequence[Lora],
    weights: Sequence[float] | None = None,
    *,
    method: str = "sum",
    density: float = 0.2,
    ema: float | None = None,
    match_strengths: bool = False,
    rank: int | None = None,
    energy: float | None = None,
    max_error: float | None = None,
    size_mb: float | None = None,
    max_effect_error: float | None = None,
    dtype: torch.dtype | None = None,
    device: Device = None,
    backend: str = "auto",
    progress: Progress = None,
) -> tuple[Lora, MergeReport]:
    """Merge by `sum`, `mean`, `procrustes`, `tsv`, `ties` or `fit`, and cut as `resize` does.

    Args:
        loras: Any number of LoRAs for one model, in any spellings.
        weights: One for each LoRA, 1 by default. Only `sum` and `mean` take negative ones.
        method: A key of `METHODS`. Each is explained in the file of its name. `fit` takes LoRAs
            from `calibrate`. Where all are calibrated, so are the cut and the result.
        density: The share of entries that `ties` keeps.
        ema: For `mean` of checkpoints, the oldest first: each counts this many times as much as
            the next, on top of its weight.
        match_strengths: Scale the inputs to their mean norm before they are weighted.

    The other arguments are as for `resize`, but no limit is needed. Returns the merged LoRA and a
    report, whose error is what the limit and the dtype cost.
    """
    check_loras(loras)
    limits = Limits(rank, energy, max_error, size_mb, max_effect_error)
    weights = _weights(len(loras), weights, method, ema)
    _check(loras, weights, method, density)
    if match_strengths:
        loras = matched(loras, weights, device=device, backend=backend)
    chosen, names = METHODS[method], [lora.name for lora in loras]

    # The inputs get one name for each weight, and those with a weight of 0 are left out.
    as_they_are = all(weights) and _named_alike(loras)
    forms = loras if as_they_are else common_form(loras, fuse=not chosen.linear)
    used = [x for x, weight in zip(forms, weights, strict=True) if weight]
    divisor = math.fsum(weights) if chosen.normalises else 1.0
    strengths = [weight / divisor for weight in weights if weight]
    _check_used(used, chosen, limits)

    table = tabulate(used)
    metadata, credits = merged_metadata(used, strengths)
    template = replace(_all_but_layers(forms[0], used, strengths, chosen, names), metadata=metadata)
    metric = Metric.of(template.calibration, table.layers)
    keeps_kinds = chosen.normalises and not limits.given()
    merging = _Merging(table, strengths, chosen, density, metric, keeps_kinds)
    step = {"command": "merge", "inputs": names, "weights": weights, "method": method, **credits}
    options = {"density": density} if chosen.takes_density else {}

    def work(job: Job) -> tuple[Lora, CutReport, Distances]:
        source, distances = merging.source(job)
        return *cut(job, source, limits, dtype, template, {**step, **options}), distances

    result, report, distances = run(work, table.workload, device, backend, progress)

    report["inputs"] = names
    notes = list(_notes(used, result))
    if not as_they_are and not limits.given():
        notes += regrouping_notes(loras, forms, result)
    distance = None
    if chosen.averages:
        distance = distances.from_mean(report)
        notes += distances.warnings(used)
    if method == "sum":
        notes += copy_warnings(table, strengths, report, device=device, backend=backend)
    if keeps_kinds:
        notes += kind_warnings(report["error"])
    report = with_notes(report, notes)
    return result, {**report, "method": method, "weights": weights, "distance": distance}


class _Merging(NamedTuple):
    """The layers to merge, and how."""

    table: Table
    strengths: list[float]  # of the table's inputs
    method: Method
    density: float
    metric: Metric | None
    keeps_kinds: bool  # whether a mean of LoKr or LoHa layers is of that kind too

    def source(self, job: Job) -> tuple[Source, Distances]:
        """The merged layers for `cut`, and the distances that are filled in as those are made.

        Most are merged batch by batch when the cut asks for them. Those that need another way are
        merged here, and take the place of their inputs.
        """
        table, strengths, method, density, metric, keeps_kinds = self
        distances = Distances.empty(len(strengths))

        def combine(batch: Batch, parts: list[Factors]) -> Factors:
            own = [strengths[i] for i in batch.inputs]
            merged = method.merge(Inputs(batch.backend, parts, own, batch.width, density))
            distances.add(batch.names, batch.inputs, merged.inner, merged.miss)
            return merged.factors

        # The weight of a layer that only one input has.
        alone = [1.0] * len(strengths) if method.averages else strengths
        source = Source(table, alone, combine, method.same_input_size, method.linear, metric=metric)
        if method.calibrated:
            source = source.replacing(fitted(job, table, strengths))
        if keeps_kinds:
            source = in_own_kinds(job, source, strengths)
        crowded = merge_crowded(job, source.table, method, strengths, density, distances)
        return source.replacing(crowded), distances


def _weights(
    count: int, given: Sequence[float] | None, method: str, ema: float | None
) -> list[float]:
    weights = [1.0] * count if given is None else weight_list(given)
    if ema is None:
        return weights
    if method != "mean" or not 0 < ema <= 1:
        raise LoraError(f"ema is for the method mean, above 0 and at most 1; not {ema}")
    return [w * float(ema) ** (len(weights) - n) for n, w in enumerate(weights, 1)]


def _all_but_layers(
    first: Lora, used: list[Lora], strengths: list[float], method: Method, names: list[str]
) -> Lora:
    """The result without its layers. It has the spelling and the dtype of the first input."""
    calibrations = [lora.calibration for lora in used]
    return replace(
        first,
        layers={},
        vectors=merge_vectors(used, strengths, method.averages),
        carried=merge_carried(used),
        name=" + ".join(PurePath(name).stem for name in names)[:_LONGEST_NAME],
        messages=(),
        recipe=shortened([earlier for lora in used for earlier in lora.recipe]),
        calibration=tuple(dict.fromkeys(chain(*calibrations))) if all(calibrations) else (),
    )


def _notes(used: list[Lora], result: Lora) -> Iterator[Note]:
    if count := len(result.carried):
        text = f"{count} tensors are no additive change, and were kept without a weight."
        yield note("carried_unweighted", text, result.carried)
    if any(lora.calibration for lora in used) and not result.calibration:
        text = "Only some of the LoRAs are calibrated, so the result is not."
        yield note("partly_calibrated", text)


def _check_used(used: list[Lora], method: Method, limits: Limits) -> None:
    """What only the LoRAs with a weight other than 0 must be."""
    for lora in used:
        refuse_dora(lora, "merged")
    if method.calibrated or limits.max_effect_error is not None:
        check_calibrated(used, "fit" if method.calibrated else "max_effect_error")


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
    if METHODS[method].normalises and not 0 < sum(weights) < math.inf:
        raise LoraError(f"the weights of a mean must add up to more than 0, not {sum(weights):g}")


def _named_alike(loras: Sequence[Lora]) -> bool:
    """Whether `common_form` would only compare the layers' shapes, which `tabulate` does faster."""
    return all(
        (x is loras[0] or x.layers.keys() == loras[0].layers.keys())
        and x.spelling.families == loras[0].spelling.families
        and x.spelling.style.prefix == loras[0].spelling.style.prefix
        and not (x.vectors or x.carried)
        for x in loras
    )
