"""Saving a LoRA."""

import json
import math
import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from ..core.dtypes import dtype_name
from ..core.errors import LoraError, in_file
from ..core.reports import CutReport, SaveReport
from ..core.value import Lora
from ..families.stems import dialect_of
from ..files import folders, peft
from ..files.encoding import encode
from ..files.metadata import true_metadata
from ..files.writer import replacing, write_safetensors
from ..runtime.devices import Device
from ..spectral.rounding import Loss, Rounded, round_lora
from .convert import convert

_EXTENSION = ".safetensors"
_STEPS = 1000


def check_target(path: str | os.PathLike[str], force: bool = False) -> Path:
    """The weights file that saving to `path` would write, if nothing forbids that."""
    folder = os.fspath(path).endswith(("/", os.sep))
    path = Path(path)
    with in_file(path.name or str(path)):
        if "\0" in str(path):
            raise LoraError("a file's name cannot hold a null character")
        if folder or not path.suffix or path.is_dir():
            if path.exists() and not path.is_dir():
                raise LoraError(f"it is a file; a name without {_EXTENSION} is for a PEFT folder")
            if path.suffix.lower() == _EXTENSION:
                raise LoraError("it is a folder")
            if _holds_other_loras(path):
                raise LoraError(
                    f"it is a folder of other files: give a name in it that ends in {_EXTENSION}, "
                    "or a new folder for PEFT"
                )
            path = path / f"{peft.WEIGHTS}{_EXTENSION}"
        elif path.suffix.lower() != _EXTENSION:
            raise LoraError(f"the name must end in {_EXTENSION}, or in / for a PEFT folder")
        for taken in (path, path.with_name(peft.CONFIG)) if is_peft(path) else (path,):
            if os.path.lexists(taken) and not force:
                raise LoraError("it exists already; --force replaces it", file=str(taken))
            if taken.exists() and not taken.is_file():
                raise LoraError("it is not a regular file", file=str(taken))
    return path


def _holds_other_loras(folder: Path) -> bool:
    """With a configuration in it, such a folder would pass for one LoRA."""
    if not folder.is_dir() or (folder / peft.CONFIG).exists():
        return False
    return any(x.suffix.lower() == _EXTENSION and not is_peft(x) for x in folder.iterdir())


def save(
    lora: Lora,
    path: str | os.PathLike[str],
    *,
    dtype: torch.dtype | None = None,
    dialect: str | None = None,
    force: bool = False,
    device: Device = None,
    backend: str = "auto",
    progress: Callable[[int, int], None] | None = None,
) -> SaveReport:
    """Write a safetensors file, or a PEFT folder if `path` has no extension.

    The file appears whole or not at all. By default it has the dtype of the LoRA's own file, and
    its keys wherever ComfyUI takes those. The rounding runs on `device`, or where the tensors are.
    """
    weights = check_target(path, force)

    def half(first: int) -> Callable[[int, int], None] | None:
        report = progress
        return report and (lambda done, total: report(first + _STEPS // 2 * done // total, _STEPS))

    with in_file(weights.parent.name if is_peft(weights) else weights.name):
        stored_as = dtype_name(dtype or lora.dtype)
        rounded = round_lora(lora, dtype, device, backend, half(0))
        stored, error, errors = _with_errors(rounded)
        if is_peft(weights):
            if dialect not in (None, "diffusers"):
                raise LoraError(f"a PEFT folder has no {dialect} dialect: give a {_EXTENSION} name")
            stored, config = folders.as_peft(stored)
        else:
            stored, config = convert(stored, dialect), None
        size = _write(stored, config, weights, half(_STEPS // 2))
    return {
        **rounded.report,
        "notes": list(stored.notes),
        "warnings": rounded.report["warnings"] + _over_budget(lora, size),
        "output": str(weights.parent if config else weights),
        "bytes": size,
        "dtype": stored_as,
        "dialect": "diffusers" if config else dialect or dialect_of(stored.spelling),
        "error": error,
        "layers": [
            {"name": name, "shape": [*x.shape], "rank": x.rank, "error": errors.get(name, 0.0)}
            for name, x in lora.layers.items()
        ],
    }


def round_result(lora: Lora, report: CutReport) -> tuple[Lora, CutReport]:
    """A cut's result rounded as `save` would round it, and its report with that loss added."""
    with in_file(lora.name):
        stored, error, errors = _with_errors(round_lora(lora, None))
    return stored, add_rounding(report, error, errors)


def add_rounding(report: Any, error: float, errors: Mapping[str, float]) -> Any:
    """A verb's report, with the error of rounding its result: in all, and by layer's name."""
    layers = [
        {**layer, "error": combined_error(layer["error"], errors.get(layer["name"], 0.0))}
        for layer in report["layers"]
    ]
    return {**report, "error": combined_error(report["error"], error), "layers": layers}


def combined_error(cut: float, rounding: float) -> float:
    """Rounding acts on what the cut kept, at right angles to what it lost."""
    return math.hypot(cut, rounding * math.sqrt(max(1 - cut**2, 0)))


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


def _over_budget(lora: Lora, size: int) -> list[str]:
    made = [step for step in lora.recipe if step.get("command") != "save"]
    asked = made[-1].get("size_mb") if made else None
    if not isinstance(asked, int | float) or size / 1e6 <= asked:
        return []
    return [
        f"It takes {size / 1e6:g} MB, over the {asked:g} MB that it was cut to: "
        "that counted on another dtype or other keys."
    ]


def is_peft(weights: Path) -> bool:
    # Beside a configuration that was not made for it, a file of this name would be misread.
    return weights.stem.lower() == peft.WEIGHTS


def _write(
    lora: Lora,
    config: dict[str, Any] | None,
    path: Path,
    progress: Callable[[int, int], None] | None,
) -> int:
    tensors = encode(lora, magnitude=folders.MAGNITUDE) if config else encode(lora)
    metadata = true_metadata(lora, folder=config is not None)
    path.parent.mkdir(parents=True, exist_ok=True)
    if config is None:
        with replacing(path) as file:
            return write_safetensors(file, tensors, metadata, progress)
    # Both are complete before either takes its name. The weights go first, and their header has
    # the scale too, so they are read rightly even beside the old configuration.
    with replacing(path.with_name(peft.CONFIG)) as text, replacing(path) as file:
        text.write(json.dumps(config, indent=2, sort_keys=True).encode())
        text.flush()
        return write_safetensors(file, tensors, metadata, progress)
