"""Whether Triton runs on a device. Nothing imports it before a GPU, or a caller, asks."""

import logging
from collections.abc import Callable
from contextvars import ContextVar
from functools import cache, wraps
from importlib import import_module
from types import ModuleType
from typing import ParamSpec, TypeVar

import torch

from .building import KernelFailure, StillBuilding
from .cards import PROFILES

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

MOST_WIDTH = 1024  # of the Triton SVD

_log = logging.getLogger("lora_spectra")
_falling_back: ContextVar[bool] = ContextVar("falling_back", default=False)


@cache
def triton_code(name: str) -> ModuleType:
    """A module that imports Triton, by its name within `kernels`."""
    return import_module(f"..{name}", __package__)


@cache
def triton_imports() -> bool:
    try:
        import_module("triton")
    except ImportError:
        return False
    return True


@cache
def _obstacle(device: torch.device) -> str | None:
    try:
        triton_code("runtime.trial").launch_on(device)
    except (torch.cuda.OutOfMemoryError, StillBuilding):
        raise
    except Exception as error:  # a broken tool chain raises anything
        return f"Triton cannot run on {device}: {str(error).strip().partition(chr(10))[0]}"
    return None


@cache
def _preferred(device: torch.device) -> bool:
    if device.type != "cuda" or torch.version.hip:
        return False
    if torch.cuda.get_device_capability(device) < min(PROFILES):
        return False
    if obstacle := _obstacle(device):
        _log.warning("LoRA Spectra uses plain torch, which is slower. %s", obstacle)
    return obstacle is None


def uses_triton(device: torch.device, request: str = "auto") -> bool:
    """`auto` takes Triton on NVIDIA cards where a real launch works; `triton` insists."""
    if request != "triton":
        return request == "auto" and not _falling_back.get() and _preferred(device)
    if obstacle := _obstacle(device):
        raise RuntimeError(obstacle)
    return True


def or_torch(call: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """The call, made again with `auto` meaning torch if one of its kernels cannot run."""

    @wraps(call)
    def guarded(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        try:
            return call(*arguments, **keywords)
        except KernelFailure as error:
            cause = str(error)
        token = _falling_back.set(True)
        try:
            result = call(*arguments, **keywords)
        finally:
            _falling_back.reset(token)
        _say_once(f"LoRA Spectra uses plain torch, which is slower, where {cause}.")
        return result

    return guarded


@cache
def _say_once(warning: str) -> None:
    _log.warning(warning)
