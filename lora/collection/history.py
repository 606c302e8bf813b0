"""How a LoRA changed over the checkpoints of its training."""

import math
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from ..core.errors import LoraError, in_file
from ..core.notes import warning
from ..core.reports import CompareReport, InspectReport, build_report, notes_of
from ..core.value import Lora
from ..files import load
from ..files.metadata import training_step
from ..files.reader import open_file
from ..operations.compare import compare
from ..operations.inspect import inspect
from ..runtime.devices import Device
from ..runtime.job import Progress
from .members import files_of, is_collection, members
from .reports import Figures, HistoryReport, Step

# A run has settled where the weights stay this near to the last, relative to its norm …
_NEAR = 0.1
# … and have at most this share of the way left that an even pace would leave.
_SLOWED = 0.5


class _Checkpoint(NamedTuple):
    name: str
    source: Lora | Path
    step: int | None
    epoch: int | None

    def read(self) -> Lora:
        lora = self.source if isinstance(self.source, Lora) else load(self.source)
        return replace(lora, name=self.name)


def history(
    checkpoints: Sequence[Lora | str | os.PathLike[str]],
    *,
    device: Device = None,
    backend: str = "auto",
    progress: Progress = None,
) -> HistoryReport:
    """Norm, effective rank and change of each checkpoint, in all and by block, in training order.

    `checkpoints` are LoRAs, files or folders of files, in any order; three files are in memory at
    a time. The order is that of their metadata, or else of the numbers in their names.
    """
    given = [checkpoints] if isinstance(checkpoints, Lora | str | os.PathLike) else checkpoints
    ordered, ordered_by = _in_order(_find(given))
    if len(ordered) < 2:
        raise LoraError("a history takes at least two checkpoints")
    running: dict[str, Any] = {"device": device, "backend": backend}
    last, before = ordered[-1].read(), None
    steps: list[Step] = []
    warnings = []
    for checkpoint in ordered:
        lora = last if checkpoint is ordered[-1] else checkpoint.read()
        seen = inspect(lora, channels=False, **running)
        # One comparison gives the cosines with the last checkpoint and with the one before.
        likeness = compare([lora, last, *([before] if before else [])], **running)
        steps.append(_step(checkpoint, seen, likeness, steps[-1] if steps else None))
        warnings += [x for x in notes_of(likeness) if x.level == "warning"]
        before = lora
        if progress:
            progress(len(steps), len(ordered))
    if ordered_by == "name" and len({_numbers(x.name) for x in ordered}) < len(ordered):
        text = "Neither metadata nor names tell the order of all: some stay as given."
        warnings.append(warning("order_unknown", text))
    names, notes = [x.name for x in ordered], [*notes_of(likeness), *warnings]
    where = {"backend": likeness["backend"], "device": likeness["device"]}
    common: Any = build_report("history", names, notes, **where)
    return common | {"steps": steps, "ordered_by": ordered_by, "settled": _settled(steps)}


def _find(given: Sequence[Lora | str | os.PathLike[str]]) -> list[_Checkpoint]:
    sources: list[Lora | Path] = []
    for item in given:
        if isinstance(item, Lora):
            sources.append(item)
        else:
            path = Path(os.path.abspath(item))
            sources += members(path) if is_collection(path) else [path]
    # Names start at the folder that all share: some trainers give each step's file the same name.
    shared = os.path.commonpath([x.parent for x in sources if isinstance(x, Path)] or [Path()])
    return [
        _Checkpoint(x.name, x, *training_step(x.metadata))
        if isinstance(x, Lora)
        else _Checkpoint(x.relative_to(shared).as_posix(), x, *training_step(_metadata(x)))
        for x in sources
    ]


def _metadata(path: Path) -> Mapping[str, str]:
    with in_file(path.name):
        _, header = open_file(files_of(path)[0])
    return header.metadata if header else {}


def _in_order(checkpoints: list[_Checkpoint]) -> tuple[list[_Checkpoint], str]:
    # A trainer's final file has the name of the others, less their number.
    most = max((len(_numbers(x.name)) for x in checkpoints), default=0)
    by_name = sorted(checkpoints, key=lambda x: (len(_numbers(x.name)) < most, _numbers(x.name)))
    for field in ("step", "epoch"):
        values = {getattr(x, field) for x in checkpoints}
        if None not in values and len(values) > 1:
            return sorted(by_name, key=lambda x: getattr(x, field)), field
    return by_name, "name"


def _numbers(name: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall("[0-9]+", name)))


def _step(
    checkpoint: _Checkpoint, seen: InspectReport, likeness: CompareReport, before: Step | None
) -> Step:
    def figures(now: Any, earlier: Any, compared: Any) -> Figures:
        change = now["norm"]
        if earlier and compared:
            change = _distance(now["norm"], earlier["norm"], compared["cosine"][0][2])
        return {"norm": now["norm"], "effective_rank": now["effective_rank"], "change": change}

    earlier = {block["name"]: block for block in before["blocks"]} if before else {}
    compared = {block["name"]: block for block in likeness["blocks"]}
    return {
        "file": checkpoint.name,
        "step": checkpoint.step,
        **figures(seen, before, likeness),
        "cosine_to_last": likeness["cosine"][0][1],
        "blocks": [
            {"name": x["name"], **figures(x, earlier.get(x["name"]), compared.get(x["name"]))}
            for x in seen["blocks"]
        ],
    }


def _distance(first: float, second: float, cosine: float) -> float:
    """Between two changes with these norms."""
    return math.sqrt((first - second) ** 2 + 2 * first * second * (1 - cosine))


def _settled(steps: Sequence[Step]) -> str | None:
    """The first checkpoint from which on the weights are near the last, and moved slowly."""
    last, settled = steps[-1]["norm"], None
    for left, step in enumerate(steps[-2::-1], 1):
        distance = _distance(step["norm"], last, step["cosine_to_last"])
        if distance > _NEAR * last:
            break
        if distance <= _SLOWED * last * left / len(steps):
            settled = step["file"]
    return settled
