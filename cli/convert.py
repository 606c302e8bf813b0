"""Write a LoRA with other keys or weights."""

from argparse import ArgumentParser, Namespace
from functools import partial
from pathlib import Path

from ..lora.core.reports import Json
from ..lora.families import DIALECTS
from ..lora.files.loaders import LOADERS
from ..lora.operations.check import check
from ..lora.presentation import library, text
from . import flags
from .terminal import Outcome, listener

GROUPS = (flags.add_writing, flags.add_scaling, flags.add_base, flags.add_model)


def add_flags(parser: ArgumentParser) -> None:
    parser.add_argument("file", type=Path, metavar="FILE", help="a LoRA, or a folder of them")
    flags.add_partial(parser)
    parser.add_argument(
        "--discard-originals",
        action="store_true",
        help="for a folder that is converted in place: delete the originals for good",
    )
    keys = parser.add_mutually_exclusive_group()
    keys.add_argument(
        "--for",
        dest="loader",
        choices=LOADERS,
        metavar="LOADER",
        help=f"write what this loader applies completely, or fail: {', '.join(LOADERS)}",
    )
    keys.add_argument("--dialect", choices=DIALECTS, help="default: its own, if ComfyUI loads it")
    group = parser.add_argument_group("publishing")
    group.add_argument("--title", help="the name that model managers show")
    group.add_argument("--triggers", nargs="+", metavar="WORD", help="its trigger words")
    group.add_argument("--preview", type=Path, metavar="IMAGE", help="a PNG, JPEG or WebP to store")
    private = "leave out dataset names, paths, tags and settings"
    group.add_argument("--strip-training", action="store_true", help=private)


def run(args: Namespace) -> Outcome:
    from ..lora.collection.convert_folder import FolderConversion
    from ..lora.collection.members import is_collection
    from ..lora.files.checkpoints import read_model
    from ..lora.files.outputs import Destination
    from ..lora.files.preview import read_preview
    from ..lora.files.publishing import published
    from ..lora.operations.file_jobs import convert_file
    from ..lora.operations.reweight import Strengths

    output, scaling = flags.read_writing(args), flags.read_scaling(args)
    publish = partial(
        published,
        title=args.title or "",
        triggers=args.triggers or (),
        preview=args.preview and read_preview(args.preview),
        strip_training=args.strip_training,
    )
    base, running = flags.read_base(args), flags.read_run(args)
    model = args.model and read_model(args.model)

    def convert(path: Path, out: Destination) -> Json:
        settings = output._replace(path=out), scaling, base, running, args.loader, model
        return convert_file(path, *settings, partial=args.partial, finish=publish)

    def is_done(path: Path) -> bool:
        changes = args.dtype, base, args.title, args.triggers, args.preview, args.strip_training
        if not args.loader or any(changes) or scaling != Strengths():
            return False
        return bool(check(path, [args.loader], model=model)["loaders"][args.loader]["loads"])

    if is_collection(args.file):
        out, options = Path(args.out), (args.loader, args.force, args.discard_originals)
        job = FolderConversion(args.file, out, convert, is_done, *options, args.strip_training)
        report = job.run(listener(args, text.written))
        return report, [library.converted_folder(report), *library.about_originals(report, out)]
    if args.discard_originals:
        args.parser.error("--discard-originals is for a folder of LoRAs")
    report = convert(args.file, output.path)
    return report, text.written(report)
