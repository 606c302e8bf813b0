"""Notes reach every report, and each front end words the remedy for its own users."""

import re
from types import SimpleNamespace

import pytest
from needs import ROOT

from lora_spectra import Lora, LoraError
from lora_spectra.lora.core import notes
from lora_spectra.lora.core.errors import explain, in_file
from lora_spectra.lora.core.notes import REMEDIES, note, warning
from lora_spectra.lora.core.reports import build_report, notes_of, with_notes, worded


def test_a_report_has_the_notes_of_its_inputs_and_then_its_own():
    a = Lora({}, name="a").with_notes(note("scale_assumed", "A scale of 1 is assumed."))
    own = warning("needs_model", "The model is not known.", ["x"])
    report = build_report("bake", ["base", a], [own])
    assert report["inputs"] == ["base", "a"]
    assert (report["notes"], report["warnings"]) == (["a: A scale of 1 is assumed."], [own.text])
    assert notes_of(report)[-1] == own and with_notes(report, [own]) == report
    assert build_report("inspect", [a])["notes"] == list(a.notes)
    assert "--model" in worded(report, "warning", "cli")[0]
    assert "MODEL" in worded(report, "warning", "node")[0]


def test_an_error_keeps_its_remedy_when_it_gains_a_file():
    with pytest.raises(LoraError) as caught, in_file("a"):
        raise LoraError("it is a DoRA", layer="x", code="needs_base")
    assert str(caught.value) == f"a: layer x: it is a DoRA. {REMEDIES['needs_base'].python}"
    assert explain(caught.value, "cli").endswith("with --base.")


def test_only_the_command_line_names_a_flag():
    assert not [
        x for remedy in REMEDIES.values() for x in (remedy.python, remedy.node) if "--" in x
    ]
    for path in (ROOT / "nodes").rglob("*.py"):
        assert not re.search(r" --[a-z]", path.read_text("utf-8")), path


def test_a_command_for_windows_has_only_double_quotes(monkeypatch):
    monkeypatch.setattr(notes, "os", SimpleNamespace(name="nt"))
    line = notes.command_line("convert", r"C:\loras\a.pt", "-o", r"C:\my loras\a&b.sft")
    assert line == r'lora-spectra convert C:\loras\a.pt -o "C:\my loras\a&b.sft"'
