"""Recording the calls that a sampler makes to its model, so that we can repeat them later.

Calibration repeats a call with parts of the LoRA switched off, and `refit` trains on the calls. A
call's output is not kept. Only a fingerprint of it is, which tells whether a repeat gave the same.
"""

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

_MOST_BYTES = 64e6  # All recorded calls together may take this much of the CPU's memory,
_LEAST_CALLS = 4  # but we always keep this many.
_PER_IMAGE = 256  # A fingerprint has about this many values of each image.


@dataclass(frozen=True, eq=False)
class _Stored:
    """A tensor from a call's arguments, copied to the CPU."""

    value: Tensor
    with_model: bool  # whether it was on the model's device


@dataclass(frozen=True, eq=False)
class Call:
    """One recorded call of a model. Calling this object repeats it."""

    arguments: Any  # (args, kwargs), with a `_Stored` for each tensor
    autocast: torch.dtype | None
    device: torch.device
    fingerprint: Tensor  # (batch, values), of the output

    @property
    def batch(self) -> int:
        return len(self.fingerprint)

    def __call__(self, model: nn.Module, device: torch.device | None = None) -> Tensor:
        """The model's prediction in float32. The model gets copies, because it may change them."""
        device = device or self.device

        def restore(x: _Stored) -> Tensor:
            return x.value.to(device if x.with_model else x.value.device, copy=True)

        args, kwargs = tree_map_only(_Stored, restore, self.arguments)
        with torch.autocast(device.type, self.autocast, enabled=self.autocast is not None):
            return _prediction(model(*args, **kwargs)).float()

    def of_image(self, index: int) -> "Call":
        """The call for one image. It guesses which arguments are batches, so check with `gives`."""
        index %= self.batch

        def part(x: _Stored) -> _Stored:
            is_batch = x.value.shape[:1] == (self.batch,)
            return replace(x, value=x.value[index : index + 1]) if is_batch else x

        arguments = tree_map_only(_Stored, part, self.arguments)
        return replace(self, arguments=arguments, fingerprint=self.fingerprint[index : index + 1])

    def gives(self, prediction: Tensor) -> bool:
        """Whether this is what the model predicted when the call was recorded."""
        return is_repeat(_fingerprint(prediction), self.fingerprint)


class Recording:
    """A uniform random sample of a model's calls, in the order in which they were made."""

    def __init__(self) -> None:
        self.count = 0  # of all calls
        self.passes = 0  # the same, but a call with a batch of n images counts n times
        self.noise: Tensor | None = None  # the fingerprint of the model's first input
        # Each call with its bytes, by a random number. The highest is dropped when memory is full.
        self._kept: dict[float, tuple[Call, int]] = {}

    @property
    def calls(self) -> tuple[Call, ...]:
        return tuple(call for call, _ in self._kept.values())

    @contextmanager
    def of(self, model: nn.Module, each: Callable[[], object]) -> Iterator[None]:
        """Records the model's calls inside a `with` block, and calls `each` after every one."""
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
        if kind == "cpu":  # Only now do we know that the model is on the CPU, like all its inputs.
            arguments = tree_map_only(_Stored, lambda x: replace(x, with_model=True), arguments)
        autocast = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
        call = Call(arguments, autocast, output.device, _fingerprint(output))
        size = sum(x.value.nbytes for x in tree_leaves(arguments) if isinstance(x, _Stored))
        self.count, self.passes = self.count + 1, self.passes + call.batch
        self._kept[draw] = call, size
        while len(self._kept) > _LEAST_CALLS:
            if sum(size for _, size in self._kept.values()) <= _MOST_BYTES:
                break
            del self._kept[max(self._kept)]


def _prediction(output: Any) -> Tensor:
    """The first tensor of an output that is not a single number, such as `sample` or `logits`."""
    leaves = tree_leaves(list(output.values()) if isinstance(output, dict) else output)
    tensors = (x for x in leaves if isinstance(x, Tensor) and x.ndim and x.is_floating_point())
    if (first := next(tensors, None)) is None:
        raise LoraError(f"the model returns a {type(output).__name__} that holds no prediction")
    return first


def _noise_in(arguments: Any) -> Tensor | None:
    """The fingerprint of the first image in the first tensor that is too large to be a timestep."""
    tensors = (x for x in tree_leaves(arguments) if isinstance(x, Tensor) and x.is_floating_point())
    images = (x[:1] for x in tensors if x.ndim > 1 and x[0].numel() >= _PER_IMAGE)
    return next((_fingerprint(image)[0] for image in images), None)


def _fingerprint(prediction: Tensor) -> Tensor:
    values = prediction.detach().reshape(len(prediction), -1)
    # An odd step does not stay in one column of an image.
    step = (values.shape[1] // _PER_IMAGE) | 1
    return values[:, ::step].to("cpu", torch.float32, copy=True)
