"""Writing the files of one result, so that all of them appear whole or none does."""

import os
import secrets
import shutil
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from ..core.errors import LoraError, in_file
from .outputs import check_free


class Transaction:
    """Files are written under hidden names, and take their own when the `with` block ends well.

    Without `force`, it fails if a name has been taken in the meantime, as by another run.
    """

    def __init__(self, force: bool) -> None:
        self._force = force
        self._partials: dict[Path, Path] = {}  # by the name to take
        self._new_folders: list[Path] = []  # the outermost first

    def __enter__(self) -> "Transaction":
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        try:
            if error is None:
                self._commit()
        finally:
            for partial in self._partials.values():
                partial.unlink(missing_ok=True)
            for folder in reversed(self._new_folders):
                with suppress(OSError):  # it holds a file, so it stays
                    folder.rmdir()

    @contextmanager
    def create(self, path: Path) -> Iterator[BinaryIO]:
        """A new file for this name, with the permissions of the one that it replaces."""
        partial = path.with_name(f".{secrets.token_hex(8)}.partial")
        self._new_folders += [x for x in reversed(path.parents) if not os.path.lexists(x)]
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("x+b") as file:
            self._partials[path] = partial
            if os.path.isfile(path):
                shutil.copymode(path, partial)
            yield file

    def _commit(self) -> None:
        with ExitStack() as undo:
            for path in self._partials:
                check_free(path, self._force)
                if not self._force:
                    # Of two runs, only one can create it. Not every disk has hard links to do this.
                    with in_file(str(path)):
                        path.touch(exist_ok=False)
                    undo.callback(path.unlink)
            replaced: list[str] = []
            for path, partial in self._partials.items():
                try:
                    os.replace(partial, path)
                except OSError as error:
                    mismatch = f"; {', '.join(replaced)} is new and does not match it any more"
                    cause = f"{error.strerror}{mismatch if replaced and self._force else ''}"
                    raise LoraError(cause, file=str(path)) from error
                replaced.append(str(path))
            undo.pop_all()


def copy_files(sources: Mapping[Path, Path], force: bool) -> None:
    """Copies each source, given by the name that it is to have: all whole, or none."""
    with Transaction(force) as transaction:
        for path, source in sources.items():
            with in_file(source.name), source.open("rb") as old, transaction.create(path) as new:
                shutil.copyfileobj(old, new)


def remove_abandoned(folder: Path, before: float) -> None:
    """Removes what killed runs left half written: hidden files untouched since `before`."""
    for partial in folder.glob(f".{'[0-9a-f]' * 16}.partial"):
        with suppress(OSError):
            if partial.stat().st_mtime < before:
                partial.unlink()


def write_text(path: Path, text: str, force: bool) -> None:
    """One file of UTF-8, whole or not at all."""
    with in_file(path.name), Transaction(force) as transaction, transaction.create(path) as file:
        file.write(text.encode(errors="replace"))
