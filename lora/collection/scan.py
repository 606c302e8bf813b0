"""What each LoRA of a library is, and which of them are the same."""

import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..runtime.devices import Device
from ..runtime.job import Progress
from ..spectral.relations import relation
from .folder_jobs import Failures
from .index import Index, IndexPath, with_index
from .library import SKETCH, Entry, Library
from .members import named_members
from .reports import ScanReport

# At a cosine of 0.95, that of two sketches has a standard deviation of 0.02 at most.
_CANDIDATE = 0.75
_ROWS_AT_ONCE = 256


def scan(
    folder: str | os.PathLike[str],
    *,
    index: IndexPath = None,
    device: Device = None,
    backend: str = "auto",
    progress: Progress = None,
) -> ScanReport:
    """The facts of every LoRA in `folder` and below it, and the groups of duplicates among them.

    `index` is the file that remembers them, by default in the user's cache folder; only new and
    changed files are read. Those that cannot be read are listed under `failed`.
    """
    paths = named_members(Path(folder))

    def work(opened: Index) -> ScanReport:
        library, failed = Library(opened, device, backend, progress), Failures()
        return scan_report(library, library.entries(paths, failed), failed, [Path(folder).name])

    return with_index(index, work)


def scan_report(
    library: Library, entries: Sequence[Entry], failed: Failures, inputs: list[str]
) -> ScanReport:
    files: Any = [
        {"file": x.name, "bytes": x.bytes, "sha256": x.sha256, **x.facts} for x in entries
    ]
    duplicates, report = _duplicates(library, entries, failed), library.report("scan", inputs)
    return {**report, "files": files, "failed": [*failed], "duplicates": duplicates}


def _duplicates(library: Library, entries: Sequence[Entry], failed: Failures) -> list[list[str]]:
    """Sketches name the candidates, and the exact cosine decides."""
    by_content = {entry.content: entry for entry in entries}
    groups = {content: [content] for content in by_content}  # members share one list
    pairs = [pair for pair in _candidates(library.index) if by_content.keys() >= {*pair}]
    for done, (a, b) in enumerate(pairs, 1):
        if groups[a] is not groups[b]:
            cosine = library.cosine(by_content[a], by_content[b], failed)
            if cosine is not None and relation(cosine) == "near copies":
                groups[a] += groups[b]
                groups.update(dict.fromkeys(groups[b], groups[a]))
            library.advance(done, len(pairs))
    names = defaultdict(list)
    for entry in entries:
        names[groups[entry.content][0]].append(entry.name)
    return [group for group in names.values() if len(group) > 1]


def _candidates(index: Index) -> list[tuple[str, str]]:
    """The pairs with like sketches. Only sketches that are new to the index are compared anew."""
    stored, paired = index.read_all(SKETCH), index.paired()
    contents = [*stored]
    if new := [row for row, content in enumerate(contents) if content not in paired]:
        sketches = np.frombuffer(b"".join(stored.values()), np.float32).reshape(len(stored), -1)
        for start in range(0, len(new), _ROWS_AT_ONCE):
            rows = new[start : start + _ROWS_AT_ONCE]
            cosines = sketches[rows] @ sketches.T
            pairs: list[Any] = [
                (*sorted((contents[rows[i]], contents[j])), float(cosines[i, j]))
                for i, j in np.argwhere(cosines >= _CANDIDATE).tolist()
                if rows[i] != j
            ]
            index.add_candidates([contents[row] for row in rows], pairs)
    return index.candidates()
