"""Flags that several verbs share. `add_…` declares a group, and `read_…` gives its values."""

import argparse
import glob
import os
from argparse import ArgumentParser as Parser
from argparse import Namespace
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ..lora.core.limits import Limits
    from ..lora.operations.file_jobs import BaseWeights, Output
    from ..lora.operations.reweight import Strengths
    from ..lora.runtime.job import Run

# The library's own tables import torch, so we repeat them here. A test keeps them equal.
DTYPES = ("fp32", "fp16", "bf16", "fp8", "fp8_e5m2")
DORA_MEANINGS = ("trainer", "comfyui")
BACKENDS = ("auto", "triton", "torch")


class Files(argparse.Action):
    """Paths, in which `*` and `?` are expanded, because the shells of Windows do not do that."""

    def __call__(self, parser: Parser, args: Namespace, names: Any, flag: object = None) -> None:
        setattr(args, self.dest, [Path(x) for name in names for x in _expanded(name)])


def _expanded(name: str) -> list[str]:
    if os.path.lexists(name):
        return [name]
    # Brackets are common in the names of LoRAs, so they stand for themselves.
    return sorted(glob.glob(name.replace("[", "[[]"))) or [name]


def add_running(parser: Parser) -> None:
    group = parser.add_argument_group("running")
    group.add_argument("--device", default="auto", help="auto (default), cpu, cuda, cuda:1, mps")
    group.add_argument("--backend", choices=BACKENDS, default="auto", help="default: auto")
    group.add_argument("--json", action="store_true", help="print the report as one JSON object")


def read_run(args: Namespace) -> "Run":
    from ..lora.runtime.devices import named_device
    from ..lora.runtime.job import Run

    device = None if args.device == "auto" else named_device(args.device)
    return Run(device, args.backend, args.progress)


def add_writing(parser: Parser) -> None:
    group = parser.add_argument_group("writing")
    kinds = "a .safetensors file; a name with no extension makes a PEFT folder"
    group.add_argument("-o", "--out", type=output_name, required=True, help=kinds)
    group.add_argument(
        "--dtype", choices=DTYPES, help="default: the first input's; a merge avoids fp8"
    )
    group.add_argument("--force", action="store_true", help="replace an existing file")


def read_writing(args: Namespace) -> "Output":
    from ..lora.operations.file_jobs import Output
    from ..lora.runtime.dtypes import DTYPES

    return Output(args.out, DTYPES.get(args.dtype), getattr(args, "dialect", None), args.force)


def add_calibrated_limits(parser: Parser) -> None:
    add_limits(parser, by_effect=True)


def add_limits(parser: Parser, *, by_effect: bool = False) -> None:
    group = parser.add_argument_group("limit")
    group.add_argument(
        "--rank",
        type=number(int, lambda x: x >= 1, "a whole number from 1 up"),
        metavar="N",
        help="at most N components in each layer; beside another limit, a cap",
    )
    one = group.add_mutually_exclusive_group()
    one.add_argument(
        "--energy", type=SHARE, metavar="F", help="keep this share of each layer's energy"
    )
    one.add_argument(
        "--max-error",
        type=_ERROR,
        metavar="F",
        help="the smallest file whose error is at most F",
    )
    if by_effect:
        purpose = "with --calibrated: the smallest file whose effect error is at most F"
        one.add_argument("--max-effect-error", type=_ERROR, metavar="F", help=purpose)
        purpose = "use the calibration that Calibrate LoRA has kept beside each file"
        group.add_argument("--calibrated", action="store_true", help=purpose)
    one.add_argument(
        "--size-mb",
        type=MEGABYTES,
        metavar="N",
        help="the least error in a file of at most N million bytes",
    )


def read_limits(args: Namespace, *, required: bool = True) -> "Limits":
    names = "rank", "energy", "max_error", "size_mb", "max_effect_error"
    limits: dict[str, Any] = {name: getattr(args, name, None) for name in names}
    if required and all(value is None for value in limits.values()):
        args.parser.error("give a limit: --rank, --energy, --max-error or --size-mb")
    from ..lora.core.limits import Limits

    return Limits(**limits)


