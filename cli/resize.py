"""Make a LoRA smaller."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from ..lora.presentation import text
from . import flags
from .terminal import Outcome, listener

GROUPS = (flags.add_writing, flags.add_limits, flags.add_scaling, flags.add_base)


def add_flags(parser: ArgumentParser) -> None:
    parser.add_argument("file", type=Path, metavar="FILE", help="a LoRA, or a folder of them")


def run(args: Namespace) -> Outcome:
    limits = flags.read_limits(args)
    from ..lora.collection.folder_jobs import for_each
    from ..lora.collection.members import is_collection
    from ..lora.files.outputs import Target
    from ..lora.operations.file_jobs import resize_file

    output = flags.read_writing(args)
    settings = limits, flags.read_scaling(args), args.base, flags.read_running(args)

    def one(path: Path, target: Path) -> text.Json:
        return resize_file(path, output._replace(path=Target(target)), *settings)

    if is_collection(args.file):
        tell = listener(args, text.written)
        report = for_each(
            "resize", args.file, one, Path(args.out), ".safetensors", args.force, tell
        )
        return report, [text.summary(len(report["files"]), report["failed"])]
    report = resize_file(args.file, output, *settings)
    return report, text.written(report)
