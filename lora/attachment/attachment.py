"""Applying LoRAs to a `torch.nn.Module` for a while, without changing its own weights.

A `Term` is one layer of a LoRA at the module that it changes, and its gain is its current strength.
Most terms run in forward hooks, which `branches.py` explains. The others are added to a copy of
their weight, and the model uses that copy meanwhile.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from ..core.layers import map_factors
from ..core.notes import Note
from ..core.value import Lora
from ..families import rows
from ..spectral.dora import rescaled
from .branches import Branches
from .placement import COMPILED, Placement, Term, left_out

_WIDE_FLOATS = torch.float16, torch.bfloat16, torch.float32, torch.float64

Slot = tuple[nn.Module, str]  # a module, and the name of one of its parameters


class Attachment:
    """Some LoRAs' terms on a model, each with a gain that starts at 1. `attached` makes one."""

    def __init__(self, terms: Sequence[Term], in_weights: set[Slot], patched_gain: float) -> None:
        """The terms at the parameters `in_weights` get no branch. `patched_gain` is the gain with
        which a host has already added all terms to the weights."""
        self.terms = list(terms)
        self.branches = Branches([x for x in terms if (x.module, x.parameter) not in in_weights])
        self._gains = dict.fromkeys(terms, 1.0)
        self._patched_gain = patched_gain
        # For each weight that is replaced by a copy: its terms, and the original.
        self._copied: dict[Slot, tuple[list[Term], Any]] = {}
        # The terms that need a copy of a weight that is quantised, or that is not in memory.
        self._unchangeable: list[Term] = []

    def set_gains(self, gains: dict[Term, float]) -> None:
        """Changes the gains of these terms, from the model's next call on."""
        changed = {(x.module, x.parameter) for x in gains if gains[x] != self._gains[x]}
        self._gains |= gains
        self.branches.set_gains(lambda term: self._gains[term] - self._patched_gain)
        for slot in changed & self._copied.keys():
            self._write_weight(slot)

    def warnings(self, lora: Lora, placement: Placement) -> list[Note]:
        """Names the layers of this LoRA that the model lacks, or that are `unapplied`."""
        return left_out(lora, [*placement.lacking, *(term.name for term in self.unapplied())])

    def unapplied(self) -> list[Term]:
        """The terms that should have changed the model's output so far, and did not."""
        return [*self._unchangeable, *self.branches.missed()]

    def copy_weights(self, terms: Sequence[Term]) -> None:
        """Puts these terms into copies of their weights, and takes them out of the branches."""
        by_slot: dict[Slot, list[Term]] = {}
        for term in terms:
            by_slot.setdefault((term.module, term.parameter), []).append(term)
        for (module, name), own in by_slot.items():
            weight = getattr(module, name)
            if (
                type(weight.detach()) is Tensor
                and weight.dtype in _WIDE_FLOATS
                and not weight.is_meta
            ):
                self._copied[module, name] = own, weight
                self._write_weight((module, name))
            else:
                self._unchangeable += own
        self.branches.drop(terms)

    def restore_weights(self) -> None:
        for module, name in self._copied:
            module._parameters[name] = self._original((module, name))

    def _original(self, slot: Slot) -> nn.Parameter:
        """The weight that a copy replaces, moved and cast as the model has been since then."""
        (_, original), current = self._copied[slot], getattr(*slot)
        if not current.is_meta:
            original.data = original.data.to(current)
        return original

    def _write_weight(self, slot: Slot) -> None:
        """The terms apply in turn, so that a DoRA sees the changes before it, as in ComfyUI."""
        (module, name), (terms, _), original = slot, self._copied[slot], self._original(slot)
        total = original.detach().to(torch.promote_types(original.dtype, torch.float32), copy=True)
        view = total.T if terms[0].is_transposed and name == "weight" else torch.atleast_1d(total)
        for term in terms:
            layer = map_factors(term.layer, lambda x: x.detach().to(total.device))
            change = rows.take(layer.dense(), term.taken).view(-1, *view.shape[1:])
            if (magnitude := layer.magnitude) is not None:
                magnitude = magnitude if len(magnitude) == 1 else rows.take(magnitude, term.taken)
                change, _ = rescaled(rows.take(view, term.placed).float(), change, magnitude)
            pieces = change.split([stop - start for start, stop in term.placed])
            for piece, (start, stop) in zip(pieces, term.placed, strict=True):
                view[start:stop].add_(piece, alpha=self._gains[term])
        module._parameters[name] = nn.Parameter(total.to(original.dtype), requires_grad=False)


@contextmanager
def attached(
    model: nn.Module, terms: Sequence[Term], *, already_patched: bool = False
) -> Iterator[Attachment]:
    """The model has these terms inside this block, and is as it was afterwards.

    With `already_patched`, a host has put them into the weights. Then only a change of a gain is
    added, and only for the terms that can be branches.
    """
    # A compiled model does not call hooks that were added after it was compiled.
    compiled = any(COMPILED in f"{k}." or x._compiled_call_impl for k, x in model.named_modules())
    in_weights = {(x.module, x.parameter) for x in terms if compiled or not x.can_branch}
    attachment = Attachment(terms, in_weights, patched_gain=float(already_patched))
    with ExitStack() as undo:
        keep_statistics(undo, model)
        undo.callback(attachment.restore_weights)
        undo.callback(attachment.branches.release)
        undo.enter_context(attachment.branches.hooked())
        if not already_patched:
            attachment.copy_weights([x for x in terms if (x.module, x.parameter) in in_weights])
            undo.enter_context(attachment.branches.watching_reads())
            _check_first_call(undo, model, attachment)
        attachment.set_gains({})  # This hands the first gains to the branches.
        yield attachment


def _check_first_call(undo: ExitStack, model: nn.Module, attachment: Attachment) -> None:
    """If the first call skips a branch, its terms go into the weight and the call is repeated."""
    repeats: list[Callable[[], Any]] = []

    def before(_: nn.Module, args: Any, kwargs: Any) -> None:
        repeats[:] = [_repeatable(model, args, kwargs)]

    def after(*_: Any) -> Any:
        for hook in hooks:
            hook.remove()
        repeat, missed = repeats.pop(), attachment.branches.missed()
        attachment.copy_weights(missed)
        return repeat() if missed else None  # None keeps the output of the first call.

    hooks = [
        undo.enter_context(model.register_forward_pre_hook(before, with_kwargs=True)),
        # It runs first, so that the model's own hooks get the output of the repeated call.
        undo.enter_context(model.register_forward_hook(after, prepend=True)),
    ]


def _repeatable(model: nn.Module, args: Any, kwargs: Any) -> Callable[[], Any]:
    """For a call that is about to be made, a function that makes it again from the same state."""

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
