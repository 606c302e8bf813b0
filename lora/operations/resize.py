"""Making a LoRA smaller, at the least possible error."""

from dataclasses import replace
from functools import partial

import torch

from ..core.errors import LoraError
from ..core.limits import Limits
from ..core.reports import CutReport
from ..core.value import Lora
from ..runtime.devices import Device
from ..runtime.engine import Job, Progress
from ..spectral.cut import Cut, decompose_alone


def resize(
    lora: Lora,
    *,
    rank: int | None = None,
    energy: float | None = None,
    max_error: float | None = None,
    size_mb: float | None = None,
    dtype: torch.dtype | None = None,
    device: Device = None,
    backend: str = "auto",
    progress: Progress = None,
) -> tuple[Lora, CutReport]:
    """Keep the strongest singular components of each layer, as balanced factors.

    With `dtype`, the factors are rounded to it and the reported error includes that. Without,
    they stay in float32, and a budget counts on their being saved as `lora.dtype`.
    """
    limits = Limits(rank, energy, max_error, size_mb)
    if not limits.given():
        raise LoraError("give a limit: rank, energy, max_error or size_mb")
    job = Job([lora], device, backend, progress)
    draft, decompose = drafted(lora), partial(decompose_alone, job)
    return job.run(
        lambda: Cut(job, job.batches(cap=rank), decompose, draft, limits, dtype).result("resize")
    )


def drafted(lora: Lora) -> Lora:
    """The LoRA with a resize in its recipe, which takes room in the file too."""
    return replace(lora, recipe=(*lora.recipe, {"command": "resize", "inputs": [lora.name]}))
