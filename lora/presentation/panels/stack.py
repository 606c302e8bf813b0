"""The panel of a stack of LoRAs, and the view of their shares that Merge and Compare show too."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ...core.reports import Report
from ...core.value import Lora
from ...families import is_text_encoder
from ...operations.stack import Shares
from ..words import count, percent
from . import Panel, panel_of, views


class RowStatus(NamedTuple):
    """What became of one row."""

    place: int | None  # in the node's rows; None for a LoRA that has no row there
    complete: bool
    text: str

    @classmethod
    def of(
        cls, place: int | None, whole: Lora, applied: Lora, patched: int, has_clip: bool
    ) -> "RowStatus":
        """`applied` is the part of `whole` that loads. `patched` layers could not be a branch."""
        names = [*whole.layers, *whole.vectors]
        unused = 0 if has_clip else sum(map(is_text_encoder, names))
        wanted, loaded = len(names) - unused, len(applied.layers) + len(applied.vectors)
        text = f"{loaded:,} of {count(wanted, 'layer')} load"
        if loaded == wanted:
            text = "loads" if wanted else "changes nothing"
        text += f"; {count(unused, 'layer')} for a CLIP unused" if unused else ""
        text += f"; {count(patched, 'layer')} patched, so a change takes longer" if patched else ""
        return cls(place, loaded == wanted, text)


def stacked(report: Report, statuses: Sequence[RowStatus], shares: Shares, factor: float) -> Panel:
    """`factor` is what balancing scaled the rows by."""
    names, energies = report["inputs"], shares.energies.sum(0)
    title = f"{count(len(names), 'LoRA')}: {_against_strongest(shares)}"
    if len(names) < 2:
        title = f"{names[0]}: {statuses[0].text}" if names else "No row is on, so nothing changed"
    title += f". Balance scaled them by {factor:.2f}" if factor != 1 else ""
    parts = [percent(x / (energies.sum() or 1)) for x in energies]
    table = [[name, x.text, part] for name, x, part in zip(names, statuses, parts, strict=True)]
    answer = "Each share is of the rows' summed energy, at their strengths."
    listing = views.view("table", "Rows", answer, columns=["LoRA", "status", "share"], rows=table)
    shown = (
        [shares_view(names, shares, ""), listing] if shares.strongest else [listing] * bool(names)
    )
    # `web/comfy/rows.js` writes these beside the rows.
    beside = [x._asdict() | {"share": part} for x, part in zip(statuses, parts, strict=True)]
    return panel_of(title, report, *shown) | {"rows": beside}


def with_shares(panel: Panel, names: Sequence[str], shares: Shares) -> Panel:
    """Another node's panel, with the shares of its inputs and any warning about their strength."""
    if not shares.strongest:
        return panel
    warnings = [*panel["warnings"], *(x.text for x in shares.warnings())]
    shown = shares_view(names, shares, f"; {_against_strongest(shares)}")
    return panel | {"warnings": warnings, "views": [*panel["views"], shown]}


def shares_view(names: Sequence[str], shares: Shares, more: str) -> views.View:
    """For each block, each weighted LoRA's share of the energy of all."""
    parts = shares.energies / (shares.energies.sum() or 1)
    answer = f"The strongest is {names[int(np.argmax(parts.sum(0)))]}, with "
    answer += f"{percent(parts.sum(0).max())} of the change{more}."
    blocks = [{"name": name} for name in shares.blocks]
    return views.bars("Share", answer, blocks, list(names), ("", parts.T.tolist()))


def _against_strongest(shares: Shares) -> str:
    return f"together they are {shares.total_over_strongest:.2f} times the strongest"
