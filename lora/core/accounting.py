"""Accounting for every tensor of a job's inputs: each is applied, carried over, or named.

A job that cannot use some tensors gives them to `leave_out`. That is an error unless the user has
asked for a partial result. If so, the LoRA remembers what it lacks, and `build_report` lists that.
`build_report` also calls `check_accounted`, so no verb can lose a tensor in any other way.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from .errors import LoraError
from .layers import Kronecker, Layer, LowRank, inner_product, map_factors
from .notes import Note, first_few, warning
from .value import Lora, Omission

if TYPE_CHECKING:
    from torch import Tensor


def all_names(lora: Lora) -> list[str]:
    return [*lora.layers, *lora.vectors, *lora.carried]


def is_setting(key: str) -> bool:
    """Whether a tensor only holds a loader's settings. It goes along, and is no change."""
    return key.endswith(".comfy_attention.config")


def leave_out(lora: Lora, causes: Mapping[str, str], partial: bool, weight: float = 1.0) -> Lora:
    """The LoRA without the layers, vectors and carried tensors that a job cannot use.

    Args:
        lora: An input of the job.
        causes: By the name of each such tensor, why it cannot be used.
        partial: Whether the job may go on without them. If not, this raises.
        weight: The strength at which the job applies this LoRA.
    """
    if not causes:
        return lora
    every: dict[str, Layer | Tensor] = {**lora.carried, **lora.vectors, **lora.layers}
    refuse_omissions([Omission(lora.name, name, x, 0.0) for name, x in causes.items()], partial)
    omissions = (
        Omission(lora.name, name, cause, weight**2 * energy_of(every[name]))
        for name, cause in causes.items()
    )
    return replace(
        lora,
        layers={name: x for name, x in lora.layers.items() if name not in causes},
        vectors={name: x for name, x in lora.vectors.items() if name not in causes},
        carried={name: x for name, x in lora.carried.items() if name not in causes},
        left_out=(*lora.left_out, *omissions),
        source=None,
    )


def refuse_omissions(omissions: Sequence[Omission], partial: bool) -> None:
    """Raises an error that names what a result would lack, unless the job is `partial`."""
    if omissions and not partial:
        first, *others = omissions
        more = f". The result would also lack {first_few(x.name for x in others)}" if others else ""
        raise LoraError(first.cause + more, file=first.file, layer=first.name, code="needs_partial")


def check_accounted(inputs: Iterable[Lora], accounted: Collection[str]) -> None:
    """Raises if an input has a tensor that is not among those that were applied or carried over."""
    for lora in inputs:
        for name in (name for name in all_names(lora) if name not in accounted):
            cause = "it would be lost, which is a fault of ours. Please report it"
            raise LoraError(cause, file=lora.name, layer=name)


def omission_warnings(omissions: Iterable[Omission]) -> list[Note]:
    """One warning for each file that a result does not have all of."""
    by_file: dict[str, list[Omission]] = {}
    for omission in omissions:
        by_file.setdefault(omission.file, []).append(omission)
    warnings = []
    for file, own in by_file.items():
        names = [x.name for x in own]
        text = f"{file}: the result lacks {first_few(names)}. For {names[0]}, {own[0].cause}."
        warnings.append(warning("left_out", text, names))
    return warnings


def with_omissions_scaled(lora: Lora, weight: float) -> Lora:
    """What a LoRA lacks counts at the strength at which the rest of it is applied."""
    scaled = tuple(x._replace(energy=x.energy * weight**2) for x in lora.left_out)
    return replace(lora, left_out=scaled)


def error_with_omissions(error: float, energy: float, omissions: Iterable[Omission]) -> float:
    """The error against the whole change, given that of the part with this squared norm."""
    missing = math.fsum(x.energy for x in omissions)
    return math.sqrt((error**2 * energy + missing) / (energy + missing)) if missing else error


def energy_of(change: Layer | Tensor) -> float:
    """The squared norm. A tensor that is no additive change counts with its own values."""
    if isinstance(change, LowRank | Kronecker):
        exact = map_factors(change, lambda x: x.cpu().double())
        return inner_product(exact, exact)
    values = change.dense() if isinstance(change, Layer) else change
    return float(values.cpu().double().square().sum()) if values.is_floating_point() else 0.0
