"""Resizing every LoRA of a folder: each to one limit, or all together to one total size.

The results go to another folder, or they replace the inputs. In the second case `originals.py`
keeps the inputs, and a later run starts from those again, so that errors do not add up.
"""

import filecmp
import os
import time
from abc import ABC, abstractmethod
from contextlib import ExitStack, suppress
from functools import cached_property
from pathlib import Path

from ..core.errors import LoraError, in_file
from ..core.notes import Note, note
from ..core.reports import Json, build_report, with_notes
from ..files.outputs import EXTENSION, SUFFIXES, OutputFiles, OutputPlan, check_free
from ..files.transaction import copy_files, remove, remove_abandoned
from ..runtime.devices import start_cuda_for
from .folder_jobs import Failures, Listener, check_destination, mirrored
from .index import open_index
from .library import Library
from .marks import read_mark
from .members import Member, held_by_links, link_warnings, members, name_in_place, sidecars
from .originals import Original, Originals, check_discarding
from .resize_tasks import ResizeSettings, Task, share_total


def resize_folder(settings: ResizeSettings, tell: Listener) -> Json:
    """Does the job and returns its report. `tell` gets each file's report as soon as it is done."""
    force, discard = settings.output.force or settings.dry_run, settings.discard_originals
    check_destination(settings.folder, settings.out, force=force, discard_originals=discard)
    with ExitStack() as resources:
        job = (_InPlace if settings.in_place else _ToOtherFolder)(settings, tell, resources)
        return job.run()


class _FolderResize(ABC):
    """The steps of a run, wherever its results go. `resources` stay open until it ends."""

    def __init__(self, settings: ResizeSettings, tell: Listener, resources: ExitStack) -> None:
        self.settings, self.tell, self.resources = settings, tell, resources
        self.failed = Failures(tell)
        self.notes: list[Note] = []
        self.bytes = 0  # The size of all that counts in a total.

    @cached_property
    def library(self) -> Library:
        index = self.resources.enter_context(open_index(self.settings.index))
        return Library(index, self.settings.run)

    @abstractmethod
    def plan(self) -> list[Task]:
        """A task for each LoRA that can be done. Adds the sizes of the other files to `bytes`."""

    @abstractmethod
    def do(self, task: Task) -> Json:
        """Resizes, keeps or copies one LoRA, or in a dry run only says what would happen."""

    def before_writing(self, tasks: list[Task]) -> None:
        """The last chance to refuse the whole job."""
        return

    @abstractmethod
    def finish(self, tasks: list[Task], undone: list[Task]) -> int:
        """Ends the run, in which the `undone` tasks failed. Returns the bytes of the originals."""

    def run(self) -> Json:
        settings, tasks, unread = self.settings, self.plan(), set()
        if settings.total_mb or settings.dry_run or settings.discard_originals:
            entries = self.library.entries({str(x.path): x.source for x in tasks}, self.failed)
            for task in tasks:
                task.entry = entries.get(str(task.path))
            unread = {task.path for task in tasks if not task.entry}
        if settings.total_mb:
            with in_file(str(settings.folder)):
                share_total(tasks, self.library, settings.total_mb, self.bytes)
        self.before_writing(tasks)
        if settings.run.device is None and not settings.dry_run:
            start_cuda_for(sum(task.size for task in tasks))

        reports: dict[Path, Json] = {}
        for task in tasks:
            # A file that could not be read has failed already, but a total still includes it.
            if task.path not in unread or settings.total_mb:
                with self.failed.of(task.path):
                    reports[task.path] = self.do(task)
                    self.bytes += reports[task.path]["bytes"]
                    if task.path not in unread:
                        self.tell(reports[task.path])
        originals_bytes = self.finish(tasks, [task for task in tasks if task.path not in reports])
        return {
            **build_report("resize", [settings.folder.name], self.notes),
            "files": [report for path, report in reports.items() if path not in unread],
            "failed": [*self.failed],
            "copied": [str(path) for path, x in reports.items() if x["action"] == "copied"],
            "bytes": self.bytes,
            "originals_bytes": originals_bytes,
        }


class _ToOtherFolder(_FolderResize):
    def plan(self) -> list[Task]:
        settings, tasks = self.settings, []
        paths = members(settings.folder, settings.out)
        self.started, self.sidecars = time.time(), sidecars(paths)
        self.bytes += sum(map(_size_now, self.sidecars))
        self.outputs = OutputPlan(force=True, inputs=[*paths, *self.sidecars])
        self.originals: Originals | None = None
        # If two LoRAs would get one name, it goes to the one that has that name already.
        for path in sorted(paths, key=lambda path: path.suffix != EXTENSION):
            with self.failed.of(path):
                # A result is never a PEFT folder, which would hide the files beside it.
                result = mirrored(path, settings.folder, settings.out, EXTENSION)
                self.outputs.add_lora(OutputFiles(result))
                tasks.append(Task(settings, path, Member.at(path), result))
        return sorted(tasks, key=lambda task: task.path)

    def do(self, task: Task) -> Json:
        settings = self.settings
        if task.limits is None:
            self._copy(task.source.files, task.result)
            copy = mirrored(task.path, settings.folder, settings.out)
            return task.plain_report("copied", copy, task.size, 0.0)
        mark = None if settings.output.force else task.finished_mark()
        if mark and task.source.hashes()[1].startswith(mark.source):
            return task.plain_report("kept", task.result, task.result.stat().st_size, mark.error)
        if settings.dry_run:
            return _resized_report(task, task.predict(self.library).report)
        self._make_room(task.result, task.source.files[0])
        return _resized_report(task, task.resize(task.result, settings.output.force).report)

    def finish(self, tasks: list[Task], undone: list[Task]) -> int:
        for sidecar in self.sidecars:
            with self.failed.of(sidecar):
                self._copy((sidecar,), None)
        if not self.settings.dry_run:
            for folder in {task.result.parent for task in tasks}:
                remove_abandoned(folder, self.started)
        return self.originals.size() if self.originals else 0

    def _copy(self, files: tuple[Path, ...], planned: Path | None) -> None:
        """Copies the files that are not there yet. The name `planned` was checked already."""
        settings = self.settings
        copies = {mirrored(old, settings.folder, settings.out): old for old in files}
        copies = {new: old for new, old in copies.items() if not _have_same_bytes(old, new)}
        for new in copies.keys() - {planned}:
            self.outputs.add_file(new)
        if not settings.dry_run:
            for new, old in copies.items():
                self._make_room(new, old)
            copy_files(copies, settings.output.force)

    def _make_room(self, output: Path, source: Path) -> None:
        """If the output would replace a LoRA that no run has made, moves that to `.originals`."""
        check_free(output, self.settings.output.force)
        is_lora = output.suffix.lower() in SUFFIXES and output.is_file() and not output.is_symlink()
        if is_lora and not read_mark(output) and not _have_same_bytes(source, output):
            lora = Member(output, (output,))
            if lora.is_behind_link(self.settings.out):
                raise LoraError(f"its result would replace {output}, which lies behind a link")
            if not self.originals:
                originals = Originals(self.settings.out, self.failed)
                self.originals = self.resources.enter_context(originals)
            self.originals.set_aside(lora, lora.hashes()[1])


