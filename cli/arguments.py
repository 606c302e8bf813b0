"""The verbs and their flags."""

import argparse
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from .. import __version__

# Spelled out because their tables import torch; a test holds them equal.
METHODS = ("sum", "procrustes", "tsv", "ties")
DIALECTS = ("kohya", "diffusers", "comfy")
DTYPES = ("fp32", "fp16", "bf16", "fp8", "fp8_e5m2")
BACKENDS = ("auto", "triton", "torch")

LIMITS = ("rank", "energy", "max_error", "size_mb")

Parser = argparse.ArgumentParser


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    args = build_parser().parse_args(arguments)
    wrong = args.parser.error
    if args.verb in ("resize", "extract") and all(getattr(args, x) is None for x in LIMITS):
        wrong("give a limit: --rank, --energy, --max-error or --size-mb")
    if args.verb == "merge":
        if len(args.files) < 2:
            wrong("give at least two files")
        if args.weights and len(args.weights) != len(args.files):
            wrong(f"there are {len(args.files)} files but {len(args.weights)} weights")
        if args.density is not None and args.method != "ties":
            wrong("--density is for --method ties")
    if args.verb == "compare" and len(args.files) < 2 and not args.files[0].is_dir():
        wrong("give at least two files, or a folder")
    second = getattr(args, "reference_out", None)
    if second and Path(second).resolve() == Path(args.out).resolve():
        wrong("-o and --reference-out name the same file")
    return args


def build_parser() -> Parser:
    parser = Parser(
        prog="lora-spectra",
        description="Inspect, shrink, align and merge LoRAs, with the exact error of every step.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=__version__)
    verbs = parser.add_subparsers(dest="verb", required=True, metavar="VERB")

    def verb(name: str, summary: str, *groups: Callable[[Parser], None]) -> Parser:
        sub = verbs.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        sub.set_defaults(parser=sub)
        sub._negative_number_matcher = re.compile(r"-\.?\d")  # or -1e-3 would be taken for a flag
        for add in (*groups, _running):
            add(sub)
        return sub

    sub = verb("inspect", "show how much of a LoRA is used, and where it acts")
    sub.add_argument("file", type=Path, metavar="FILE", help="a LoRA, or a folder of them")
    sub.add_argument("--html", type=Path, metavar="OUT", help="also write a page with the plots")
    sub.add_argument("--force", action="store_true", help="replace that page if it exists")

    sub = verb("resize", "make a LoRA smaller", _writing, _limits, _weighting, _base)
    sub.add_argument("file", type=Path, metavar="FILE", help="a LoRA, or a folder of them")

    sub = verb("align", "rotate a LoRA's factors to another's; no delta changes", _writing)
    sub.add_argument("file", type=Path, metavar="FILE")
    sub.add_argument("--to", type=Path, required=True, metavar="REFERENCE")
    sub.add_argument(
        "--reference-out",
        type=_output,
        metavar="OUT2",
        help="also write the reference, in that frame",
    )

    sub = verb("merge", "make one LoRA of several", _writing, _limits, _base)
    sub.add_argument("files", type=Path, nargs="+", metavar="FILE")
    sub.add_argument(
        "--weights",
        type=_number(float, lambda _: True, "numbers after the files, with spaces, as in 0.7 0.3"),
        nargs="+",
        metavar="W",
        help="one for each file; default: 1 each",
    )
    sub.add_argument(
        "--method",
        choices=METHODS,
        default="sum",
        help="sum (default) is what stacking them does; procrustes averages runs of one concept; "
        "tsv takes out interference between different concepts; ties trims and votes on signs",
    )
    sub.add_argument("--density", type=_SHARE, metavar="F", help="what ties keeps; default: 0.2")

    sub = verb("compare", "tell how alike LoRAs are, and how to merge them")
    sub.add_argument("files", type=Path, nargs="+", metavar="FILE", help="LoRAs, or a folder")

    sub = verb("convert", "write a LoRA with other keys or weights", _writing, _weighting, _base)
    sub.add_argument("file", type=Path, metavar="FILE")
    sub.add_argument("--dialect", choices=DIALECTS, help="default: its own, if ComfyUI loads that")

    sub = verb("extract", "make a LoRA of the difference of two checkpoints", _writing, _limits)
    sub.add_argument("base", type=Path, metavar="BASE")
    sub.add_argument("tuned", type=Path, metavar="TUNED")
    sub.add_argument("--seed", type=int, default=0, metavar="N", help="default: 0")

    verb("demo", "make two small LoRAs and run the whole job on them")
    return parser


def _running(parser: Parser) -> None:
    group = parser.add_argument_group("running")
    group.add_argument("--device", default="auto", help="auto (default), cpu, cuda, cuda:1, mps")
    group.add_argument("--backend", choices=BACKENDS, default="auto", help="default: auto")
    group.add_argument("--json", action="store_true", help="print the report as one JSON object")


def _writing(parser: Parser) -> None:
    group = parser.add_argument_group("writing")
    group.add_argument(
        "-o",
        "--out",
        type=_output,
        required=True,
        help="a .safetensors file; a name with no extension makes a PEFT folder",
    )
    group.add_argument("--dtype", choices=DTYPES, help="default: that of the first input")
    group.add_argument("--force", action="store_true", help="replace an existing file")


def _limits(parser: Parser) -> None:
    group = parser.add_argument_group("limit")
    group.add_argument(
        "--rank",
        type=_number(int, lambda x: x >= 1, "a whole number from 1 up"),
        metavar="N",
        help="at most N components in each layer; beside another limit, a cap",
    )
    one = group.add_mutually_exclusive_group()
    one.add_argument(
        "--energy", type=_SHARE, metavar="F", help="keep this share of each layer's energy"
    )
    one.add_argument(
        "--max-error",
        type=_number(float, lambda x: 0 <= x < 1, "a number from 0 to below 1 (5% is 0.05)"),
        metavar="F",
        help="the smallest file whose error is at most F",
    )
    one.add_argument(
        "--size-mb",
        type=_number(float, lambda x: 0 < x < float("inf"), "a number above 0"),
        metavar="N",
        help="the least error in a file of at most N million bytes",
    )


def _weighting(parser: Parser) -> None:
    group = parser.add_argument_group("weights")
    group.add_argument(
        "--blocks",
        default="",
        metavar="RULES",
        help='by block or pattern: "attn2=0, *blocks.4=0.5"',
    )
    for flag, side in (("--strength-model", "model"), ("--strength-clip", "text encoders")):
        group.add_argument(flag, type=float, default=1.0, metavar="W", help=f"on the {side}")


def _base(parser: Parser) -> None:
    parser.add_argument(
        "--base", type=Path, metavar="CHECKPOINT", help="make a DoRA plain, with these base weights"
    )


def _output(text: str) -> str:
    """It stays text: a `Path` would lose the final slash that asks for a folder."""
    if not text:
        raise argparse.ArgumentTypeError("expected a name")
    return text


def _number(
    kind: Callable[[str], float], valid: Callable[[float], bool], expected: str
) -> Callable[[str], float]:
    def number(text: str) -> float:
        with suppress(ValueError):
            if valid(kind(text)):
                return kind(text)
        raise argparse.ArgumentTypeError(f"expected {expected}, not {text!r}")

    return number


_SHARE = _number(float, lambda x: 0 < x <= 1, "a number above 0 and at most 1")
