"""Running a library function as ComfyUI expects: on its device, and with its progress bar."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from weakref import WeakKeyDictionary

import torch

from ...lora.core.reports import CheckReport, InspectReport
from ...lora.core.value import Lora
from ...lora.operations.check import check
from ...lora.operations.inspect import inspect_lora
from ...lora.runtime.job import Run

# This much GPU memory holds a few batches. ComfyUI moves part of a model away only if less is free.
_WANTED_FREE_BYTES = 400 * 2**20

# A slider or a dragged limit leaves a node's inputs as they were, so each LoRA is analysed once.
_analyses: WeakKeyDictionary[Lora, dict[torch.dtype, InspectReport]] = WeakKeyDictionary()
_checks: WeakKeyDictionary[Lora, CheckReport] = WeakKeyDictionary()


@contextmanager
def host_run() -> Iterator[Run]:
    """The `Run` for a verb inside a node. Afterwards, torch gives its GPU memory back."""
    import comfy.model_management as management

    device = management.get_torch_device()
    if device.type == "cuda" and management.get_free_memory(device) < _WANTED_FREE_BYTES:
        management.free_memory(_WANTED_FREE_BYTES, device)
    try:
        yield Run("cpu" if device.type == "cpu" else None, progress=progress_bar())
    finally:
        management.soft_empty_cache()


def progress_bar() -> Callable[[int, int], None]:
    """A verb's `progress`, which moves ComfyUI's bar and stops the work if the run is cancelled."""
    import comfy.model_management
    import comfy.utils

    bar = comfy.utils.ProgressBar(1)

    def progress(done: int, total: int) -> None:
        comfy.model_management.throw_exception_if_processing_interrupted()
        bar.update_absolute(done, total)

    return progress


def analysis(lora: Lora) -> InspectReport:
    """The whole report of `inspect`. The panels of later nodes use it too."""
    with host_run() as run:
        report = _analyses.setdefault(lora, {})[lora.dtype] = inspect_lora(lora, run, channels=True)
    return report


def in_comfyui(lora: Lora) -> CheckReport:
    """What ComfyUI's own loader does with the LoRA. Load and Analyse both show it."""
    if lora not in _checks:
        _checks[lora] = check(lora, ["comfyui"])
    return _checks[lora]


def spectra(lora: Lora, dtype: torch.dtype | None = None) -> InspectReport:
    """The part of an analysis that other nodes' panels draw, with the file sizes for this dtype."""
    known, dtype = _analyses.setdefault(lora, {}), dtype or lora.dtype
    if dtype not in known:
        with host_run() as run:
            known[dtype] = inspect_lora(replace(lora, dtype=dtype), run)
    return known[dtype]
