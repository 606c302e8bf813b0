"""Add LoRAs to a checkpoint's own weights."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from ..lora.presentation import text
from . import flags
from .terminal import Outcome

GROUPS = (flags.add_weights, flags.add_scaling_of_each, flags.add_dora, flags.add_partial)


def add_flags(parser: ArgumentParser) -> None:
    parser.add_argument("checkpoint", type=Path, metavar="CHECKPOINT")
    parser.add_argument("files", action=flags.Files, nargs="+", metavar="LORA")
    kinds = "a file of the checkpoint's format, or a folder"
    parser.add_argument("-o", "--out", type=flags.output_name, required=True, help=kinds)
    changed = "of the matrices that change; default: each keeps its own"
    parser.add_argument("--dtype", choices=flags.DTYPES, help=changed)
    parser.add_argument("--seed", type=int, default=0, metavar="N", help="default: 0")
    parser.add_argument("--force", action="store_true", help="replace an existing file")


def run(args: Namespace) -> Outcome:
    weights, inputs = flags.read_weights(args), flags.read_scaled_files(args)
    from ..lora.operations.file_jobs import bake_files

    output, running = flags.read_writing(args), flags.read_run(args)
    options = {"seed": args.seed, "dora": args.dora, "partial": args.partial}
    report = bake_files(args.checkpoint, inputs, weights, output, running, **options)
    return report, text.baked(report)
