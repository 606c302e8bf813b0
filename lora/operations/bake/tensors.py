"""Making a bake's new tensors, and keeping count of what their rounding costs."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ...core.errors import LoraError
from ...core.layers import LowRank
from ...core.reports import BakedTensor, Survival
from ...core.value import Omission
from ...files.checkpoints import Weights
from ...files.checkpoints.formats.format import SETTINGS, Format, Parts, rotate, settings_tensor
from ...files.checkpoints.quantised import part_key
from ...runtime.dtypes import dtype_name
from ...runtime.job import Job
from ...spectral import quantising
from ...spectral.changes import as_dense, as_factors, as_matrix
from .conversion import Kind
from .planning import Change


@dataclass
class NewTensors:
    job: Job
    base: Weights
    changes: dict[str, Change]
    seed: int
    dora: str | None
    sums: dict[str, Tensor] = field(default_factory=dict)  # as `quantising` gives them, by key
    dora_distances: list[Tensor] = field(default_factory=list)

    def read(self, key: str) -> Parts:
        """The stored tensors from which the one with this key is made."""
        source = self.changes[key].source
        return self.base.quantisation.parts(source, self.job.device) if source else {}

    @torch.inference_mode()  # Each of the many small steps takes less time in this mode.
    def make(self, key: str, parts: Parts) -> dict[str, Tensor]:
        """The new weight with its scales and settings, by key. It may overwrite the `parts`."""
        change = self.changes[key]
        kind, seed = change.kind, quantising.Seed(self.seed, key)
        if isinstance(kind, Format):
            made, self.sums[key] = self._quantised(key, parts, kind, seed)
        elif not change.terms and isinstance(change.old_kind, torch.dtype):
            return {key: self._old_values(change, parts).to(kind)}  # It only gets wider.
        else:
            stored = self._old_values(change, parts)
            weight, delta = as_matrix(stored), self._delta(change, stored)
            self._check_range(key, weight, kind)
            as_stored = change.source is not None and stored.dtype == change.old_kind
            data, self.sums[key] = quantising.as_floats(
                self.job, weight, delta, kind, seed, as_stored
            )
            made = {key: data}
        if not self.sums[key].isfinite().all():
            cause = "it or its change holds NaN, infinity, or values too large for its format"
            raise LoraError(cause, file=self.base.name, layer=key)
        return made

    def survival(self, omissions: Iterable[Omission] = ()) -> Survival:
        """Of the whole change. A part that was left out is an error of its whole size."""
        sums, missing = torch.stack([*self.sums.values()]).sum(0), sum(x.energy for x in omissions)
        whole = _survival(sums + sums.new_tensor([missing, -missing, missing, 0]))
        return {**whole, "noise_over_format": _survival(sums)["noise_over_format"]}

    def entries(self) -> list[BakedTensor]:
        return [
            {"name": key, "dtype": _name(x.kind), **_survival(self.sums[key])}
            for key, x in self.changes.items()
            if key in self.sums
        ]

    def _quantised(
        self, key: str, parts: Parts, kind: Format, seed: quantising.Seed
    ) -> tuple[dict[str, Tensor], Tensor]:
        change = self.changes[key]
        if kind == change.old_kind:
            old, weight = parts, kind.read(parts, change.shape)
            stored = weight.view(change.shape)
            if kind.rotation > 1 and any(term.needs_weight for term in change.terms):
                stored = rotate(stored.clone(), kind.rotation)
            delta = self._delta(change, stored)
        else:
            old, stored = None, self._old_values(change, parts)
            delta = self._delta(change, stored)
            weight = stored.reshape(kind.matrix_shape(change.shape))
            if kind.rotation > 1:
                weight = rotate(weight.float(), kind.rotation)
        del stored
        parts, sums = quantising.in_format(weight, delta, kind, seed, old, change.old_kind)
        if old is None and kind.settings():
            parts = {**parts, SETTINGS: settings_tensor(kind.settings())}
        return {part_key(key, name): x for name, x in parts.items()}, sums

    def _old_values(self, change: Change, parts: Parts) -> Tensor:
        """The tensor before the change, in its new shape. New rows and columns start at zero."""
        if change.source is None:
            return torch.zeros(change.shape, device=self.job.device)
        stored = self.base.quantisation.decode(change.source, parts)
        if stored.shape == change.shape:
            return stored
        common = tuple(slice(min(sizes)) for sizes in zip(stored.shape, change.shape, strict=True))
        resized = stored.new_zeros(change.shape)
        resized[common] = stored[common]
        return resized

    def _delta(self, change: Change, stored: Tensor) -> Tensor | LowRank:
        if (factors := as_factors(change.terms, as_matrix(stored))) is not None:
            return factors
        delta, distances = as_dense(change.terms, stored, self.dora)
        self.dora_distances += distances
        return delta

    def _check_range(self, key: str, weight: Tensor, dtype: torch.dtype) -> None:
        """Refuses a dtype that would clip the base's own values."""
        limit = torch.finfo(dtype).max
        if limit < torch.finfo(weight.dtype).max:
            values = weight.half() if weight.itemsize == 1 else weight
            if (peak := max(abs(float(x)) for x in values.aminmax())) > limit:
                cause = f"it holds {peak:g}, and {_name(dtype)} ends at {limit:g}"
                raise LoraError(f"{cause}: give a wider dtype", file=self.base.name, layer=key)


def _name(kind: Kind) -> str:
    return kind.name if isinstance(kind, Format) else dtype_name(kind)


def _survival(sums: Tensor) -> Survival:
    """The error has a part along the change, which weakens or strengthens it. The rest is noise."""
    energy, along, missed, of_format = sums.tolist()
    noise = max(missed - along**2 / energy, 0) if energy else missed
    return {
        "norm": math.sqrt(energy),
        "error": math.sqrt(missed / energy) if energy else 0.0,
        "survived": 1 + along / energy if energy else 1.0,
        "noise": math.sqrt(noise / energy) if energy else 0.0,
        "noise_over_format": math.sqrt(noise / of_format) if of_format else 0.0,
    }
