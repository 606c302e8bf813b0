"""The operations on files: each one loads its inputs, runs the operation, and saves the result.

Each returns the operation's report, with the output file and the error of its rounding added.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch

from ..core.arguments import dora_layers
from ..core.errors import LoraError
from ..core.limits import Limits
from ..core.notes import note
from ..core.reports import Json, Report, notes_of, with_notes
from ..core.value import Lora, Omission
from ..families.model import Model
from ..files.calibration_file import kept_path, load_calibration
from ..files.checkpoints import read_model
from ..files.loading import load
from ..files.outputs import Destination, OutputFiles, OutputPlan
from ..files.transaction import Transaction
from ..runtime.job import Run
from ..spectral.rounding import combined_error
from .align import align_lora
from .bake.baking import BakeOptions, bake_loras
from .convert import convert, matched_to, within
from .dora_to_lora import plain_lora
from .extract import extract_lora
from .merge.merging import MergeOptions, merge_loras
from .resize import resize_lora
from .reweight import Strengths
from .save import folder_size, stage
from .trained_tensors import as_changes


class Output(NamedTuple):
    """Where and how a result is saved. The fields are arguments of `save`."""

    path: Destination
    dtype: torch.dtype | None = None
    dialect: str | None = None
    force: bool = False


class BaseWeights(NamedTuple):
    """The checkpoint with which a DoRA or a trained head is made a plain change."""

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
    calibrated: bool = False,
) -> Json:
    def make(limits: Limits) -> tuple[Lora, Json]:
        lora = source if isinstance(source, Lora) else _read(source, calibrated, run)
        if base and dora_layers(lora) and strengths == Strengths():
            # Done in one step, the limit and the error refer to the DoRA's own change.
            return base.plain(lora, limits, run)
        return resize_lora(_plain_and_scaled(lora, strengths, base, run), limits, run)

    return {**_make_and_write(make, limits, output, run), "command": "resize"}


def merge_files(
    inputs: Sequence[tuple[Path, Strengths]],
    weights: Sequence[float] | None,
    options: MergeOptions,
    output: Output,
    limits: Limits,
    base: BaseWeights | None,
    model: Path | None,
    run: Run,
    calibrated: bool = False,
) -> Json:
    """With `model`, the inputs first get that checkpoint's names, as in `convert`."""
    names, options = model and read_model(model), options._replace(base=base and base.checkpoint)

    def make(limits: Limits) -> tuple[Lora, Json]:
        loras = [
            _plain_and_scaled(_read(path, calibrated, run), strengths, base, run)
            for path, strengths in inputs
        ]
        loras = [matched_to(lora, names) for lora in loras] if names else loras
        if names and options.partial:
            loras = [within(lora, names, partial=True) for lora in loras]
        return merge_loras(loras, weights, options, limits, run)

    return _make_and_write(make, limits, output, run)


def extract_file(
    base: Path, tuned: Path, output: Output, limits: Limits, seed: int, partial: bool, run: Run
) -> Json:
    def make(limits: Limits) -> tuple[Lora, Json]:
        return extract_lora(base, tuned, limits, run, seed, partial)

    return _make_and_write(make, limits, output, run)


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
    model: Path | Model | None = None,
    *,
    partial: bool = False,
    finish: Callable[[Lora], Lora] = lambda lora: lora,
) -> Json:
    """`loader`, `model` and `partial` are as for `convert`. `finish` may change the metadata."""
    target, lora = OutputPlan(output.force).add_lora(output.path), load(path)
    if target.config and loader not in (None, "peft"):
        cause = f"a folder is for PEFT: for {loader}, give a name that ends in .safetensors"
        raise LoraError(cause)

    def changed(lora: Lora) -> Lora:
        lora = finish(_scaled(lora, strengths, base))
        if loader or model:
            return convert(lora, loader=loader, model=model, partial=partial)
        return lora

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
    out: str,
    options: BakeOptions,
    run: Run,
) -> Json:
    if Path(out).is_file():  # This refuses to replace a LoRA.
        OutputPlan(options.force, [path for path, _ in inputs]).add_file(Path(out))
    scaled = (_scaled_except_doras(load(path), x, BaseWeights(checkpoint)) for path, x in inputs)
    loras, dora_strengths = zip(*scaled, strict=True)
    return bake_loras(checkpoint, loras, out, weights, options, run, dora_strengths)


