"""How a LoRA changed over the checkpoints of its training run.

Most of the work is to find the checkpoints among a trainer's other files, to put them in order, and
to refuse files from more than one run. The figures themselves come from `inspect` and `compare`.
"""

import math
import os
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import combinations
from pathlib import Path
from typing import Any, NamedTuple, NoReturn, TypedDict

from ..core.errors import LoraError
from ..core.notes import Note, first_few, note, warning
from ..core.reports import CompareReport, InspectReport, Report, build_report, notes_of
from ..core.value import Lora
from ..files.loading import load
from ..files.metadata import training_step
from ..operations.compare import compare_loras
from ..operations.inspect import inspect_lora
from ..runtime.devices import Device
from ..runtime.job import Progress, Run
from ..spectral.relations import RELATED
from .members import find_loras, is_trainer_state

LoraOrPath = Lora | str | os.PathLike[str]

# A run has settled where the weights stay within this relative distance of the last ones,
_NEAR = 0.1
# and where at most this share of the distance remains that an even pace would leave.
_SLOWED = 0.5
_SAME_WEIGHTS = 0.99  # The least cosine of two files that one run saved at the same step.
# What browsers and file managers add to the name of a second download or a copy.
_COPY_SUFFIX = re.compile(r"( ?\(\d+\)| - Copy| copy( \d+)?)+(?=(\.\w+)?$)")
# To resume a run, kohya's scripts and diffusers save the weights once more under such a name.
_STATE_COPY = re.compile(r"(-state|checkpoint-\d+)/(pytorch_)?model(_\d+)?\.\w+$")


class Figures(TypedDict):
    norm: float
    effective_rank: float
    change: float  # the norm of the difference from the checkpoint before, or from zero


class StepBlock(Figures):
    name: str


class HistoryStep(Figures):
    file: str
    step: int | None  # as its metadata states it
    epoch: int | None  # the same
    cosine_to_last: float
    blocks: list[StepBlock]


class HistoryReport(Report):
    steps: list[HistoryStep]  # in training order
    ordered_by: str  # "step", "epoch" or "name"
    settled: str | None  # the file from which on the weights hardly moved


class _Checkpoint(NamedTuple):
    name: str
    source: Lora | Path
    step: int | None
    epoch: int | None

    @property
    def numbers(self) -> tuple[int, ...]:
        return tuple(map(int, re.findall("[0-9]+", _COPY_SUFFIX.sub("", self.name))))

    @property
    def series(self) -> str:
        """Its name with a # for the last number, which usually counts the steps or epochs."""
        return re.sub("[0-9]+(?=[^0-9]*$)", "#", _COPY_SUFFIX.sub("", self.name))

    def read(self) -> Lora:
        lora = self.source if isinstance(self.source, Lora) else load(self.source)
        return replace(lora, name=self.name)


def history(
    checkpoints: Sequence[LoraOrPath],
    *,
    device: Device = None,
    backend: str = "auto",
    progress: Progress = None,
) -> HistoryReport:
    """Norm, effective rank and change of each checkpoint, in all and by block, in training order.

    `checkpoints` are LoRAs, files or folders of one run, in any order. Only three files are in
    memory at a time. The order is that of their metadata, or else of the numbers in their names.
    """
    given = [checkpoints] if isinstance(checkpoints, Lora | str | os.PathLike) else checkpoints
    return history_of(given, Run(device, backend, progress))


def history_of(given: Sequence[LoraOrPath], run: Run, *, were_named: bool = True) -> HistoryReport:
    """A file that cannot be read is an error if the files `were_named`, and else is left out."""
    unordered, notes = _find(given, were_named)
    if len(unordered) < 2:
        left_out = "".join(f" {x.text}" for x in notes[:3])
        raise LoraError(f"a history takes at least two checkpoints.{left_out}")
    _check_names(unordered)
    ordered, ordered_by = _in_order(unordered)
    progress, run = run.progress, replace(run, progress=None)
    last, before = ordered[-1].read(), None
    steps: list[HistoryStep] = []
    for position, checkpoint in enumerate(ordered):
        lora = last if checkpoint is ordered[-1] else checkpoint.read()
        # One comparison gives the cosines with the last checkpoint and with the one before.
        compared = compare_loras([lora, last, *([before] if before else [])], run)
        inspected = inspect_lora(lora, run)
        steps.append(_step(checkpoint, inspected, compared, steps[-1] if steps else None))
        if before and steps[-1]["norm"] and steps[-2]["norm"]:
            notes += _check_weights(ordered, position, compared["cosine"][0][2])
        notes += [x for x in notes_of(compared) if x.level == "warning" or lora is last]
        before = lora
        if progress:
            progress(len(steps), len(ordered))
    if ordered_by == "name" and len({x.numbers for x in ordered}) < len(ordered):
        text = "The metadata and the names do not give the order of all files. Some stay as given."
        notes.append(warning("order_unknown", text))
    where = {"backend": compared["backend"], "device": compared["device"]}
    report = build_report("history", [x.name for x in ordered], notes, **where)
    return {**report, "steps": steps, "ordered_by": ordered_by, "settled": _settled(steps)}


