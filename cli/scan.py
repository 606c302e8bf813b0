"""List a folder's LoRAs, and find the copies and relatives among them."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from ..lora.core.reports import Json
from ..lora.presentation import library
from . import flags
from .terminal import Outcome, complain

GROUPS = (flags.add_index,)


def add_flags(parser: ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="FOLDER")
    parser.add_argument("--html", type=Path, metavar="OUT", help="also write a page")
    parser.add_argument("--csv", type=Path, metavar="OUT", help="also write a spreadsheet's table")
    parser.add_argument("--force", action="store_true", help="replace those if they exist")
    purpose = "move the spare copies to FOLDER/.originals; restore puts them back"
    parser.add_argument("--set-aside", action="store_true", help=purpose)


def run(args: Namespace) -> Outcome:
    from ..lora.collection.originals import recover
    from ..lora.collection.scan import scan, set_aside
    from ..lora.files.outputs import OutputPlan
    from ..lora.files.transaction import write_text
    from ..lora.presentation.page import render

    asked = [(args.html, "library.html", render), (args.csv, "library.csv", library.as_csv)]
    plan, outputs = OutputPlan(args.force, filter(None, [args.index])), [x for x in asked if x[0]]
    for path, example, _ in outputs:
        plan.add_document(path, example)
    if args.set_aside:
        recover(args.folder)
    report: Json = scan(args.folder, index=args.index, **vars(flags.read_run(args)))
    for path, _, make in outputs:
        write_text(path, make(report), args.force)
    if args.set_aside:
        moved = set_aside(args.folder, report["copies"])
        report = {**report, **moved, "failed": [*report["failed"], *moved["failed"]]}
    for failure in report["failed"]:
        complain(failure["message"])
    lines = [*library.scanned(report), *(f"Wrote {path}." for path, *_ in outputs)]
    return report, [*lines, *library.about_originals(report, args.folder)]
