"""LoRAs as a branch beside each module of a running model, which changes none of its weights.

A linear layer with LoRAs computes W·x + Σ gain · up·(down·x). A forward hook adds that sum to the
module's output. The factors of all LoRAs are joined, so any number of them cost two products.
Changing a gain changes only a short vector.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from ...kernels.branch import add_branch
from ...kernels.ragged import to_device
from ..core.layers import Kronecker, LowRank, factors
from .joining import Joined, Segment, join, join_all
from .placement import CONVOLUTIONS, Term

_CONVOLVE = {1: functional.conv1d, 2: functional.conv2d, 3: functional.conv3d}


class Branch:
    """The forward hook of one module, which adds all of its terms."""

    def __init__(self, terms: list[Term]) -> None:
        self.terms, self.module = terms, terms[0].module
        self.was_called = False  # whether the hook has had a call that it could add its terms to
        self.joined: Joined | None = None
        self.scales = [0.0] * len(terms)  # each term's gain times its layer's scale
        # The scales on the device: for each segment, one for each component. None until sent.
        self.gains: list[Tensor] | None = None

    def set_gains(self, gains: Sequence[float]) -> None:
        scales = [gain * term.layer.scale for gain, term in zip(gains, self.terms, strict=True)]
        if scales != self.scales:
            self.scales, self.gains = scales, None

    def __call__(self, module: nn.Module, arguments: tuple[Any, ...], y: Any) -> Tensor | None:
        """Adds the terms to the module's output `y`, in place. None leaves that as it is."""
        if not self._is_plain_call(arguments, y):
            return None
        watched = [i for i, term in enumerate(self.terms) if term.watch]
        if self.was_called and not (watched or any(self.scales)):
            return None
        x, joined = arguments[0], self._joined_like(y)
        if (smoothing := getattr(module, "pre_quant_scale", None)) is not None:
            x = x * smoothing.to(x)  # A quantised layer does this to its input when it is called.
        outputs = y
        if not isinstance(module, CONVOLUTIONS):
            y = y.contiguous()
            x, outputs = x.reshape(-1, x.shape[-1]), y.view(-1, y.shape[-1])
        hidden = self._product(x.to(y.dtype), joined.down) if joined.places else outputs
        if outputs.ndim > 2 and not self._pads_as_declared(x, hidden, outputs, joined):
            return None
        self.was_called = True
        if any(self.scales):
            self._add_low_rank(outputs, hidden.to(y.dtype), joined.segments)
            for i, layer in joined.others.items():
                self._add_unjoined(outputs, x.to(y.dtype), self.terms[i], layer, self.scales[i])
        for i in watched:
            term, own = self.terms[i], hidden[:, joined.places[i]]
            assert term.watch
            term.watch(x, own, [outputs[:, start:stop] for start, stop in term.placed])
        return y

    def hold(self, joined: Joined | None) -> None:
        """Keeps these factors for the next calls. None frees the ones it has."""
        self.joined, self.gains = joined, None

    def _joined_like(self, y: Tensor) -> Joined:
        if self.joined and self.joined.is_on(y.device, y.dtype):
            return self.joined
        joined = join(self.terms, y.device, y.dtype)
        # Factors that are being trained change with every step, so they are joined for each call.
        trained = any(x.requires_grad for term in self.terms for x in factors(term.layer))
        self.hold(None if trained else joined)
        return joined

    def _is_plain_call(self, arguments: tuple[Any, ...], y: Any) -> bool:
        """Whether the module got one input, and gave outputs that its weight could make of it."""
        x = arguments[0] if len(arguments) == 1 else None
        if not (isinstance(x, Tensor) and isinstance(y, Tensor) and x.is_floating_point()):
            return False
        if isinstance(self.module, CONVOLUTIONS):
            return x.ndim == len(self.module.kernel_size) + 2
        return x.shape[:-1] == y.shape[:-1]

    def _pads_as_declared(self, x: Tensor, hidden: Tensor, y: Tensor, joined: Joined) -> bool:
        """False for a convolution that pads its input itself, as a causal one does. Its branch
        would give an output of another size."""
        if not joined.places and any(isinstance(a, Kronecker) for a in joined.others.values()):
            assert isinstance(self.module, CONVOLUTIONS)
            empty = x[:0, :1]  # With no samples, this computes only the shape.
            hidden = self._product(empty, empty.new_zeros(1, *self.module.kernel_size))
        return hidden.shape[2:] == y.shape[2:]

    def _product(self, x: Tensor, weight: Tensor) -> Tensor:
        """What the module would make of x with this other weight, and no bias."""
        if not isinstance(self.module, CONVOLUTIONS):
            return functional.linear(x, weight)
        weight = weight.reshape(len(weight), -1, *self.module.kernel_size)
        return self.module._conv_forward(x, weight, None)

    def _add_low_rank(self, outputs: Tensor, hidden: Tensor, segments: list[Segment]) -> None:
        if self.gains is None:
            _send_gains({self: segments}, outputs.device)
        assert self.gains is not None
        for (start, stop, up, _, components, _), gains in zip(segments, self.gains, strict=True):
            own = hidden if components is None else hidden.index_select(1, components)
            part = outputs if stop - start == outputs.shape[1] else outputs[:, start:stop]
            if axes := outputs.ndim - 2:
                weight = (up * gains).to(own.dtype).reshape(*up.shape, *[1] * axes)
                part.add_(_CONVOLVE[axes](own, weight))
            else:
                add_branch(part, own, gains, up)

    def _add_unjoined(
        self, outputs: Tensor, x: Tensor, term: Term, layer: Any, scale: float
    ) -> None:
        """Adds a term that is not in the joined factors: a LoKr layer or a bias."""
        if not scale:
            return
        if isinstance(layer, Kronecker):
            change = self._kronecker_product(x, layer)
        else:
            change = layer.delta.view(1, -1, *[1] * (outputs.ndim - 2))
        if term.taken != [(0, change.shape[1])]:
            change = torch.cat([change[:, start:stop] for start, stop in term.taken], 1)
        pieces = change.split([stop - start for start, stop in term.placed], 1)
        for piece, (start, stop) in zip(pieces, term.placed, strict=True):
            outputs[:, start:stop].add_(piece, alpha=scale)

    def _kronecker_product(self, x: Tensor, layer: Kronecker) -> Tensor:
        """(outer ⊗ inner)·x: `inner` acts on each group of x's channels, and `outer` mixes them."""
        outer, inner = layer.outer.dense().to(x.dtype), layer.inner
        groups = x.reshape(len(x) * outer.shape[1], -1, *x.shape[2:])
        if isinstance(inner, LowRank) and x.ndim == 2:
            each = functional.linear(functional.linear(groups, inner.down), inner.up)
        else:
            each = self._product(groups, inner.dense().to(x.dtype))
        mixed = outer @ each.reshape(len(x), outer.shape[1], each.shape[1:].numel())
        return mixed.view(len(x), layer.shape[0], *each.shape[2:])


