"""Saving a LoRA."""

import json
import os
from dataclasses import replace
from typing import Any

import torch

from ..core.arguments import check_lora
from ..core.errors import in_file
from ..core.notes import Note, warning
from ..core.recipe import size_limit
from ..core.reports import SaveReport, with_notes
from ..core.value import Lora
from ..families.stems import dialect_of
from ..files import folders
from ..files.encoding import encode
from ..files.loaders.saving import for_writing
from ..files.metadata import true_metadata
from ..files.outputs import Plan, Target
from ..files.transaction import Transaction
from ..files.writer import write_safetensors
from ..runtime.devices import Device
from ..runtime.dtypes import dtype_name
from ..runtime.job import Progress, Run
from ..spectral.rounding import Loss, Rounded, round_lora

_STEPS = 1000


def save(
    lora: Lora,
    path: str | os.PathLike[str],
    *,
    dtype: torch.dtype | None = None,
    dialect: str | None = None,
    force: bool = False,
    device: Device = None,
    backend: str = "auto",
    progress: Progress = None,
) -> SaveReport:
    """Write a safetensors file, or a PEFT folder if `path` has no extension.

    The file appears whole or not at all, and replaces another only with `force`. By default it has
    the `dtype` of the LoRA's own file, and its `dialect` wherever ComfyUI takes those keys. The
    rounding runs on `device`, or where the tensors are. Returns the file's size and what it lost.
    """
    check_lora(lora)
    target = Plan(force).add_lora(path)
    with Transaction(force) as transaction:
        return stage(lora, target, transaction, dtype, dialect, Run(device, backend, progress))


def stage(
    lora: Lora,
    target: Target,
    transaction: Transaction,
    dtype: torch.dtype | None,
    dialect: str | None,
    run: Run,
) -> SaveReport:
    """`save` as one part of a transaction, to a target that a `Plan` gave."""

    def half(first: int) -> Progress:
        report = run.progress
        return report and (lambda done, total: report(first + _STEPS // 2 * done // total, _STEPS))

    with in_file(target.path.name):
        stored_as = dtype_name(dtype or lora.dtype)
        rounded = round_lora(lora, dtype, replace(run, progress=half(0)))
        stored, error, errors = _with_errors(rounded)
        stored, config, warnings = for_writing(stored, dialect, folder=bool(target.config))
        size = _write(stored, config, target, transaction, half(_STEPS // 2))
    return {
        **with_notes(rounded.report, [*stored.messages, *_over_budget(lora, size), *warnings]),
        "output": str(target.path),
        "bytes": size,
        "dtype": stored_as,
        "dialect": "diffusers" if config else dialect or dialect_of(stored.spelling),
        "error": error,
        "layers": [
            {"name": name, "shape": [*x.shape], "rank": x.rank, "error": errors.get(name, 0.0)}
            for name, x in lora.layers.items()
        ],
    }


def _with_errors(rounded: Rounded) -> tuple[Lora, float, dict[str, float]]:
    """The LoRA with the rounding in its recipe, its error, and that of each layer that has one."""
    stored, losses, _ = rounded
    error = Loss(*map(sum, zip((0.0, 0.0), *losses.values(), strict=True))).error
    if error > 0:
        step = {
            "command": "save",
            "dtype": dtype_name(stored.dtype),
            "error": float(f"{error:.3g}"),
        }
        stored = replace(stored, recipe=(*stored.recipe, step))
    return stored, error, {name: loss.error for name, loss in losses.items()}


def _over_budget(lora: Lora, size: int) -> list[Note]:
    limit = size_limit(lora.recipe)
    if limit is None or size / 1e6 <= limit:
        return []
    text = (
        f"It takes {size / 1e6:g} MB, over the {limit:g} MB that it was resized to: "
        "that counted on another dtype, other keys or less metadata."
    )
    return [warning("over_size_limit", text)]


def _write(
    lora: Lora,
    config: dict[str, Any] | None,
    target: Target,
    transaction: Transaction,
    progress: Progress,
) -> int:
    tensors = encode(lora, magnitude=folders.MAGNITUDE) if config else encode(lora)
    metadata = true_metadata(lora, folder=config is not None)
    # The weights take their name first, and their header has the scale too, so they are read
    # rightly even beside the old configuration.
    with transaction.create(target.weights) as file:
        size = write_safetensors(file, tensors, metadata, progress)
    if target.config:
        with transaction.create(target.config) as file:
            file.write(json.dumps(config, indent=2, sort_keys=True).encode())
    return size
