"""Make a LoRA smaller."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from ..lora.core.reports import with_notes
from ..lora.presentation import library, text
from . import flags
from .terminal import Outcome, listener

GROUPS = (flags.add_writing, flags.add_calibrated_limits, flags.add_scaling, flags.add_base)


def add_flags(parser: ArgumentParser) -> None:
    parser.add_argument("file", type=Path, metavar="FILE", help="a LoRA, or a folder of them")
    parser.add_argument(
        "--total-mb",
        type=flags.MEGABYTES,
        metavar="N",
        help="for a folder, in place of a limit: fit it all into N million bytes",
    )
    parser.add_argument("--dry-run", action="store_true", help="for a folder: only report")
    parser.add_argument(
        "--discard-originals",
        action="store_true",
        help="for a folder that is resized in place: delete the originals for good",
    )
    flags.add_index(parser)


def run(args: Namespace) -> Outcome:
    limits = flags.read_limits(args, required=not args.total_mb)
    from ..lora.collection.members import hidden_beside, is_collection
    from ..lora.operations.file_jobs import resize_file
    from ..lora.operations.reweight import Strengths

    output, scaling = flags.read_writing(args), flags.read_scaling(args)
    settings = args.file, output, limits, scaling, flags.read_base(args), flags.read_run(args)
    if args.total_mb and (scaling != Strengths() or args.base or limits.given()):
        args.parser.error("--total-mb takes no other limit, no weights and no --base")
    if args.calibrated and is_collection(args.file):
        args.parser.error("--calibrated is for one file, not for a folder")
    if is_collection(args.file):
        from ..lora.collection.resize_folder import resize_folder
        from ..lora.collection.resize_tasks import ResizeSettings

        job = ResizeSettings(
            *settings, args.total_mb, args.dry_run, args.index, args.discard_originals
        )
        tell = listener(args, lambda file: library.resized_file(file, args.dry_run, job.in_place))
        report = resize_folder(job, tell)
        lines = library.resized_folder(report, args.dry_run)
        return report, [*lines, *library.about_originals(report, job.out)]
    if args.total_mb or args.dry_run or args.discard_originals:
        args.parser.error("--total-mb, --dry-run and --discard-originals are for a folder of LoRAs")
    report = resize_file(*settings, calibrated=args.calibrated)
    report = with_notes(report, hidden_beside(args.file))
    return report, text.written(report)
