"""The index: an SQLite file that caches what we have computed about LoRA files.

It is only a table of keys and values, and is safe to delete. Each write is a transaction of its
own, so several runs can share it and a killed run breaks nothing.
"""

import hashlib
import os
import sqlite3
import zlib
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from ... import __version__
from ..core.errors import LoraError, in_file
from ..families.rules import DATA
from ..files.outputs import SUFFIXES

IndexPath = str | os.PathLike[str] | None

_APPLICATION_ID = b"LoRA"  # SQLite keeps it at byte 68 of the file.
_LOCK_TIMEOUT_SECONDS = 120
_CHECKSUM_BYTES = 32


class Index:
    """A value that is damaged, or that another release wrote, counts as missing."""

    def __init__(self, path: Path) -> None:
        self._path, self._release = path, _release_hash()
        self._connection: sqlite3.Connection | None = None

    def get(self, key: str) -> bytes | None:
        row = self._execute("SELECT CAST(value AS BLOB) FROM cache WHERE key = ?", ascii(key))
        stored = (row and row[0]) or b""
        checksum, value = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
        return zlib.decompress(value) if checksum == self._checksum(key, value) else None

    def put(self, key: str, value: bytes) -> None:
        value = zlib.compress(value, 1)
        stored = self._checksum(key, value) + value
        self._execute("REPLACE INTO cache VALUES (?, ?)", ascii(key), stored)

    def close(self) -> None:
        if self._connection:
            self._connection.close()
        self._connection = None

    def _checksum(self, key: str, value: bytes) -> bytes:
        """It covers the key too, because damage could attach a value to another file's key."""
        return hashlib.sha256(self._release + ascii(key).encode() + value).digest()

    def _execute(self, statement: str, *values: object) -> Any:
        """Returns the first row. If the file proves to be damaged, it is started anew."""
        try:
            return self._connect().execute(statement, values).fetchone()
        except (sqlite3.Error, UnicodeDecodeError, MemoryError) as error:
            if "locked" in str(error):
                raise
        self.close()
        with suppress(OSError):
            self._path.unlink()
        return self._connect().execute(statement, values).fetchone()

    def _connect(self) -> sqlite3.Connection:
        if not self._connection:
            self._connection = sqlite3.connect(
                self._path, _LOCK_TIMEOUT_SECONDS, isolation_level=None
            )
            run, release = self._connection.execute, int.from_bytes(self._release[:3], "big")
            run("PRAGMA synchronous = OFF")  # Damage from a power cut only costs time.
            with self._connection:
                run("BEGIN IMMEDIATE")
                if run("PRAGMA user_version").fetchone() != (release,):
                    for (table,) in run(
                        "SELECT name FROM sqlite_master WHERE type = 'table'"
                    ).fetchall():
                        run(f'DROP TABLE "{table}"')
                    run("CREATE TABLE cache (key TEXT PRIMARY KEY, value BLOB)")
                    run(f"PRAGMA application_id = {int.from_bytes(_APPLICATION_ID, 'big')}")
                    run(f"PRAGMA user_version = {release}")
        return self._connection


@contextmanager
def open_index(name: IndexPath) -> Iterator[Index]:
    """The index of this name, or the one in the user's cache folder. It is made if needed."""
    path = Path(name or _default_path())
    with in_file(str(path)):
        if path.suffix.lower() in SUFFIXES or (path.exists() and not _is_index(path)):
            raise LoraError("it is not an index: move it away, or give the index another name")
        path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with closing(Index(path)) as index:
            yield index
    except sqlite3.Error as error:
        cause = f"cannot use the index ({error}): delete it, or give the index another name"
        raise LoraError(cause, file=str(path)) from error


def _default_path() -> Path:
    cache = os.environ.get("XDG_CACHE_HOME") or os.environ.get("LOCALAPPDATA")
    return Path(cache or Path.home() / ".cache", "lora-spectra", "index.sqlite")


def _is_index(path: Path) -> bool:
    """An empty file counts as one, because another run may just have created it."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        start = file.read(72)
    return not start or (start.startswith(b"SQLite format 3") and start[68:] == _APPLICATION_ID)


def _release_hash() -> bytes:
    """It changes with the release and with the model families, which both decide the values."""
    families = b"".join(path.read_bytes() for path in sorted(DATA.rglob("*.json")))
    return hashlib.sha256(__version__.encode() + families).digest()
