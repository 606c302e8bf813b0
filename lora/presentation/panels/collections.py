"""The panels of a library and of a training run."""

from typing import Any

from ...core.reports import Json
from .. import library
from ..text import settling
from ..words import count, megabytes
from . import Panel, panel_of
from .views import View, view

_FIGURES = {
    "norm": ("Norm", "How strong the LoRA is at each checkpoint."),
    "effective_rank": ("Effective rank", "How many components a typical layer really uses."),
    "change": ("Change", "The norm of the difference from the checkpoint before."),
}


def _table(tab: str, answer: str, rows: list[list[str]]) -> View:
    return view("sortable", tab, answer, columns=rows[0], rows=rows[1:])


def scanned(report: Any, chosen: str | None = None) -> Panel:
    """The panel of `scan`. If a file is `chosen`, the report must also have its `matches`."""
    size = megabytes(sum(file["bytes"] for file in report["files"]))
    shown = [
        _table(
            "Files", "Click a heading to sort. A group holds relatives.", library.file_rows(report)
        ),
        _table("Families", "Totals by the model that they are for.", library.family_rows(report)),
        _table("Copies", library.about_copies(report), library.copy_rows(report)),
        _table("Relatives", library.ABOUT_RELATIVES, library.relative_rows(report)),
    ]
    if chosen:
        answer = f"The nearest to {chosen}, and how many times as strong each is."
        shown.insert(0, _table("Similar", answer, library.match_rows(report["matches"])))
    if failed := [[x["file"], x["message"]] for x in report["failed"]]:
        answer = f"{count(len(failed), 'file')} could not be read."
        shown.append(_table("Failed", answer, [["file", "problem"], *failed]))
    return panel_of(f"{count(len(report['files']), 'LoRA')}, {size}", report, *shown)


def trained(report: Any) -> Panel:
    """The panel of `history`: each figure by step, for the whole file and for each block."""
    steps, files = report["steps"], report["inputs"]
    by_name: list[Json] = [{block["name"]: block for block in x["blocks"]} for x in steps]
    blocks = {name: [x.get(name, {}) for x in by_name] for step in by_name for name in step}
    settled = files.index(report["settled"]) if report["settled"] else None
    shown = [
        view("steps", tab, answer, files=files, settled=settled, title=tab.lower())
        | {"whole": [step[field] for step in steps]}
        | {"blocks": [[name, [x.get(field, 0) for x in row]] for name, row in blocks.items()]}
        for field, (tab, answer) in _FIGURES.items()
    ]
    return panel_of(f"{count(len(steps), 'checkpoint')}. {settling(report)}", report, *shown)
