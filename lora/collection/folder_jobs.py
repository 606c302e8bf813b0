"""One job for each LoRA in a folder. It goes on past a bad file."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ... import __version__
from ..core.errors import LoraError, explain
from ..files.outputs import EXTENSION, Plan, Target, check_free
from .members import members

Json = Mapping[str, Any]
# Is given each file's report, or its entry in `failed`, as soon as that is known.
Listener = Callable[[Json], None]


class Failures(list[Json]):
    """A report's `failed`: an entry for each file that could not be done."""

    def __init__(self, tell: Listener | None = None) -> None:
        self._tell = tell

    def add(self, file: Path | str, error: Exception) -> None:
        message = explain(error)
        if not getattr(error, "file", None):
            message = f"{Path(file).name}: {message}"
        self.append({"file": str(file), "message": message})
        if self._tell:
            self._tell(self[-1])

    @contextmanager
    def of(self, file: Path | str) -> Iterator[None]:
        """Whatever goes wrong inside is this file's failure, and ends no more than its own work."""
        try:
            yield
        except Exception as error:
            self.add(file, error)


def lay_out(
    folder: Path, paths: Sequence[Path], out: Path, suffix: str, plan: Plan, failed: Failures
) -> dict[Path, Path]:
    """For each LoRA that can have one, a name in `out` that ends in `suffix`, added to the plan."""
    if not os.path.isdir(out):
        if os.path.lexists(out) or out.suffix.lower() == suffix:
            raise LoraError("the output for a folder must be a folder", file=str(out))
        check_free(out, force=False)
    targets = {}
    # Where two would get one name, it goes to the one that has that name already.
    for path in sorted(paths, key=lambda path: path.suffix != suffix):
        stem = path.name if os.path.isdir(path) else path.stem
        target = out / path.parent.relative_to(folder) / (stem + suffix)
        with failed.of(path):
            if suffix == EXTENSION:  # never a PEFT folder, which would hide the files beside it
                plan.add_lora(Target(target), source=path)
            else:
                plan.add_file(target, source=path)
            targets[path] = target
    return {path: targets[path] for path in paths if path in targets}


def for_each(
    command: str,
    folder: Path,
    work: Callable[[Path, Any], Json],
    out: Path | None,
    suffix: str,
    force: bool,
    tell: Listener,
) -> Json:
    """Calls `work(file, target)` for each LoRA, and returns their reports as one of `command`.

    The targets are as `lay_out` gives them, or None without an `out`.
    """
    paths, failed, done = members(folder, out), Failures(tell), []
    targets: Mapping[Path, Path | None] = dict.fromkeys(paths)
    if out:
        targets = lay_out(folder, paths, out, suffix, Plan(force, paths), failed)
    for path, target in targets.items():
        report = None
        with failed.of(path):
            report = work(path, target)
        if report:
            done.append(report)
            tell(report)
    return {"version": __version__, "command": command, "files": done, "failed": [*failed]}
