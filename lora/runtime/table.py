"""The layers of some LoRAs as a table: a row for each layer's name, a column for each LoRA."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ..core.errors import LoraError
from ..core.layers import Layer, factors
from ..core.limits import Ints
from ..core.reports import Report
from ..core.value import Lora
from ..families.kinship import check_shapes
from .columns import Column, read_column
from .devices import CPU, Workload
from .job import Job


class Table(NamedTuple):
    loras: Sequence[Lora]  # the inputs, for messages; a column may follow theirs: see `replacing`
    layers: dict[str, Layer]  # each name, with its layer in the first input that has it
    names: list[str]
    columns: list[Column]
    ranks: Ints  # (inputs, rows); 0 where an input lacks the layer
    shapes: Ints  # (rows, 2): out and in

    @property
    def workload(self) -> Workload:
        first = next(iter(self.layers.values()), None)
        widths = self.ranks.sum(0).astype(float)
        seconds = 2e-4 + 1e-10 * widths**2 * (self.shapes.sum(1) + 20 * widths)
        origin = next(factors(first)).device if first else CPU
        return Workload(origin, float(seconds.sum()), self_contained=True)

    def replacing(self, layers: Mapping[str, Layer]) -> "Table":
        """The table in which these rows have one layer each, in a new last column."""
        rows = (zip(self.names, column.layers, strict=True) for column in self.columns)
        columns = [{name: x for name, x in row if x and name not in layers} for row in rows]
        loras = [replace(self.loras[0], layers=column) for column in (*columns, layers)]
        return tabulate(loras, self.names)._replace(loras=self.loras)

    def report(self, job: Job, command: str) -> Report:
        """The fields that every report has, with the inputs' names and notes."""
        return job.report(command, self.loras)

    def error(self, cause: str, row: int) -> LoraError:
        return LoraError(cause, file=", ".join(x.name for x in self.loras), layer=self.names[row])

    def not_finite(self, row: int) -> LoraError:
        """Why a row's singular values are not finite."""
        for lora, column in zip(self.loras, self.columns, strict=False):
            layer = column.layers[row]
            if layer and not all(t.float().isfinite().all() for t in factors(layer)):
                return LoraError("it holds NaN or infinity", file=lora.name, layer=self.names[row])
        return self.error("its change is too large for float32", row)


def tabulate(loras: Sequence[Lora], order: Iterable[str] = ()) -> Table:
    """The rows are in `order`, and then as the inputs have them. Refuses sizes that disagree."""
    layers: dict[str, Layer] = dict.fromkeys(order)  # type: ignore[assignment]
    for lora in (*loras, *loras[-2::-1]):  # forwards for the order, backwards so the first wins
        layers.update(lora.layers)
    names = list(layers)
    columns = [read_column(list(map(lora.layers.get, names))) for lora in loras]
    sizes = np.array([column.sizes for column in columns])
    shapes, up_ranks, down_ranks = sizes[:, ::3], sizes[:, 1], sizes[:, 2]
    largest = shapes.max(0)
    if ((shapes != largest) & (shapes > 0)).any():
        check_shapes(loras)
    for i, row in zip(*(up_ranks != down_ranks).nonzero(), strict=True):
        cause = f"its factors have the ranks {up_ranks[i, row]} and {down_ranks[i, row]}"
        raise LoraError(cause, file=loras[i].name, layer=names[row])
    return Table(loras, layers, names, columns, up_ranks, largest.T)
