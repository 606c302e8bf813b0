"""Show how much of a LoRA is used, and where it acts."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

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
    from ..lora.collection.members import is_collection
    from ..lora.files import load
    from ..lora.files.outputs import Plan
    from ..lora.files.transaction import write_text
    from ..lora.operations.inspect import inspect
    from ..lora.presentation.page import render

    running = flags.read_running(args)

    def one(path: Path, page: Path | None) -> text.Json:
        report = inspect(load(path, device=running["device"]), **running)
        if page:
            write_text(page, render(report), args.force)
        return report

    wrote = [f"Wrote {args.html}."] if args.html else []
    if is_collection(args.file):
        tell = listener(args, lambda report: ["", *text.inspected(report)])
        report = for_each("inspect", args.file, one, args.html, args.force, tell)
        return report, ["", *wrote, text.summary(len(report["files"]), report["failed"])]
    if args.html:
        Plan(args.force, [args.file]).add_document(args.html, "page.html")
    report = one(args.file, args.html)
    return report, [*text.inspected(report), *wrote]
