"""Show how much of a LoRA is used, and where it acts."""

import os
from argparse import ArgumentParser, Namespace
from pathlib import Path

from ..lora.core.reports import Json, with_notes
from ..lora.presentation import text
from . import flags
from .terminal import Outcome, listener

GROUPS = ()


def add_flags(parser: ArgumentParser) -> None:
    parser.add_argument("file", type=Path, metavar="FILE", help="a LoRA, or a folder of them")
    parser.add_argument("--html", type=Path, metavar="OUT", help="also write a page with the plots")
    parser.add_argument("--force", action="store_true", help="replace that page if it exists")


def run(args: Namespace) -> Outcome:
    from ..lora.collection.folder_jobs import for_each
    from ..lora.collection.members import hidden_beside, is_collection
    from ..lora.files.loading import load
    from ..lora.files.outputs import OutputPlan
    from ..lora.files.transaction import write_text
    from ..lora.operations.inspect import inspect_lora
    from ..lora.presentation.page import render, render_index

    running = flags.read_run(args)
    pages: dict[Path, Json] = {}
    index = _index_page(args.file, args.html) if args.html and is_collection(args.file) else None

    def one(path: Path, page: Path | None) -> Json:
        lora = load(path, device=running.device)
        report = inspect_lora(lora, running, channels=True)
        if page:
            back = index and Path(os.path.relpath(index, page.parent))
            write_text(page, render(report, lora.spelling, back), args.force)
            pages[page.relative_to(args.html)] = report
        return report

    wrote = [f"Wrote {args.html}."] if args.html else []
    if is_collection(args.file):
        tell = listener(args, lambda report: ["", *text.inspected(report)])
        report = for_each("inspect", args.file, one, args.html, args.force, tell)
        if index and pages:
            if index.exists() and not args.force:
                wrote.append(f"{index} exists already; --force replaces it.")
            else:
                listing = render_index(args.file.resolve().name, pages, report["failed"])
                write_text(index, listing, args.force)
        return report, ["", *wrote, text.summary(len(report["files"]), report["failed"])]
    if args.html:
        OutputPlan(args.force, [args.file]).add_document(args.html, "page.html")
    report = one(args.file, args.html)
    report = with_notes(report, hidden_beside(args.file))
    return report, [*text.inspected(report), *wrote]


def _index_page(folder: Path, pages: Path) -> Path:
    """The page that lists the others. It has a name that no LoRA's page can have."""
    taken = {x.name.lower().partition(".")[0] for x in folder.iterdir()}
    names = ("_" * count + "index" for count in range(len(taken) + 1))
    return pages / f"{next(name for name in names if name not in taken)}.html"
