"""Figures as text, for the terminal and the panels. `web/maths/scales.js` has the same formats."""

from collections.abc import Mapping, Sequence
from typing import Any

from ..core.reports import Channel, InspectReport, LayerEntry


def percent(share: float) -> str:
    return f"{round(100 * share, 1) + 0:.1f}%"  # Adding 0 turns −0 into 0.


def fine_percent(share: float) -> str:
    """For errors as small as those of rounding."""
    return f"{share:.2%}" if share >= 1e-4 or not share else "under 0.01%"


def leading_error(entry: Mapping[str, Any]) -> str:
    """The one error that matters most: the effect error if there is one."""
    name = "effect_error" if "effect_error" in entry else "error"
    return f"{percent(entry[name])} {name.replace('_', ' ')}"


def megabytes(size: int) -> str:
    return f"{size / 1e6:.2f} MB"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def ranks(layers: Sequence[LayerEntry]) -> str:
    """The rank of these layers, or its range."""
    values = {layer["rank"] for layer in layers} - {0} or {0}
    return f"{min(values)}" if len(values) == 1 else f"{min(values)} to {max(values)}"


def dominant_channels(report: InspectReport) -> list[tuple[Channel, str]]:
    """All dominant channels of a LoRA, each with its layer's name. The strongest come first."""
    named = [(c, layer["name"]) for layer in report["layers"] for c in layer["dominant_channels"]]
    return sorted(named, key=lambda entry: -entry[0]["gain"])


def survival(report: Mapping[str, Any]) -> str:
    """What a bake's rounding cost, together with anything that it left out."""
    return (
        f"{report['survived']:.1%} of the change survived. The rounding added "
        f"{report['noise_over_format']:.2f} times the noise that this format has anyway."
    )
