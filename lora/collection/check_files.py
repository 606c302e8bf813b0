"""`check` for several files. It goes on past one that cannot be read."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from ..core.reports import Json
from ..files.checkpoints import read_model
from ..operations.check import check
from ..runtime.devices import CPU
from ..runtime.job import Job
from .folder_jobs import Failures, Listener


def check_files(
    paths: Sequence[Path], loaders: Sequence[str] | None, model: Path | None, tell: Listener
) -> Json:
    """The report, with each file's under `files`, and the unreadable ones under `failed`."""
    found, failed = model and read_model(model), Failures(tell)
    files = failed.each((path.name, partial(check, path, loaders, model=found)) for path in paths)
    common = Job(CPU, CPU).report("check", [path.name for path in paths], ())
    return {**common, "files": files, "failed": [*failed]}
