"""The whole job on two small LoRAs that are made on the spot."""

import os
from collections.abc import Callable
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from ..lora.core.reports import Report
from ..lora.core.value import Lora
from ..lora.files import from_state_dict, load
from ..lora.operations.save import save
from .wording import Outcome

_STEPS = (
    "inspect a.safetensors",
    "compare a.safetensors b.safetensors",
    "resize a.safetensors -o small.safetensors --max-error 0.05",
    "align b.safetensors --to a.safetensors -o aligned.safetensors",
    "merge a.safetensors aligned.safetensors -o merged.safetensors --weights 1 0.5",
)
_BLOCKS, _WIDTH, _RANK = 4, 256, 16


def demonstrate(run: Callable[[list[str]], Outcome]) -> Outcome:
    """`run` takes the arguments of a command. The report has the merge's layers and error."""
    with TemporaryDirectory() as name:
        folder = Path(name)
        a, b = _training_run(1), _training_run(2)
        save(a, folder / "a.safetensors")
        save(b, folder / "b.safetensors")
        steps = [
            run([str(folder / x) if x.endswith(".safetensors") else x for x in step.split()])
            for step in _STEPS
        ]
        merged = load(folder / "merged.safetensors")
    wanted = _dense(a) + 0.5 * _dense(b)
    gap = float((_dense(merged) - wanted).norm() / wanted.norm())
    parts = [
        f"Two made-up runs of one concept, rank {_RANK}, in a folder that is now removed.",
        *(f"$ lora-spectra {step}\n{done.text}" for step, done in zip(_STEPS, steps, strict=True)),
        f"Checked against dense matrices: the merged file is a + 0.5 b to {gap:.0e}.",
    ]
    report = {x: steps[-1].report[x] for x in (*Report.__annotations__, "layers", "error")}
    report |= {"command": "demo", "steps": [step.report for step in steps]}
    return Outcome(report, "\n\n".join(parts).replace(f"{folder}{os.sep}", ""))


def _training_run(seed: int) -> Lora:
    """A common concept, some noise of its own, and its own rotation of the factors."""
    concept, own = torch.Generator().manual_seed(0), torch.Generator().manual_seed(seed)

    def factor() -> torch.Tensor:
        common, noise = (torch.randn(_WIDTH, _RANK, generator=g) for g in (concept, own))
        return 0.02 * (common + 0.8 * noise)

    tensors = {}
    for block, part in product(range(_BLOCKS), ("query", "key", "value")):
        strengths = (0.45 + 0.12 * block) ** torch.arange(_RANK)
        turn = torch.linalg.qr(torch.randn(_RANK, _RANK, generator=own)).Q
        stem = f"diffusion_model.blocks.{block}.attention.{part}"
        tensors[f"{stem}.lora_up.weight"] = factor() * strengths @ turn
        tensors[f"{stem}.lora_down.weight"] = (factor() @ turn).T
    return from_state_dict(tensors, name="demo")


def _dense(lora: Lora) -> torch.Tensor:
    return torch.stack([lora.layers[name].dense() for name in sorted(lora.layers)])
