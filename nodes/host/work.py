"""Running a library function as ComfyUI expects: on its device, with its progress bar."""

from collections.abc import Callable
from typing import Any, TypeVar

from ...lora.core.reports import InspectReport
from ...lora.core.value import Lora
from ...lora.operations.inspect import inspect
from ...lora.runtime.devices import free_memory

T = TypeVar("T")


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


def spectra(lora: Lora) -> InspectReport:
    """As much of an analysis as another node's panel draws."""
    return work(inspect, lora, channels=False)
