"""Tell whether LoRA files load, and how to fix those that do not."""

from argparse import ArgumentParser, Namespace

from ..lora.files.loaders import LOADERS
from ..lora.operations.check import check
from ..lora.presentation import verdicts
from . import flags
from .terminal import Outcome, listener

GROUPS = (flags.add_model,)


def add_flags(parser: ArgumentParser) -> None:
    parser.add_argument("files", action=flags.Files, nargs="+", metavar="FILE", help="or folders")
    parser.add_argument(
        "--for",
        dest="loaders",
        nargs="+",
        choices=LOADERS,
        metavar="LOADER",
        help=f"any of {', '.join(LOADERS)}; default: those that matter for the file",
    )


def run(args: Namespace) -> Outcome:
    from ..lora.collection.folder_jobs import check_files
    from ..lora.collection.members import is_collection

    if len(args.files) == 1 and not is_collection(args.files[0]):
        report = check(args.files[0], args.loaders, model=args.model)
        return report, verdicts.checked(report)
    reports = check_files(args.files, args.loaders, args.model, listener(args, verdicts.checked))
    return reports, [verdicts.summary(reports)]
