"""Write a LoRA with other keys or weights."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from ..lora.presentation import text
from . import flags
from .terminal import Outcome

DIALECTS = ("kohya", "diffusers", "comfy")  # a test holds them equal to the library's
GROUPS = (flags.add_writing, flags.add_scaling, flags.add_base)


def add_flags(parser: ArgumentParser) -> None:
    parser.add_argument("file", type=Path, metavar="FILE")
    parser.add_argument("--dialect", choices=DIALECTS, help="default: its own, if ComfyUI loads it")


def run(args: Namespace) -> Outcome:
    from ..lora.operations.file_jobs import convert_file

    output, scaling = flags.read_writing(args), flags.read_scaling(args)
    report = convert_file(args.file, output, scaling, args.base, flags.read_running(args))
    return report, text.written(report)
