"""Saving a verb's result, so that its limit and its report are those of what is on the disk."""

import math
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from ..lora.core.value import Lora
from ..lora.files import DTYPES
from ..lora.operations.save import check_target, is_peft, save
from .arguments import LIMITS
from .terminal import progress_bar
from .wording import Json

Output = str | Path


def make_and_write(
    make: Callable[[dict[str, Any]], tuple[Lora, Json]], out: Output, args: Namespace
) -> Json:
    """`make` takes the limits and the dtype, as keywords of `resize`."""
    folder = is_peft(check_target(out, args.force))
    limits = {name: getattr(args, name) for name in LIMITS}
    limits |= {"dtype": DTYPES[args.dtype]} if args.dtype else {}
    lora, report = make(limits)
    # A budget counts one file. A PEFT folder has other keys, and a configuration too.
    while folder and args.size_mb and (size := _folder_mb(lora)) > args.size_mb:
        limits["size_mb"] *= args.size_mb / size * 0.9995
        lora, report = make(limits)
    return write(lora, report, out, args)


def write(lora: Lora, report: Json | None, out: Output, args: Namespace) -> Json:
    """Save, and add the file and what its rounding lost to the report of the work before it."""
    options: dict[str, Any] = {"dtype": DTYPES.get(args.dtype), "force": args.force}
    options["dialect"] = getattr(args, "dialect", None)
    if report is None:  # saving is all the work
        options |= {"device": args.device, "backend": args.backend}
    elif args.backend == "torch":  # otherwise it is rounded as best suits where it now lies
        options["backend"] = "torch"
    with progress_bar("write") as progress:
        saved: Json = save(lora, out, progress=progress, **options)
    if report is None:
        return saved
    rounding = {layer["name"]: layer["error"] for layer in saved["layers"]}
    return {
        **report,
        **{field: saved[field] for field in ("output", "bytes", "dtype", "dialect")},
        "notes": [*report["notes"], *(x for x in saved["notes"] if x not in lora.notes)],
        "warnings": [*report["warnings"], *saved["warnings"]],
        "error": _both(report["error"], saved["error"]),
        "layers": [
            {**layer, "error": _both(layer["error"], rounding.get(layer["name"], 0.0))}
            for layer in report["layers"]
        ],
    }


def _folder_mb(lora: Lora) -> float:
    with TemporaryDirectory() as trial:
        save(lora, trial)
        return sum(file.stat().st_size for file in Path(trial).iterdir()) / 1e6


def _both(cut: float, rounding: float) -> float:
    """Rounding acts on what the cut kept, at right angles to what it lost."""
    return math.hypot(cut, rounding * math.sqrt(max(1 - cut**2, 0)))
