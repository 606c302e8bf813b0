"""What a folder's resize is to do with each file. It is settled before anything is written."""

import filecmp
import math
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from ..core.errors import LoraError
from ..core.limits import Limits
from ..files.outputs import EXTENSION, Plan, Target
from ..operations.file_jobs import Output
from ..operations.reweight import Strengths
from ..runtime.job import Run
from .allotment import allot
from .folder_jobs import Failures, place
from .index import IndexPath
from .library import Entry, Library
from .marks import Mark, digest, read_mark
from .members import files_of, hashes_of, members, sidecars

RESIZED, COPIED, KEPT = "resized", "copied", "kept"  # `KEPT` was done by an earlier run


@dataclass(frozen=True)
class Settings:
    """Of a run. Those that `resize_file` takes mean what they mean there."""

    folder: Path
    output: Output  # its path is a folder
    limits: Limits
    scaling: Strengths
    base: Path | None
    run: Run
    total_mb: float | None = None  # in place of `limits`
    dry_run: bool = False  # report, and write nothing but the index
    index: IndexPath = None

    @cached_property
    def out(self) -> Path:
        return Path(str(self.output.path))

    @cached_property
    def digest(self) -> str:
        """Of all that decides a result, for its mark."""
        return digest(
            [self.limits.given(), self.total_mb, self.output.dtype, self.scaling, self.base]
        )

    def result(self, lora: Path) -> Path:
        """Never a PEFT folder, which would hide the files beside it."""
        return place(lora, self.folder, self.out, EXTENSION)


@dataclass(frozen=True)
class Task:
    """For one LoRA or sidecar file."""

    action: str
    entry: Entry | None = None  # where the run uses the index, and the file could be read
    limits: Limits = field(default_factory=Limits)  # for `RESIZED`
    mark: Mark | None = None  # for `KEPT`: that of the earlier result
    copies: Mapping[Path, Path] = field(default_factory=dict)  # for `COPIED`: new and old names
    is_sidecar: bool = False


def plan_tasks(settings: Settings, library: Library | None, failed: Failures) -> dict[Path, Task]:
    """A task for each LoRA, then for each sidecar. One whose output is taken goes to `failed`."""
    loras = members(settings.folder, settings.out)
    tasks = _done_in_place(settings, loras)
    todo = [x for x in loras if x not in tasks and not _is_replaced(settings, x, tasks)]
    tasks |= dict.fromkeys(beside := sidecars(loras), Task(COPIED, is_sidecar=True))
    if library:
        entries = library.entries({str(path): path for path in todo}, failed)
        if settings.total_mb:
            unread = {*todo} - {entry.path for entry in entries}
            tasks |= {path: Task(COPIED) for path in unread if size_of(path) is not None}
            tasks |= _within_total(settings, library, entries, others=[*tasks])
        else:
            tasks |= {entry.path: Task(RESIZED, entry, settings.limits) for entry in entries}
    else:
        tasks |= dict.fromkeys(todo, Task(RESIZED, limits=settings.limits))

    paths = [path for path in (*loras, *beside) if path in tasks]
    outputs, claimed = Plan(settings.output.force, [*loras, *beside]), {}
    # Where two would get one name, it goes to the one that has that name already.
    for path in sorted(paths, key=lambda path: path.suffix != EXTENSION):
        with failed.of(path):
            claimed[path] = _claim_outputs(settings, path, tasks[path], outputs)
    return {path: claimed[path] for path in paths if path in claimed}


def size_of(path: Path) -> int | None:
    """The bytes of a LoRA's files, or of any other file; None if there is nothing to copy."""
    try:
        return sum(file.stat().st_size for file in files_of(path))
    except (LoraError, OSError):
        return None


def _done_in_place(settings: Settings, loras: Sequence[Path]) -> dict[Path, Task]:
    """The inputs that this same run has replaced already. A second cut would lose more."""
    if os.path.realpath(settings.folder) != os.path.realpath(settings.out):
        return {}
    marks = {path: read_mark(path) for path in loras}
    return {
        path: Task(KEPT, mark=mark)
        for path, mark in marks.items()
        if mark and mark.settings == settings.digest
    }


def _is_replaced(settings: Settings, path: Path, done: Mapping[Path, Task]) -> bool:
    """Whether this is a torch file or a PEFT folder that has stayed beside its result."""
    task = done.get(place(path, settings.folder, settings.folder, EXTENSION)) if done else None
    with suppress(LoraError, OSError):
        return bool(task and task.mark and task.mark.is_from(hashes_of(files_of(path))[1]))
    return False


def _within_total(
    settings: Settings, library: Library, entries: Sequence[Entry], others: Sequence[Path]
) -> dict[Path, Task]:
    """A task for each entry, so that they fit beside the `others`, which keep their sizes."""
    assert settings.total_mb
    taken = sum(size_of(path) or 0 for path in others)
    room = math.floor(min(settings.total_mb * 1e6, 2**62)) - taken
    now = [entry.bytes for entry in entries]
    sizes = allot(lambda i: library.forecast(entries[i], settings.output.dtype), now, room)
    if sum(sizes) > room:
        least = math.ceil((sum(sizes) + taken) / 1e3) / 1e3
        cause = f"cannot fit in {settings.total_mb:g} MB: the least possible is {least:.12g} MB"
        raise LoraError(cause, file=str(settings.folder))
    return {
        entry.path: Task(RESIZED, entry, Limits(size_mb=size / 1e6))
        if size < entry.bytes
        else Task(COPIED, entry)
        for entry, size in zip(entries, sizes, strict=True)
    }


def _claim_outputs(settings: Settings, path: Path, task: Task, outputs: Plan) -> Task:
    """Adds what it will write to `outputs`. Gives the task, less what an earlier run has done."""
    if task.action == COPIED:
        wanted = {place(old, settings.folder, settings.out): old for old in files_of(path)}
        lacking = {new: old for new, old in wanted.items() if not _same(old, new)}
        for new in lacking:
            outputs.add_file(new, source=path)
        return replace(task, copies=lacking)
    if task.action == RESIZED:
        result = settings.result(path)
        mark = None if settings.output.force else read_mark(result)
        if mark and mark.settings == settings.digest and _would_make(task, path, mark):
            return Task(KEPT, mark=mark)
        outputs.add_lora(Target(result), source=path)
    return task


def _would_make(task: Task, path: Path, mark: Mark) -> bool:
    """Whether the result with this mark is of the same input, and has the same share of a total."""
    content = task.entry.content if task.entry else hashes_of(files_of(path))[1]
    return mark.step.get("size_mb") == task.limits.size_mb and mark.is_from(content)


def _same(old: Path, new: Path) -> bool:
    return os.path.isfile(new) and (old.samefile(new) or filecmp.cmp(old, new, shallow=False))
