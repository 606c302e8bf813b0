"""Finding the copies and the relatives in a library, with work that grows in step with its size.

Copies change a model alike, so one of them is enough. Relatives only have a high cosine, like the
epochs of one training run. Comparing two files exactly means reading both. So we first estimate all
cosines from the files' sketches, and compare only the few pairs that may be close.
"""

import os
from collections.abc import Container, Iterator, Sequence
from pathlib import Path
from typing import TypedDict

import numpy as np
import torch

from ..core.limits import Floats
from ..files.outputs import SAFETENSORS_SUFFIXES
from ..runtime.dtypes import DTYPES
from ..spectral.relations import relation
from .folder_jobs import Failures
from .library import Library, LoraInfo

# Relatives have a cosine of at least 0.95. There, an estimate from sketches has a standard
# deviation of about 0.003 for real files, and of 0.02 for a LoRA with a single component.
_MAYBE_RELATIVE, _SURELY_RELATIVE = 0.89, 0.96
_MAYBE_COPY = 0.999
_MOST_COMPARISONS = 3  # This limits the exact comparisons for each file.
_ROWS_AT_ONCE = 256


class Copies(TypedDict):
    """Files that change a model alike, in every tensor, except for rounding."""

    files: list[str]
    keep: str  # one of them


def find_relatives(
    library: Library, entries: Sequence[LoraInfo], failed: Failures
) -> list[dict[str, float]]:
    """Groups in which every pair is close. Each maps its names to their cosines with its first.

    Each file in turn joins the group that seems nearest, or else starts a new group.
    """
    # Files with the same bytes go into the same group, so only the first of them is compared.
    distinct = [*{entry.content: entry for entry in reversed(entries)}.values()][::-1]
    members: dict[int, list[int]] = {}  # Rows of `distinct`, by the first row of their group.
    placed: dict[str, tuple[int, float]] = {}  # By content: its group, and its cosine.

    def cosine_in_group(row: int, first: int, estimates: Floats) -> float | None:
        """The cosine with the group's first, if this row is close to all the group's members."""
        # The members that seem farthest are compared exactly. For the rest, we trust the estimates.
        others = sorted(members[first][1:], key=lambda other: estimates[other])
        farthest, rest = others[:_MOST_COMPARISONS], others[_MOST_COMPARISONS:]
        if rest and estimates[rest[0]] < _SURELY_RELATIVE:
            return None
        for other in (*farthest, first):
            cosine = library.cosine(distinct[row], distinct[other])
            if cosine is None or relation(cosine) != "near copies":
                return None
        return cosine

    for row, estimates in _estimates(library, distinct):
        entry, first, cosine = distinct[row], row, None
        near = np.flatnonzero(estimates[:row] >= _MAYBE_RELATIVE)
        groups = {placed[distinct[other].content][0] for other in near}
        if groups:
            first = max(sorted(groups), key=lambda x: estimates[members[x]].min())
            with failed.of(entry.name):
                cosine = cosine_in_group(row, first, estimates)
        placed[entry.content] = (first, cosine) if cosine else (row, 1.0)
        members.setdefault(placed[entry.content][0], []).append(row)

    relatives: dict[int, dict[str, float]] = {first: {} for first in members}
    for entry in entries:
        first, cosine = placed[entry.content]
        relatives[first][entry.name] = cosine
    return [group for group in relatives.values() if len(group) > 1]


def find_copies(library: Library, entries: Sequence[LoraInfo], failed: Failures) -> list[Copies]:
    """Groups of a file to keep and its spare copies. Deleting any spare one frees its size."""
    links = [entry for entry in entries if _is_behind_link(entry)]
    link_targets = {os.path.realpath(file) for link in links for file in link.member.files}

    def is_linked(entry: LoraInfo) -> bool:
        files = filter(Path.exists, entry.member.files)
        return any(x.stat().st_nlink > 1 or os.path.realpath(x) in link_targets for x in files)

    def preference(entry: LoraInfo) -> tuple[object, ...]:
        """The file that sorts first is the one to keep."""
        return (
            entry.facts["loads"] is False,
            torch.finfo(DTYPES[entry.facts["dtype"]]).eps,
            not is_linked(entry),
            entry.member.files[0].suffix.lower() not in SAFETENSORS_SUFFIXES,
            not entry.facts["triggers"],
            len(entry.name),  # A copy's name tends to be longer, as in "ink (1)".
            entry.name,
        )

    ordered = sorted((x for x in entries if not _is_behind_link(x)), key=preference)
    groups: dict[int, list[str]] = {}  # By the row of the file to keep.
    keeper_of: dict[str, int] = {}  # By content.
    for row, estimates in _estimates(library, ordered):
        entry = ordered[row]
        if entry.content not in keeper_of:
            keeper_of[entry.content] = row
            with failed.of(entry.name):
                for keeper in _likely_copies(ordered, row, estimates, groups):
                    if library.are_copies(entry, ordered[keeper]):
                        keeper_of[entry.content] = keeper
                        break
        if keeper_of[entry.content] == row or not is_linked(entry):
            groups.setdefault(keeper_of[entry.content], []).append(entry.name)
    copies: list[Copies] = [{"files": sorted(x), "keep": x[0]} for x in groups.values() if x[1:]]
    return sorted(copies, key=lambda group: group["files"])


def _likely_copies(
    entries: Sequence[LoraInfo], row: int, estimates: Floats, keepers: Container[int]
) -> list[int]:
    """The rows among `keepers` that this row may be a copy of, judging by sketches and norms."""

    def distance(other: int) -> float:
        strength = entries[other].facts["norm"] / entries[row].facts["norm"]
        return 2 * (1 - estimates[other]) + (1 - strength) ** 2

    near = [x for x in np.flatnonzero(estimates[:row] >= _MAYBE_COPY).tolist() if x in keepers]
    return [
        x for x in sorted(near, key=distance)[:_MOST_COMPARISONS] if distance(x) < 1 - _MAYBE_COPY
    ]


def _estimates(library: Library, entries: Sequence[LoraInfo]) -> Iterator[tuple[int, Floats]]:
    """Yields each row, with its estimated cosines. Only those with earlier rows are all there."""
    sketches = np.array([library.sketch(entry) for entry in entries])
    for start in range(0, len(entries), _ROWS_AT_ONCE):
        stop = start + _ROWS_AT_ONCE
        for row, estimates in enumerate(sketches[start:stop] @ sketches[:stop].T, start):
            yield row, estimates
            library.advance(row + 1, len(entries))


def _is_behind_link(entry: LoraInfo) -> bool:
    """An entry's name is its path from the library's folder, which gives us that folder."""
    return entry.member.is_behind_link(entry.member.path.parents[len(Path(entry.name).parts) - 1])
