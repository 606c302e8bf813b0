"""One job for each LoRA in a folder. It goes on past a bad file."""

import os
import sqlite3
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from ... import __version__
from ..core.errors import LoraError, explain
from ..core.reports import Json
from ..files.outputs import Plan, check_free
from .members import members, stem_of

# Is given each file's report, or its entry in `failed`, as soon as that is known.
Listener = Callable[[Json], None]


class Failures(list[Json]):
    """A report's `failed`: an entry for each file that could not be done."""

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
        """Whatever goes wrong inside is this file's failure, and ends no more than its own work."""
        try:
            yield
        except sqlite3.Error:  # the index's fault, not the file's
            raise
        except Exception as error:
            self.add(file, error)

    def each(self, jobs: Iterable[tuple[Path | str, Callable[[], Json]]]) -> list[Json]:
        """The reports of the files whose jobs succeed. The listener is told of each at once."""
        reports = []
        for file, job in jobs:
            report = None
            with self.of(file):
                report = job()
            if report:
                reports.append(report)
                self._tell(report)
        return reports


def check_folder(out: Path, suffix: str) -> None:
    """Refuses an `out` that cannot be a folder, or that looks like a name for one result."""
    if not os.path.isdir(out):
        if os.path.lexists(out) or out.suffix.lower() == suffix:
            raise LoraError("the output for a folder must be a folder", file=str(out))
        check_free(out, force=False)


def place(path: Path, folder: Path, out: Path, suffix: str | None = None) -> Path:
    """Where a file of `folder` goes in `out`: under its own name, or under one with `suffix`."""
    name = stem_of(path) + suffix if suffix else path.name
    return out.joinpath(*path.parts[len(folder.parts) : -1], name)


def for_each(
    command: str,
    folder: Path,
    work: Callable[[Path, Any], Json],
    pages: Path | None,
    force: bool,
    tell: Listener,
) -> Json:
    """Calls `work(file, page)` for each LoRA, and returns their reports as one of `command`.

    The pages lie in the folder `pages` as the files lie in theirs. Without it, they are None.
    """
    paths, failed = members(folder, pages), Failures(tell)
    targets: dict[Path, Path | None] = {} if pages else dict.fromkeys(paths)
    if pages:
        check_folder(pages, ".html")
        plan = Plan(force, paths)
        for path in paths:
            with failed.of(path):
                plan.add_file(page := place(path, folder, pages, ".html"), source=path)
                targets[path] = page
    done = failed.each((path, partial(work, path, page)) for path, page in targets.items())
    return {"version": __version__, "command": command, "files": done, "failed": [*failed]}
