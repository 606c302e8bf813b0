"""Resizing every LoRA of a folder: each to one limit, or all into one total size.

It first settles a task for each file and checks all their outputs, and only then writes.
"""

import filecmp
import math
import os
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from types import MappingProxyType
from typing import NamedTuple

from ... import __version__
from ..core.errors import LoraError
from ..core.limits import Limits
from ..files.outputs import EXTENSION, Plan, Target
from ..files.transaction import copy_files, remove_abandoned
from ..operations.file_jobs import resize_file
from ..operations.output import Output
from .allotment import allot
from .folder_jobs import Failures, Json, Listener, check_folder, place
from .index import Index, IndexPath, with_index
from .library import Entry, Library
from .marks import Mark, digest, marked, read_mark
from .members import files_of, hashes_of, members, sidecars

RESIZED, COPIED, KEPT = "resized", "copied", "kept"  # `KEPT` was done by an earlier run


class _Task(NamedTuple):
    action: str
    limits: Json = MappingProxyType({})
    mark: Mark | None = None  # of the earlier run


@dataclass(frozen=True)
class FolderResize:
    """The settings of a run. Those that `resize_file` takes mean what they mean there."""

    folder: Path
    output: Output  # its path is a folder
    limits: Json
    scaling: Json
    base: Path | None
    running: Json
    total_mb: float | None = None  # in place of `limits`
    dry_run: bool = False  # report, and write nothing but the index
    index: IndexPath = None

    def run(self, tell: Listener) -> Json:
        """The report, with each file's, those that `failed` or were `copied`, and all `bytes`."""
        check_folder(self._out, EXTENSION)
        if not self.total_mb and not self.dry_run:
            return self._run(None, tell)

        def work(index: Index) -> Json:
            return self._run(Library(index, **self.running), tell)

        return with_index(self.index, work)

    def _run(self, library: Library | None, tell: Listener) -> Json:
        started, failed, paths = time.time(), Failures(tell), members(self.folder, self._out)
        beside, tasks = sidecars(paths), self._done_in_place(paths)
        # A torch file stays beside the result that an earlier run made of it in place.
        todo = [x for x in paths if x not in tasks and not self._has_result_among(x, tasks)]
        read = library.entries({str(x): x for x in todo}, failed) if library else []
        entries = {entry.path: entry for entry in read}
        if library and self.total_mb:
            tasks |= {path: _Task(COPIED) for path in todo if _size(path) is not None}
            fixed = [path for path in (*tasks, *beside) if path not in entries]
            tasks |= self._share(library, read, fixed)
        else:
            tasks |= dict.fromkeys(entries if library else todo, _Task(RESIZED, self.limits))
        tasks, copies = self._plan(paths, tasks, beside, entries, failed)

        files, size = [], 0
        for path, task in tasks.items():
            report = None
            with failed.of(path):
                if task.action == COPIED:
                    copy_files({} if self.dry_run else copies[path], self.output.force)
                    size += _size(path) or 0
                    report = self._plain_report(path, task) if path in entries else None
                else:
                    report = self._make(path, task, library, entries.get(path))
                    size += report["bytes"]
            if report:
                files.append(report)
                tell(report)
        if not self.dry_run:
            for folder in {self._result(path).parent for path in tasks}:
                remove_abandoned(folder, started)
        copied = [str(x) for x in paths if x in tasks and tasks[x].action == COPIED]
        report = {"version": __version__, "command": "resize", "files": files, "failed": [*failed]}
        return {**report, "bytes": size, "copied": copied}

    def _done_in_place(self, paths: Sequence[Path]) -> dict[Path, _Task]:
        """The inputs that this same run has replaced already. A second cut would lose more."""
        if os.path.realpath(self.folder) != os.path.realpath(self._out):
            return {}
        marks = {path: read_mark(path) for path in paths}
        return {path: _Task(KEPT, mark=x) for path, x in marks.items() if self._is_own(x)}

    def _has_result_among(self, path: Path, done: Mapping[Path, _Task]) -> bool:
        task = done.get(place(path, self.folder, self.folder, EXTENSION)) if done else None
        with suppress(LoraError, OSError):
            return bool(task and task.mark and task.mark.is_from(hashes_of(files_of(path))[1]))
        return False

    def _share(
        self, library: Library, entries: Sequence[Entry], others: Sequence[Path]
    ) -> dict[Path, _Task]:
        """A task for each entry that is to shrink, so that they fit beside the `others`."""
        assert self.total_mb
        taken = sum(_size(path) or 0 for path in others)
        room = math.floor(min(self.total_mb * 1e6, 2**62)) - taken
        now = [entry.bytes for entry in entries]
        sizes = allot(lambda i: library.forecast(entries[i], self.output.dtype), now, room)
        if sum(sizes) > room:
            least = math.ceil((sum(sizes) + taken) / 1e3) / 1e3
            cause = f"cannot fit in {self.total_mb:g} MB: the least possible is {least:.12g} MB"
            raise LoraError(cause, file=str(self.folder))
        return {
            entry.path: _Task(RESIZED, {"size_mb": size / 1e6})
            for entry, size in zip(entries, sizes, strict=True)
            if size < entry.bytes
        }

    def _plan(
        self,
        paths: Sequence[Path],
        tasks: Mapping[Path, _Task],
        beside: Sequence[Path],
        entries: Mapping[Path, Entry],
        failed: Failures,
    ) -> tuple[dict[Path, _Task], dict[Path, dict[Path, Path]]]:
        """The tasks whose outputs are free or done, and the files that each copy still lacks."""
        tasks = {**tasks, **dict.fromkeys(beside, _Task(COPIED))}
        plan, planned, copies = Plan(self.output.force, [*paths, *beside]), {}, {}
        # Where two would get one name, it goes to the one that has that name already.
        for path in sorted(tasks, key=lambda path: path.suffix != EXTENSION):
            task = tasks[path]
            with failed.of(path):
                if task.action == COPIED:
                    wanted = {place(x, self.folder, self._out): x for x in files_of(path)}
                    copies[path] = {new: old for new, old in wanted.items() if not _same(old, new)}
                    for new in copies[path]:
                        plan.add_file(new, source=path)
                elif task.action == RESIZED:
                    if mark := self._earlier_result(path, task, entries.get(path)):
                        task = _Task(KEPT, mark=mark)
                    else:  # never a PEFT folder, which would hide the files beside it
                        plan.add_lora(Target(self._result(path)), source=path)
                planned[path] = task
        return {path: planned[path] for path in (*paths, *beside) if path in planned}, copies

    def _earlier_result(self, path: Path, task: _Task, entry: Entry | None) -> Mark | None:
        """The mark of its output, if a run with these settings has made that from this input."""
        mark = None if self.output.force else read_mark(self._result(path))
        if not mark or not self._is_own(mark):
            return None
        content = entry.content if entry else hashes_of(files_of(path))[1]
        same_size = mark.step.get("size_mb") == task.limits.get("size_mb")
        return mark if same_size and mark.is_from(content) else None

    def _make(self, path: Path, task: _Task, library: Library | None, entry: Entry | None) -> Json:
        if task.action == KEPT:
            return self._plain_report(path, task)
        extras = {"output": str(self._result(path)), "action": RESIZED}
        if self.dry_run and library and entry and not self.scaling and not self.base:
            forecast = library.forecast(entry, self.output.dtype)
            common = library.report("resize", [forecast.budget.name])
            if report := forecast.report(Limits(**task.limits), common):
                return report | extras
        hashes = (entry.sha256, entry.content) if entry else hashes_of(files_of(path))
        mark = partial(marked, settings=self._settings, sha256=hashes[0], content=hashes[1])
        how = task.limits, self.scaling, self.base, self.running, mark
        if not self.dry_run:
            output = self.output._replace(path=Target(self._result(path)))
            return {**resize_file(path, output, *how), **extras}
        with TemporaryDirectory() as trial:  # the index cannot tell
            output = self.output._replace(path=Path(trial, f"trial{EXTENSION}"))
            return {**resize_file(path, output, *how), **extras}

    def _plain_report(self, path: Path, task: _Task) -> Json:
        """For a file that this run does not cut. It lists no layers."""
        output = self._result(path) if task.mark else place(path, self.folder, self._out)
        return {
            **{"version": __version__, "command": "resize", "inputs": [path.name]},
            **{"backend": "torch", "device": "cpu", "notes": [], "warnings": [], "layers": []},
            "output": str(output),
            "bytes": _size(output if task.mark else path),
            "error": task.mark.step.get("error") if task.mark else 0.0,
            "action": task.action,
        }

    def _result(self, path: Path) -> Path:
        return place(path, self.folder, self._out, EXTENSION)

    def _is_own(self, mark: Mark | None) -> bool:
        return mark is not None and mark.settings == self._settings

    @cached_property
    def _out(self) -> Path:
        return Path(str(self.output.path))

    @cached_property
    def _settings(self) -> str:
        return digest([self.limits, self.total_mb, self.output.dtype, self.scaling, self.base])


def _size(path: Path) -> int | None:
    """The bytes of a LoRA's files, or of any other file; None if there is nothing to copy."""
    try:
        return sum(file.stat().st_size for file in files_of(path))
    except (LoraError, OSError):
        return None


def _same(old: Path, new: Path) -> bool:
    return os.path.isfile(new) and (old.samefile(new) or filecmp.cmp(old, new, shallow=False))
