"""One job for each LoRA in a folder. It goes on past a bad file."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from ... import __version__
from ..core.errors import LoraError
from .members import members

Json = Mapping[str, Any]
# Is given each file's report, or its entry in `failed`, as soon as that is known.
Listener = Callable[[Json], None]


def failure(file: Path | str, error: Exception, tell: Listener) -> Json:
    """The entry in a report's `failed`."""
    entry = {"file": str(file), "message": str(error)}
    tell(entry)
    return entry


def for_each(
    command: str,
    folder: Path,
    work: Callable[[Path, Any], Json],
    out: Path | None,
    suffix: str,
    tell: Listener,
) -> Json:
    """Calls `work(file, target)` for each LoRA, and returns their reports as one of `command`.

    The targets end in `suffix`, and lie in `out` as the files lie in `folder`, if there is one.
    """
    if out and (out.is_file() or (out.suffix.lower() == suffix and not out.is_dir())):
        raise LoraError("the output for a folder must be a folder", file=str(out))
    done, failed = [], []
    sources: dict[Path, Path] = {}
    for path in members(folder, out):
        stem = path.name if path.is_dir() else path.stem
        target = out and out / path.parent.relative_to(folder) / (stem + suffix)
        try:
            if target and sources.setdefault(target, path) != path:
                raise LoraError(f"{sources[target].name} also goes to {target}", file=path.name)
            done.append(work(path, target))
        except (LoraError, OSError) as error:
            failed.append(failure(path, error, tell))
        else:
            tell(done[-1])
    return {"version": __version__, "command": command, "files": done, "failed": failed}
