"""The SQLite file that remembers what is known of LoRA files. It is a cache, and safe to delete.

Each statement is a transaction of its own, so runs can share it and a killed one breaks nothing.
"""

import json
import os
import sqlite3
import zlib
from collections.abc import Callable, Iterable
from contextlib import closing
from pathlib import Path
from typing import Any, TypeVar

from ..core.errors import LoraError, in_file
from ..files.outputs import SUFFIXES

T = TypeVar("T")
IndexPath = str | os.PathLike[str] | None

# Raise it whenever anything stored would come out differently: a fact, a sketch or a budget.
FORMAT = 2
_APPLICATION = int.from_bytes(b"LoRA", "big")
_WAIT_SECONDS = 120
# A `content` is a hash of all that a LoRA is read from.
_TABLES = {
    "files": "stamp TEXT PRIMARY KEY, sha256 TEXT, content TEXT",
    "records": "content TEXT, topic TEXT, value BLOB, PRIMARY KEY (content, topic)",
    "paired": "content TEXT PRIMARY KEY",  # its sketch has met all that were here before
    "candidates": "first TEXT, second TEXT, estimate REAL, PRIMARY KEY (first, second)",
}


class Index:
    """Hashes by a file's stamp, records by content and topic, and pairs of contents."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self._connection, self._run = connection, connection.execute

    def hashes(self, stamp: str) -> tuple[str, str] | None:
        """The SHA-256 and the content of the file that had this stamp."""
        return self._run("SELECT sha256, content FROM files WHERE stamp = ?", [stamp]).fetchone()

    def add_hashes(self, stamp: str, sha256: str, content: str) -> None:
        self._run("REPLACE INTO files VALUES (?, ?, ?)", [stamp, sha256, content])

    def read(self, content: str, topic: str) -> bytes | None:
        query = "SELECT value FROM records WHERE content = ? AND topic = ?"
        row = self._run(query, [content, topic]).fetchone()
        return row and _unpacked(row[0])

    def read_all(self, topic: str) -> dict[str, bytes]:
        rows = self._run("SELECT content, value FROM records WHERE topic = ?", [topic]).fetchall()
        return {content: _unpacked(value) for content, value in rows}

    def write(self, content: str, topic: str, value: bytes) -> None:
        # zlib's checksum is what shows a damaged record.
        self._run(
            "REPLACE INTO records VALUES (?, ?, ?)", [content, topic, zlib.compress(value, 1)]
        )

    def read_json(self, content: str, topic: str) -> Any:
        return json.loads(self.read(content, topic) or "null")

    def write_json(self, content: str, topic: str, value: Any) -> None:
        self.write(content, topic, json.dumps(value).encode())

    def paired(self) -> set[str]:
        return {content for (content,) in self._run("SELECT content FROM paired")}

    def candidates(self) -> list[tuple[str, str]]:
        """The pairs whose sketches are alike, the most alike first."""
        return self._run("SELECT first, second FROM candidates ORDER BY estimate DESC").fetchall()

    def add_candidates(
        self, paired: Iterable[str], pairs: Iterable[tuple[str, str, float]]
    ) -> None:
        """`pairs` are all that the contents in `paired` are a part of."""
        with self._connection as connection:
            connection.execute("BEGIN IMMEDIATE")
            connection.executemany("REPLACE INTO candidates VALUES (?, ?, ?)", pairs)
            connection.executemany("REPLACE INTO paired VALUES (?)", zip(paired))


def default_path() -> Path:
    cache = os.environ.get("XDG_CACHE_HOME") or os.environ.get("LOCALAPPDATA")
    return Path(cache or Path.home() / ".cache", "lora-spectra", "index.sqlite")


def with_index(name: IndexPath, work: Callable[[Index], T]) -> T:
    """What `work` returns for this index. If that proves damaged, it runs again on a new one."""
    path = Path(name or default_path())
    with in_file(str(path)):
        if path.suffix.lower() in SUFFIXES or (path.exists() and not path.is_file()):
            raise LoraError("give the index a name of its own, such as index.sqlite")
        path.parent.mkdir(parents=True, exist_ok=True)
    try:
        try:
            return _open_and_run(path, work)
        except sqlite3.DatabaseError as error:
            if type(error) is not sqlite3.DatabaseError:  # it is locked, or the disk is full
                raise
        # It is kept, in case it was never an index but a file that was named by mistake.
        path.replace(path.with_name(f"{path.name}.damaged"))
        return _open_and_run(path, work)
    except sqlite3.Error as error:
        cause = f"cannot use the index ({error}): delete it, or name another with --index"
        raise LoraError(cause, file=str(path)) from error


def _open_and_run(path: Path, work: Callable[[Index], T]) -> T:
    with closing(sqlite3.connect(path, _WAIT_SECONDS, isolation_level=None)) as connection:
        run = connection.execute
        run("PRAGMA synchronous = OFF")  # only a power cut can then damage it
        with connection:
            run("BEGIN IMMEDIATE")
            tables = {
                name for (name,) in run("SELECT name FROM sqlite_master WHERE type = 'table'")
            }
            if tables and run("PRAGMA application_id").fetchone() != (_APPLICATION,):
                raise LoraError("it is another program's database, not an index", file=str(path))
            if run("PRAGMA user_version").fetchone() != (FORMAT,) or tables != _TABLES.keys():
                for name in tables:
                    run(f'DROP TABLE "{name}"')
                for name, columns in _TABLES.items():
                    run(f"CREATE TABLE {name} ({columns})")
                run(f"PRAGMA application_id = {_APPLICATION}")
                run(f"PRAGMA user_version = {FORMAT}")
        return work(Index(connection))


def _unpacked(value: bytes) -> bytes:
    try:
        return zlib.decompress(value)
    except (zlib.error, TypeError) as error:
        raise sqlite3.DatabaseError("a record is damaged") from error
