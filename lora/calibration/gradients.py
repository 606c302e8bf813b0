"""Getting gradients from a model that was loaded only for sampling, within the free memory.

Such a model has three problems, and each has a context manager here. Its weights may have been made
in inference mode (`frozen`). It may change tensors in place (`copying`). And its activations may
not fit into the memory (`recomputed`).
"""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import psutil
import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten
from torch.utils.checkpoint import checkpoint

from ..attachment.attachment import keep_statistics, swap
from ..attachment.placement import Term
from ..core.errors import LoraError
from ..runtime.devices import free_gpu_bytes

_MEMORY_MARGIN = 1.3  # A step needs this many times the memory of the tensors that it saves.


@contextmanager
def frozen(model: nn.Module) -> Iterator[None]:
    """Gives the model weights that need no gradient, and that a backward pass may read.

    It may not read weights that were made in inference mode, as ComfyUI's are. So each weight is
    replaced by a new tensor on the same memory.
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
                        vars(alias).update(vars(x))  # ComfyUI keeps attributes on weights.
                        swap(undo, slots, name, alias)
        keep_statistics(undo, model)
        yield


@contextmanager
def recomputed(model: nn.Module, terms: Iterable[Term]) -> Iterator[int]:
    """Turns on gradient checkpointing for each block that has a term. Yields how many those are."""
    paths = {match[0] for x in terms if (match := re.match(r".*?\.\d+(?=\.)", x.path))}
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

    # Only reentrant checkpointing works with `copying`. It needs an input that takes a gradient.
    outputs = checkpoint(flat, torch.empty(0, requires_grad=True), *leaves, use_reentrant=True)
    return tree_unflatten(outputs, layouts[0])


def _is_weight(model: nn.Module) -> Callable[[Tensor], bool]:
    addresses = {x.data_ptr() for x in model.parameters() if type(x) is nn.Parameter}
    return lambda x: type(x) is not Tensor or x.data_ptr() in addresses


def copying(model: nn.Module) -> saved_tensors_hooks:
    """Saves copies of the activations for the backward pass, in case the model overwrites them."""
    is_weight = _is_weight(model)
    return saved_tensors_hooks(lambda x: x if is_weight(x) else x.detach().clone(), lambda x: x)


@torch.enable_grad()
def try_a_step(
    model: nn.Module,
    predict: Callable[[], Tensor],
    factors: list[Tensor],
    terms: list[Term],
    device: torch.device,
) -> bool:
    """Tries one backward pass, and returns whether it needs `recomputed`. A failure is an error."""
    state = 3 * sum(x.nbytes for x in factors)  # the gradients, and Adam's two means
    try:
        with ExitStack() as saving:
            free, saved = free_bytes(device), _saved_bytes(model, predict)
            if recomputes := _MEMORY_MARGIN * saved + state > free:
                blocks = saving.enter_context(recomputed(model, terms))
                saved = _saved_bytes(model, predict) + 2 * saved // max(blocks, 2)
            if (needed := _MEMORY_MARGIN * saved + state) > free:
                raise LoraError(
                    f"refit needs about {needed / 1e9:.2g} GB on {device}, and {free / 1e9:.2g} GB "
                    "are free. Calibrate on smaller images, or on fewer at a time"
                )
            predict().square().mean().backward()
    except RuntimeError as error:
        cause = str(error).partition("\n")[0]
        what = "memory is short" if "out of memory" in cause else "it cannot be differentiated"
        raise LoraError(f"cannot refit on this model, since {what}: {cause}") from error
    return recomputes


def _saved_bytes(model: nn.Module, forward: Callable[[], object]) -> int:
    """The bytes that `forward` would save for a backward pass. Here they are only counted."""
    is_weight, sizes = _is_weight(model), []

    def count(x: Tensor) -> None:
        sizes.append(0 if is_weight(x) else x.nbytes)

    with saved_tensors_hooks(count, lambda x: x):
        forward()
    return sum(sizes)


def free_bytes(device: torch.device) -> int:
    """The free memory of a device. A Mac's GPU shares that of the CPU."""
    return free_gpu_bytes(device) if device.type == "cuda" else psutil.virtual_memory().available
