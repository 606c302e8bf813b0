"""A LoRA on a running model, as a branch beside each module, which changes none of its weights."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..core.errors import LoraError
from ..core.layers import LowRank
from ..core.notes import Note, first_few, warning
from ..core.value import Lora
from ..families import rows
from .sites import Placement, Site
from .state import keep_statistics, repeatable, swap

CONVOLUTIONS = nn.Conv1d, nn.Conv2d, nn.Conv3d
_CONVOLVE = {1: functional.conv1d, 2: functional.conv2d, 3: functional.conv3d}
_WIDE_FLOATS = torch.float16, torch.bfloat16, torch.float32, torch.float64
_MOST_VALUES = 2**31  # of all plain factors. Those of a LoKr can be larger than its model.


class Branch:
    """Adds strength · up · down · x to a module's output, less what its weight holds already."""

    def __init__(self, site: Site, layer: LowRank, in_weight: bool) -> None:
        self.site, self.layer, self.in_weight = site, layer, in_weight
        self.strength = 1.0
        self.was_called = False
        # Is given the module's input, down · x, and the outputs that the layer changes.
        self.watch: Callable[[Tensor, Tensor, list[Tensor]], None] | None = None
        self._moved: dict[str, Tensor] = {}

    def __call__(self, module: nn.Module, arguments: tuple[Any, ...], y: Any) -> Tensor | None:
        if not (arguments and self._suits(x := arguments[0], y)):
            return None
        gain = (self.strength - self.in_weight) * self.layer.scale
        if self.was_called and not (gain or self.watch):
            return None
        if (scale := getattr(module, "pre_quant_scale", None)) is not None:
            x = x * scale.to(x)  # as a quantised layer does, once it is called
        down = self._factor("down", y)
        if isinstance(module, CONVOLUTIONS):
            down = down.reshape(len(down), -1, *module.kernel_size)
            z, outputs = module._conv_forward(x.to(y.dtype), down, None), y
            if z.shape[2:] != y.shape[2:]:  # it pads in a way of its own
                return None
        else:
            y = y.contiguous()
            z, outputs = x.reshape(-1, x.shape[-1]).to(y.dtype) @ down.T, y.view(-1, y.shape[-1])
        self.was_called = True
        if gain:
            self._add(outputs, z.to(y.dtype), gain)
        if self.watch:
            self.watch(x, z, [outputs[:, start:stop] for start, stop in self.site.placed])
        return y

    def _suits(self, x: Any, y: Any) -> bool:
        """Whether the module is seen to multiply this input by its weight."""
        module, inputs = self.site.module, self.layer.shape[1]
        if not (isinstance(x, Tensor) and isinstance(y, Tensor) and x.is_floating_point()):
            return False
        if isinstance(module, CONVOLUTIONS):
            return module.groups == 1 and x.ndim == len(module.kernel_size) + 2
        is_linear = x.shape[:-1] == y.shape[:-1] and x.shape[-1:] == (inputs,)
        return is_linear and self.site.parameter == "weight"

    def _add(self, outputs: Tensor, z: Tensor, gain: float) -> None:
        up = self._factor("up", outputs)
        runs = up.split([stop - start for start, stop in self.site.placed])
        for run, (start, stop) in zip(runs, self.site.placed, strict=True):
            part = outputs if stop - start == outputs.shape[1] else outputs[:, start:stop]
            if axes := z.ndim - 2:
                part.add_(_CONVOLVE[axes](z, run.reshape(*run.shape, *[1] * axes)), alpha=gain)
            else:
                part.addmm_(z, run.T, alpha=gain)

    def _factor(self, side: str, like: Tensor) -> Tensor:
        if side in self._moved:
            return self._moved[side].to(like)
        stored = getattr(self.layer, side)
        if side == "up" and self.site.taken != [(0, len(stored))]:
            stored = rows.take(stored, self.site.taken)
        moved = stored.to(like)
        # Where the weight holds the layer, its `up` is needed for a few passes only.
        if not (stored.requires_grad or (self.in_weight and side == "up")):
            self._moved[side] = moved
        return moved

    def change(self) -> Tensor:
        """The dense change to the module's weight."""
        site, weight = self.site, getattr(self.site.module, self.site.parameter)
        delta = rows.take(self.layer.dense().detach(), site.taken)
        delta = rows.add_rows([delta], [site.placed], weight.numel() // delta.shape[1])
        return delta.T if site.is_transposed else delta


@contextmanager
def applied(
    model: nn.Module, lora: Lora, placement: Placement, *, in_weights: bool = False
) -> Iterator[list[Branch]]:
    """The model with the LoRA on. With `in_weights` it has it already: the branches add nothing.

    A layer whose module the model's first call does not call, as with an expert or a compiled
    model, goes into a copy of its weight.
    """
    used = dict.fromkeys(site.layer for site in placement.sites)
    if sum(lora.layers[x].rank * sum(lora.layers[x].shape) for x in used) > _MOST_VALUES:
        cause = "as plain factors it is too large to run beside the model: resize it to rank 256"
        raise LoraError(cause, file=lora.name)
    plain = {name: lora.layers[name].low_rank() for name in used}
    branches = [Branch(site, plain[site.layer], in_weights) for site in placement.sites]
    with ExitStack() as undo:
        keep_statistics(undo, model)
        for branch in branches:
            undo.enter_context(branch.site.module.register_forward_hook(branch))
        if not in_weights:
            _fall_back_on_weights(undo, model, branches)
            for vector in placement.vectors:
                _add_to_weight(undo, *vector)
        yield branches


def _fall_back_on_weights(undo: ExitStack, model: nn.Module, branches: list[Branch]) -> None:
    """After the model's first call, puts each branch that did not act into its module's weight.

    The model may have read such a weight without calling its module, so that call is made again.
    """
    repeats: list[Callable[[], Any]] = []

    def before(_: nn.Module, args: Any, kwargs: Any) -> None:
        repeats[:] = [repeatable(model, args, kwargs)]

    def after(*_: Any) -> Any:
        for hook in hooks:
            hook.remove()
        repeat, missed = repeats.pop(), [x for x in branches if not x.was_called]
        for x in missed:
            x.in_weight = _add_to_weight(undo, x.site.module, x.site.parameter, x.change())
        return repeat() if any(x.in_weight for x in missed) else None

    hooks = [
        undo.enter_context(model.register_forward_pre_hook(before, with_kwargs=True)),
        # It comes first, so that the model's own hooks get the output that counts.
        undo.enter_context(model.register_forward_hook(after, prepend=True)),
    ]


def _add_to_weight(undo: ExitStack, module: nn.Module, name: str, change: Tensor) -> bool:
    """Whether the parameter could be changed, which a quantised one cannot."""
    weight = getattr(module, name).detach()
    if type(weight) is not Tensor or weight.dtype not in _WIDE_FLOATS:
        return False
    total = weight + change.to(weight.device, torch.float32).reshape(weight.shape)
    swap(undo, module._parameters, name, nn.Parameter(total.to(weight.dtype), requires_grad=False))
    return True


def unapplied_warnings(lora: Lora, placement: Placement, branches: list[Branch]) -> list[Note]:
    """Names the layers that had no effect on the runs so far."""
    idle = (x.site.layer for x in branches if not (x.was_called or x.in_weight))
    return left_out(lora, [*placement.lacking, *dict.fromkeys(idle)])


def left_out(lora: Lora, names: list[str]) -> list[Note]:
    """The warning for a run without these layers, if there are any."""
    if not names:
        return []
    cause = f"ran without {len(names):,} of its layers, which the model did not take"
    return [warning("not_applied", f"{lora.name} {cause}: {first_few(names)}.", names)]