def _find(given: Sequence[LoraOrPath], were_named: bool) -> tuple[list[_Checkpoint], list[Note]]:
    """The checkpoints among the sources, and notes on the files that are left out."""
    sources: list[Lora | Path] = []
    from_folders: set[Path] = set()
    for item in given:
        source = item if isinstance(item, Lora) else Path(os.path.abspath(item))
        if isinstance(source, Path) and source.is_dir():  # A PEFT folder may hold earlier ones.
            from_folders.update(inside := find_loras(source))
            sources += inside
        else:
            sources.append(source)
    # Names start at the folder that all share: some trainers give each step's file the same name.
    folders = [x.parent for x in sources if isinstance(x, Path)]
    if len(drives := {x.drive.upper() for x in folders}) > 1:
        cause = f"the checkpoints are on the drives {' and '.join(sorted(drives))}"
        raise LoraError(f"{cause}. Give those of one run, from one drive")
    shared = os.path.commonpath(folders or [Path()])

    checkpoints, notes = [], []
    for source in sources:
        name = source.name if isinstance(source, Lora) else source.relative_to(shared).as_posix()
        if isinstance(source, Path) and (is_trainer_state(source) or _STATE_COPY.search(name)):
            notes.append(note("trainer_state", f"{name} is the trainer's state, and is left out."))
            continue
        try:
            metadata = _Checkpoint(name, source, None, None).read().metadata
            checkpoints.append(_Checkpoint(name, source, *training_step(metadata)))
        except LoraError as error:
            if were_named and source not in from_folders:
                raise
            notes.append(warning("not_a_checkpoint", f"{name} is left out: {error.cause}."))
    return checkpoints, notes


def _in_order(checkpoints: list[_Checkpoint]) -> tuple[list[_Checkpoint], str]:
    """The checkpoints in training order, and what that order is taken from."""
    # A trainer's final file has the name of the others without their number.
    most = max(len(x.numbers) for x in checkpoints)
    by_name = sorted(checkpoints, key=lambda x: (len(x.numbers) < most, x.numbers))
    for field in ("step", "epoch"):
        values = {getattr(x, field) for x in checkpoints}
        if None not in values and len(values) > 1:
            return sorted(by_name, key=lambda x: getattr(x, field)), field
    return by_name, "name"


def _check_names(checkpoints: Sequence[_Checkpoint]) -> None:
    """Refuses names that count through the same numbers twice, or that belong to two experts."""
    counters: dict[str, set[int]] = defaultdict(set)
    for checkpoint in checkpoints:
        counters[checkpoint.series].update(checkpoint.numbers[-1:])
    ranges = [(name, min(x), max(x)) for name, x in counters.items() if len(x) > 1]
    for (a, a_first, a_last), (b, b_first, b_last) in combinations(ranges, 2):
        if a_first <= b_last and b_first <= a_last:
            _refuse(f"there are files named {a} and {b}")
    experts = {frozenset(re.findall("high|low", x.name.lower())): x.name for x in checkpoints}
    if len(names := [name for words, name in experts.items() if words]) > 1:
        _refuse(f"{first_few(names)} are named for high and for low noise")


def _check_weights(ordered: Sequence[_Checkpoint], position: int, cosine: float) -> list[Note]:
    """Refuses a checkpoint whose cosine with the one before shows that it is from another run."""
    a, b = ordered[position - 1], ordered[position]
    has_steps = all(x.step is not None for x in ordered)
    is_same_step = has_steps and (a.step, a.epoch) == (b.step, b.epoch)
    is_same_name = a.series == b.series and a.numbers == b.numbers != () and a.name != b.name
    if (is_same_step or is_same_name) and cosine < _SAME_WEIGHTS:
        _refuse(f"{a.name} and {b.name} are of the same step, but differ")
    if cosine >= RELATED:
        return []
    cause = f"{a.name} and {b.name} are unrelated (cosine {cosine:.3f})"
    if len(ordered) > 2:
        _refuse(cause)
    return [warning("not_one_run", f"These are not checkpoints of one run: {cause}.")]


def _refuse(reason: str) -> NoReturn:
    raise LoraError(f"these are checkpoints of more than one run: {reason}. Give those of one run")


def _step(
    checkpoint: _Checkpoint,
    inspected: InspectReport,
    compared: CompareReport,
    before: HistoryStep | None,
) -> HistoryStep:
    """One row of the report. `compared` is of this checkpoint, the last one and the one before."""

    def figures(now: Any, earlier: Any, comparison: Any) -> Figures:
        change = now["norm"]
        if earlier and comparison:
            change = _distance(now["norm"], earlier["norm"], comparison["cosine"][0][2])
        return {"norm": now["norm"], "effective_rank": now["effective_rank"], "change": change}

    earlier = {block["name"]: block for block in before["blocks"]} if before else {}
    comparisons = {block["name"]: block for block in compared["blocks"]}
    return {
        "file": checkpoint.name,
        "step": checkpoint.step,
        "epoch": checkpoint.epoch,
        **figures(inspected, before, compared),
        "cosine_to_last": compared["cosine"][0][1],
        "blocks": [
            {"name": x["name"], **figures(x, earlier.get(x["name"]), comparisons.get(x["name"]))}
            for x in inspected["blocks"]
        ],
    }


def _distance(first_norm: float, second_norm: float, cosine: float) -> float:
    """The norm of the difference of two changes, by the law of cosines."""
    return math.sqrt((first_norm - second_norm) ** 2 + 2 * first_norm * second_norm * (1 - cosine))


def _settled(steps: Sequence[HistoryStep]) -> str | None:
    """The first checkpoint from which on the weights are near the last ones, and move slowly."""
    last_norm, settled = steps[-1]["norm"], None
    for steps_left, step in enumerate(steps[-2::-1], 1):
        distance = _distance(step["norm"], last_norm, step["cosine_to_last"])
        if distance > _NEAR * last_norm:
            break
        if distance <= _SLOWED * last_norm * steps_left / len(steps):
            settled = step["file"]
    return settled