def _read(path: Path, calibrated: bool, run: Run) -> Lora:
    lora = load(path, device=run.device)
    return load_calibration(lora, kept_path(lora)) if calibrated else lora


def _make_and_write(
    make: Callable[[Limits], tuple[Lora, Json]], limits: Limits, output: Output, run: Run
) -> Json:
    """Saves the LoRA that `make` gives, so that the limits hold for what is on the disk."""
    target = OutputPlan(output.force).add_lora(output.path)
    limits = limits.for_file(output.dtype)
    lora, report = make(limits)
    if target.config and limits.shares_budget and lora.layers:
        lora, report = _at_one_rank(make, limits, lora, report)
    return _write({target: lora}, report, output, run)


def _at_one_rank(
    make: Callable[[Limits], tuple[Lora, Json]], limits: Limits, lora: Lora, report: Json
) -> tuple[Lora, Json]:
    """A PEFT folder pads all layers to one rank, so the best result has that rank in all of them.

    `lora` has the ranks that would be best for a single file.
    """
    highest = max(layer.rank for layer in lora.layers.values())
    rank = min(report["uniform"]["rank"], highest) if report["uniform"] else highest
    while True:
        lora, report = make(Limits(rank).for_file(limits.dtype))
        size_mb = folder_size(lora) / 1e6 if limits.size_mb else 0.0
        if limits.size_mb and size_mb > limits.size_mb:
            if rank == 1:
                cause = f"a PEFT folder cannot fit in {limits.size_mb:g} MB"
                raise LoraError(f"{cause}: the least possible is {size_mb:g} MB", file=lora.name)
            rank = max(int(rank * limits.size_mb / size_mb), 1)
        elif limits.max_error is not None and report["error"] > limits.max_error and rank < highest:
            rank += 1
        else:
            return lora, report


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


def _scaled(lora: Lora, strengths: Strengths, base: BaseWeights | None) -> Lora:
    """Applies the strengths. To scale a fully trained tensor, the base is first subtracted."""
    weights = strengths.weights(lora) if base and lora.carried else {}
    names = [name for name in lora.carried if weights.get(name, 1) not in (0, 1)]
    return strengths.apply(as_changes(lora, base.checkpoint, names) if base and names else lora)


def _scaled_except_doras(
    lora: Lora, strengths: Strengths, base: BaseWeights
) -> tuple[Lora, list[float]]:
    """The scaled LoRA, and the strength of each DoRA layer, which only baking can apply.

    So a DoRA layer is not scaled here. It is only removed if its strength is 0.
    """
    weights = strengths.weights(lora)
    doras = {name: lora.layers[name] for name in dora_layers(lora)}
    if plain := {name: replace(layer, magnitude=None) for name, layer in doras.items()}:
        lora = replace(lora, layers={**lora.layers, **plain})
    lora = _scaled(lora, strengths, base)
    lora = replace(lora, layers={name: doras.get(name, x) for name, x in lora.layers.items()})
    return lora, [weights[name] for name in dora_layers(lora)]


def _plain_and_scaled(lora: Lora, strengths: Strengths, base: BaseWeights | None, run: Run) -> Lora:
    """`_scaled`, after making a DoRA plain. What that loses will count in the job's error."""
    if not base or not dora_layers(lora):
        return _scaled(lora, strengths, base)
    lora, report = base.plain(lora, Limits(), run)
    lora = _scaled(lora, strengths, base)
    lost = sum((x["norm"] * x["error"]) ** 2 for x in _after_scaling(report, lora)["layers"])
    text = (
        f"The DoRA was made plain at an error of {report['error']:.2%}. The reported error "
        "includes that, and a limit holds for the rest."
    )
    meaning = [x for x in notes_of(report) if x.code in ("dora_norms", "dora_not_chosen")]
    lora = replace(lora, left_out=(Omission(lora.name, "", text, lost),))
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
