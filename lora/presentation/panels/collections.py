"""The panels of a library and of a training run."""

import re
from typing import Any

from ...core.reports import Json
from ...spectral.relations import RELATED
from .. import library
from ..text import settling
from ..words import count, megabytes
from . import Panel, panel_of
from .views import View, view

SET_ASIDE_ROUTE, RESTORE_ROUTE = "/lora_spectra/set_aside", "/lora_spectra/restore"

_FIGURES = {
    "norm": ("Norm", "How strong the LoRA is at each checkpoint."),
    "effective_rank": ("Effective rank", "How many components a typical layer really uses."),
    "change": ("Change", "The norm of the difference from the checkpoint before."),
}


def _table(tab: str, answer: str, rows: list[list[str]], **more: Any) -> View:
    return view("sortable", tab, answer, columns=rows[0], rows=rows[1:], **more)


def scanned(report: Any, chosen: str | None = None) -> Panel:
    """The panel of `scan`. If a file is `chosen`, the report must also have its `matches`."""
    size, files = megabytes(sum(x["bytes"] for x in report["files"])), {"chooses": "lora_name"}
    answer = "Click a heading to sort. Files with the same group number are relatives."
    answer = f"Click a file to choose it. {answer}" if chosen else answer
    move = {"label": "Set spare copies aside", "route": SET_ASIDE_ROUTE}
    actions = [move | {"body": {"copies": report["copies"]}}] if report["copies"] else []
    actions.append({"label": "Restore copies", "route": RESTORE_ROUTE, "body": {}})
    shown = [
        _table("Files", answer, library.file_rows(report), **files),
        _table("Families", "Totals by the model that they are for.", library.family_rows(report)),
        _table("Copies", library.about_copies(report), library.copy_rows(report), actions=actions),
        _table("Relatives", library.ABOUT_RELATIVES, library.relative_rows(report), **files),
    ]
    if alike := [x for x in report.get("matches", ()) if abs(x["cosine"]) >= RELATED]:
        answer = f"The nearest to {chosen}, and how many times as strong each is."
        shown.insert(1, _table("Similar", answer, library.match_rows(alike), **files))
    if failed := [[x["file"], x["message"]] for x in report["failed"]]:
        answer = f"{count(len(failed), 'file')} could not be read."
        shown.append(_table("Failed", answer, [["file", "problem"], *failed]))
    panel = panel_of(f"{count(len(report['files']), 'LoRA')}, {size}", report, *shown)
    panel["warnings"] += [f"{message}." for name, message in failed if name == chosen]
    return panel


def trained(report: Any, chosen: str | None = None) -> Panel:
    """The panel of `history`: each figure by step, for the whole file and for each block."""
    steps, files = report["steps"], report["inputs"]
    by_name: list[Json] = [{block["name"]: block for block in x["blocks"]} for x in steps]
    blocks = {name: [x.get(name, {}) for x in by_name] for step in by_name for name in step}
    settled = files.index(report["settled"]) if report["settled"] else None
    axis, positions = _positions(report)
    along = {"files": files, "axis": axis, "positions": positions, "settled": settled}
    shown = [
        view("steps", tab, answer, **along, title=tab.lower())
        | {"whole": [step[field] for step in steps]}
        | {"blocks": [[name, [x.get(field, 0) for x in row]] for name, row in blocks.items()]}
        for field, (tab, answer) in _FIGURES.items()
    ]
    rows = [[x["file"], str(positions[i]), f"{x['norm']:.3g}"] for i, x in enumerate(steps)]
    answer = "The checkpoints in training order." + " Click one to choose it." * bool(chosen)
    shown.append(_table("Files", answer, [["file", axis, "norm"], *rows], chooses="checkpoint"))
    panel = panel_of(f"{count(len(steps), 'checkpoint')}. {settling(report)}", report, *shown)
    return panel | {"meaning": f"The lora output is {chosen}."} if chosen else panel


def _positions(report: Any) -> tuple[str, list[int]]:
    """What the horizontal axis counts, and where on it each checkpoint is."""
    if (axis := report["ordered_by"]) != "name":
        return axis, [step[axis] for step in report["steps"]]
    numbers = [re.findall(r"\d{1,9}", name) for name in report["inputs"]]
    last = [int(own[-1]) for own in numbers if own]
    if len(last) == len(numbers) and last == sorted(set(last)):
        return "number in its name", last
    return "checkpoint", [*range(1, len(numbers) + 1)]
