"""Running a library function as ComfyUI expects: on its device, with its progress bar."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from threading import Timer
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch

from ...lora.core.reports import InspectReport
from ...lora.core.value import Lora
from ...lora.operations.inspect import inspect
from ...lora.runtime.devices import free_memory
from ...lora.runtime.shelf import Shelf, host_shelf

T = TypeVar("T")

_SHELF_SECONDS = 1.0
_shelf = Shelf()
_clearing: Timer | None = None

# A slider or a dragged cut leaves a node's inputs as they were, so each LoRA is analysed once.
_analyses: WeakKeyDictionary[Lora, dict[torch.dtype, InspectReport]] = WeakKeyDictionary()


def work(function: Callable[..., T], *arguments: Any, **keywords: Any) -> T:
    """What `function` returns, when it is also given ComfyUI's `device` and `progress`."""
    import comfy.model_management

    # Otherwise the library chooses: the current GPU, in what loaded models leave or give up.
    device = "cpu" if comfy.model_management.get_torch_device().type == "cpu" else None
    token = free_memory.set(comfy.model_management.free_memory)
    try:
        with _shelving():
            return function(*arguments, **keywords, device=device, progress=progress_bar())
    finally:
        free_memory.reset(token)
        comfy.model_management.soft_empty_cache()


@contextmanager
def _shelving() -> Iterator[None]:
    """Factors stay on the GPU for the next node. A node cannot tell whether one follows, so they
    go a moment after the last."""
    global _clearing
    if _clearing:
        _clearing.cancel()
    token = host_shelf.set(_shelf)
    try:
        yield
    finally:
        host_shelf.reset(token)
        if _shelf.kept:
            _clearing = Timer(_SHELF_SECONDS, clear_shelf)
            _clearing.start()


def clear_shelf() -> None:
    """Gives back the GPU memory that a chain of nodes has kept, as before a model is loaded."""
    if _shelf.kept:
        _shelf.kept.clear()
        torch.cuda.empty_cache()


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
