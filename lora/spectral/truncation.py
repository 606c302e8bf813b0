"""One pass over a source's batches, which makes each layer anew from its first components."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from ..core.layers import LowRank
from ..core.limits import Floats, Ints, Limits, losses
from ..runtime.batching import Batch, unpack
from ..runtime.dtypes import dtype_name
from ..runtime.job import Job
from .budgets import AS_IT_IS, Kinds
from .effect import effects
from .forms import Spectral, cancelling_rows, singular_values
from .ledger import Ledger
from .rounding import round_factors, round_layer
from .source import Form, Source


class _Made(NamedTuple):
    """A batch's new layers, which a GPU may still be filling."""

    ranks: Ints
    layers: list[LowRank]
    rounding: Tensor | None  # each one's squared error, over its squared largest singular value


@dataclass
class Truncation:
    job: Job
    source: Source
    batches: list[Batch]
    limits: Limits
    dtype: torch.dtype | None  # the rounding to this is measured
    keep_rounded: bool  # or else the layers stay in float32
    held: dict[int, Form] = field(default_factory=dict)  # decomposed already, by batch number
    cancelling: set[int] = field(default_factory=set)  # the rows that need `Source.with_exact_sums`

    def run(self, planned: Ints | None = None) -> Ledger:
        """Truncates to the ranks planned for the table's rows, or else as the limits have it."""
        early = {}
        if planned is None:
            self._queue_decompositions()
            early = self._queue_layers()
        ledger = Ledger.empty(self.source.table)  # while a GPU works
        ledger.effect = np.zeros((2, len(ledger.ranks))) if self.source.metric else None
        total = len(ledger.ranks) * (1 if planned is None else 2)  # planning was a pass too
        for number, batch in enumerate(self.batches):
            form = self.held.pop(number, None) or self._decompose(batch)
            self._enter(ledger, batch, form, planned, early.pop(number, None))
            del form
            self.job.advance(len(batch.rows), total)
        for row in (~np.isfinite(ledger.rounding)).nonzero()[0]:
            cause = f"it overflows {dtype_name(self.dtype or torch.float32)}: choose a wider dtype"
            raise self.source.table.error(cause, int(row))
        return ledger

    def values(self, batch: Batch, form: Form) -> Floats:
        """The batch's singular values on the CPU. Notes the rows in which they are not true."""
        values = singular_values(batch, form.s)
        if isinstance(form, Spectral) and (self.source.linear or len(batch.inputs) == 1):
            self.cancelling.update(cancelling_rows(batch, values, form.size))
        return values

    def _decompose(self, batch: Batch) -> Form:
        keep = None if self.limits.shared else self.limits.rank
        return self.source.decompose(self.job, batch, keep)

    def _queue_decompositions(self) -> None:
        """Gives a GPU as many batches as memory holds, without waiting for any."""
        room = self.job.budget
        for number, batch in enumerate(self.batches):
            room -= batch.held_bytes
            if room < 0 or batch.backend.name != "triton":
                break
            self.held[number] = self._decompose(batch)

    def _queue_layers(self) -> dict[int, _Made]:
        """The new layers of the held batches, by number, where the ranks can be told beforehand.

        Waiting for the singular values would leave the GPU idle. Without a limit on the energy,
        only a null component can change a layer's rank, and `_enter` then makes its batch again.
        """
        if self.limits.energy is not None:
            return {}
        if self.job.origin != self.job.device:  # copying the layers back would wait in any case
            return {}
        made = {}
        for number, form in self.held.items():
            batch = self.batches[number]
            if isinstance(form, Spectral) and batch.plain:
                full = np.minimum(np.minimum(form.up.heights, form.down.heights), form.up.widths)
                cap = min(self.limits.rank or batch.width, batch.width)
                made[number] = self._make(batch, form, np.minimum(full, cap))
        return made

    def _enter(
        self, ledger: Ledger, batch: Batch, form: Form, planned: Ints | None, made: _Made | None
    ) -> None:
        rows, rest, values = batch.rows, self.source.rest, self.values(batch, form)
        lost = losses(values, None if rest is None else rest[rows])
        effect = losses(effects(batch, form)) if self.source.metric else lost
        ranks = self.limits.ranks(effect) if planned is None else planned[rows]
        if planned is None and not batch.plain and len(batch.inputs) == 1:
            ranks = Kinds.of(batch.layers[0]).prefer(ranks, self.limits.rank)
        if made is None or (made.ranks != ranks).any():
            made = self._make(batch, form, np.maximum(ranks, 0))
        ledger.layers.update(zip(batch.names, made.layers, strict=True))
        ledger.ranks[rows], ledger.energy[rows] = ranks, lost[:, 0]
        ledger.truncation[rows] = lost[np.arange(len(rows)), ranks]
        if ledger.effect is not None:
            ledger.effect[:, rows] = effect[:, 0], effect[np.arange(len(rows)), ranks]
        if made.rounding is not None:
            ledger.rounding[rows] = made.rounding.cpu().numpy() * values[:, 0] ** 2
        for row in rows[ranks == AS_IT_IS].tolist():
            layer = rounded = self.source.uncut(row)
            if self.dtype:
                rounded, (ledger.rounding[row], _) = round_layer(layer, self.dtype)
            ledger.layers[ledger.table.names[row]] = rounded if self.keep_rounded else layer
            ledger.ranks[row] = layer.rank

    def _make(self, batch: Batch, form: Form, ranks: Ints) -> _Made:
        sides, rounding = form.balanced(ranks, cap=self.limits.rank), None
        if self.dtype and self.dtype != torch.float32:
            width = sides[0].width
            gram = pad(form.s, (0, width - form.s.shape[1])).diag_embed()  # of either side
            backend, unit = self.job.backend(width), form.s[:, 0]
            grams = gram, backend.cross(sides[1], sides[1]) if self.source.metric else gram
            rounded, rounding = round_factors(backend, sides, grams, self.dtype, unit)
            sides = rounded if self.keep_rounded else sides
        return _Made(ranks, unpack(sides, batch.layers[0], self.job.origin), rounding)
