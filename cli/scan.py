"""List a folder's LoRAs, and find the duplicates among them."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from ..lora.presentation import library
from . import flags
from .terminal import Outcome, complain

GROUPS = (flags.add_index,)


def add_flags(parser: ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="FOLDER")
    parser.add_argument("--html", type=Path, metavar="OUT", help="also write a page")
    parser.add_argument("--csv", type=Path, metavar="OUT", help="also write a spreadsheet's table")
    parser.add_argument("--force", action="store_true", help="replace those if they exist")


def run(args: Namespace) -> Outcome:
    from ..lora.collection.scan import scan
    from ..lora.files.outputs import Plan
    from ..lora.files.transaction import write_text
    from ..lora.presentation.page import render

    asked = [(args.html, "library.html", render), (args.csv, "library.csv", library.as_csv)]
    plan, outputs = Plan(args.force, filter(None, [args.index])), [x for x in asked if x[0]]
    for path, example, _ in outputs:
        plan.add_document(path, example)
    report = scan(args.folder, index=args.index, **vars(flags.read_run(args)))
    for failure in report["failed"]:
        complain(failure["message"])
    for path, _, make in outputs:
        write_text(path, make(report), args.force)
    return report, [*library.scanned(report), *(f"Wrote {path}." for path, *_ in outputs)]
