"""`check` for several files. It goes on past one that cannot be read."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from ..core.reports import Json, build_report
from ..operations.check import check
from .folder_jobs import Failures, Listener


def check_files(
    paths: Sequence[Path], loaders: Sequence[str] | None, model: Path | None, tell: Listener
) -> Json:
    """The report, with each file's under `files`, and the unreadable ones under `failed`."""
    found, failed = None, Failures(tell)
    if model:
        from ..files.checkpoints import read_model  # Here, because it imports torch.

        found = read_model(model)
    files = failed.each((path.name, partial(check, path, loaders, model=found)) for path in paths)
    common = build_report("check", [path.name for path in paths])
    return {**common, "files": files, "failed": [*failed]}