def _send_gains(branches: dict[Branch, list[Segment]], device: torch.device) -> None:
    """Gives each branch its `gains`, in one transfer for all."""
    parts = [np.take(b.scales, x.owners) for b, segments in branches.items() for x in segments]
    with np.errstate(over="ignore"):
        values = np.concatenate([[], *parts], dtype=np.float32)
    vectors = iter(to_device(values, device).split([len(part) for part in parts]))
    for branch, segments in branches.items():
        branch.gains = [next(vectors) for _ in segments]


class _WatchedParameters(dict[str, Any]):
    """Replaces a module's dict of parameters, and records whether any of them is read."""

    def __init__(self, parameters: dict[str, Any]) -> None:
        super().__init__(parameters)
        self.was_read = False

    def __getitem__(self, name: str) -> Any:
        self.was_read = True
        return super().__getitem__(name)


class Branches:
    """The branches of a whole model, for terms that all `can_branch`."""

    def __init__(self, terms: Sequence[Term]) -> None:
        by_module: dict[nn.Module, list[Term]] = {}
        for term in terms:
            by_module.setdefault(term.module, []).append(term)
        self.all = [Branch(own) for own in by_module.values()]

    def set_gains(self, gain: Callable[[Term], float]) -> None:
        """The gains hold from the next call of each module on."""
        changed: dict[torch.device, dict[Branch, list[Segment]]] = {}
        for branch in self.all:
            branch.set_gains([gain(term) for term in branch.terms])
            if (joined := branch.joined) and branch.gains is None:
                changed.setdefault(joined.down.device, {})[branch] = joined.segments
        for device, branches in changed.items():
            _send_gains(branches, device)

    def drop(self, terms: Collection[Term]) -> None:
        """Permanently switches off each branch that has any of these terms."""
        dropped = set(terms)
        for branch in self.all:
            if dropped.intersection(branch.terms):
                branch.set_gains([0.0] * len(branch.terms))
                branch.hold(None)
        self.all = [branch for branch in self.all if dropped.isdisjoint(branch.terms)]

    def numel(self) -> int:
        """How many values all factors have together."""
        return sum(x.numel() for b in self.all for term in b.terms for x in factors(term.layer))

    def move_to(self, device: torch.device, dtype: torch.dtype, earlier: "Branches") -> None:
        """Joins all factors on the device. It reuses those of `earlier`, which then holds none."""
        held = {branch.module: branch.joined for branch in earlier.all if branch.joined}
        earlier.release()
        joined = join_all([branch.terms for branch in self.all], held, device, dtype)
        for branch, own in zip(self.all, joined, strict=True):
            branch.hold(own)

    def release(self) -> None:
        """Frees the joined factors."""
        for branch in self.all:
            branch.hold(None)

    @contextmanager
    def hooked(self) -> Iterator[None]:
        """The model has the branches inside this block."""
        with ExitStack() as undo:
            for branch in self.all:
                # It comes first, because the module's other hooks must see the changed output.
                undo.enter_context(branch.module.register_forward_hook(branch, prepend=True))
                branch.was_called = False
            yield

    @contextmanager
    def watching_reads(self) -> Iterator[None]:
        """Inside this block, `missed` can tell which weights the model has used."""

        def restore(module: nn.Module, original: dict[str, Any]) -> None:
            original.update(module._parameters)  # A host may have loaded new ones meanwhile.
            vars(module)["_parameters"] = original

        with ExitStack() as undo:
            for module in (branch.module for branch in self.all):
                undo.callback(restore, module, module._parameters)
                vars(module)["_parameters"] = _WatchedParameters(module._parameters)
            yield

    def missed(self) -> list[Term]:
        """The terms that were skipped: the model used their weight without a call that a hook saw.

        A module that the model has neither called nor read plays no part in its output.
        """
        idle = (branch for branch in self.all if not branch.was_called)
        skipped = (b for b in idle if getattr(b.module._parameters, "was_read", False))
        return [term for branch in skipped for term in branch.terms]
