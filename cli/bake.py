"""Add LoRAs to a checkpoint's own weights."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from ..lora.presentation import text
from . import flags
from .terminal import Outcome

GROUPS = (flags.add_weights, flags.add_scaling_of_each, flags.add_dora, flags.add_partial)
# The library's own table imports torch, so we repeat it here. A test keeps them equal.
QUANTISED = ("q4_k", "q5_k", "q6_k", "q8_0", "mxfp8", "nvfp4", "fp8_scaled", "int8")


def add_flags(parser: ArgumentParser) -> None:
    parser.add_argument("checkpoint", type=Path, metavar="CHECKPOINT")
    parser.add_argument("files", action=flags.Files, nargs="+", metavar="LORA")
    kinds = "a file of the checkpoint's format, or a folder"
    parser.add_argument("-o", "--out", type=flags.output_name, required=True, help=kinds)
    types = (
        "default: each tensor keeps its own. A float type is for the matrices that change. From "
        "q4_k on, they quantise the whole model: the first four into a GGUF file"
    )
    parser.add_argument("--dtype", choices=(*flags.DTYPES, *QUANTISED), help=types)
    stated = "what a new GGUF file states, such as flux; default: that of a known model"
    parser.add_argument("--architecture", metavar="NAME", help=stated)
    parser.add_argument("--seed", type=int, default=0, metavar="N", help="default: 0")
    parser.add_argument("--force", action="store_true", help="replace an existing file")


def run(args: Namespace) -> Outcome:
    weights, inputs = flags.read_weights(args), flags.read_scaled_files(args)
    from ..lora.operations.bake.baking import BakeOptions
    from ..lora.operations.file_jobs import bake_files

    options = BakeOptions(*(getattr(args, name) for name in BakeOptions._fields))
    run = flags.read_run(args)
    report = bake_files(args.checkpoint, inputs, weights, str(args.out), options, run)
    return report, text.baked(report)
