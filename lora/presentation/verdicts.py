"""The report of `check` in words, for a terminal and for a node's panel."""

from ..core.reports import Json
from ..files.loaders import LOADERS
from .words import count

_ANSWERS = {True: "loads completely", False: "does not load as it should", None: "not known"}


def any_fails(report: Json) -> bool:
    """Whether some required loader is known not to load some file of this report."""
    files = report.get("files", [report]) if report["command"] == "check" else []
    verdicts = (verdict for file in files for verdict in file["loaders"].values())
    return any(verdict["required"] and verdict["loads"] is False for verdict in verdicts)


def _relevant(report: Json) -> dict[str, Json]:
    return {loader: x for loader, x in report["loaders"].items() if x["relevant"]}


def _title(loader: str, verdict: Json) -> str:
    return f"{LOADERS[loader].TITLE} ({verdict['version']})"


def heading(report: Json) -> str:
    possible = " or ".join(report["families"])
    return f"{report['inputs'][0]}: for {report['family'] or possible or 'an unknown model'}"


def checked(report: Json) -> list[str]:
    """For one file, in a terminal."""
    lines = [heading(report)]
    for loader, verdict in _relevant(report).items():
        lines.append(f"  {_title(loader, verdict)}: {_ANSWERS[verdict['loads']]}")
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
    for loader, verdict in _relevant(report).items():
        words = [f"In the loader of {_title(loader, verdict)}: {_ANSWERS[verdict['loads']]}."]
        words += verdict["problems"]
        if verdict["mend"] and not verdict["mend"].endswith("--partial"):
            words.append(f"Save LoRA (Spectra) fixes it, with its loader set to {loader}.")
        fails = verdict["required"] and verdict["loads"] is False
        (warnings if fails else notes).append(" ".join(words))
    return warnings, notes
