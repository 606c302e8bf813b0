"""The verbs from files to a file: each one reads, calls the verb of its name, and writes.

Each returns that verb's report, with the output file and the error of its rounding added.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ..core.arguments import dora_layers
from ..core.errors import LoraError
from ..core.limits import Limits
from ..core.notes import note
from ..core.reports import Json, Report, notes_of, with_notes
from ..core.value import Lora
from ..files.checkpoints import read_model
from ..files.loading import load
from ..files.outputs import Destination, OutputFiles, OutputPlan
from ..files.transaction import Transaction
from ..runtime.job import Run
from ..spectral.rounding import combined_error
from .align import align_lora
from .bake.baking import bake
from .convert import convert, matched_to
from .dora_to_lora import plain_lora
from .extract import extract_lora
from .merge.merging import MergeOptions, merge_loras
from .resize import resize_lora
from .reweight import Strengths
from .save import folder_size, stage


class Output(NamedTuple):
    """Where and how a result is saved. The fields are arguments of `save`."""

    path: Destination
    dtype: torch.dtype | None = None
    dialect: str | None = None
    force: bool = False


class BaseWeights(NamedTuple):
    """The checkpoint with which a DoRA is made a plain LoRA, and the meaning that the DoRA has."""

    checkpoint: Path
    dora: str | None = None

    def plain(self, lora: Lora, limits: Limits, run: Run) -> tuple[Lora, Json]:
        return plain_lora(lora, self.checkpoint, limits, run, dora=self.dora)


def resize_file(
    source: Path | Lora,
    output: Output,
    limits: Limits,
    strengths: Strengths,
    base: BaseWeights | None,
    run: Run,
) -> Json:
    def make(limits: Limits) -> tuple[Lora, Json]:
        lora = source if isinstance(source, Lora) else load(source, device=run.device)
        if base and dora_layers(lora) and strengths == Strengths():
            # Done in one step, the limit and the error refer to the DoRA's own change.
            return base.plain(lora, limits, run)
        return resize_lora(strengths.apply(_without_dora(lora, base, run)), limits, run)

    return {**_make_and_write(make, limits, output, run), "command": "resize"}


def merge_files(
    paths: Sequence[Path],
    weights: Sequence[float] | None,
    options: MergeOptions,
    output: Output,
    limits: Limits,
    base: BaseWeights | None,
    model: Path | None,
    run: Run,
) -> Json:
    """With `model`, the inputs first get that checkpoint's names, as in `convert`."""
    names = model and read_model(model)

    def make(limits: Limits) -> tuple[Lora, Json]:
        loras = [_without_dora(load(path, device=run.device), base, run) for path in paths]
        loras = [matched_to(lora, names) for lora in loras] if names else loras
        return merge_loras(loras, weights, options, limits, run)

    return _make_and_write(make, limits, output, run)


def extract_file(
    base: Path, tuned: Path, output: Output, limits: Limits, seed: int, run: Run
) -> Json:
    return _make_and_write(lambda x: extract_lora(base, tuned, x, run, seed), limits, output, run)


def align_files(path: Path, to: Path, output: Output, reference_out: str | None, run: Run) -> Json:
    """The balanced reference is saved too if `reference_out` names a file for it."""
    plan = OutputPlan(output.force)
    targets = [plan.add_lora(name) for name in filter(None, (output.path, reference_out))]
    lora, reference = (load(file, device=run.device) for file in (path, to))
    aligned, reference, report = align_lora(lora, reference, run)
    written = _write(dict(zip(targets, (aligned, reference), strict=False)), report, output, run)
    return {**written, "reference_output": reference_out and str(targets[1].path)}


def convert_file(
    path: Path,
    output: Output,
    strengths: Strengths,
    base: BaseWeights | None,
    run: Run,
    loader: str | None = None,
    model: Path | None = None,
    *,
    finish: Callable[[Lora], Lora] = lambda lora: lora,
) -> Json:
    """`loader` and `model` are as for `convert`. `finish` may change the metadata before saving."""
    target, lora = OutputPlan(output.force).add_lora(output.path), load(path)
    if target.config and loader not in (None, "peft"):
        cause = f"a folder is for PEFT: for {loader}, give a name that ends in .safetensors"
        raise LoraError(cause)

    def changed(lora: Lora) -> Lora:
        lora = finish(strengths.apply(lora))
        return convert(lora, loader=loader, model=model) if loader or model else lora

    if base and dora_layers(lora):
        lora, report = base.plain(lora, Limits(), run)
        lora = changed(lora)
        saved = _write({target: lora}, _after_scaling(report, lora), output, run)
    else:
        lora = changed(lora)
        with Transaction(output.force) as transaction:
            saved = stage(lora, target, transaction, output.dtype, output.dialect, run)
    return {**saved, "command": "convert"}


