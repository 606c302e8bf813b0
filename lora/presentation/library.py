"""A scan as a table: for a terminal, a spreadsheet and a page."""

import csv
import io
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from ..core.reports import Json
from .text import plain, summary, table
from .words import count, listed, megabytes

UNKNOWN = "unknown"
COLUMNS = ["file", "family", "MB", "rank", "dtype", "loads", "MB at 5% error", "group", "triggers"]
_LOADS = {True: "yes", False: "no", None: "?"}


def _least_bytes(file: Json) -> int:
    return min(file["bytes"], (file["suggestion"] or file)["bytes"])


def _groups(report: Json) -> dict[str, int]:
    """For each file that has duplicates, the number of its group."""
    return {name: n for n, group in enumerate(report["duplicates"], 1) for name in group}


def rows(report: Json) -> list[list[str]]:
    """The cells under `COLUMNS`."""
    groups = _groups(report)
    return [
        [
            *(x["file"], x["family"] or UNKNOWN, f"{x['bytes'] / 1e6:.2f}", str(x["rank"])),
            *(x["dtype"], _LOADS[x["loads"]], f"{_least_bytes(x) / 1e6:.2f}"),
            *(str(groups.get(x["file"], "")), ", ".join(x["triggers"])),
        ]
        for x in report["files"]
    ]


def totals(report: Json) -> list[list[str]]:
    """A head, then a row for each family and one for all."""
    families = defaultdict(list)
    for file in report["files"]:
        families[file["family"] or UNKNOWN].append(file)
    parts = [*sorted(families.items()), ("all", report["files"])]
    return [["family", "files", "MB", "MB at 5% error"]] + [
        [name, str(len(files)), *(f"{sum(map(size, files)) / 1e6:.2f}" for size in _SIZES)]
        for name, files in parts
    ]


_SIZES = (lambda file: file["bytes"], _least_bytes)


def duplicates(report: Json) -> list[str]:
    """A sentence for each group."""
    files: Mapping[str, Any] = {x["file"]: x for x in report["files"]}
    lines = []
    for number, group in enumerate(report["duplicates"], 1):
        exact = len({(files[name]["sha256"], files[name]["norm"]) for name in group}) == 1
        sizes = [files[name]["bytes"] for name in group]
        lines.append(
            f"Group {number}, {'exact' if exact else 'near'} copies: {listed(group, 10)}. "
            f"Keeping only the largest frees {megabytes(sum(sizes) - max(sizes))}."
        )
    return lines or ["No duplicates."]


def scanned(report: Json) -> list[str]:
    head, *lines = table([COLUMNS[:-1], *(row[:-1] for row in rows(report))])
    lines = [f"{line}  {row[-1]}".rstrip() for line, row in zip(lines, rows(report), strict=True)]
    last = summary(len(report["files"]), report["failed"])
    return [f"{head}  triggers", *lines, "", *table(totals(report)), "", *duplicates(report), last]


def match_rows(matches: Sequence[Json]) -> list[list[str]]:
    """A head, then a row for each match of `similar`."""
    cells = [[x["file"], f"{x['cosine']:.3f}", f"{x['strength']:.3g}×"] for x in matches]
    return [["file", "cosine", "strength"], *cells]


def matched(report: Json) -> list[str]:
    lines = table(match_rows(report["matches"]))
    lines = lines if report["matches"] else ["No other LoRA there is for the same model."]
    if failed := [x["file"] for x in report["failed"]]:
        lines.append(f"{count(len(failed), 'file')} could not be read: {listed(failed)}.")
    return lines


def as_csv(report: Json) -> str:
    """With the mark by which a spreadsheet knows UTF-8. Files that failed have only a `problem`."""
    fields = ["file", "family", "bytes", "rank", "dtype", "loads", "bytes_at_5_percent", "group"]
    text, groups = io.StringIO(), _groups(report)
    writer = csv.DictWriter(text, [*fields, "triggers", "sha256", "problem"], extrasaction="ignore")
    writer.writeheader()
    for x in report["files"]:
        figures = {"bytes_at_5_percent": _least_bytes(x), "group": groups.get(x["file"])}
        words = {"file": x["file"], "triggers": ", ".join(x["triggers"])}
        texts = {field: _as_text(value) for field, value in words.items()}
        writer.writerow({**x, **figures, **texts, "loads": _LOADS[x["loads"]]})
    for x in report["failed"]:
        writer.writerow({"file": _as_text(x["file"]), "problem": _as_text(x["message"])})
    return "\ufeff" + text.getvalue()


def _as_text(cell: str) -> str:
    """An apostrophe keeps a spreadsheet from taking it for a formula, a number or a date.

    Where the spreadsheet splits cells at semicolons, each part starts a cell too.
    """
    cell = plain(cell)
    if re.match(r"\s*([=+\-@]|[\d\s.,:/%eE+-]+$)", cell):
        cell = f"'{cell}"
    return re.sub(r';(?=[\s"]*[=+\-@])', ";'", cell)