class _InPlace(_FolderResize):
    def plan(self) -> list[Task]:
        settings, folder, tasks = self.settings, self.settings.folder, []
        originals = Originals(folder, self.failed, read_only=settings.dry_run)
        self.originals = self.resources.enter_context(originals)
        paths = members(folder)
        # A converted file counts as an original. Starting from before it would undo that job.
        results = originals.of_results(paths).items()
        self.original_of = {path: x for path, x in results if x.record.command == "resize"}
        linked, outputs = held_by_links(paths, folder), OutputPlan(force=False, inputs=paths)
        self.notes += link_warnings(linked)
        for path in paths:
            with self.failed.of(path):
                if original := self.original_of.get(path):
                    tasks.append(Task(settings, path, original.member, path))
                elif path not in linked:
                    if (result := name_in_place(path)) != path:
                        outputs.add_lora(OutputFiles(result))
                    tasks.append(Task(settings, path, Member.at(path), result))
        others = {*paths, *sidecars(paths)} - {task.path for task in tasks}
        untouched = map(Member.if_readable, others)
        self.bytes += sum(x.size() for x in untouched if not x.is_behind_link(folder))
        return tasks

    def before_writing(self, tasks: list[Task]) -> None:
        if self.settings.discard_originals:
            check_discarding({str(task.path): self._expected_error(task) for task in tasks})

    def do(self, task: Task) -> Json:
        settings, original = self.settings, self.original_of.get(task.path)
        # If a total has room for the original, that is better than any finished result.
        if (mark := task.finished_mark()) and not (original and task.limits is None):
            if original and settings.discard_originals and not settings.dry_run:
                original.discard()
            return task.plain_report("kept", task.path, task.path.stat().st_size, mark.error)
        if task.limits is not None:
            report = self._predict(task) if settings.dry_run else self._replace(task, original)
            if report:
                return _resized_report(task, report)
        report = task.plain_report("copied", task.path, task.size, 0.0)
        if not original:
            return report
        if not settings.dry_run:
            _put_back(original)
        text = f"This is the original, {task.source.path.name}, in place of an earlier result."
        return with_notes(report, [note("original_restored", text)])

    def finish(self, tasks: list[Task], undone: list[Task]) -> int:
        self.bytes += sum(_size_now(task.path) for task in undone)
        return self.originals.size()

    def _predict(self, task: Task) -> Json | None:
        resized = task.predict(self.library)
        return resized.report if resized.is_worthwhile else None

    def _replace(self, task: Task, original: Original | None) -> Json | None:
        """Replaces a LoRA by its result and returns the report, unless that is not worthwhile."""
        new_result = self.originals.new_result_path()
        report, content, is_worthwhile = task.resize(new_result, force=True)
        if not is_worthwhile:
            remove(new_result)
            return None
        if original:  # From here on, it is handled as in the first run.
            _put_back(original)
        mark, lora = read_mark(new_result), Member.at(task.source.path)
        error = mark.total_error if mark else report["error"]
        original = self.originals.replace(lora, content, new_result, task.result, error)
        if self.settings.discard_originals:
            check_discarding({str(task.path): error})  # The earlier check had only an estimate.
            original.discard()
        return report

    def _expected_error(self, task: Task) -> float:
        """The error against the first original that a LoRA will have once its source is gone."""
        if not task.entry or task.limits is None:
            return 0.0
        if task.finished_mark():
            return x.record.error if (x := self.original_of.get(task.path)) else 0.0
        with suppress(LoraError):  # The run itself will report that this file fails.
            if report := self._predict(task):
                return task.entry.facts["earlier_error"] + report["error"]
        return 0.0


def _resized_report(task: Task, report: Json) -> Json:
    return {**report, "output": str(task.result), "action": "resized"}


def _put_back(original: Original) -> None:
    if not original.put_back():
        raise LoraError(f"another file has taken the name {original.record.lora}")


def _size_now(path: Path) -> int:
    return Member.if_readable(path).size()


def _have_same_bytes(old: Path, new: Path) -> bool:
    return os.path.isfile(new) and (old.samefile(new) or filecmp.cmp(old, new, shallow=False))
