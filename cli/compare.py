"""Tell how alike LoRAs are, and how to merge them."""

from argparse import ArgumentParser, Namespace
from os.path import isdir

from ..lora.presentation import text
from . import flags
from .terminal import Outcome, listener

GROUPS = ()


def add_flags(parser: ArgumentParser) -> None:
    parser.add_argument(
        "files", action=flags.Files, nargs="+", metavar="FILE", help="LoRAs, or a folder"
    )


def run(args: Namespace) -> Outcome:
    if len(args.files) < 2 and not isdir(args.files[0]):
        args.parser.error("give at least two files, or a folder")
    from ..lora.collection.compare_folder import compare_folder
    from ..lora.collection.members import is_collection
    from ..lora.files.loading import load
    from ..lora.operations.compare import compare_loras

    running = flags.read_run(args)
    if any(map(is_collection, args.files)):
        report = compare_folder(args.files, listener(args, text.compared), running)
        return report, text.near_duplicates(report)
    report = compare_loras([load(path, device=running.device) for path in args.files], running)
    return report, text.compared(report)
