"""Make one LoRA of several."""

from argparse import ArgumentParser, Namespace

from ..lora.presentation import text
from . import flags
from .terminal import Outcome

METHODS = ("sum", "procrustes", "tsv", "ties", "mean", "fit")  # a test holds them to the library's
GROUPS = (
    flags.add_writing,
    flags.add_calibrated_limits,
    flags.add_base,
    flags.add_model,
    flags.add_partial,
)


def add_flags(parser: ArgumentParser) -> None:
    parser.add_argument("files", action=flags.Files, nargs="+", metavar="FILE")
    flags.add_weights(parser)
    flags.add_scaling_of_each(parser)
    parser.add_argument(
        "--method",
        choices=METHODS,
        default="sum",
        help="sum (default) is what stacking them does; mean averages checkpoints; procrustes "
        "averages runs of one concept; tsv takes out interference; ties trims and votes on signs; "
        "fit packs concepts, and uses the calibration beside each file",
    )
    parser.add_argument("--density", type=flags.SHARE, metavar="F", help="for ties; default: 0.2")
    decay = "for mean, with the oldest file first: each counts F times as much as the next"
    parser.add_argument("--ema", type=flags.SHARE, metavar="F", help=decay)
    even = "scale the files to their mean norm before weighting them"
    parser.add_argument("--match-strengths", action="store_true", help=even)


def run(args: Namespace) -> Outcome:
    if len(args.files) < 2:
        args.parser.error("give at least two files")
    weights, inputs = flags.read_weights(args), flags.read_scaled_files(args)
    if args.density and args.method != "ties":
        args.parser.error("--density is for --method ties")
    if args.ema and args.method != "mean":
        args.parser.error("--ema is for --method mean")
    from ..lora.operations.file_jobs import merge_files
    from ..lora.operations.merge.merging import MergeOptions

    options = MergeOptions(
        args.method, args.density or 0.2, args.ema, args.match_strengths, partial=args.partial
    )
    limits = flags.read_limits(args, required=False)
    output, running = flags.read_writing(args), flags.read_run(args)
    base, calibrated = flags.read_base(args), args.calibrated or args.method == "fit"
    report = merge_files(
        inputs, weights, options, output, limits, base, args.model, running, calibrated
    )
    return report, text.written(report)
