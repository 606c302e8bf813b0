import os
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import planted
import pytest

import lora_spectra as ls


@pytest.fixture
def clean():
    """The report on eight files, of which two are the same. Its index is i.db."""
    for n in range(8):
        ls.save(planted.refactored(planted.lora(n % 7), n), f"lib/{n}.safetensors")
    report = ls.scan("lib", index="i.db")
    assert report["duplicates"] == [["0.safetensors", "7.safetensors"]]
    return report


def execute(path, statement):
    with closing(sqlite3.connect(path, isolation_level=None)) as connection:
        connection.execute(statement)


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: path.write_bytes(b"no database" * 500),
        lambda path: path.write_bytes(path.read_bytes()[:9000]),
        lambda path: path.write_bytes(path.read_bytes()[:4096].ljust(path.stat().st_size, b"x")),
        lambda path: execute(path, "UPDATE records SET value = x'00'"),
        lambda path: execute(path, "DROP TABLE paired"),
        lambda path: execute(path, "PRAGMA user_version = 0"),
    ],
    ids=["garbage", "cut off", "pages", "records", "table", "older"],
)
def test_a_damaged_or_older_index_is_rebuilt(clean, reads, damage):
    damage(Path("i.db"))
    assert ls.scan("lib", index="i.db") == clean
    assert len(set(reads["loaded"])) == 8
    reads["loaded"].clear()
    assert ls.scan("lib", index="i.db") == clean and not reads["loaded"]


def test_a_file_named_as_the_index_by_mistake_is_not_lost(clean):
    execute("theirs.db", "CREATE TABLE files (name)")
    for name in ("theirs.db", "lib/0.safetensors"):
        before = Path(name).read_bytes()
        with pytest.raises(ls.LoraError, match="index"):
            ls.scan("lib", index=name)
        assert Path(name).read_bytes() == before
    Path("notes.txt").write_text("my notes" * 100)
    ls.scan("lib", index="notes.txt")
    assert Path("notes.txt.damaged").read_text() == "my notes" * 100


@pytest.mark.skipif(os.name != "posix", reason="needs fork")
def test_scans_at_once_and_a_killed_one_leave_it_usable(clean, reads):
    script = """
import os, signal, lora_spectra as ls
ls.scan
def kill(done, total):
    done == 3 and os.kill(os.getpid(), signal.SIGKILL)
children = []
for progress in (kill, None, None):
    if not (child := os.fork()):
        os._exit(len(ls.scan("lib", index="new.db", progress=progress)["files"]))
    children.append(child)
print(*(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) for child in children))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "-9 8 8\n"
    assert ls.scan("lib", index="new.db") == clean
    assert reads == {"loaded": [], "analysed": []}
