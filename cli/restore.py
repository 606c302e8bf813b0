"""Undo the jobs that resized or converted a folder in place, or set its copies aside."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from ..lora.presentation import library
from .terminal import Outcome, listener

GROUPS = ()


def add_flags(parser: ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="FOLDER")
    purpose = "delete the originals for good, and keep the folder as it is now"
    parser.add_argument("--discard-originals", action="store_true", help=purpose)


def run(args: Namespace) -> Outcome:
    from ..lora.collection.originals import restore

    tell = listener(args, lambda _: [])
    report = restore(args.folder, discard=args.discard_originals, tell=tell)
    return report, library.restored(report)
