"""Make a LoRA of the difference of two checkpoints."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from ..lora.presentation import text
from . import flags
from .terminal import Outcome

GROUPS = (flags.add_writing, flags.add_limits, flags.add_partial)


def add_flags(parser: ArgumentParser) -> None:
    parser.add_argument("base", type=Path, metavar="BASE")
    parser.add_argument("tuned", type=Path, metavar="TUNED")
    parser.add_argument("--seed", type=int, default=0, metavar="N", help="default: 0")


def run(args: Namespace) -> Outcome:
    limits = flags.read_limits(args)
    from ..lora.operations.file_jobs import extract_file

    output, running = flags.read_writing(args), flags.read_run(args)
    report = extract_file(args.base, args.tuned, output, limits, args.seed, args.partial, running)
    return report, text.written(report)
