"""The verb `merge`: its checks, its report, and all that it merges besides the layers.

The layers are merged by a method from `methods.py`, and then truncated like those of any LoRA.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import PurePath
from statistics import fmean
from typing import NamedTuple

import torch
from torch import Tensor

from ...core.accounting import with_omissions_scaled
from ...core.arguments import check_loras, refuse_dora, weight_list
from ...core.errors import LoraError
from ...core.limits import Limits
from ...core.notes import Note, note
from ...core.recipe import new_step, shortened
from ...core.reports import MergeReport, with_notes
from ...core.value import Lora
from ...families import common_form
from ...families.matching import regrouping_notes
from ...files.checkpoints import Checkpoint
from ...files.publishing import merged_metadata, notes_on_tags
from ...runtime.batching import tabulate
from ...runtime.devices import Device
from ...runtime.job import Job, Progress, Run, run_job
from ...spectral.effect import Metric
from ...spectral.truncation import truncate
from ..inspect import inspect_lora
from ..reweight import Strengths
from ..trained_tensors import trained_tensors
from .carried import mergeable, merged_carried, merged_spelling
from .fit import check_calibrated
from .mean import kind_warnings
from .methods import METHODS, Method, merged_source

_LONGEST_NAME = 200  # Without a limit, each merge of merges would double the name's length.


class MergeOptions(NamedTuple):
    """The method of a merge and its settings. `merge` explains them."""

    method: str = "sum"
    density: float = 0.2
    ema: float | None = None
    match_strengths: bool = False
    base: Checkpoint | None = None
    partial: bool = False


def merge(
    loras: Sequence[Lora],
    weights: Sequence[float] | None = None,
    *,
    method: str = "sum",
    density: float = 0.2,
    ema: float | None = None,
    match_strengths: bool = False,
    base: Checkpoint | None = None,
    partial: bool = False,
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
    """Merge by `sum`, `mean`, `procrustes`, `tsv`, `ties` or `fit`, and resize as `resize` does.

    Args:
        loras: Any number of LoRAs for one model, in any spellings.
        weights: One for each LoRA, 1 by default. Only `sum` and `mean` take negative ones.
        method: How to merge; docs/choosing.md compares the methods. `fit` takes LoRAs from
            `calibrate`. If all inputs are calibrated, so is the result.
        density: The share of entries that `ties` keeps.
        ema: For `mean` of checkpoints, the oldest first: each counts this many times as much as
            the next, on top of its weight.
        match_strengths: Scale the inputs to their mean norm before they are weighted.
        base: The base model. It is needed to weight a trained head, or another replaced weight.
        partial: Go on without the tensors that cannot be merged. The report counts them.

    The other arguments are as for `resize`, but no limit is needed. Returns the merged LoRA and a
    report, whose error is what the limit and the dtype cost.
    """
    options = MergeOptions(method, density, ema, match_strengths, base, partial)
    limits = Limits(rank, energy, max_error, size_mb, max_effect_error, dtype)
    return merge_loras(loras, weights, options, limits, Run(device, backend, progress))


def merge_loras(
    loras: Sequence[Lora],
    weights: Sequence[float] | None,
    options: MergeOptions,
    limits: Limits,
    run: Run,
) -> tuple[Lora, MergeReport]:
    check_loras(loras)
    weights = _weights(len(loras), weights, options.method, options.ema)
    _check(loras, weights, options.method, options.density)
    method, names = METHODS[options.method], [lora.name for lora in loras]
    divisor = math.fsum(weights) if method.normalises else 1.0
    if any(lora.carried or lora.left_out for lora in loras):
        shares = [weight / divisor for weight in weights]
        loras = mergeable(
            loras, shares, method.averages, options.match_strengths, options.base, options.partial
        )
    if options.match_strengths:
        loras = _at_mean_norm(loras, weights, replace(run, progress=None))

    # The inputs get the same name for the same weight. Those with a weight of 0 are left out.
    alike = all(weights) and _named_alike(loras)
    renamed = loras if alike else common_form(loras, fuse=not method.linear)
    used = [lora for lora, weight in zip(renamed, weights, strict=True) if weight]
    strengths = [weight / divisor for weight in weights if weight]
    for lora in used:
        refuse_dora(lora, "merged")
    if method.calibrated or limits.max_effect_error is not None:
        check_calibrated(used, "fit" if method.calibrated else "max_effect_error")

    table, (metadata, credits) = tabulate(used), merged_metadata(used, strengths)
    template = replace(
        _without_layers(renamed[0], used, strengths, method, names), metadata=metadata
    )
    step = {**new_step("merge", *loras), "weights": weights, "method": options.method, **credits}
    step |= {"density": options.density} if method.takes_density else {}
    step |= {"partial": True} if options.partial else {}
    keep_kinds = method.normalises and not limits.given()

    def work(job: Job) -> tuple[Lora, MergeReport]:
        source, distances = merged_source(
            job, table, strengths, method, options.density, keep_kinds
        )
        source = replace(source, metric=Metric.of(template.calibration, table.layers))
        merged, report = truncate(job, source, limits, template, step)
        notes = [*_notes(used, merged), *notes_on_tags(used, strengths)]
        if method.averages:
            notes += distances.warnings(used)
        if not alike and not limits.given():
            notes += regrouping_notes(loras, renamed, merged)
        if keep_kinds:
            notes += kind_warnings(report["error"])
        return merged, {
            **with_notes(report, notes),
            "inputs": names,
            "method": options.method,
            "weights": weights,
            "distance": distances.from_mean(report) if method.averages else None,
        }

    return run_job(work, table.workload, run)


def _at_mean_norm(loras: Sequence[Lora], weights: list[float], run: Run) -> list[Lora]:
    """Each LoRA scaled to the mean norm of those that have a weight and change anything."""
    norms = [
        inspect_lora(x, run)["norm"] if w else 0.0 for x, w in zip(loras, weights, strict=True)
    ]
    gains = [fmean(filter(None, norms)) / norm if norm else 1.0 for norm in norms]
    return [
        with_omissions_scaled(Strengths(gain, gain).apply(lora), gain)
        for lora, gain in zip(loras, gains, strict=True)
    ]


def _weights(
    count: int, given: Sequence[float] | None, method: str, ema: float | None
) -> list[float]:
    weights = [1.0] * count if given is None else weight_list(given)
    if ema is None:
        return weights
    if method != "mean" or not 0 < ema <= 1:
        raise LoraError(f"ema is for the method mean, above 0 and at most 1; not {ema}")
    return [w * float(ema) ** (len(weights) - n) for n, w in enumerate(weights, 1)]


def _without_layers(
    first: Lora, used: list[Lora], strengths: list[float], method: Method, names: list[str]
) -> Lora:
    """The result without its layers. It has the spelling of the first input."""
    # It takes the first dtype that is not fp8, which would cost a wider input about 4%.
    wider = (x.dtype for x in (first, *used) if x.dtype.itemsize > 1)
    calibrations = [lora.calibration for lora in used]
    return replace(
        first,
        layers={},
        vectors=_merged_vectors(used, strengths, method.averages),
        carried=merged_carried(used, strengths),
        spelling=merged_spelling(first, used),
        name=" + ".join(PurePath(name).stem for name in names)[:_LONGEST_NAME],
        dtype=next(wider, first.dtype),
        messages=(),
        read_as=None,
        recipe=shortened([earlier for lora in used for earlier in lora.recipe]),
        calibration=tuple(dict.fromkeys(chain(*calibrations))) if all(calibrations) else (),
    )


def _merged_vectors(loras: list[Lora], weights: list[float], mean: bool) -> dict[str, Tensor]:
    """The weighted sum of each bias or norm, or its weighted mean over the inputs that have it."""
    merged = {}
    for name in dict.fromkeys(name for lora in loras for name in lora.vectors):
        terms = [
            (x.vectors[name], w) for x, w in zip(loras, weights, strict=True) if name in x.vectors
        ]
        first, divisor = terms[0][0], sum(w for _, w in terms) if mean else 1.0
        total = torch.zeros_like(first, dtype=torch.float32)
        for vector, weight in terms:
            if vector.numel() != first.numel():
                shapes = f"{list(first.shape)} and {list(vector.shape)}"
                raise LoraError(f"the inputs have the shapes {shapes}", layer=name)
            total += vector.to(total).view_as(total) * (weight / divisor)
        merged[name] = total
    return merged


def _notes(used: list[Lora], result: Lora) -> Iterator[Note]:
    if kept := result.carried.keys() - trained_tensors(result).keys():
        text = f"{len(kept)} tensors are not additive changes, and were kept without a weight."
        yield note("carried_unweighted", text, sorted(kept))
    if any(lora.calibration for lora in used) and not result.calibration:
        text = "Only some of the LoRAs are calibrated, so the result is not."
        yield note("partly_calibrated", text)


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
        and x.base.candidates == loras[0].base.candidates
        and x.spelling.style.prefix == loras[0].spelling.style.prefix
        and not (x.vectors or x.carried)
        for x in loras
    )
