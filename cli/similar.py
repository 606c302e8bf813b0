"""Find the LoRAs in a folder that are nearest to one."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from ..lora.presentation import library
from . import flags
from .terminal import Outcome

GROUPS = (flags.add_index,)


def add_flags(parser: ArgumentParser) -> None:
    parser.add_argument("file", type=Path, metavar="FILE")
    parser.add_argument("--in", dest="folder", type=Path, required=True, metavar="FOLDER")


def run(args: Namespace) -> Outcome:
    from ..lora.collection.scan import similar

    report = similar(args.file, args.folder, index=args.index, **vars(flags.read_run(args)))
    return report, library.matched(report)
