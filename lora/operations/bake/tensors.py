"""Making a bake's new tensors, and keeping count of what their rounding costs."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ...core.errors import LoraError
from ...core.reports import BakedTensor, Survival
from ...core.value import Omission
from ...files.checkpoints import Weights
from ...files.checkpoints.container import StoredType
from ...files.checkpoints.quantised import rotate
from ...runtime.dtypes import DTYPES
from ...runtime.job import Job
from ...spectral import quantising
from ...spectral.changes import as_dense, as_factors, as_matrix
from .planning import Change

_NAMES: dict[StoredType, str] = {
    torch.int8: "int8",
    **{dtype: name for name, dtype in DTYPES.items()},
}


@dataclass
class NewTensors:
    job: Job
    base: Weights
    changes: dict[str, Change]
    seed: int
    dora: str | None
    sums: dict[str, Tensor] = field(default_factory=dict)  # as `quantising` gives them, by key
    dora_distances: list[Tensor] = field(default_factory=list)

    def make(self, key: str) -> dict[str, Tensor]:
        """The new weight, with its scale if it has one. A scale's own key gives nothing."""
        if key not in self.changes:
            return {}
        made, self.sums[key] = self._summed(key, self.changes[key])
        if not self.sums[key].isfinite().all():
            cause = "it or its change holds NaN, infinity, or values too large for its format"
            raise LoraError(cause, file=self.base.name, layer=key)
        return made

    def survival(self, omissions: Iterable[Omission] = ()) -> Survival:
        """Of the whole change. A part that was left out is a miss of its whole size."""
        sums, missing = torch.stack([*self.sums.values()]).sum(0), sum(x.energy for x in omissions)
        return _survival(sums + sums.new_tensor([missing, -missing, missing]))

    def entries(self) -> list[BakedTensor]:
        return [
            {"name": key, "dtype": _NAMES.get(x.kind, str(x.kind)), **_survival(self.sums[key])}
            for key, x in self.changes.items()
        ]

    def _summed(self, key: str, change: Change) -> tuple[dict[str, Tensor], Tensor]:
        terms, kind, scale_key, _, source = change
        quantisation, device = self.base.quantisation, self.job.device
        stored, seed = self._old_values(change), quantising.Seed(self.seed, key)
        weight = as_matrix(stored)
        as_stored = source is not None and stored.dtype == self.base.slots[source].kind
        if isinstance(kind, str):
            data, sums = quantising.in_blocks(weight, self._dense(change, stored), kind, seed)
            return {key: data}, sums
        if not scale_key:
            self._check_range(key, weight, kind)
            delta = as_factors(terms, weight) or self._dense(change, stored)
            data, sums = quantising.as_floats(self.job, weight, delta, kind, seed, as_stored)
            return {key: data}, sums
        group, scale = quantisation.rotation(key, kind), quantisation.tensors[scale_key](device)
        weight, dense = (rotate(x, group, key) for x in (weight, self._dense(change, stored)))
        data, scale, sums = quantising.with_scales(weight, dense, scale, kind, seed)
        return {key: data, scale_key: scale}, sums

    def _old_values(self, change: Change) -> Tensor:
        """The tensor before the change, in its new shape. New rows and columns start at zero."""
        if change.source is None:
            return torch.zeros(change.shape, device=self.job.device)
        stored = self.base.quantisation.read(change.source, self.job.device)
        if stored.shape == change.shape:
            return stored
        common = tuple(slice(min(sizes)) for sizes in zip(stored.shape, change.shape, strict=True))
        resized = stored.new_zeros(change.shape)
        resized[common] = stored[common]
        return resized

    def _dense(self, change: Change, stored: Tensor) -> Tensor:
        delta, distances = as_dense(change.terms, stored, self.dora)
        self.dora_distances += distances
        return delta

    def _check_range(self, key: str, weight: Tensor, dtype: torch.dtype) -> None:
        """Refuses a dtype that would clip the base's own values."""
        limit = torch.finfo(dtype).max
        if limit < torch.finfo(weight.dtype).max:
            values = weight.half() if weight.itemsize == 1 else weight
            if (peak := max(abs(float(x)) for x in values.aminmax())) > limit:
                cause = f"it holds {peak:g}, and {_NAMES[dtype]} ends at {limit:g}"
                raise LoraError(f"{cause}: give a wider dtype", file=self.base.name, layer=key)


def _survival(sums: Tensor) -> Survival:
    """The miss has a part along the change, which weakens or strengthens it. The rest is noise."""
    energy, along, missed = sums.tolist()
    if not energy:
        return {"norm": 0.0, "error": 0.0, "survived": 1.0, "noise": 0.0}
    return {
        "norm": math.sqrt(energy),
        "error": math.sqrt(missed / energy),
        "survived": 1 + along / energy,
        "noise": math.sqrt(max(missed - along**2 / energy, 0) / energy),
    }
