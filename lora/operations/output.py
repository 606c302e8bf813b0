"""Saving a verb's result, so that its limit and its report are those of what is on the disk."""

from collections.abc import Callable, Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import torch

from ..core.reports import Json, notes_of, with_notes
from ..core.value import Lora
from ..files.outputs import Destination, Plan, Target
from ..files.transaction import Transaction
from .save import add_rounding, save, stage


class Output(NamedTuple):
    """Where and how a result is saved. The fields are arguments of `save`."""

    path: Destination
    dtype: torch.dtype | None = None
    dialect: str | None = None
    force: bool = False


def cut_and_write(
    cut: Callable[..., tuple[Lora, Json]], limits: Json, output: Output, running: Json
) -> Json:
    """Saves what `cut` makes when it is given these limits and the output's dtype as keywords."""
    target = Plan(output.force).add_lora(output.path)
    keywords, size_mb = {**limits, "dtype": output.dtype}, limits.get("size_mb")
    lora, report = cut(**keywords)
    # A budget counts one file. A PEFT folder has other keys, and a configuration too.
    while target.config and size_mb and (size := _folder_mb(lora)) > size_mb:
        keywords["size_mb"] *= size_mb / size * 0.9995
        lora, report = cut(**keywords)
    return write({target: lora}, report, output, running)


def write(results: Mapping[Target, Lora], report: Json, output: Output, running: Json) -> Json:
    """Saves all results or none, and adds the first one's file and rounding to the report."""
    # Unless torch was asked for, each is rounded as best suits the device where it now lies.
    backend = "torch" if running.get("backend") == "torch" else "auto"
    how = output.dtype, output.dialect, None, backend, running.get("progress")
    with Transaction(output.force) as transaction:
        reports = [stage(lora, target, transaction, *how) for target, lora in results.items()]
    saved: Json = reports[0]
    lora = next(iter(results.values()))
    report = with_notes(report, [x for x in notes_of(saved) if x not in lora.messages])
    return {
        **add_rounding(report, saved["error"], {x["name"]: x["error"] for x in saved["layers"]}),
        **{field: saved[field] for field in ("output", "bytes", "dtype", "dialect")},
    }


def _folder_mb(lora: Lora) -> float:
    with TemporaryDirectory() as trial:
        save(lora, trial)
        return sum(file.stat().st_size for file in Path(trial).iterdir()) / 1e6
