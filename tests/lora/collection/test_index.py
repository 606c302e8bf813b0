import os
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import planted
import pytest
from damage import capped, damaged

import lora_spectra as ls
from lora_spectra.lora.collection import index, library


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
        lambda path: path.write_bytes(path.read_bytes()[:9000]),
        lambda path: path.write_bytes(path.read_bytes()[:4096].ljust(path.stat().st_size, b"x")),
        lambda path: execute(path, "UPDATE cache SET value = x'00'"),
        lambda path: execute(path, "UPDATE cache SET value = (SELECT max(value) FROM cache) || 1"),
        lambda path: execute(path, "DROP TABLE cache"),
        lambda path: execute(path, "PRAGMA user_version = 2"),
    ],
    ids=["cut off", "pages", "values", "text", "table", "older"],
)
def test_a_damaged_or_older_index_is_rebuilt(clean, reads, damage):
    damage(Path("i.db"))
    assert ls.scan("lib", index="i.db") == clean
    assert len(set(reads["loaded"])) == 8
    reads["loaded"].clear()
    assert ls.scan("lib", index="i.db") == clean and not reads["loaded"]


@pytest.mark.parametrize("changed", ["__version__", "DATA"])
def test_another_release_or_other_families_rebuild_it(clean, reads, monkeypatch, changed):
    monkeypatch.setattr(index, changed, "9.0.0" if changed == "__version__" else Path("lib"))
    assert ls.scan("lib", index="i.db") == clean and len(set(reads["analysed"])) == 8


def test_a_value_under_another_files_key_gives_no_false_group(clean):
    same = "SELECT value FROM cache WHERE key LIKE '_hashes%0.safetensors%'"
    execute("i.db", f"UPDATE cache SET value = ({same}) WHERE key LIKE '_hashes%'")
    assert ls.scan("lib", index="i.db") == clean


def test_any_damage_gives_the_same_report_or_a_clear_error():
    for n in range(3):
        ls.save(planted.refactored(planted.lora(n % 2, [2]), n), f"lib/{n}.safetensors")
    clean, data = ls.scan("lib", index="i.db"), Path("i.db").read_bytes()
    assert clean["copies"]
    with capped(60):
        for seed in range(90):
            size = (100, 4096, len(data))[seed % 3]  # The header, the schema, or anything.
            Path("i.db").write_bytes(damaged(data[:size], seed) + data[size:])
            try:
                assert ls.scan("lib", index="i.db") == clean, seed
            except ls.LoraError as error:
                assert error.cause.startswith("it is not an index"), seed


def test_a_file_that_is_no_index_is_never_touched(clean):
    execute("theirs.db", "CREATE TABLE files (name)")
    Path("notes.txt").write_text("my notes" * 100)
    for name in ("theirs.db", "lib/0.safetensors", "notes.txt"):
        before = Path(name).read_bytes()
        with pytest.raises(ls.LoraError, match="not an index"):
            ls.scan("lib", index=name)
        assert Path(name).read_bytes() == before


def test_a_file_that_changes_while_it_is_read_leaves_nothing_false_behind(monkeypatch):
    for name in "ab":
        ls.save(planted.lora(1), f"lib/{name}.safetensors")
    load = library.load_member

    def replaced_first(member):
        monkeypatch.setattr(library, "load_member", load)
        ls.save(planted.lora(2, [1]), member.path, force=True)
        return load(member)

    monkeypatch.setattr(library, "load_member", replaced_first)
    assert "changed" in ls.scan("lib")["failed"][0]["message"]
    assert [x["rank"] for x in ls.scan("lib")["files"]] == [1, 9]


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
