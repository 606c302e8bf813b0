"""The layers that `truncate` works on. Resizing, merging and extracting differ only in these."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from ..core.layers import Dense, Hadamard, Kronecker, Layer, LayerOutline, map_factors
from ..core.limits import Floats
from ..runtime.batching import WIDE, Batch, Table, batches
from ..runtime.job import Job
from .budget import break_even_ranks
from .effect import Metric
from .forms import Factors, KroneckerForm, SpectralForm, load_factors
from .range_finder import vectors_needed
from .sums import sum_in_float64

Form = SpectralForm | KroneckerForm


@dataclass(frozen=True)
class LayerSource:
    """One layer for each row of a table. If only `table` is set, these are the layers of one LoRA.

    In a merge, several inputs can have a layer in the same row. `combine` makes one layer of those,
    but only when their batch is decomposed, so that few merged layers are in memory at a time.
    """

    table: Table
    weights: Sequence[float] = (1.0,)  # For each input, the weight of the layers that only it has.
    combine: Callable[[Batch, list[Factors]], Factors] | None = None
    same_input_size: bool = False  # Whether `combine` needs one input size in a whole batch.
    linear: bool = True  # Whether `combine` is the weighted sum, which builds no new factors.
    # For each row, the energy that its layer lacks already, such as the components that an
    # extraction did not look for. It counts in the error.
    rest: Floats | None = None
    metric: Metric | None = None  # For a calibrated LoRA, it says which components matter most.

    def batches(self, job: Job, cap: int | None) -> list[Batch]:
        """The batches for a truncation that keeps no rank above `cap`."""
        cap = cap if self.linear else None
        return batches(job, self.table, joined=True, same_input_size=self.same_input_size, cap=cap)

    def decompose(self, job: Job, batch: Batch, keep: int | None = None) -> Form:
        """The batch's spectral form. With `keep`, it may hold only that many components."""
        first, weight = batch.layers[0][0], self.weights[batch.inputs[0]]
        if self.combine and len(batch.inputs) > 1:
            factors = self.combine(batch, load_factors(job, batch))
        elif isinstance(first, Kronecker) and not self.metric:
            return KroneckerForm.of(job, first, weight)
        else:
            factors = load_factors(job, batch)[0].weighted(weight)
        if self.metric:
            return self.metric.decompose(factors, batch.names)
        return factors.decompose(keep)

    def leading_count(self, batch: Batch, cap: int | None) -> int | None:
        """For a wide LoHa or dense layer, the most components that a truncation could keep.

        From its break-even rank on, such a layer stays as it is, so that rank is a cap too. The
        result is None for other layers, and where finding all components is not much slower.
        """
        layer, alone = batch.layers[0][0], len(batch.inputs) == 1 and not self.metric
        if not (alone and isinstance(layer, Hadamard | Dense) and layer.rank > WIDE):
            return None
        count = math.ceil(min(break_even_ranks([layer])[0], cap or math.inf))
        return count if 4 * vectors_needed(count, layer.shape) <= layer.rank else None

    def replacing(self, layers: Mapping[str, Layer]) -> "LayerSource":
        """A source in which these finished layers replace the rows of the same names."""
        if not layers:
            return self
        return replace(self, table=self.table.replacing(layers), weights=(*self.weights, 1.0))

    def with_exact_sums(self, job: Job, rows: Iterable[int]) -> "LayerSource":
        """A source in which these rows, whose terms nearly cancel, are summed in float64."""
        layers: dict[str, Layer] = {}
        for row in rows:
            job.advance(0, max(job.done, len(self.table.names)))  # The user can cancel here.
            terms = self.table.row(row)
            layer = sum_in_float64([*terms.values()], [self.weights[i] for i in terms])
            layers[self.table.names[row]] = map_factors(layer, lambda x: x.to(job.origin))
        return self.replacing(layers)

    def whole_layer(self, row: int) -> Layer:
        """The layer of a row that only one input has, multiplied by that input's weight."""
        owner = int(self.table.ranks[:, row].argmax())
        layer, weight = self.table.layers[self.table.names[row]], self.weights[owner]
        return layer if weight == 1 else replace(layer, scale=layer.scale * weight)

    def outlines(self) -> dict[str, Layer | LayerOutline]:
        """Each row's layer, or only its sizes if `combine` has still to make it."""
        table, ranks = self.table, self.table.ranks.sum(0).tolist()
        shared = ((table.ranks > 0).sum(0) > 1).tolist()
        return {
            name: LayerOutline(layer.shape, ranks[row], layer.kernel) if shared[row] else layer
            for row, (name, layer) in enumerate(table.layers.items())
        }
