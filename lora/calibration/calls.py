"""Recording the calls that a sampler makes to its model, to make them again."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from ..core.calibration import is_repeat
from ..core.errors import LoraError

_MOST_BYTES = 64e6  # of all calls that are kept, in the CPU's memory
_LEAST_CALLS = 4
_MARKS = 256  # about this many of a picture's values are kept, to know it again


@dataclass(frozen=True, eq=False)
class _Stored:
    """A copy of a tensor among a call's arguments."""

    value: Tensor
    with_model: bool  # it was on the model's device


@dataclass(frozen=True, eq=False)
class Call:
    arguments: Any  # (args, kwargs), with a `_Stored` for each tensor
    autocast: torch.dtype | None
    device: torch.device
    marks: Tensor  # (batch, a few): some values of the output, to know it again

    @property
    def batch(self) -> int:
        return len(self.marks)

    def __call__(self, model: nn.Module, device: torch.device | None = None) -> Tensor:
        """The model's prediction, in float32. It gets copies, since a model may change them."""
        device = device or self.device

        def restore(x: _Stored) -> Tensor:
            return x.value.to(device if x.with_model else x.value.device, copy=True)

        args, kwargs = tree_map_only(_Stored, restore, self.arguments)
        with torch.autocast(device.type, self.autocast, enabled=self.autocast is not None):
            return _prediction(model(*args, **kwargs)).float()

    def of_picture(self, index: int) -> "Call":
        """The call for one of the batch. This is a guess: check it with `gives`."""
        index %= self.batch

        def part(x: _Stored) -> _Stored:
            is_batch = x.value.shape[:1] == (self.batch,)
            return replace(x, value=x.value[index : index + 1]) if is_batch else x

        arguments = tree_map_only(_Stored, part, self.arguments)
        return replace(self, arguments=arguments, marks=self.marks[index : index + 1])

    def gives(self, prediction: Tensor) -> bool:
        """Whether this is what the model predicted when the call was recorded."""
        return is_repeat(_marks(prediction), self.marks)


class Recording:
    """An even sample of a model's calls, in their order."""

    def __init__(self) -> None:
        self.count = 0  # of all calls
        self.passes = 0  # the same, with each picture of a batch counted
        self.noise: Tensor | None = None  # as `Observation` has it
        self._kept: dict[float, tuple[Call, int]] = {}  # by a random draw; with their bytes

    @property
    def calls(self) -> tuple[Call, ...]:
        return tuple(call for call, _ in self._kept.values())

    @contextmanager
    def of(self, model: nn.Module, each: Callable[[], object]) -> Iterator[None]:
        """Records inside this block, and calls `each` after every call."""
        random = np.random.default_rng(0)
        pending: list[Any] = []  # the arguments of the call that is under way

        def before(_: nn.Module, args: Any, kwargs: Any) -> None:
            def store(x: Tensor) -> _Stored:
                return _Stored(x.detach().to("cpu", copy=True), x.device.type != "cpu")

            if not self.count:
                self.noise = _noise_in((args, kwargs))
            pending[:] = [tree_map_only(Tensor, store, (args, kwargs))]

        def after(_: nn.Module, args: Any, output: Any) -> None:
            self._keep(random.random(), pending.pop(), _prediction(output))
            each()

        with (
            model.register_forward_pre_hook(before, with_kwargs=True, prepend=True),
            model.register_forward_hook(after),
        ):
            yield

    def _keep(self, draw: float, arguments: Any, output: Tensor) -> None:
        kind = output.device.type
        if kind == "cpu":
            arguments = tree_map_only(_Stored, lambda x: replace(x, with_model=True), arguments)
        autocast = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
        call = Call(arguments, autocast, output.device, _marks(output))
        size = sum(x.value.nbytes for x in tree_leaves(arguments) if isinstance(x, _Stored))
        self.count, self.passes = self.count + 1, self.passes + call.batch
        self._kept[draw] = call, size
        while len(self._kept) > _LEAST_CALLS:
            if sum(size for _, size in self._kept.values()) <= _MOST_BYTES:
                break
            del self._kept[max(self._kept)]


def _prediction(output: Any) -> Tensor:
    """The first tensor of an output that is no single number, such as `sample` or `logits`."""
    leaves = tree_leaves(list(output.values()) if isinstance(output, dict) else output)
    found = (x for x in leaves if isinstance(x, Tensor) and x.ndim and x.is_floating_point())
    if (first := next(found, None)) is None:
        raise LoraError(f"the model returns a {type(output).__name__} that holds no prediction")
    return first


def _noise_in(arguments: Any) -> Tensor | None:
    """Marks of the first picture in the first float tensor that is too large to be a timestep."""
    tensors = (x for x in tree_leaves(arguments) if isinstance(x, Tensor) and x.is_floating_point())
    return next((_marks(x[:1])[0] for x in tensors if x.ndim > 1 and x[0].numel() >= _MARKS), None)


def _marks(prediction: Tensor) -> Tensor:
    values = prediction.detach().reshape(len(prediction), -1)
    return values[:, :: max(1, values.shape[1] // _MARKS) | 1].to("cpu", torch.float32, copy=True)
