"""Making a model that was loaded for sampling take gradients, in the memory that is free."""

import math
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten
from torch.utils.checkpoint import checkpoint

from ..attachment.attachment import keep_statistics, swap
from ..attachment.branches import Term


@contextmanager
def frozen(model: nn.Module) -> Iterator[None]:
    """The model with weights that need no gradient, and that a backward pass may read.

    It may not read those that were made in inference mode, as ComfyUI's are. Nothing is copied.
    """
    with ExitStack() as undo:
        for module in model.modules():
            slots: dict[str, Any]
            for slots in (module._parameters, module._buffers):
                for name, x in slots.items():
                    if x is None or type(x) not in (Tensor, nn.Parameter):
                        continue
                    if x.requires_grad or x.is_inference():
                        place = x.untyped_storage(), x.storage_offset(), x.shape, x.stride()
                        alias = torch.empty(0, dtype=x.dtype, device=x.device).set_(*place)
                        if type(x) is nn.Parameter:
                            alias = nn.Parameter(alias, requires_grad=False)
                        vars(alias).update(vars(x))  # a host may keep notes on its weights
                        swap(undo, slots, name, alias)
        keep_statistics(undo, model)
        yield


@contextmanager
def recomputed(model: nn.Module, terms: Iterable[Term]) -> Iterator[int]:
    """The model whose blocks keep only their inputs for the backward pass. Gives their number."""
    paths = {found[0] for x in terms if (found := re.match(r".*?\.\d+(?=\.)", x.path))}
    with ExitStack() as undo:
        for block in map(model.get_submodule, paths):
            for part in block if isinstance(block, nn.Sequential | nn.ModuleList) else [block]:
                if "forward" in vars(part):
                    undo.callback(setattr, part, "forward", part.forward)
                else:
                    undo.callback(delattr, part, "forward")
                part.forward = partial(_recomputing, part.forward)
        yield len(paths)


def _recomputing(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    leaves, layout = tree_flatten((args, kwargs))
    layouts = []

    def flat(_: Tensor, *leaves: Any) -> tuple[Any, ...]:
        # A block may add to its inputs in place.
        args, kwargs = tree_unflatten(tree_map_only(Tensor, Tensor.clone, leaves), layout)
        outputs, own = tree_flatten(forward(*args, **kwargs))
        layouts.append(own)
        return tuple(outputs)

    # Only the reentrant kind saves through `copying`. It needs an input that takes a gradient.
    outputs = checkpoint(flat, torch.empty(0, requires_grad=True), *leaves, use_reentrant=True)
    return tree_unflatten(outputs, layouts[0])


def _is_weight(model: nn.Module) -> Callable[[Tensor], bool]:
    addresses = {x.data_ptr() for x in model.parameters() if type(x) is nn.Parameter}
    return lambda x: type(x) is not Tensor or x.data_ptr() in addresses


def copying(model: nn.Module) -> saved_tensors_hooks:
    """Inside, a backward pass gets copies: models for sampling change their tensors in place."""
    is_weight = _is_weight(model)
    return saved_tensors_hooks(lambda x: x if is_weight(x) else x.detach().clone(), lambda x: x)


def saved_bytes(model: nn.Module, forward: Callable[[], object]) -> int:
    """What a backward pass through `forward` would need to be kept. This keeps none of it."""
    is_weight, sizes = _is_weight(model), []

    def count(x: Tensor) -> None:
        sizes.append(0 if is_weight(x) else x.nbytes)

    with saved_tensors_hooks(count, lambda x: x):
        forward()
    return sum(sizes)


def free_bytes(device: torch.device) -> float:
    """Infinite where the system does not say."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    info = Path("/proc/meminfo")
    found = info.is_file() and re.search(r"MemAvailable:\s*(\d+)", info.read_text())
    return 1024 * int(found[1]) if found else math.inf