def bake_files(
    checkpoint: Path,
    inputs: Sequence[tuple[Path, Strengths]],
    weights: Sequence[float] | None,
    output: Output,
    run: Run,
    **options: Any,
) -> Json:
    """`options` are further keyword arguments of `bake`."""
    out = str(output.path)
    if Path(out).is_file():  # This refuses to replace a LoRA.
        OutputPlan(output.force, [path for path, _ in inputs]).add_file(Path(out))
    loras = [strengths.apply(load(path)) for path, strengths in inputs]
    options |= {"dtype": output.dtype, "force": output.force, **vars(run)}
    return bake(checkpoint, loras, out, weights, **options)


def _make_and_write(
    make: Callable[[Limits], tuple[Lora, Json]], limits: Limits, output: Output, run: Run
) -> Json:
    """Saves the LoRA that `make` gives, so that the limits hold for what is on the disk."""
    target = OutputPlan(output.force).add_lora(output.path)
    limits, wanted_mb = limits.for_file(output.dtype), limits.size_mb
    lora, report = make(limits)
    # A size limit counts one file. A PEFT folder has longer keys, and a configuration file too.
    while (
        target.config
        and wanted_mb
        and limits.size_mb
        and (size := folder_size(lora) / 1e6) > wanted_mb
    ):
        limits = replace(limits, size_mb=limits.size_mb * wanted_mb / size * 0.9995)
        lora, report = make(limits)
    return _write({target: lora}, report, output, run)


def _write(results: Mapping[OutputFiles, Lora], report: Json, output: Output, run: Run) -> Json:
    """Saves all results or none. The report gains the first one's file, and its rounding error."""
    # The results are rounded where they lie, which may be on another device than the job's.
    run = Run(backend="torch" if run.backend == "torch" else "auto", progress=run.progress)
    with Transaction(output.force) as transaction:
        reports = [
            stage(lora, target, transaction, output.dtype, output.dialect, run)
            for target, lora in results.items()
        ]
    saved, first = reports[0], next(iter(results.values()))
    rounding = {layer["name"]: layer["error"] for layer in saved["layers"]}
    return {
        **with_notes(report, [x for x in notes_of(saved) if x not in first.messages]),
        **{field: saved[field] for field in ("output", "bytes", "dtype", "dialect")},
        "left_out": list(dict.fromkeys([*report["left_out"], *saved["left_out"]])),
        "error": combined_error(report["error"], saved["error"]),
        "layers": [
            {**layer, "error": combined_error(layer["error"], rounding.get(layer["name"], 0.0))}
            for layer in report["layers"]
        ],
    }


def _without_dora(lora: Lora, base: BaseWeights | None, run: Run) -> Lora:
    if not base or not dora_layers(lora):
        return lora
    lora, report = base.plain(lora, Limits(), run)
    text = (
        f"The DoRA was made plain at an error of {report['error']:.2%}, "
        "which the reported error and any limit do not include."
    )
    meaning = [x for x in notes_of(report) if x.code in ("dora_norms", "dora_not_chosen")]
    return lora.with_notes(note("dora_made_plain", text), *meaning)


def _after_scaling(report: Json, lora: Lora) -> Json:
    """The report of making a DoRA plain, corrected for the strengths that `lora` got afterwards."""
    layers = [
        {**x, "norm": x["norm"] * abs(lora.layers[x["name"]].scale)}
        for x in report["layers"]
        if x["name"] in lora.layers
    ]
    lost = math.hypot(*(x["norm"] * x["error"] for x in layers))
    error = lost and lost / math.hypot(*(x["norm"] for x in layers))
    common = {field: report[field] for field in Report.__annotations__}
    return {**common, "error": error, "layers": layers}
