"""Running a library function as ComfyUI expects: on its device, with its progress bar."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch

from ...lora.core.reports import InspectReport
from ...lora.core.value import Lora
from ...lora.operations.inspect import inspect
from ...lora.runtime.devices import free_memory

T = TypeVar("T")

# A slider or a dragged cut leaves a node's inputs as they were, so each LoRA is analysed once.
_analyses: WeakKeyDictionary[Lora, dict[torch.dtype, InspectReport]] = WeakKeyDictionary()


def work(function: Callable[..., T], *arguments: Any, **keywords: Any) -> T:
    """What `function` returns, when it is also given ComfyUI's `device` and `progress`."""
    import comfy.model_management

    # Otherwise the library chooses: the current GPU, in what loaded models leave or give up.
    device = "cpu" if comfy.model_management.get_torch_device().type == "cpu" else None
    token = free_memory.set(comfy.model_management.free_memory)
    try:
        return function(*arguments, **keywords, device=device, progress=progress_bar())
    finally:
        free_memory.reset(token)
        comfy.model_management.soft_empty_cache()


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
    """The whole report of `inspect`, which then serves the panels of later nodes too."""
    report = _analyses.setdefault(lora, {})[lora.dtype] = work(inspect, lora)
    return report


def spectra(lora: Lora, dtype: torch.dtype | None = None) -> InspectReport:
    """As much of an analysis as another node's panel draws, with the sizes for this dtype."""
    known, dtype = _analyses.setdefault(lora, {}), dtype or lora.dtype
    if dtype not in known:
        known[dtype] = work(inspect, replace(lora, dtype=dtype), channels=False)
    return known[dtype]
