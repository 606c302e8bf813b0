"""The factors of all LoRAs at one module, joined along their rank so that they act as one."""

from collections.abc import Hashable, Iterator, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...kernels.branch import RANK_ALIGNMENT
from ...kernels.ragged import Ragged, to_device
from ..core.layers import Layer, LowRank, Tucker, factors, map_factors
from ..families import rows
from ..runtime.batching import split
from ..runtime.transfer import upload
from .placement import Term

# Factors go to a GPU in groups of this size. A group needs twice as much memory while it travels.
_UPLOAD_BYTES = 64 * 2**20


class Segment(NamedTuple):
    """Neighbouring outputs that the same terms change, such as the q of a fused qkv."""

    start: int
    stop: int
    up: Tensor  # (stop − start, rank): those terms' `up` factors, joined and padded
    places: dict[int, slice]  # by the index of a term, its columns in `up`
    components: Tensor | None  # for each column, its row of `down`; None if column i has row i
    owners: np.ndarray  # for each column, the index of its term


class Joined(NamedTuple):
    """The terms of one module, on one device and in one dtype."""

    terms: Sequence[Term]
    down: Tensor  # (rank, in): the `down` factors of all low-rank terms, joined and padded
    places: dict[int, slice]  # by the index of a low-rank term, its rows in `down`
    segments: list[Segment]
    others: dict[int, Layer]  # by the index of a term, its LoKr layer or its bias

    def is_on(self, device: torch.device, dtype: torch.dtype) -> bool:
        return self.down.dtype == dtype and self.down.device == device

    def layer(self, i: int) -> Layer:
        """The layer of this term as it was before joining, without a new transfer."""
        if i in self.others:
            return self.others[i]
        ups = [
            segment.up[:, segment.places[i]]
            for start, stop in self.terms[i].placed
            for segment in self.segments
            if start <= segment.start < stop
        ]
        return LowRank(ups[0] if len(ups) == 1 else torch.cat(ups), self.down[self.places[i]])


class _Update(NamedTuple):
    """How the terms of one module differ from those that it had before."""

    terms: Sequence[Term]
    known: list[Hashable]  # the identity of each earlier term, whose factors are on the device
    new: list[Term]  # the terms whose factors must be sent


def join(terms: Sequence[Term], device: torch.device, dtype: torch.dtype) -> Joined:
    """Joins the terms of one module."""
    return _joined(terms, [_prepared(x, x.layer, device, dtype) for x in terms], device, dtype)


def join_all(
    modules: Sequence[Sequence[Term]],
    earlier: dict[torch.nn.Module, Joined],
    device: torch.device,
    dtype: torch.dtype,
) -> Iterator[Joined]:
    """`join` for each module's terms, and much faster than one by one.

    What `earlier` has on the device is not sent again. It is emptied on the way, so that the old
    and the new factors are never in memory together.
    """

    def with_upload_size(terms: Sequence[Term]) -> tuple[_Update, int]:
        old = earlier.get(terms[0].module)
        known = [x.identity for x in old.terms] if old and old.is_on(device, dtype) else []
        new = [term for term in terms if term.identity not in known]
        size = sum(x.nbytes for term in new for x in factors(term.layer))
        return _Update(terms, known, new), size

    for group in split(map(with_upload_size, modules), _UPLOAD_BYTES):
        moved = _moved([term for _, _, new in group for term in new], device, dtype)
        for terms, known, _ in group:
            module = terms[0].module
            if known == [term.identity for term in terms]:
                yield earlier.pop(module)
                continue
            layers = [moved.get(x) or earlier[module].layer(known.index(x.identity)) for x in terms]
            earlier.pop(module, None)
            yield _joined(terms, layers, device, dtype)


