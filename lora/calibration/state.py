"""Putting back what a call changes: a model's tensors, its arguments and the random state."""

from collections.abc import Callable
from contextlib import ExitStack
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map


def swap(undo: ExitStack, slots: dict[str, Any], name: str, value: Tensor) -> None:
    """Puts a tensor among a module's parameters or buffers, until `undo` closes."""
    undo.callback(slots.__setitem__, name, slots[name])
    slots[name] = value


def keep_statistics(undo: ExitStack, model: nn.Module) -> None:
    """A batch norm in training mode updates its statistics in every call, so it gets copies."""
    for module in model.modules():
        if module.training and getattr(module, "track_running_stats", False):
            for name, buffer in module.named_buffers(recurse=False):
                swap(undo, module._buffers, name, buffer.clone())


def gpus_of(model: nn.Module) -> list[int]:
    return sorted({x.device.index for x in model.parameters() if x.is_cuda})


def repeatable(model: nn.Module, args: Any, kwargs: Any) -> Callable[[], Any]:
    """Given a call that is about to be made, a function that makes it again from the same start."""

    def copied(x: Any) -> Any:
        if isinstance(x, Tensor):
            return x.clone()
        # A language model appends to the cache of keys and values that it is given.
        return deepcopy(x) if type(x).__name__.endswith("Cache") else x

    args, kwargs = tree_map(copied, (args, kwargs))
    on_cpu = torch.get_rng_state()
    on_gpus = {gpu: torch.cuda.get_rng_state(gpu) for gpu in gpus_of(model)}

    def repeat() -> Any:
        torch.set_rng_state(on_cpu)
        for gpu, state in on_gpus.items():
            torch.cuda.set_rng_state(state, gpu)
        return model.forward(*args, **kwargs)

    return repeat