def add_scaling(parser: Parser) -> None:
    group = parser.add_argument_group("weights")
    rules = 'by block or pattern: "attn2=0, *blocks.4=0.5"'
    group.add_argument("--blocks", default="", metavar="RULES", help=rules)
    for flag, side in (("--strength-model", "model"), ("--strength-clip", "text encoders")):
        group.add_argument(flag, type=float, default=1.0, metavar="W", help=f"on the {side}")


def read_scaling(args: Namespace) -> "Strengths":
    from ..lora.operations.reweight import Strengths

    return Strengths(args.strength_model, args.strength_clip, args.blocks)


def add_weights(parser: Parser) -> None:
    parser.add_argument(
        "--weights",
        type=number(float, lambda _: True, "numbers after the files, as in 0.7 0.3"),
        nargs="+",
        metavar="W",
        help="one for each LoRA; default: 1 each",
    )


def read_weights(args: Namespace) -> list[float] | None:
    if args.weights and len(args.weights) != len(args.files):
        args.parser.error(f"there are {len(args.files)} files but {len(args.weights)} weights")
    return args.weights


def add_scaling_of_each(parser: Parser) -> None:
    each = "one for all LoRAs, or one for each"
    clip, blocks = f"on the text encoders; {each}", f"weights by block or pattern; {each}"
    parser.add_argument("--strength-clip", type=float, nargs="+", metavar="W", help=clip)
    parser.add_argument("--blocks", nargs="+", metavar="RULES", help=blocks)


def read_scaled_files(args: Namespace) -> list[tuple[Path, "Strengths"]]:
    """Each file with its scaling. Its weight multiplies that."""
    count, clips, blocks = len(args.files), args.strength_clip or [1.0], args.blocks or [""]
    for flag, values in (("--strength-clip", clips), ("--blocks", blocks)):
        if len(values) not in (1, count):
            args.parser.error(f"{flag} takes one value or {count}, not {len(values)}")
    from ..lora.operations.reweight import Strengths

    return [
        (path, Strengths(1.0, clips[n % len(clips)], blocks[n % len(blocks)]))
        for n, path in enumerate(args.files)
    ]


def add_base(parser: Parser) -> None:
    parser.add_argument(
        "--base",
        type=Path,
        metavar="CHECKPOINT",
        help="the base model, for a DoRA or a trained head",
    )
    add_dora(parser)


def read_base(args: Namespace) -> "BaseWeights | None":
    if args.dora and not args.base:
        args.parser.error("--dora needs --base")
    from ..lora.operations.file_jobs import BaseWeights

    return args.base and BaseWeights(args.base, args.dora)


def add_dora(parser: Parser) -> None:
    purpose = "apply a DoRA as its trainer does (default, with a warning) or as ComfyUI does"
    parser.add_argument("--dora", choices=DORA_MEANINGS, help=purpose)


def add_partial(parser: Parser) -> None:
    purpose = "go on without the tensors that cannot be used, and count them in the error"
    parser.add_argument("--partial", action="store_true", help=purpose)


def add_index(parser: Parser) -> None:
    purpose = "where files are remembered; default: in your cache folder"
    parser.add_argument("--index", type=Path, metavar="FILE", help=purpose)


def add_model(parser: Parser) -> None:
    parser.add_argument(
        "--model",
        type=Path,
        metavar="CHECKPOINT",
        help="match names and shapes to this model, whose header alone is read",
    )


def output_name(text: str) -> str:
    """It stays text: a `Path` would lose the final slash that asks for a folder."""
    if not text:
        raise argparse.ArgumentTypeError("expected a name")
    return text


def number(
    kind: Callable[[str], float], valid: Callable[[float], bool], expected: str
) -> Callable[[str], float]:
    """An argparse type that tells a wrong value what was `expected`."""

    def parse(text: str) -> float:
        with suppress(ValueError):
            if valid(kind(text)):
                return kind(text)
        raise argparse.ArgumentTypeError(f"expected {expected}, not {text!r}")

    return parse


MEGABYTES = number(float, lambda x: 0 < x < float("inf"), "a number above 0")
_ERROR = number(float, lambda x: 0 <= x < 1, "a number from 0 to below 1 (5% is 0.05)")
SHARE = number(float, lambda x: 0 < x <= 1, "a number above 0 and at most 1")
