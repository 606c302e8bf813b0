"""Making a LoRA smaller, at the least possible error."""

from collections.abc import Callable

import torch

from ..core.arguments import check_lora
from ..core.limits import Floats, Limits
from ..core.notes import note
from ..core.recipe import earlier_error, new_step, resized_before_warning, size_limit
from ..core.reports import ResizeReport, with_notes
from ..core.value import Lora
from ..files.metadata import is_as_read
from ..runtime.batching import tabulate
from ..runtime.devices import Device
from ..runtime.job import Job, Progress, Run, run_job
from ..spectral.budget import Budget
from ..spectral.effect import Metric
from ..spectral.source import LayerSource
from ..spectral.truncation import truncate


def resize(
    lora: Lora,
    *,
    rank: int | None = None,
    energy: float | None = None,
    max_error: float | None = None,
    size_mb: float | None = None,
    max_effect_error: float | None = None,
    dtype: torch.dtype | None = None,
    device: Device = None,
    backend: str = "auto",
    progress: Progress = None,
) -> tuple[Lora, ResizeReport]:
    """Keep the strongest singular components of each layer, as balanced factors.

    For a LoRA from `calibrate`, the strongest are those that change the model's output most, and
    the report has an `effect_error` beside each `error`.

    Args:
        lora: The LoRA to resize. It is not changed.
        rank: The most components that a layer keeps. Beside another limit, it is a cap.
        energy: The share of its Σs² that each layer keeps.
        max_error: The largest error of the whole LoRA. The file is then as small as possible.
        size_mb: The largest size of the saved file. The error is then as small as possible.
        max_effect_error: For a calibrated LoRA, the largest effect error, as for `max_error`.
        dtype: Round the factors to this, and count that in the error. By default they stay in
            float32, and a limit assumes that they will be saved as `lora.dtype`.
        device: Where to work. By default where the tensors are, or on a GPU if that is faster.
        backend: "auto", "triton" or "torch".
        progress: Called with (done, total). An exception from it cancels the job.

    Returns:
        The smaller LoRA, and a report with the error of the whole, of each block and of each layer.
    """
    limits = Limits(rank, energy, max_error, size_mb, max_effect_error, dtype)
    return resize_lora(lora, limits, Run(device, backend, progress))


def resize_lora(lora: Lora, limits: Limits, run: Run) -> tuple[Lora, ResizeReport]:
    check_lora(lora)
    limits.required()
    source = LayerSource(tabulate([lora]), metric=Metric.of(lora.calibration, lora.layers))

    def work(job: Job) -> tuple[Lora, ResizeReport]:
        return truncate(job, source, limits, lora, new_step("resize", lora))

    result, report = run_job(work, source.table.workload, run)
    warnings = resized_before_warning(earlier_error(lora.recipe), report["error"])
    return result, with_notes(report, warnings)


def with_metadata_within_limit(lora: Lora, change: Callable[[Lora], Lora], run: Run) -> Lora:
    """`change(lora)`, for a change that makes the metadata much larger, as a preview does.

    If the LoRA has just been resized to a size, it loses a little more, so that it still fits.
    """
    size_mb = size_limit(lora.recipe)
    if size_mb is None or is_as_read(lora):
        return change(lora)
    smaller, report = resize_lora(change(lora), Limits(size_mb=size_mb), run)
    if not report["error"]:
        return change(lora)
    text = (
        f"To fit in {size_mb:g} MB with its new metadata, it was resized once more, "
        f"with a further error of {report['error']:.2%}."
    )
    return change(smaller).with_notes(note("resized_for_metadata", text))


def resize_budget(
    lora: Lora, spectra: Floats, dtype: torch.dtype | None = None, effects: Floats | None = None
) -> Budget:
    """What `resize` would choose from, given the layers' singular values."""
    step = new_step("resize", lora)
    return Budget.of(lora, step, lora.layers, spectra, dtype=dtype, effects=effects)
