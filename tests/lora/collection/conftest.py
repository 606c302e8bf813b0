import json
from pathlib import Path

import pytest

from lora_spectra.cli import main
from lora_spectra.lora.collection import library


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    Path("lib").mkdir()


@pytest.fixture
def run(capsys):
    """Runs a command, checks its status, and returns its JSON or its two streams' text."""

    def run(command, status=0):
        code = main(command.split())
        out, err = capsys.readouterr()
        assert code == status and "unexpected" not in err, err
        return json.loads(out) if "--json" in command and out else out + err

    return run


@pytest.fixture
def reads(monkeypatch):
    """The names of the files that the library has loaded, and of those it has analysed."""
    seen = {"loaded": [], "analysed": []}

    load, inspect = library.load_member, library.inspect_lora
    monkeypatch.setattr(
        library, "load_member", lambda x: seen["loaded"].append(x.path.name) or load(x)
    )
    monkeypatch.setattr(
        library,
        "inspect_lora",
        lambda x, run: seen["analysed"].append(x.name) or inspect(x, run),
    )
    return seen
