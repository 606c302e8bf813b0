"""What a full LoRA predicts on the calls that its calibration recorded, for another to learn."""

from collections.abc import Callable
from statistics import fmean
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..attachment.attachment import attached
from ..attachment.placement import Placement
from ..core.errors import LoraError
from ..core.value import Lora
from .calls import Call

_HELD_OUT = 5  # one call in this many
# A call at which the LoRA does little counts for more than its share, by this power.
_EVENING = 0.5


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
    held_out_effect: float  # the bare model's loss on those


def examples_of(
    model: nn.Module,
    lora: Lora,
    placement: Placement,
    device: torch.device,
    tick: Callable[[], None],
) -> Examples:
    """They are weighted so that the bare model's mean loss is 1. `tick` follows every call."""
    calls: list[Call] = [call for run in lora.calibration for call in run.calls]

    def predict(call: Call) -> Tensor:
        tick()
        return call(model, device).cpu()

    with attached(model, placement.terms):
        wanted = [predict(call) for call in calls]
    effects = [float((predict(x) - y).square().sum()) for x, y in zip(calls, wanted, strict=True)]
    first = min(_HELD_OUT // 2, len(calls) - 1)
    if not 0 < sum(effects[first::_HELD_OUT]) <= sum(effects) < torch.inf:
        cause = "it changes no prediction of this model, or makes one NaN, so it cannot be learnt"
        raise LoraError(cause, file=lora.name)
    weights = [(effect + 0.01 * fmean(effects)) ** -_EVENING for effect in effects]
    losses = [weight * effect for weight, effect in zip(weights, effects, strict=True)]
    found = zip(calls, wanted, weights, strict=True)
    training = [Example(call, device, y, weight / fmean(losses)) for call, y, weight in found]
    held_out = training[first::_HELD_OUT]
    del training[first::_HELD_OUT]
    return Examples(training, held_out, sum(losses[first::_HELD_OUT]) / fmean(losses))
