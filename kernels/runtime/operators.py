"""The kernels as custom operators of torch, which `torch.compile` and `torch.func` can follow.

`torch.library.custom_op` is not used: its first call imports the compiler, which takes seconds, and
`torch.func.grad` refuses the derivatives that it registers.
"""

from collections.abc import Callable
from functools import partial, wraps
from itertools import count
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch._C import _functorch
from torch.autograd.forward_ad import unpack_dual

from .dispatch import or_torch

Run = TypeVar("Run", bound=Callable[..., Any])

# ComfyUI and pip can each load a copy of this package into one process, so a name may be taken.
_NAMES = ("lora_spectra" + "_" * copies for copies in count())
NAMESPACE = next(name for name in _NAMES if not hasattr(getattr(torch.ops, name), "matmul"))
_library = torch.library.Library(NAMESPACE, "FRAGMENT")


def wants_gradient(*arguments: object) -> bool:
    """Whether any of them takes part in a backward or a forward derivative."""
    return any(_is_followed(x) for x in arguments if isinstance(x, Tensor))


def _is_followed(x: Tensor) -> bool:
    """Each transform of `torch.func` wraps a tensor once more, and hides what is inside."""
    if _functorch.is_functorch_wrapped_tensor(x) and _is_followed(_functorch.get_unwrapped(x)):
        return True
    if _functorch.is_batchedtensor(x):
        return False
    return (x.requires_grad and torch.is_grad_enabled()) or unpack_dual(x).tangent is not None


def is_traced() -> bool:
    """Whether this is within `torch.compile` or a transform of `torch.func`."""
    return torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active()


def _is_watched(arguments: tuple[Any, ...]) -> bool:
    """Whether anything needs to see the operator. A call through it outlasts a small kernel."""
    special = any(isinstance(x, Tensor) and type(x) is not Tensor for x in arguments)
    return special or is_traced() or torch._C._len_torch_dispatch_stack() > 0


def operator(
    schema: str,
    shapes: Callable[..., Any],
    derivative: Callable[..., Any] | None,
    *,
    batched: bool = True,
) -> Callable[[Run], Run]:
    """Makes a function an operator with this schema, which falls back to torch if a kernel fails.

    `shapes` gives empty results of the right sizes. `derivative` gives the function's results by
    steps that autograd can follow. Both take the function's arguments. With `batched`, the first
    axis of all tensors, in and out, is one of independent items.
    """

    def register(run: Run) -> Run:
        name = _library.define(schema)
        op, guarded = getattr(getattr(torch.ops, NAMESPACE), name).default, or_torch(run)

        def compute(*arguments: Any) -> Any:
            results = guarded(*arguments)  # `shapes` promises them without gaps
            if isinstance(results, tuple):
                return tuple([x.contiguous() for x in results])
            return None if results is None else results.contiguous()

        def differentiate(*arguments: Any) -> Any:
            if derivative and wants_gradient(*arguments):
                return derivative(*arguments)
            with torch._C._AutoDispatchBelowAutograd():
                return op(*arguments)

        @wraps(run)
        def call(*arguments: Any) -> Any:
            if torch.compiler.is_compiling():
                return op(*arguments)
            # `torch.func` can follow an `autograd.Function` only outside of an operator.
            if derivative and wants_gradient(*arguments):
                return derivative(*arguments)
            return (op if _is_watched(arguments) else compute)(*arguments)

        _library.impl(name, compute, "CompositeExplicitAutograd")
        _library.impl(name, shapes, "Meta")
        _library.impl(name, differentiate, "Autograd")
        rule = partial(_folded, call) if batched else partial(_looped, call, op._schema)
        torch.library.register_vmap(op, rule, lib=_library)
        return cast(Run, call)

    return register


def _in_front(size: int, x: Any, axis: int | None) -> Any:
    """An argument with the axis that `vmap` maps over as its first."""
    if not isinstance(x, Tensor):
        return x
    return x.expand(size, *x.shape) if axis is None else x.movedim(axis, 0)


def _folded(
    call: Callable[..., Any], info: Any, axes: tuple[int | None, ...], *arguments: Any
) -> Any:
    """The rule for `vmap` that joins its axis and the batch axis, so that one call does it all."""
    moved = [_in_front(info.batch_size, *each) for each in zip(arguments, axes, strict=True)]
    sizes = moved[0].shape[:2]
    results = call(*(x.flatten(0, 1) if isinstance(x, Tensor) else x for x in moved))
    if isinstance(results, Tensor):
        return results.unflatten(0, sizes), 0
    return tuple(x.unflatten(0, sizes) for x in results), 0


def _looped(
    call: Callable[..., Any], schema: Any, info: Any, axes: tuple[int | None, ...], *arguments: Any
) -> Any:
    """The rule for `vmap` that makes one call for each item."""
    for stated, x, axis in zip(schema.arguments, arguments, axes, strict=True):
        if stated.alias_info and x is not None and axis is None:
            raise ValueError(f"{stated.name} is written to, so vmap must map over it too")
    moved = [_in_front(info.batch_size, *each) for each in zip(arguments, axes, strict=True)]
    items = ([x[i] if isinstance(x, Tensor) else x for x in moved] for i in range(info.batch_size))
    results = [call(*item) for item in items]
    if results[0] is None:
        return None, None
    return tuple(map(torch.stack, zip(*results, strict=True))), 0
