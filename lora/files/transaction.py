"""Writing the files of one result, so that all of them appear whole or none does."""

import errno
import os
import secrets
import shutil
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from ..core.errors import LoraError, in_file
from .outputs import check_free

# On Windows, a virus scanner or the search index locks a new file for a moment.
_RETRY_SECONDS = (0.05, 0.1, 0.2, 0.4, 0.8, 1.6, 3.2)


class Transaction:
    """Files are written under hidden names, and are renamed when the `with` block ends well.

    Without `force`, a name that was taken in the meantime is an error. A finished file that
    cannot get its name is kept under another one, which the error gives.
    """

    def __init__(self, force: bool) -> None:
        self._force = force
        self._partials: dict[Path, Path] = {}  # the hidden name for each final name
        self._new_folders: list[Path] = []  # the outermost first

    def __enter__(self) -> "Transaction":
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        try:
            if error is None:
                self._commit()
        finally:
            for partial in self._partials.values():
                with suppress(OSError):
                    remove(partial)
            for folder in reversed(self._new_folders):
                with suppress(OSError):  # A folder that holds a file stays.
                    folder.rmdir()

    @contextmanager
    def create(self, path: Path) -> Iterator[BinaryIO]:
        """An open file that will get this name, with the permissions of the file it replaces."""
        partial = path.with_name(f".{secrets.token_hex(8)}.partial")
        self._new_folders += [x for x in reversed(path.parents) if not os.path.lexists(x)]
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("x+b") as file:
            self._partials[path] = partial
            copy_permissions(path, partial)
            yield file
            # If it replaces a file, a power cut must not leave us with neither of the two.
            if self._force:
                file.flush()
                os.fsync(file.fileno())

    def _commit(self) -> None:
        renamed: list[Path] = []
        try:
            for path in self._partials:
                check_free(path, self._force)
            for path, partial in self._partials.items():
                with in_file(str(path)):
                    retry(os.replace if self._force else rename_new, partial, path)
                renamed.append(path)
        except LoraError as error:
            cause = error.cause
            cause += "".join(f"; {x} is new and does not match it any more" for x in renamed)
            kept = [str(self._keep(path)) for path in [*self._partials] if path not in renamed]
            cause += f". The finished result is kept as {' and '.join(kept)}"
            raise LoraError(cause, file=error.file, code=error.code) from error

    def _keep(self, path: Path) -> Path:
        """Saves a finished file from being cleaned up, under a visible name if possible."""
        partial = self._partials.pop(path)
        try:
            return partial.rename(path.with_name(f"{path.name}.{secrets.token_hex(3)}.new"))
        except OSError:
            return partial


def write_text(path: Path, text: str, force: bool) -> None:
    """Writes one file of UTF-8, whole or not at all."""
    with in_file(path.name), Transaction(force) as transaction, transaction.create(path) as file:
        file.write(text.encode(errors="replace"))


def copy_files(sources: Mapping[Path, Path], force: bool) -> None:
    """Copies all of these files or none. Each key is the new name of the file that it maps to."""
    with Transaction(force) as transaction:
        for path, source in sources.items():
            with in_file(source.name), source.open("rb") as old, transaction.create(path) as new:
                shutil.copyfileobj(old, new)


def remove_abandoned(folder: Path, before: float) -> None:
    """Removes the half-written files of killed runs: those last changed before this time."""
    for partial in folder.glob(f".{'[0-9a-f]' * 16}.partial"):
        with suppress(OSError):
            if partial.stat().st_mtime < before:
                remove(partial)


def retry(operation: Callable[..., object], *paths: Path) -> None:
    """Calls a file operation, and tries again for a few seconds while a file is locked."""
    for seconds in _RETRY_SECONDS:
        try:
            operation(*paths)
            return
        except OSError as error:
            if not isinstance(error, PermissionError) and error.errno != errno.EBUSY:
                raise
        time.sleep(seconds)
    operation(*paths)


def rename_new(source: Path, target: Path) -> None:
    """Renames a file, and raises `FileExistsError` rather than replace another."""
    if os.name != "nt":  # On Windows, a plain rename never replaces a file.
        try:
            os.link(source, target)
        except OSError:
            # Disks such as exFAT have no hard links, so there we can only look first.
            if os.path.lexists(target):
                raise FileExistsError(errno.EEXIST, "it exists already", str(target)) from None
        else:
            return os.unlink(source)
    os.rename(source, target)


def remove(path: Path) -> None:
    """Deletes a file if it exists, even a read-only one."""
    if os.name == "nt" and path.exists():
        path.chmod(0o666)
    path.unlink(missing_ok=True)


def copy_permissions(source: Path, target: Path) -> None:
    """Copies the owner and the mode, as far as this user and this disk allow it."""
    with suppress(OSError, AttributeError):  # Windows has no chown.
        status = source.stat()
        os.chown(target, -1, status.st_gid)
        os.chown(target, status.st_uid, -1)
    with suppress(OSError):
        shutil.copymode(source, target)
