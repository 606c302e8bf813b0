"""LoRAs as a branch beside each module of a running model, which changes none of its weights.

A linear layer with LoRAs computes W·x + Σ gain · up·(down·x). A forward hook adds that sum to the
module's output. The factors of all LoRAs are joined, so any number of them cost two products.
Changing a gain changes only a short vector.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import accumulate, chain, pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from ...kernels.branch import RANK_ALIGNMENT, add_branch
from ...kernels.ragged import Ragged, to_device
from ..core.layers import Kronecker, Layer, LowRank, Tucker, factors, map_factors
from ..families import rows
from ..families.family import Spans
from ..runtime.batching import split
from ..runtime.transfer import upload

CONVOLUTIONS = nn.Conv1d, nn.Conv2d, nn.Conv3d
_CONVOLVE = {1: functional.conv1d, 2: functional.conv2d, 3: functional.conv3d}
# Factors go to a GPU in groups of this size. A group needs twice as much memory while it travels.
_UPLOAD_BYTES = 64 * 2**20


@dataclass(eq=False)
class Term:
    """One layer of one LoRA, or one slice of that layer, at one parameter of a model."""

    name: str  # of the layer, in its LoRA
    layer: Layer  # A bias or a norm is a `Dense` layer with one column.
    path: str  # of the module
    module: nn.Module
    parameter: str  # its name in the module
    taken: Spans  # the layer's rows that act here
    placed: Spans  # the module's outputs that those rows change
    slice_name: str = ""  # the name of the slice, if the model has this layer in several modules
    # Calibration sets this. It is given the module's input, down·x, and the outputs in `placed`.
    watch: Callable[[Tensor, Tensor, list[Tensor]], None] | None = None

    @property
    def is_transposed(self) -> bool:
        return is_transposed(self.module)

    @property
    def can_branch(self) -> bool:
        """Whether the term can be added to the module's output, at a small cost.

        A DoRA depends on the weight. A LoHa or a dense change would cost as much as the module.
        """
        module, layer = self.module, self.layer
        is_linear = hasattr(module, "in_features") or self.is_transposed
        if not (is_linear or (isinstance(module, CONVOLUTIONS) and module.groups == 1)):
            return False
        has_factors = isinstance(layer, LowRank | Tucker | Kronecker) and layer.magnitude is None
        return self.parameter == "bias" or (self.parameter == "weight" and has_factors)


def is_transposed(module: nn.Module) -> bool:
    """GPT-2's `Conv1D` is a linear layer that stores its weight as (in, out)."""
    return type(module).__name__ == "Conv1D"


class _Segment(NamedTuple):
    """Neighbouring outputs that the same terms change, such as the q of a fused qkv."""

    start: int
    stop: int
    up: Tensor  # (stop − start, rank): those terms' `up` factors, joined and padded
    columns: Tensor | None  # their components among the rows of `down`; None if they are all
    owners: np.ndarray  # for each component, the index of its term


class _Joined(NamedTuple):
    """A branch's terms on one device and in one dtype."""

    down: Tensor  # (rank, in): the `down` factors of all low-rank terms, joined and padded
    places: dict[int, slice]  # by the index of a low-rank term, its rows in `down`
    segments: list[_Segment]
    others: dict[int, Any]  # by the index of a term, its LoKr layer or its bias


