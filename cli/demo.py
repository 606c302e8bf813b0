"""Make two small LoRAs and run the whole job on them."""

import os
from argparse import ArgumentParser, Namespace
from pathlib import Path
from tempfile import TemporaryDirectory

from ..lora.core.reports import build_report
from ..lora.presentation.text import remarks
from .terminal import Outcome

GROUPS = ()
_STEPS = (
    "inspect a.safetensors",
    "compare a.safetensors b.safetensors",
    "resize a.safetensors -o small.safetensors --max-error 0.05",
    "align b.safetensors --to a.safetensors -o aligned.safetensors",
    "merge a.safetensors aligned.safetensors -o merged.safetensors --weights 1 0.5",
)


def add_flags(parser: ArgumentParser) -> None:
    """It has none of its own."""


def run(args: Namespace) -> Outcome:
    """The report has the merge's layers and error, and the reports of all steps."""
    from ..lora.files.loading import load
    from ..lora.operations.save import save
    from .arguments import build_parser
    from .demo_loras import dense, training_run

    a, b, steps = training_run(1), training_run(2), []
    lines = ["Two made-up runs of one concept, in a folder that is now removed.", ""]
    with TemporaryDirectory() as name:
        folder = Path(name)
        save(a, folder / "a.safetensors")
        save(b, folder / "b.safetensors")
        for step in _STEPS:
            words = [str(folder / x) if x.endswith(".safetensors") else x for x in step.split()]
            words += ["--device", args.device, "--backend", args.backend]
            parsed = build_parser().parse_args(words, Namespace(progress=args.progress))
            report, told = parsed.run(parsed)
            steps.append(report)
            lines += [f"$ lora-spectra {step}", *told, *remarks(report), ""]
        merged, wanted = dense(load(folder / "merged.safetensors")), dense(a) + 0.5 * dense(b)
    gap = float((merged - wanted).norm() / wanted.norm())
    lines.append(f"Checked against dense matrices: the merged file is a + 0.5 b to {gap:.0e}.")
    common = build_report(
        "demo", report["inputs"], backend=report["backend"], device=report["device"]
    )
    lines = [line.replace(f"{folder}{os.sep}", "") for line in lines]
    return {**common, "layers": report["layers"], "error": report["error"], "steps": steps}, lines
