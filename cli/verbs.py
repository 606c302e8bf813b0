"""What each verb does: read, call the function of the same name, write."""

import math
from argparse import Namespace
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..lora.core.errors import LoraError, in_file
from ..lora.core.reports import Report
from ..lora.core.value import Lora
from ..lora.files import load
from ..lora.files.writer import replacing
from ..lora.operations.align import align
from ..lora.operations.compare import compare
from ..lora.operations.dora_to_lora import dora_to_lora
from ..lora.operations.extract import extract
from ..lora.operations.inspect import inspect
from ..lora.operations.merge.merging import merge
from ..lora.operations.resize import resize
from ..lora.operations.reweight import parse_blocks, reweight
from ..lora.operations.save import check_target
from ..lora.presentation.page import render
from ..lora.runtime.devices import named_device
from . import folders, wording
from .arguments import parse
from .demo import demonstrate
from .terminal import progress_bar
from .wording import Json, Outcome, told
from .writing import Output, make_and_write, write


def perform(args: Namespace) -> Outcome:
    args.device = None if args.device == "auto" else named_device(args.device)
    return _VERBS[args.verb](args)


def _inspect(args: Namespace) -> Outcome:
    def one(path: Path, page: Path | None) -> Outcome:
        if page and (page.is_dir() or page.suffix.lower() in folders.SUFFIXES):
            raise LoraError("--html needs a name for the page, such as page.html", file=str(page))
        if page and page.exists() and not args.force:
            raise LoraError("it exists already; --force replaces it", file=str(page))
        report = _call(inspect, args, _read(path, args))
        lines = wording.inspected(report)
        if page:
            page.parent.mkdir(parents=True, exist_ok=True)
            with in_file(page.name), replacing(page) as file:
                file.write(render(report).encode(errors="replace"))
            lines.append(f"Wrote {page}.")
        return told(report, lines)

    if folders.is_collection(args.file):
        return folders.for_each(args, args.html, ".html", one)
    return one(args.file, args.html)


def _resize(args: Namespace) -> Outcome:
    weighs = args.blocks or args.strength_model != 1 or args.strength_clip != 1

    def one(path: Path, out: Output) -> Outcome:
        def make(limits: dict[str, Any]) -> tuple[Lora, Json]:
            lora = load(path, device=args.device)
            options = {"dtype": lora.dtype, **limits}
            if _needs_base(lora, args) and not weighs:
                # In one step, the limit and the error are against the DoRA's own change.
                lora, report = _call(dora_to_lora, args, lora, args.base, **options)
                return lora, {**report, "command": "resize"}
            return _call(resize, args, _weighted(_plain(lora, args), args), **options)

        return _written(make_and_write(make, out, args))

    if folders.is_collection(args.file):
        return folders.for_each(args, Path(args.out), ".safetensors", one)
    return one(args.file, args.out)


def _align(args: Namespace) -> Outcome:
    for out in filter(None, (args.out, args.reference_out)):
        check_target(out, args.force)
    aligned, reference, report = _call(align, args, _read(args.file, args), _read(args.to, args))
    report = write(aligned, report, args.out, args)
    second = args.reference_out and write(reference, report, args.reference_out, args)["output"]
    return _written({**report, "reference_output": second})


def _merge(args: Namespace) -> Outcome:
    def make(limits: dict[str, Any]) -> tuple[Lora, Json]:
        loras = [_read(path, args) for path in args.files]
        options = {
            "dtype": loras[0].dtype,
            **limits,
            **({"density": args.density} if args.density else {}),
        }
        return _call(merge, args, loras, args.weights, method=args.method, **options)

    return _written(make_and_write(make, args.out, args))


def _compare(args: Namespace) -> Outcome:
    if any(map(folders.is_collection, args.files)):
        return folders.find_duplicates(args.files, lambda loras: _call(compare, args, loras))
    report = _call(compare, args, [_read(path, args) for path in args.files])
    return told(report, wording.compared(report))


def _convert(args: Namespace) -> Outcome:
    check_target(args.out, args.force)
    lora, report = load(args.file), None
    if _needs_base(lora, args):
        lora, report = _call(dora_to_lora, args, lora, args.base)
    lora = _weighted(lora, args)
    report = write(lora, report and _as_weighted(report, lora), args.out, args)
    return _written({**report, "command": "convert"})


def _as_weighted(report: Json, lora: Lora) -> Json:
    """The report of making a DoRA plain, once its layers have their weights as their scales."""
    layers = [
        {**x, "norm": x["norm"] * abs(lora.layers[x["name"]].scale)}
        for x in report["layers"]
        if x["name"] in lora.layers
    ]
    lost = math.hypot(*(x["norm"] * x["error"] for x in layers))
    error = lost and lost / math.hypot(*(x["norm"] for x in layers))
    common = {field: report[field] for field in Report.__annotations__}
    return {**common, "error": error, "layers": layers}


def _extract(args: Namespace) -> Outcome:
    def make(limits: dict[str, Any]) -> tuple[Lora, Json]:
        return _call(extract, args, args.base, args.tuned, seed=args.seed, **limits)

    return _written(make_and_write(make, args.out, args))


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


def _read(path: Path, args: Namespace) -> Lora:
    return _plain(load(path, device=args.device), args)


def _needs_base(lora: Lora, args: Namespace) -> bool:
    """Whether it is a DoRA, and there is a `--base` to make it plain with."""
    given = getattr(args, "base", None)
    return bool(given) and any(layer.magnitude is not None for layer in lora.layers.values())


def _plain(lora: Lora, args: Namespace) -> Lora:
    if not _needs_base(lora, args):
        return lora
    lora, report = _call(dora_to_lora, args, lora, args.base)
    note = (
        f"The DoRA was made plain at an error of {wording.percent(report['error'])}, "
        "which the reported error and any limit do not include."
    )
    return replace(lora, notes=(*lora.notes, note))


def _weighted(lora: Lora, args: Namespace) -> Lora:
    model, clip, blocks = args.strength_model, args.strength_clip, parse_blocks(args.blocks)
    return reweight(lora, strength_model=model, strength_clip=clip, blocks=blocks)


def _written(report: Json) -> Outcome:
    return told(report, wording.written(report))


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