class Branch:
    """The forward hook of one module, which adds all of its terms."""

    def __init__(self, terms: list[Term]) -> None:
        self.terms, self.module = terms, terms[0].module
        self.was_called = False
        self._scales = [0.0] * len(terms)  # each term's gain times its layer's scale
        self._joined: _Joined | None = None
        self._gains: list[Tensor] | None = None  # for each segment, the scale of each component

    def set_gains(self, gains: Sequence[float]) -> None:
        scales = [gain * term.layer.scale for gain, term in zip(gains, self.terms, strict=True)]
        if scales != self._scales:
            self._scales, self._gains = scales, None

    def __call__(self, module: nn.Module, arguments: tuple[Any, ...], y: Any) -> Tensor | None:
        if not self._is_plain_call(arguments, y):
            return None
        watched = [i for i, term in enumerate(self.terms) if term.watch]
        if self.was_called and not (watched or any(self._scales)):
            return None
        x, joined = arguments[0], self._joined_like(y)
        if (smoothing := getattr(module, "pre_quant_scale", None)) is not None:
            x = x * smoothing.to(x)  # A quantised layer does this to its input when it is called.
        outputs = y
        if not isinstance(module, CONVOLUTIONS):
            y = y.contiguous()
            x, outputs = x.reshape(-1, x.shape[-1]), y.view(-1, y.shape[-1])
        hidden = self._product(x.to(y.dtype), joined.down) if joined.places else outputs
        if hidden.shape[2:] != outputs.shape[2:]:  # This convolution pads in a way of its own.
            return None
        self.was_called = True
        if any(self._scales):
            self._add_low_rank(outputs, hidden.to(y.dtype), joined.segments)
            for i, layer in joined.others.items():
                self._add_other(outputs, x.to(y.dtype), self.terms[i], layer, self._scales[i])
        for i in watched:
            term, own = self.terms[i], hidden[:, joined.places[i]]
            assert term.watch
            term.watch(x, own, [outputs[:, start:stop] for start, stop in term.placed])
        return y

    def join(self, layers: Sequence[Layer], device: torch.device, dtype: torch.dtype) -> _Joined:
        """Joins the terms' factors. `layers` are their layers, or copies that are on the device."""
        ups, downs, others = {}, {}, {}
        for i, (term, layer) in enumerate(zip(self.terms, layers, strict=True)):
            if isinstance(layer, LowRank | Tucker):
                pair = layer.low_rank()
                ups[i], downs[i] = pair.up.to(device, dtype), pair.down.to(device, dtype)
                if term.taken != [(0, len(pair.up))]:
                    ups[i] = rows.take(ups[i], term.taken)
            else:
                others[i] = map_factors(layer, lambda factor: factor.to(device, dtype))
        bounds = pairwise(accumulate(map(len, downs.values()), initial=0))
        places = {i: slice(*bound) for i, bound in zip(downs, bounds, strict=True)}
        down = (
            _padded([*downs.values()], 0) if downs else torch.empty(0, device=device, dtype=dtype)
        )
        edges = sorted({edge for i in ups for span in self.terms[i].placed for edge in span})
        segments = (self._segment(start, stop, ups, places) for start, stop in pairwise(edges))
        joined = _Joined(down, places, [*filter(None, segments)], others)
        # Factors that are being trained change with every step, so they are joined for each call.
        trained = any(x.requires_grad for layer in layers for x in factors(layer))
        self._joined, self._gains = None if trained else joined, None
        return joined

    def _segment(
        self, start: int, stop: int, ups: dict[int, Tensor], places: dict[int, slice]
    ) -> _Segment | None:
        parts = {}
        for i, up in ups.items():
            row = 0  # of `up`, at which the next span begins
            for low, high in self.terms[i].placed:
                if low <= start < high:
                    whole = stop - start == len(up)
                    parts[i] = up if whole else up[row + start - low : row + stop - low]
                row += high - low
        if not parts:
            return None
        up, columns = _padded([*parts.values()], 1), None
        # The padding repeats the last component. Its `up` is zero, so it adds nothing.
        owners = np.repeat([*parts], [part.shape[1] for part in parts.values()])
        padding = 0, up.shape[1] - len(owners)
        if len(parts) < len(ups):
            indices = np.pad(np.r_[tuple(places[i] for i in parts)], padding, "edge")
            columns = to_device(indices, up.device)
        return _Segment(start, stop, up, columns, np.r_[owners, owners[-1:].repeat(padding[1])])

    def is_joined(self, device: torch.device, dtype: torch.dtype) -> bool:
        joined = self._joined
        return joined is not None and (joined.down.device, joined.down.dtype) == (device, dtype)

    def release(self) -> None:
        self._joined = self._gains = None

    def _joined_like(self, y: Tensor) -> _Joined:
        if self._joined and self.is_joined(y.device, y.dtype):
            return self._joined
        return self.join([term.layer for term in self.terms], y.device, y.dtype)

    def _is_plain_call(self, arguments: tuple[Any, ...], y: Any) -> bool:
        """Whether the module got one input, and gave outputs that its weight could make of it."""
        x = arguments[0] if len(arguments) == 1 else None
        if not (isinstance(x, Tensor) and isinstance(y, Tensor) and x.is_floating_point()):
            return False
        if isinstance(self.module, CONVOLUTIONS):
            return x.ndim == len(self.module.kernel_size) + 2
        return x.shape[:-1] == y.shape[:-1]

    def _product(self, x: Tensor, weight: Tensor) -> Tensor:
        """What the module would make of x with this other weight, and no bias."""
        if not isinstance(self.module, CONVOLUTIONS):
            return functional.linear(x, weight)
        weight = weight.reshape(len(weight), -1, *self.module.kernel_size)
        return self.module._conv_forward(x, weight, None)

    def _add_low_rank(self, outputs: Tensor, hidden: Tensor, segments: list[_Segment]) -> None:
        if self._gains is None:
            with np.errstate(over="ignore"):
                scales = np.array(self._scales, np.float32)
            self._gains = [to_device(scales[x.owners], outputs.device) for x in segments]
        for (start, stop, up, columns, _), gains in zip(segments, self._gains, strict=True):
            own = hidden if columns is None else hidden.index_select(1, columns)
            part = outputs if stop - start == outputs.shape[1] else outputs[:, start:stop]
            if axes := outputs.ndim - 2:
                weight = (up * gains).to(own.dtype).reshape(*up.shape, *[1] * axes)
                part.add_(_CONVOLVE[axes](own, weight))
            else:
                add_branch(part, own, gains, up)

    def _add_other(self, outputs: Tensor, x: Tensor, term: Term, layer: Any, scale: float) -> None:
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


