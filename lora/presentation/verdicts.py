"""The report of `check` in words, for a terminal and for a node's panel."""

from ..core.reports import Json
from ..files.loaders import LOADERS
from .words import count

_ANSWERS = {True: "loads completely", False: "does not load as it should", None: "not known"}


def any_fails(report: Json) -> bool:
    """Whether some loader is known not to load some file of this report."""
    files = report.get("files", [report]) if report["command"] == "check" else []
    return any(x["loads"] is False for file in files for x in file["loaders"].values())


def heading(report: Json) -> str:
    possible = " or ".join(report["families"])
    return f"{report['inputs'][0]}: for {report['family'] or possible or 'an unknown model'}"


def checked(report: Json) -> list[str]:
    """For one file, in a terminal."""
    lines = [heading(report)]
    for loader, verdict in report["loaders"].items():
        lines.append(f"  {LOADERS[loader].TITLE}: {_ANSWERS[verdict['loads']]}")
        lines += [f"    {problem}" for problem in verdict["problems"]]
        lines += [f"    To fix it: {verdict['mend']}"] if verdict["mend"] else []
    return lines


def summary(report: Json) -> str:
    """The last line for several files."""
    faulty = sum(map(any_fails, report["files"]))
    unread = f", and {len(report['failed'])} could not be read" if report["failed"] else ""
    return f"Of {count(len(report['files']), 'file')}, {faulty} did not pass{unread}."


def remarks(report: Json) -> tuple[list[str], list[str]]:
    """A panel's warnings and notes: one sentence or a few for each loader."""
    warnings: list[str] = []
    notes: list[str] = []
    for loader, verdict in report["loaders"].items():
        words = [f"In {LOADERS[loader].TITLE}'s own loader: {_ANSWERS[verdict['loads']]}."]
        words += verdict["problems"]
        if verdict["mend"]:
            words.append(f"Save LoRA (Spectra) fixes it, with its loader set to {loader}.")
        (warnings if verdict["loads"] is False else notes).append(" ".join(words))
    return warnings, notes
