"""Where a cut gets its factors: the one thing in which resize, merge and extraction differ."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from ..core.layers import Kronecker, Layer, Outline, map_factors
from ..core.limits import Floats
from ..runtime.batching import Batch, batches
from ..runtime.job import Job
from ..runtime.table import Table
from . import kronecker
from .effect import Metric
from .forms import Factors, Spectral, load
from .sums import sum_in_float64

Form = Spectral | kronecker.KroneckerForm


@dataclass(frozen=True)
class Source:
    """A layer for each row of a table. With no other field set, these are the layers of a LoRA."""

    table: Table
    # For each input, the weight of the layers that no other input has.
    weights: Sequence[float] = (1.0,)
    # Makes one layer of each row that several inputs have, from their factors.
    combine: Callable[[Batch, list[Factors]], Factors] | None = None
    same_input_size: bool = False  # `combine` stacks a batch's layers
    linear: bool = True  # `combine` gives the weighted sum, and forms no factors of its own
    # For each row, the energy that its factors leave out of the true change.
    rest: Floats | None = None
    metric: Metric | None = None  # of a calibration

    def batches(self, job: Job, cap: int | None) -> list[Batch]:
        """For a cut that keeps no rank above `cap`."""
        cap = cap if self.linear else None
        return batches(job, self.table, joined=True, same_input_size=self.same_input_size, cap=cap)

    def decompose(self, job: Job, batch: Batch, keep: int | None = None) -> Form:
        """The batch's spectral form, of which only `keep` components need to be there."""
        first, weight = batch.layers[0][0], self.weights[batch.inputs[0]]
        if self.combine and len(batch.inputs) > 1:
            factors = self.combine(batch, load(job, batch))
        elif isinstance(first, Kronecker) and not self.metric:
            return kronecker.decompose(job, first, weight)
        else:
            factors = load(job, batch)[0].weighted(weight)
        return (
            self.metric.decompose(factors, batch.names) if self.metric else factors.decompose(keep)
        )

    def replacing(self, layers: Mapping[str, Layer]) -> "Source":
        """The source that has these layers, as they are, in the rows of their names."""
        if not layers:
            return self
        return replace(self, table=self.table.replacing(layers), weights=(*self.weights, 1.0))

    def with_exact_sums(self, job: Job, rows: Iterable[int]) -> "Source":
        """The source in which these rows, whose terms all but cancel, are summed in float64."""
        layers: dict[str, Layer] = {}
        for row in rows:
            job.advance(0, max(job.done, len(self.table.names)))  # a chance to cancel
            terms = self.table.row(row)
            layer = sum_in_float64([*terms.values()], [self.weights[i] for i in terms])
            layers[self.table.names[row]] = map_factors(layer, lambda x: x.to(job.origin))
        return self.replacing(layers)

    def whole_layer(self, row: int) -> Layer:
        """The layer of a row that only one input has, at its weight."""
        owner = int(self.table.ranks[:, row].argmax())
        layer, weight = self.table.layers[self.table.names[row]], self.weights[owner]
        return layer if weight == 1 else replace(layer, scale=layer.scale * weight)

    def outlines(self) -> dict[str, Layer | Outline]:
        """Each row's layer, or only its outline where it is yet to be made from several."""
        table, ranks = self.table, self.table.ranks.sum(0).tolist()
        shared = ((table.ranks > 0).sum(0) > 1).tolist()
        return {
            name: Outline(layer.shape, ranks[row], layer.kernel) if shared[row] else layer
            for row, (name, layer) in enumerate(table.layers.items())
        }
