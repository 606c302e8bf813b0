"""What each verb does: read, call the function of the same name, write."""

import math
from argparse import Namespace
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..lora.alignment import align
from ..lora.analysis import inspect
from ..lora.comparison import compare
from ..lora.devices import named_device
from ..lora.dora import to_plain
from ..lora.engine import Job
from ..lora.errors import LoraError
from ..lora.extraction import extract
from ..lora.files import DTYPES, load
from ..lora.merging import merge
from ..lora.resizing import resize
from ..lora.saving import check_target, save
from ..lora.value import Lora
from ..lora.weighting import parse_blocks, reweight
from . import folders, wording
from .arguments import LIMITS, parse
from .demo import demonstrate
from .page import render
from .terminal import progress_bar
from .wording import Json, Outcome, told


def perform(args: Namespace) -> Outcome:
    args.device = None if args.device == "auto" else named_device(args.device)
    return _VERBS[args.verb](args)


def _inspect(args: Namespace) -> Outcome:
    def one(path: Path, page: Path | None) -> Outcome:
        if page and page.exists() and not args.force:
            raise LoraError("it exists: --force replaces it", file=str(page))
        report = _call(inspect, args, _read(path, args))
        lines = wording.inspected(report)
        if page:
            page.write_text(render(report), "utf-8", errors="replace")
            lines.append(f"Wrote {page}.")
        return told(report, lines)

    if folders.is_collection(args.file):
        return folders.for_each("inspect", args.file, args.html, ".html", one)
    return one(args.file, args.html)


def _resize(args: Namespace) -> Outcome:
    def one(path: Path, out: Path) -> Outcome:
        def make(limits: dict[str, Any]) -> tuple[Lora, Json]:
            lora = _weighted(_read(path, args), args)
            return _call(resize, args, lora, **{"dtype": lora.dtype, **limits})

        return _make_to_limit(make, out, args)

    if folders.is_collection(args.file):
        return folders.for_each("resize", args.file, args.out, ".safetensors", one)
    return one(args.file, args.out)


def _align(args: Namespace) -> Outcome:
    for out in filter(None, (args.out, args.reference_out)):
        check_target(out, args.force)
    aligned, reference, report = _call(align, args, _read(args.file, args), _read(args.to, args))
    report = _saved(aligned, report, args.out, args)
    second = args.reference_out and _saved(reference, report, args.reference_out, args)["output"]
    report = {**report, "reference_output": second}
    return told(report, wording.written(report))


def _merge(args: Namespace) -> Outcome:
    def make(limits: dict[str, Any]) -> tuple[Lora, Json]:
        loras = [_read(path, args) for path in args.files]
        options = {
            "dtype": loras[0].dtype,
            **limits,
            **({"density": args.density} if args.density else {}),
        }
        return _call(merge, args, loras, args.weights, method=args.method, **options)

    return _make_to_limit(make, args.out, args)


def _compare(args: Namespace) -> Outcome:
    if any(map(folders.is_collection, args.files)):
        return folders.find_duplicates(args.files, lambda loras: _call(compare, args, loras))
    report = _call(compare, args, [_read(path, args) for path in args.files])
    return told(report, wording.compared(report))


def _convert(args: Namespace) -> Outcome:
    check_target(args.out, args.force)
    lora, report = _made_plain(load(args.file), args)
    lora = _weighted(lora, args)
    if report is None:
        layers = [
            {"name": name, "shape": [*layer.shape], "rank": layer.rank, "error": 0.0}
            for name, layer in lora.layers.items()
        ]
        job = Job([lora], "cpu", "torch", None)
        report = {**job.report("convert"), "error": 0.0, "layers": layers}
    return _write(lora, {**report, "command": "convert"}, args.out, args)


def _extract(args: Namespace) -> Outcome:
    def make(limits: dict[str, Any]) -> tuple[Lora, Json]:
        return _call(extract, args, args.base, args.tuned, seed=args.seed, **limits)

    return _make_to_limit(make, args.out, args)


def _demo(args: Namespace) -> Outcome:
    def run(arguments: list[str]) -> Outcome:
        step = parse(
            [*arguments, "--device", str(args.device or "auto"), "--backend", args.backend]
        )
        return perform(step)

    return demonstrate(run)


def _call(function: Callable[..., Any], args: Namespace, *inputs: Any, **options: Any) -> Any:
    with progress_bar(args.verb) as progress:
        return function(
            *inputs, device=args.device, backend=args.backend, progress=progress, **options
        )


def _make_to_limit(
    make: Callable[[dict[str, Any]], tuple[Lora, Json]], out: Path, args: Namespace
) -> Outcome:
    check_target(out, args.force)
    limits = {name: getattr(args, name) for name in LIMITS}
    limits |= {"dtype": DTYPES[args.dtype]} if args.dtype else {}
    outcome = _write(*make(limits), out, args)
    # A budget counts the keys of a file, and those of a PEFT folder can be longer.
    while args.size_mb and (excess := outcome.report["bytes"] / 1e6 - args.size_mb) > 0:
        limits["size_mb"] -= excess + 1e-4
        outcome = _write(*make(limits), out, Namespace(**{**vars(args), "force": True}))
    return outcome


def _read(path: Path, args: Namespace) -> Lora:
    return _made_plain(load(path, device=args.device), args)[0]


def _made_plain(lora: Lora, args: Namespace) -> tuple[Lora, Json | None]:
    """The LoRA, and the report of making it plain if it is a DoRA and there is a `--base`."""
    base = getattr(args, "base", None)
    if not base or all(layer.magnitude is None for layer in lora.layers.values()):
        return lora, None
    lora, report = _call(to_plain, args, lora, base)
    note = f"The DoRA was made plain, at an error of {wording.percent(report['error'])}."
    return replace(lora, notes=(*lora.notes, note)), report


def _weighted(lora: Lora, args: Namespace) -> Lora:
    blocks = parse_blocks(args.blocks)
    return reweight(lora, model=args.model, text_encoder=args.text_encoder, blocks=blocks)


def _write(lora: Lora, report: Json, out: Path, args: Namespace) -> Outcome:
    report = _saved(lora, report, out, args)
    return told(report, wording.written(report))


def _saved(lora: Lora, report: Json, out: Path, args: Namespace) -> Json:
    """Save, and add the file and what its rounding lost to the report."""
    dtype, dialect = DTYPES.get(args.dtype), getattr(args, "dialect", None)
    with progress_bar("write") as progress:
        saved = save(lora, out, dtype=dtype, dialect=dialect, force=args.force, progress=progress)
    rounding = {layer["name"]: layer["error"] for layer in saved["layers"]}
    return {
        **report,
        **{field: saved[field] for field in ("bytes", "dtype", "dialect")},
        "output": str(saved["path"]),
        "notes": [*report["notes"], *(x for x in saved["notes"] if x not in report["notes"])],
        "error": _both(report["error"], saved["error"]),
        "layers": [
            {**layer, "error": _both(layer["error"], rounding.get(layer["name"], 0.0))}
            for layer in report["layers"]
        ],
    }


def _both(cut: float, rounding: float) -> float:
    """Rounding acts on what the cut kept, at right angles to what it lost."""
    return math.hypot(cut, rounding * math.sqrt(max(1 - cut**2, 0)))


_VERBS: dict[str, Callable[[Namespace], Outcome]] = {
    "inspect": _inspect,
    "resize": _resize,
    "align": _align,
    "merge": _merge,
    "compare": _compare,
    "convert": _convert,
    "extract": _extract,
    "demo": _demo,
}
