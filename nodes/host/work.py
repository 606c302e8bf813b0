"""Running a library function as ComfyUI expects: on its device, with its progress bar."""

from collections.abc import Callable
from typing import Any, TypeVar

from ...lora.core.reports import InspectReport
from ...lora.core.value import Lora
from ...lora.operations.inspect import inspect

T = TypeVar("T")


def work(function: Callable[..., T], *arguments: Any, **keywords: Any) -> T:
    """What `function` returns, when it is also given ComfyUI's `device` and `progress`."""
    import comfy.model_management
    import comfy.utils

    bar = comfy.utils.ProgressBar(1)

    def progress(done: int, total: int) -> None:
        comfy.model_management.throw_exception_if_processing_interrupted()
        bar.update_absolute(done, total)

    # Otherwise the library chooses: the current GPU, in the memory that loaded models leave free.
    device = "cpu" if comfy.model_management.get_torch_device().type == "cpu" else None
    try:
        return function(*arguments, **keywords, device=device, progress=progress)
    finally:
        comfy.model_management.soft_empty_cache()


def spectra(lora: Lora) -> InspectReport:
    """As much of an analysis as another node's panel draws."""
    return work(inspect, lora, channels=False)
