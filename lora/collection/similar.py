"""The LoRAs of a library that are nearest to one."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ..core.errors import LoraError, in_file
from ..runtime.devices import Device
from ..runtime.job import Progress
from .folder_jobs import Failures
from .index import Index, IndexPath, with_index
from .library import Entry, Library
from .members import named_members
from .reports import Match, SimilarReport
from .scan import scan_report

_MATCHES = 10


def similar(
    file: str | os.PathLike[str],
    folder: str | os.PathLike[str],
    *,
    index: IndexPath = None,
    device: Device = None,
    backend: str = "auto",
    progress: Progress = None,
) -> SimilarReport:
    """Up to ten LoRAs in `folder` and below it that are nearest to `file`, which is not listed.

    Sketches choose them, and their cosines and strengths are exact. `index` is as for `scan`.
    """
    path, paths = Path(file), named_members(Path(folder))

    def work(opened: Index) -> SimilarReport:
        library, failed = Library(opened, device, backend, progress), Failures()
        with in_file(path.name):
            query = library.entry(path.name, path)
        if not query.facts["norm"]:
            raise LoraError("its layers change nothing, so no LoRA is like it", file=path.name)
        matches = _nearest(library, query, library.entries(paths, failed), failed)
        report = library.report("similar", [path.name, Path(folder).name])
        return {**report, "matches": matches, "failed": [*failed]}

    return with_index(index, work)


def browse(
    paths: Mapping[str, Path],
    chosen: str,
    *,
    device: Device = None,
    backend: str = "auto",
    progress: Progress = None,
) -> dict[str, Any]:
    """`scan`'s report for paths by their names, with `similar`'s `matches` for one of them."""

    def work(opened: Index) -> dict[str, Any]:
        library, failed = Library(opened, device, backend, progress), Failures()
        entries = library.entries(paths, failed)
        query = next((x for x in entries if x.name == chosen and x.facts["norm"]), None)
        matches = _nearest(library, query, entries, failed) if query else []
        return {**scan_report(library, entries, failed, [chosen]), "matches": matches}

    return with_index(None, work)


def _nearest(
    library: Library, query: Entry, entries: Sequence[Entry], failed: Failures
) -> list[Match]:
    """The best matches for the query among the entries, the nearest first."""
    own, family, sketch = os.path.realpath(query.path), query.facts["family"], library.sketch(query)
    others = [
        x
        for x in entries
        if (not family or x.facts["family"] in (family, None))
        and (x.content != query.content or os.path.realpath(x.path) != own)
    ]
    others.sort(key=lambda entry: -float(library.sketch(entry) @ sketch))
    matches: list[Match] = [
        {"file": x.name, "cosine": cosine, "strength": x.facts["norm"] / query.facts["norm"]}
        for x in others[:_MATCHES]
        if (cosine := library.cosine(query, x, failed)) is not None
    ]
    return sorted(matches, key=lambda match: -match["cosine"])
