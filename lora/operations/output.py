"""Saving a verb's result, so that its limit and its report are those of what is on the disk."""

from collections.abc import Callable, Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import torch

from ..core.value import Lora
from .save import add_rounding, check_target, is_peft, save

Json = Mapping[str, Any]


class Output(NamedTuple):
    """Where and how a result is saved. The fields are arguments of `save`."""

    path: str | Path
    dtype: torch.dtype | None = None
    dialect: str | None = None
    force: bool = False


def cut_and_write(
    cut: Callable[..., tuple[Lora, Json]], limits: Json, output: Output, running: Json
) -> Json:
    """Saves what `cut` makes when it is given these limits and the output's dtype as keywords."""
    folder = is_peft(check_target(output.path, output.force))
    keywords, size_mb = {**limits, "dtype": output.dtype}, limits.get("size_mb")
    lora, report = cut(**keywords)
    # A budget counts one file. A PEFT folder has other keys, and a configuration too.
    while folder and size_mb and (size := _folder_mb(lora)) > size_mb:
        keywords["size_mb"] *= size_mb / size * 0.9995
        lora, report = cut(**keywords)
    return write(lora, report, output, running)


def write(lora: Lora, report: Json, output: Output, running: Json) -> Json:
    """Saves a result, and adds the file and its rounding to the report of the work before."""
    # Unless torch was asked for, it is rounded as best suits the device where it now lies.
    backend = "torch" if running.get("backend") == "torch" else "auto"
    saved: Json = save(lora, **output._asdict(), backend=backend, progress=running.get("progress"))
    return {
        **add_rounding(report, saved["error"], {x["name"]: x["error"] for x in saved["layers"]}),
        **{field: saved[field] for field in ("output", "bytes", "dtype", "dialect")},
        "notes": [*report["notes"], *(x for x in saved["notes"] if x not in lora.notes)],
        "warnings": [*report["warnings"], *saved["warnings"]],
    }


def _folder_mb(lora: Lora) -> float:
    with TemporaryDirectory() as trial:
        save(lora, trial)
        return sum(file.stat().st_size for file in Path(trial).iterdir()) / 1e6
