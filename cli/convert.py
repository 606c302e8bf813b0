"""Write a LoRA with other keys or weights."""

from argparse import ArgumentParser, Namespace
from functools import partial
from pathlib import Path

from ..lora.families import DIALECTS
from ..lora.files.loaders import LOADERS
from ..lora.presentation import text
from . import flags
from .terminal import Outcome

GROUPS = (flags.add_writing, flags.add_scaling, flags.add_base, flags.add_model)


def add_flags(parser: ArgumentParser) -> None:
    parser.add_argument("file", type=Path, metavar="FILE")
    keys = parser.add_mutually_exclusive_group()
    keys.add_argument(
        "--for",
        dest="loader",
        choices=LOADERS,
        help="write what this loader applies completely and at the right strength, or fail",
    )
    keys.add_argument("--dialect", choices=DIALECTS, help="default: its own, if ComfyUI loads it")
    group = parser.add_argument_group("publishing")
    group.add_argument("--title", help="the name that model managers show")
    group.add_argument("--triggers", nargs="+", metavar="WORD", help="the words that call it up")
    group.add_argument("--preview", type=Path, metavar="IMAGE", help="a PNG, JPEG or WebP to store")
    private = "leave out dataset names, paths, tags and settings"
    group.add_argument("--strip-training", action="store_true", help=private)


def run(args: Namespace) -> Outcome:
    from ..lora.files.preview import read_preview
    from ..lora.files.publishing import published
    from ..lora.operations.file_jobs import convert_file

    output, scaling = flags.read_writing(args), flags.read_scaling(args)
    publish = partial(
        published,
        title=args.title or "",
        triggers=args.triggers or (),
        preview=args.preview and read_preview(args.preview),
        strip_training=args.strip_training,
    )
    running = flags.read_run(args)
    report = convert_file(
        args.file,
        output,
        scaling,
        flags.read_base(args),
        running,
        args.loader,
        args.model,
        finish=publish,
    )
    return report, text.written(report)