def _padded(parts: list[Tensor], axis: int) -> Tensor:
    """The matrices joined along their rank, and padded with zeros to a rank that is fast."""
    shape = list(parts[0].shape)
    shape[axis] = -sum(part.shape[axis] for part in parts) % RANK_ALIGNMENT
    return torch.cat([*parts, parts[0].new_zeros(shape)] if shape[axis] else parts, axis)


class _NotesReads(dict[str, Any]):
    """Stands in for a module's parameters, and notes which of them are asked for."""

    def __init__(self, parameters: dict[str, Any]) -> None:
        super().__init__(parameters)
        self.asked: set[str] = set()

    def __getitem__(self, name: str) -> Any:
        self.asked.add(name)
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
        for branch in self.all:
            branch.set_gains([gain(term) for term in branch.terms])

    def drop(self, terms: Collection[Term]) -> None:
        """Switches off the branches that have these terms, for good."""
        dropped = set(terms)
        for branch in self.all:
            if dropped.intersection(branch.terms):
                branch.set_gains([0.0] * len(branch.terms))
                branch.release()
        self.all = [branch for branch in self.all if dropped.isdisjoint(branch.terms)]

    def values(self) -> int:
        """How many numbers the factors have."""
        return sum(x.numel() for b in self.all for term in b.terms for x in factors(term.layer))

    def move_to(self, device: torch.device, dtype: torch.dtype) -> None:
        """Joins all factors now. That is much faster than each branch doing so on its own."""

        def size(branch: Branch) -> int:
            return sum(x.nbytes for term in branch.terms for x in factors(term.layer))

        waiting = (branch for branch in self.all if not branch.is_joined(device, dtype))
        for group in split(((branch, size(branch)) for branch in waiting), _UPLOAD_BYTES):
            terms = chain.from_iterable(branch.terms for branch in group)
            moved = _moved([term.layer for term in terms], device)
            for branch in group:
                branch.join([next(moved) for _ in branch.terms], device, dtype)

    def release(self) -> None:
        """Frees the joined factors."""
        for branch in self.all:
            branch.release()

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
    def noting_reads(self) -> Iterator[None]:
        """Inside this block, `missed` can tell which weights the model has used."""

        def restore(module: nn.Module, original: dict[str, Any]) -> None:
            original.update(module._parameters)  # A host may have loaded new ones meanwhile.
            vars(module)["_parameters"] = original

        with ExitStack() as undo:
            for module in (branch.module for branch in self.all):
                undo.callback(restore, module, module._parameters)
                vars(module)["_parameters"] = _NotesReads(module._parameters)
            yield

    def missed(self) -> list[Term]:
        """The terms that were skipped: the model used their weight without a call that a hook saw.

        A module that the model has neither called nor read plays no part in its output.
        """
        idle = (branch for branch in self.all if not branch.was_called)
        return [x for b in idle if getattr(b.module._parameters, "asked", None) for x in b.terms]


def _moved(layers: list[Layer], device: torch.device) -> Iterator[Layer]:
    """The layers, with the low-rank ones on a GPU. There is one transfer for each dtype."""
    by_dtype: dict[torch.dtype, list[Tensor]] = {}
    for layer in layers:
        if isinstance(layer, LowRank) and layer.up.is_cpu and device.type == "cuda":
            for factor in (layer.up, layer.down):
                by_dtype.setdefault(factor.dtype, []).append(factor)
    copies: dict[int, Tensor] = {}
    for tensors in by_dtype.values():
        copies.update(
            zip(map(id, tensors), upload([Ragged(tensors)], device)[0].tensors, strict=True)
        )
    for x in layers:
        if isinstance(x, LowRank) and id(x.up) in copies:
            x = LowRank(copies[id(x.up)], copies[id(x.down)])
        yield x
