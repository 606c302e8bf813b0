"""Rotate a LoRA's factors to match another's. What it does stays the same."""

from argparse import ArgumentParser, Namespace
from os.path import realpath
from pathlib import Path

from ..lora.presentation import text
from . import flags
from .terminal import Outcome

GROUPS = (flags.add_writing,)


def add_flags(parser: ArgumentParser) -> None:
    parser.add_argument("file", type=Path, metavar="FILE")
    parser.add_argument("--to", type=Path, required=True, metavar="REFERENCE")
    purpose = "also write the reference, with the balanced factors that the result matches"
    parser.add_argument("--reference-out", type=flags.output_name, metavar="OUT2", help=purpose)


def run(args: Namespace) -> Outcome:
    if args.reference_out and realpath(args.reference_out) == realpath(args.out):
        args.parser.error("-o and --reference-out name the same file")
    from ..lora.operations.file_jobs import align_files

    output, running = flags.read_writing(args), flags.read_run(args)
    report = align_files(args.file, args.to, output, args.reference_out, running)
    return report, text.written(report)
