"""Resizing every LoRA of a folder: each to one limit, or all into one total size."""

import time
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from ... import __version__
from ..core.reports import Json
from ..files.outputs import EXTENSION, Target
from ..files.transaction import copy_files, remove_abandoned
from ..operations.file_jobs import resize_file
from ..operations.reweight import Strengths
from ..runtime.devices import CPU
from ..runtime.job import Job
from .folder_jobs import Failures, Listener, check_folder, place
from .index import Index, with_index
from .library import Library
from .marks import marked
from .members import files_of, hashes_of
from .resize_tasks import COPIED, RESIZED, Settings, Task, plan_tasks, size_of


def resize_folder(settings: Settings, tell: Listener) -> Json:
    """The report, with each file's, those that `failed` or were `copied`, and all `bytes`."""
    check_folder(settings.out, EXTENSION)
    if not settings.total_mb and not settings.dry_run:
        return _run(settings, None, tell)

    def work(index: Index) -> Json:
        return _run(settings, Library(index, **vars(settings.run)), tell)

    return with_index(settings.index, work)


def _run(settings: Settings, library: Library | None, tell: Listener) -> Json:
    started, failed = time.time(), Failures(tell)
    tasks, files, size = plan_tasks(settings, library, failed), [], 0
    for path, task in tasks.items():
        report = None
        with failed.of(path):
            if task.action == RESIZED:
                report = _resized(settings, path, task, library)
            else:
                copy_files({} if settings.dry_run else task.copies, settings.output.force)
                report = _uncut(settings, path, task)
            size += report["bytes"]
        # A sidecar or a file that could not be read counts in the size, but is no LoRA to list.
        if report and (task.action != COPIED or task.entry):
            files.append(report)
            tell(report)
    if not settings.dry_run:
        for folder in {settings.result(path).parent for path in tasks}:
            remove_abandoned(folder, started)
    copied = [str(path) for path, x in tasks.items() if x.action == COPIED and not x.is_sidecar]
    report = {"version": __version__, "command": "resize", "files": files, "failed": [*failed]}
    return {**report, "bytes": size, "copied": copied}


def _resized(settings: Settings, path: Path, task: Task, library: Library | None) -> Json:
    """Cuts one file, or in a dry run tells what that would give."""
    result, entry = settings.result(path), task.entry
    extras = {"output": str(result), "action": RESIZED}
    if (
        settings.dry_run
        and library
        and entry
        and settings.scaling == Strengths()
        and not settings.base
    ):
        forecast = library.forecast(entry, settings.output.dtype)
        common = library.report("resize", [forecast.budget.name])
        if report := forecast.report(task.limits, common):
            return report | extras
    sha256, content = (entry.sha256, entry.content) if entry else hashes_of(files_of(path))
    mark = partial(marked, settings=settings.digest, sha256=sha256, content=content)
    how = task.limits, settings.scaling, settings.base, settings.run, mark
    if not settings.dry_run:
        return {**resize_file(path, settings.output._replace(path=Target(result)), *how), **extras}
    with TemporaryDirectory() as trial:  # the index cannot tell
        output = settings.output._replace(path=Path(trial, f"trial{EXTENSION}"))
        return {**resize_file(path, output, *how), **extras}


def _uncut(settings: Settings, path: Path, task: Task) -> Json:
    """The report for a file that is copied, or kept from an earlier run. It lists no layers."""
    output = settings.result(path) if task.mark else place(path, settings.folder, settings.out)
    return {
        **Job(CPU, CPU).report("resize", [path.name], ()),
        "layers": [],
        "output": str(output),
        "bytes": size_of(output if task.mark else path) or 0,
        "error": task.mark.step.get("error") if task.mark else 0.0,
        "action": task.action,
    }
