"""Running a job on each of many files. A bad file is reported, and the job goes on with the next.

Outputs are laid out like the folder of inputs. `check` starts from here, so nothing imports torch.
"""

import os
import sqlite3
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from ..core.errors import LoraError, explain
from ..core.reports import Json, build_report
from ..files.outputs import EXTENSION, OutputPlan, check_free
from ..operations.check import check
from .members import is_collection, members, stem_of

# It is called with each file's report, or with its entry in `failed`, as soon as that is known.
Listener = Callable[[Json], None]


class Failures(list[Json]):
    """A report's field `failed`: a `file` and a `message` for each file that could not be done."""

    def __init__(self, tell: Listener = lambda _: None) -> None:
        self._tell = tell

    def add(self, file: Path | str, error: Exception) -> None:
        message = explain(error)
        if not getattr(error, "file", None):
            message = f"{Path(file).name}: {message}"
        self.append({"file": str(file), "message": message})
        self._tell(self[-1])

    @contextmanager
    def of(self, file: Path | str) -> Iterator[None]:
        """Records any error inside the block as this file's failure, and lets the job go on."""
        try:
            yield
        except sqlite3.Error:  # The index is at fault, so every other file would fail too.
            raise
        except Exception as error:
            self.add(file, error)

    def each(self, jobs: Iterable[tuple[Path | str, Callable[[], Json]]]) -> list[Json]:
        """Runs each file's job, and returns the reports of those that succeed."""
        reports = []
        for file, job in jobs:
            with self.of(file):
                reports.append(job())
                self._tell(reports[-1])
        return reports


def check_files(
    paths: Sequence[Path], loaders: Sequence[str] | None, model: Path | None, tell: Listener
) -> Json:
    """`check` for files and folders. The report has `files`, and unreadable ones in `failed`."""
    checkpoint, failed = None, Failures(tell)
    if model:
        from ..files.checkpoints import read_model  # Here, because it imports torch.

        checkpoint = read_model(model)

    def checked(path: Path, name: str) -> Json:
        return {**check(path, loaders, model=checkpoint), "inputs": [name]}

    jobs: list[tuple[str, Callable[[], Json]]] = []
    for path in paths:
        if not is_collection(path):
            jobs.append((path.name, partial(check, path, loaders, model=checkpoint)))
            continue
        with failed.of(path):  # A folder's files are named by their paths, which tell them apart.
            jobs += [(str(x), partial(checked, x, str(x))) for x in members(path)]
    files = failed.each(jobs)
    common = build_report("check", [path.name for path in paths])
    return {**common, "files": files, "failed": [*failed]}


def check_output_folder(out: Path, suffix: str) -> None:
    """Refuses an `out` that cannot be a folder, or that ends in the suffix of a single result."""
    if not os.path.isdir(out):
        if os.path.lexists(out) or out.suffix.lower() == suffix:
            raise LoraError("the output for a folder must be a folder", file=str(out))
        check_free(out, force=False)


def is_in_place(folder: Path, out: Path) -> bool:
    return out.is_dir() and out.samefile(folder)


def check_destination(folder: Path, out: Path, *, force: bool, discard_originals: bool) -> None:
    """The checks of every job that writes a LoRA to `out` for each LoRA of `folder`."""
    check_output_folder(out, EXTENSION)
    if discard_originals and not is_in_place(folder, out):
        raise LoraError("originals can be discarded only if the output is the folder itself")
    if not force and is_in_place(folder, out):
        raise LoraError("the output is the input folder", file=str(folder), code="exists")


def mirrored(path: Path, folder: Path, out: Path, suffix: str | None = None) -> Path:
    """The place in `out` for a file of `folder`. It keeps its name, or gets a new `suffix`."""
    name = stem_of(path) + suffix if suffix else path.name
    return out / path.parent.relative_to(folder) / name


def for_each(
    command: str,
    folder: Path,
    work: Callable[[Path, Path | None], Json],
    pages: Path | None,
    force: bool,
    tell: Listener,
) -> Json:
    """Calls `work(lora, page)` for each LoRA in the folder, and returns one report for them all.

    `page` is the name of that LoRA's page in the folder `pages`, or None without that folder.
    """
    paths, failed = members(folder, pages), Failures(tell)
    if pages:
        check_output_folder(pages, ".html")
    outputs, jobs = OutputPlan(force, paths), []
    for path in paths:
        with failed.of(path):
            if page := pages and mirrored(path, folder, pages, ".html"):
                outputs.add_file(page)
            jobs.append((path, partial(work, path, page)))
    files = failed.each(jobs)
    return {**build_report(command, [folder.name]), "files": files, "failed": [*failed]}