def _moved(terms: list[Term], device: torch.device, dtype: torch.dtype) -> dict[Term, Layer]:
    """Each term's layer, `_prepared`. Low-rank ones go to a GPU in one transfer for each dtype."""
    by_dtype: dict[torch.dtype, list[Tensor]] = {}
    for layer in (term.layer for term in terms):
        if isinstance(layer, LowRank) and layer.up.is_cpu and device.type == "cuda":
            for factor in (layer.up, layer.down):
                by_dtype.setdefault(factor.dtype, []).append(factor)
    copies: dict[int, Tensor] = {}
    for tensors in by_dtype.values():
        [batch] = upload([Ragged(tensors)], device)
        batch = batch.over(batch.buffer.to(dtype))
        copies.update(zip(map(id, tensors), batch.tensors, strict=True))
    prepared = {}
    for term in terms:
        layer = term.layer
        if isinstance(layer, LowRank) and id(layer.up) in copies:
            layer = LowRank(copies[id(layer.up)], copies[id(layer.down)])
        prepared[term] = _prepared(term, layer, device, dtype)
    return prepared


def _prepared(term: Term, layer: Layer, device: torch.device, dtype: torch.dtype) -> Layer:
    """The layer on the device. A low-rank one gets two factors, with only the term's rows."""
    if not isinstance(layer, LowRank | Tucker):
        return map_factors(layer, lambda factor: factor.to(device, dtype))
    pair = layer.low_rank()
    up, down = pair.up.to(device, dtype), pair.down.to(device, dtype)
    return LowRank(up if term.taken == [(0, up.shape[0])] else rows.take(up, term.taken), down)


def _joined(
    terms: Sequence[Term], layers: list[Layer], device: torch.device, dtype: torch.dtype
) -> Joined:
    pairs = {i: x for i, x in enumerate(layers) if isinstance(x, LowRank)}
    others = {i: x for i, x in enumerate(layers) if i not in pairs}
    if not pairs:
        return Joined(terms, torch.empty(0, device=device, dtype=dtype), {}, [], others)
    down = _padded([pair.down for pair in pairs.values()], 0)
    places = _places({i: pair.rank for i, pair in pairs.items()})
    # Every place where a term's outputs begin or end starts a new segment.
    edges = sorted({edge for i in pairs for span in terms[i].placed for edge in span})
    segments = []
    for start, stop in pairwise(edges):
        parts = {i: _rows_at(terms[i], pair.up, start, stop) for i, pair in pairs.items()}
        if ups := {i: up for i, up in parts.items() if up is not None}:
            segments.append(_segment(start, stop, ups, places))
    return Joined(terms, down, places, segments, others)


def _rows_at(term: Term, up: Tensor, start: int, stop: int) -> Tensor | None:
    """The rows of the term's `up` that change these outputs, if any do."""
    row = 0  # the row of `up` that changes the first output of this span
    for low, high in term.placed:
        if low <= start < high:
            return up if stop - start == up.shape[0] else up[row + start - low : row + stop - low]
        row += high - low
    return None


def _segment(start: int, stop: int, ups: dict[int, Tensor], in_down: dict[int, slice]) -> Segment:
    ranks = {i: up.shape[1] for i, up in ups.items()}
    up, components = _padded([*ups.values()], 1), None
    # The padding repeats the last component. Its `up` is zero, so it adds nothing.
    owners = np.repeat([*ranks], [*ranks.values()])
    padding = up.shape[1] - len(owners)
    if len(ups) < len(in_down):
        indices = np.pad(np.r_[tuple(in_down[i] for i in ups)], (0, padding), "edge")
        components = to_device(indices, up.device)
    owners = np.concatenate([owners, owners[-1:].repeat(padding)])
    return Segment(start, stop, up, _places(ranks), components, owners)


def _places(ranks: dict[int, int]) -> dict[int, slice]:
    """Where each term's components lie once they are joined."""
    bounds = pairwise(accumulate(ranks.values(), initial=0))
    return {i: slice(*bound) for i, bound in zip(ranks, bounds, strict=True)}


def _padded(parts: list[Tensor], axis: int) -> Tensor:
    """The matrices joined along their rank, and padded with zeros to a rank that is fast."""
    shape = list(parts[0].shape)
    shape[axis] = -sum(part.shape[axis] for part in parts) % RANK_ALIGNMENT
    return torch.cat([*parts, parts[0].new_zeros(shape)] if shape[axis] else parts, axis)
