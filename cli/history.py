"""Show how a LoRA changed over the checkpoints of its training."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from ..lora.presentation import text
from . import flags
from .terminal import Outcome

GROUPS = ()


def add_flags(parser: ArgumentParser) -> None:
    parser.add_argument(
        "files", action=flags.Files, nargs="+", metavar="FILE", help="LoRAs, or a folder"
    )
    parser.add_argument("--html", type=Path, metavar="OUT", help="also write a page with the plots")
    parser.add_argument("--force", action="store_true", help="replace that page if it exists")


def run(args: Namespace) -> Outcome:
    from ..lora.collection.history import history_of
    from ..lora.files.outputs import OutputPlan
    from ..lora.files.transaction import write_text
    from ..lora.presentation.page import render

    if args.html:
        OutputPlan(args.force, args.files).add_document(args.html, "history.html")
    report = history_of(args.files, flags.read_run(args))
    if args.html:
        write_text(args.html, render(report), args.force)
    return report, [*text.trained(report), *([f"Wrote {args.html}."] if args.html else [])]
