"""The reports on a folder of LoRAs, as text for a terminal and as tables for a page or a CSV."""

import csv
import io
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

from ..core.notes import command_line, first_few
from ..core.reports import Json
from .text import plain, summary, table, written
from .words import count, fine_percent, megabytes

_UNKNOWN = "unknown"
_LOADS = {True: "yes", False: "no", None: "?"}
_MATCH_HEAD = ("file", "cosine", "strength")
ABOUT_RELATIVES = (
    "Relatives are alike, but can differ in what they do: epochs of a run, other strengths or "
    "ranks, or a merge and its main input. Cosine and strength compare with a group's first file."
)

Rows = list[list[str]]  # The headings, and then the cells of each row.


def file_rows(report: Json) -> Rows:
    """A row for each file of a scan."""
    groups = _relatives(report)
    head = ["file", "family", "MB", "rank", "dtype", "loads", "MB at 5% error", "group", "triggers"]
    return [head] + [
        [
            *(x["file"], x["family"] or _UNKNOWN, _mb(x["bytes"]), str(x["rank"]), x["dtype"]),
            *(_LOADS[x["loads"]], _mb(_smallest_bytes(x)), str(groups.get(x["file"], ""))),
            ", ".join(x["triggers"]),
        ]
        for x in report["files"]
    ]


def family_rows(report: Json) -> Rows:
    """The totals of a scan for each model family, and for all files."""
    families = defaultdict(list)
    for file in report["files"]:
        families[file["family"] or _UNKNOWN].append(file)
    rows = [["family", "files", "MB", "MB at 5% error"]]
    for name, files in [*sorted(families.items()), ("all", report["files"])]:
        sizes = sum(x["bytes"] for x in files), sum(map(_smallest_bytes, files))
        rows.append([name, str(len(files)), *map(_mb, sizes)])
    return rows


def copy_rows(report: Json) -> Rows:
    """A row for each spare copy."""
    keep = _file_to_keep(report)
    spare = [x for x in report["files"] if x["file"] in keep]
    return [
        ["spare copy", "MB", "keep"],
        *([x["file"], _mb(x["bytes"]), keep[x["file"]]] for x in spare),
    ]


def about_copies(report: Json) -> str:
    keep = _file_to_keep(report)
    size = megabytes(sum(x["bytes"] for x in report["files"] if x["file"] in keep))
    return f"Removing {count(len(keep), 'spare file')} frees {size}." if keep else "No copies."


def relative_rows(report: Json) -> Rows:
    """A row for each file that has relatives."""
    files = {x["file"]: x for x in report["files"]}
    rows = ([*_match_cells(files[name]), str(n)] for name, n in _relatives(report).items())
    return [[*_MATCH_HEAD, "group"], *rows]


def match_rows(matches: Sequence[Json]) -> Rows:
    """A row for each match of `similar`."""
    return [[*_MATCH_HEAD], *map(_match_cells, matches)]


def scanned(report: Json) -> list[str]:
    rows = file_rows(report)
    # The trigger words can be long, so they follow the table's columns without padding.
    lines = [
        f"{x}  {row[-1]}".rstrip()
        for x, row in zip(table([x[:-1] for x in rows]), rows, strict=True)
    ]
    lines += ["", *table(family_rows(report)), ""]
    if _relatives(report):
        lines += [*table(relative_rows(report)), ABOUT_RELATIVES, ""]
    if report["copies"]:
        lines += table(copy_rows(report))
    if "set_aside" in report:
        lines.append(f"Set aside {count(len(report['set_aside']), 'spare file')}.")
    else:
        advice = " --set-aside moves them out of the way." if report["copies"] else ""
        lines.append(about_copies(report) + advice)
    return [*lines, summary(len(report["files"]), report["failed"])]


def matched(report: Json) -> list[str]:
    """The lines for `similar`."""
    lines = table(match_rows(report["matches"]))
    lines = lines if report["matches"] else ["No other LoRA there is for the same model."]
    if failed := [x["file"] for x in report["failed"]]:
        lines.append(f"{count(len(failed), 'file')} could not be read: {first_few(failed)}.")
    return lines


