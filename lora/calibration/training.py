"""Training one LoRA to predict what other, larger LoRAs predict. `refit` does this distillation.

An example is a call that a full LoRA's calibration recorded, with that LoRA's prediction for it.
"""

import math
from collections.abc import Callable, Iterator
from statistics import fmean
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ..attachment.attachment import attached
from ..attachment.placement import Placement
from ..core.errors import LoraError
from ..core.value import Lora
from .calls import Call

_HELD_OUT = 5  # One call in this many is not trained on, and is used to measure the error.
# A call's loss is divided by this power of the LoRA's effect on it, so that no call dominates.
_BALANCING_POWER = 0.5
_WARM_UP_STEPS = 5


class Example(NamedTuple):
    call: Call
    device: torch.device
    wanted: Tensor  # the full LoRA's prediction, on the CPU
    weight: float

    def loss(self, model: nn.Module) -> Tensor:
        miss = self.call(model, self.device) - self.wanted.to(self.device)
        return self.weight * miss.square().sum()


class Examples(NamedTuple):
    training: list[Example]
    held_out: list[Example]
    held_out_effect: float  # the summed loss on `held_out` when the model has no LoRA


def examples_of(
    model: nn.Module,
    lora: Lora,
    placement: Placement,
    device: torch.device,
    tick: Callable[[], None],
) -> Examples:
    """A calibrated LoRA's examples, weighted so that the mean loss without any LoRA is 1.

    `tick` is called before every call of the model.
    """
    calls: list[Call] = [call for run in lora.calibration for call in run.calls]

    def predict(call: Call) -> Tensor:
        tick()
        return call(model, device).cpu()

    with attached(model, placement.terms):
        wanted = [predict(call) for call in calls]
    effects = [float((predict(x) - y).square().sum()) for x, y in zip(calls, wanted, strict=True)]
    first = min(_HELD_OUT // 2, len(calls) - 1)  # the first call that is held out
    if not 0 < sum(effects[first::_HELD_OUT]) <= sum(effects) < torch.inf:
        cause = "it changes no prediction of this model, or makes one NaN, so refit cannot use it"
        raise LoraError(cause, file=lora.name)
    weights = [(effect + 0.01 * fmean(effects)) ** -_BALANCING_POWER for effect in effects]
    losses = [weight * effect for weight, effect in zip(weights, effects, strict=True)]
    each = zip(calls, wanted, weights, strict=True)
    training = [Example(call, device, y, weight / fmean(losses)) for call, y, weight in each]
    held_out = training[first::_HELD_OUT]
    del training[first::_HELD_OUT]
    return Examples(training, held_out, sum(losses[first::_HELD_OUT]) / fmean(losses))


def held_out_error(model: nn.Module, examples: list[Examples], tick: Callable[[], None]) -> float:
    """The model's prediction error on the held-out examples, as the mean over the full LoRAs."""

    def loss(example: Example) -> float:
        tick()
        return float(example.loss(model))

    return fmean(math.sqrt(sum(map(loss, x.held_out)) / x.held_out_effect) for x in examples)


def train(
    model: nn.Module, factors: list[Tensor], examples: list[Examples], steps: int, rate: float
) -> Iterator[None]:
    """Trains the factors with Adam on a cosine schedule, and yields after each step.

    A factor's learning rate is `rate` times the size of its typical entry.
    """
    sizes = [float(x.detach().square().mean().sqrt()) for x in factors]
    optimiser = torch.optim.Adam([{"params": [x]} for x in factors], betas=(0.9, 0.99), eps=1e-12)
    random = np.random.default_rng(0)
    orders = [_shuffled(x.training, random) for x in examples]
    for step in range(steps):
        share = min((step + 1) / _WARM_UP_STEPS, (1 + math.cos(math.pi * step / steps)) / 2)
        for group, size in zip(optimiser.param_groups, sizes, strict=True):
            group["lr"] = rate * share * size
        optimiser.zero_grad()
        for order in orders:
            next(order).loss(model).backward()
        # A step that overflows in half precision is left out.
        if torch.nn.utils.clip_grad_norm_(factors, math.inf).nan_to_num(math.inf) < math.inf:
            optimiser.step()
        yield


def _shuffled(examples: list[Example], random: np.random.Generator) -> Iterator[Example]:
    while True:
        yield from (examples[index] for index in random.permutation(len(examples)))
