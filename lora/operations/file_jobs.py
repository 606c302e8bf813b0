"""The verbs from files to a file: read, call the function of the same name, write.

Each returns that function's report, with the output and its rounding added. `limits` are keywords
of `resize`, `scaling` those of `reweight`, and `running` holds `device`, `backend` and `progress`.
`base` is a checkpoint, with which a DoRA is made a plain LoRA first.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch

from ..core.arguments import dora_layers
from ..core.errors import LoraError
from ..core.notes import note
from ..core.reports import Json, Report
from ..core.value import Lora
from ..files import load
from ..files.checkpoints import read_model
from ..files.outputs import Plan
from ..files.transaction import Transaction
from .align import align
from .bake.baking import bake
from .convert import convert, matched_to
from .dora_to_lora import dora_to_lora
from .extract import extract
from .merge.merging import merge
from .output import Output, cut_and_write, write
from .resize import resize
from .reweight import reweight
from .save import stage


def resize_file(
    path: Path,
    output: Output,
    limits: Json,
    scaling: Json,
    base: Path | None,
    running: Json,
    prepare: Callable[[Lora], Lora] = lambda lora: lora,
) -> Json:
    """`prepare` may change the LoRA as it is read, such as its metadata."""

    def cut(dtype: torch.dtype | None, **limits: Any) -> tuple[Lora, Json]:
        lora = prepare(load(path, device=running.get("device")))
        keywords = {**limits, "dtype": dtype or lora.dtype, **running}
        if base and dora_layers(lora) and not scaling:
            # In one step, the limit and the error are against the DoRA's own change.
            return dora_to_lora(lora, base, **keywords)
        return resize(reweight(_plain(lora, base, running), **scaling), **keywords)

    return {**cut_and_write(cut, limits, output, running), "command": "resize"}


def merge_files(
    paths: Sequence[Path],
    output: Output,
    options: Json,
    base: Path | None,
    running: Json,
    model: Path | None = None,
) -> Json:
    """`options` are keywords of `merge`, any limits among them. `model` is as for `convert`."""
    found = model and read_model(model)

    def cut(dtype: torch.dtype | None, **options: Any) -> tuple[Lora, Json]:
        loras = [_plain(load(path, device=running.get("device")), base, running) for path in paths]
        loras = [matched_to(lora, found) for lora in loras] if found else loras
        return merge(loras, **options, dtype=dtype or loras[0].dtype, **running)

    return cut_and_write(cut, options, output, running)


def extract_file(base: Path, tuned: Path, output: Output, options: Json, running: Json) -> Json:
    """`options` are keywords of `extract`, its limits among them."""
    return cut_and_write(partial(extract, base, tuned, **running), options, output, running)


def align_files(path: Path, to: Path, output: Output, second: str | None, running: Json) -> Json:
    """`second` is where the reference is saved, if anywhere."""
    plan = Plan(output.force)
    targets = [plan.add_lora(name) for name in filter(None, (output.path, second))]
    lora, reference = (load(file, device=running.get("device")) for file in (path, to))
    aligned, reference, found = align(lora, reference, **running)
    report = write(dict(zip(targets, (aligned, reference), strict=False)), found, output, running)
    return {**report, "reference_output": second and str(targets[1].path)}


def convert_file(
    path: Path,
    output: Output,
    scaling: Json,
    base: Path | None,
    running: Json,
    loader: str | None = None,
    model: Path | None = None,
    *,
    finish: Callable[[Lora], Lora] = lambda lora: lora,
) -> Json:
    """`loader` and `model` are as for `convert`. `finish` may change the metadata before saving."""
    target, lora = Plan(output.force).add_lora(output.path), load(path)
    if target.config and loader not in (None, "peft"):
        raise LoraError(
            f"a folder is for PEFT: for {loader}, give a name that ends in .safetensors"
        )

    def changed(lora: Lora) -> Lora:
        lora = finish(reweight(lora, **scaling))
        return convert(lora, loader=loader, model=model) if loader or model else lora

    if base and dora_layers(lora):
        lora, report = dora_to_lora(lora, base, **running)
        lora = changed(lora)
        saved = write({target: lora}, _as_scaled(report, lora), output, running)
    else:  # saving is all the work
        lora = changed(lora)
        with Transaction(output.force) as transaction:
            saved = stage(lora, target, transaction, output.dtype, output.dialect, **running)
    return {**saved, "command": "convert"}


def bake_files(
    checkpoint: Path,
    paths: Sequence[Path],
    weights: Sequence[float] | None,
    output: Output,
    seed: int,
    running: Json,
) -> Json:
    out = str(output.path)
    if Path(out).is_file():
        Plan(output.force, paths).add_file(Path(out))  # it must not be one of the LoRAs
    options = {"dtype": output.dtype, "seed": seed, "force": output.force, **running}
    return bake(checkpoint, [*map(load, paths)], out, weights, **options)


def _plain(lora: Lora, base: Path | None, running: Json) -> Lora:
    if not base or not dora_layers(lora):
        return lora
    lora, report = dora_to_lora(lora, base, **running)
    text = (
        f"The DoRA was made plain at an error of {report['error']:.2%}, "
        "which the reported error and any limit do not include."
    )
    return lora.with_notes(note("dora_made_plain", text))


def _as_scaled(report: Json, lora: Lora) -> Json:
    """The report of making a DoRA plain, once its layers have their weights as their scales."""
    layers = [
        {**x, "norm": x["norm"] * abs(lora.layers[x["name"]].scale)}
        for x in report["layers"]
        if x["name"] in lora.layers
    ]
    lost = math.hypot(*(x["norm"] * x["error"] for x in layers))
    error = lost and lost / math.hypot(*(x["norm"] for x in layers))
    common = {field: report[field] for field in Report.__annotations__}
    return {**common, "error": error, "layers": layers}