def resized_file(report: Json, dry_run: bool, in_place: bool) -> list[str]:
    """The lines for one file of a folder's resize."""
    if report["action"] == "resized" and not dry_run:
        return written(report)
    verb = ("Would leave", "Left") if in_place else ("Would copy", "Copied")
    done = {
        "resized": f"Would write {report['output']}",
        "copied": f"{verb[0] if dry_run else verb[1]} {report['output']} as it is",
        "kept": f"Kept {report['output']} from an earlier run",
    }[report["action"]]
    return [f"{done}: {megabytes(report['bytes'])}, error {fine_percent(report['error'])}."]


def resized_folder(report: Json, dry_run: bool) -> list[str]:
    worst = max((file["error"] for file in report["files"]), default=0)
    total = f"{megabytes(report['bytes'])} in all; the worst error is {fine_percent(worst)}."
    total += f" Not resized: {len(report['copied'])}." if report["copied"] else ""
    total += " Nothing was written." if dry_run else ""
    return [total, summary(len(report["files"]), report["failed"])]


def restored(report: Json) -> list[str]:
    lines = [f"Restored {name}." for name in report["restored"]]
    lines += [f"Deleted the original of {name}." for name in report["discarded"]]
    if not lines and not report["left"] and not report["failed"]:
        return ["This folder has no originals."]
    return [*lines, summary(len(lines), report["failed"])]


def converted_folder(report: Json) -> str:
    failed = f", and {len(report['failed'])} failed" if report["failed"] else ""
    return f"Converted {count(len(report['files']), 'file')}{failed}."


def about_originals(report: Json, folder: Path) -> list[str]:
    """Says how much room the originals of a folder take, and what the user can do with them."""
    if not report.get("originals_bytes"):
        return []
    restore = command_line("restore", str(folder))
    return [
        f"The originals in {folder / '.originals'} take {megabytes(report['originals_bytes'])}.",
        f"  To put them back:    {restore}",
        f"  To free that space:  {restore} --discard-originals",
    ]


def as_csv(report: Json) -> str:
    """A scan for a spreadsheet. A file that could not be read has only a `problem`."""
    fields = ["file", "family", "bytes", "rank", "dtype", "loads", "bytes_at_5_percent", "group"]
    fields += ["triggers", "sha256", "problem", "cosine", "strength", "copy_of"]
    text, groups, keep = io.StringIO(), _group_numbers(report), _file_to_keep(report)
    writer = csv.DictWriter(text, fields, extrasaction="ignore")
    writer.writeheader()
    for x in report["files"]:
        cells = {
            "file": _as_text(x["file"]),
            "loads": _LOADS[x["loads"]],
            "bytes_at_5_percent": _smallest_bytes(x),
            "group": groups.get(x["file"]),
            "triggers": _as_text(", ".join(x["triggers"])),
            "copy_of": _as_text(keep.get(x["file"], "")),
        }
        writer.writerow(x | cells)
    for x in report["failed"]:
        writer.writerow({"file": _as_text(x["file"]), "problem": _as_text(x["message"])})
    return "\ufeff" + text.getvalue()  # This mark tells a spreadsheet that it is UTF-8.


def _mb(size: int) -> str:
    return f"{size / 1e6:.2f}"


def _smallest_bytes(file: Json) -> int:
    return min(file["bytes"], (file["suggestion"] or file)["bytes"])


def _group_numbers(report: Json) -> dict[str, int]:
    return {name: n for n, group in enumerate(report["duplicates"], 1) for name in group}


def _relatives(report: Json) -> dict[str, int]:
    """`_group_numbers` without the spare copies, which have a table of their own."""
    spare = _file_to_keep(report)
    groups = {name: n for name, n in _group_numbers(report).items() if name not in spare}
    sizes = Counter(groups.values())
    return {name: n for name, n in groups.items() if sizes[n] > 1}


def _file_to_keep(report: Json) -> dict[str, str]:
    """For each spare copy, the file that makes it unnecessary."""
    return {name: x["keep"] for x in report["copies"] for name in x["files"] if name != x["keep"]}


def _match_cells(file: Json) -> list[str]:
    return [file["file"], f"{file['cosine']:.3f}", f"{file['strength']:.3g}×"]


def _as_text(cell: str) -> str:
    """Adds an apostrophe where a spreadsheet would read a formula, a number or a date.

    Some spreadsheets split cells at semicolons, so the text after each one is checked too.
    """
    cell = plain(cell)
    if re.match(r"\s*([=+\-@]|[\d\s.,:/%eE+-]+$)", cell):
        cell = f"'{cell}"
    return re.sub(r';(?=[\s"]*[=+\-@])', ";'", cell)
