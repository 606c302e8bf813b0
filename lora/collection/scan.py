"""Listing a library with its copies and relatives, and finding the LoRAs nearest to one."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypedDict

from ..core.errors import LoraError
from ..core.reports import Json, Report, SizePoint
from ..runtime.devices import Device
from ..runtime.job import Progress, Run
from .folder_jobs import Failures
from .groups import Copies, find_copies, find_relatives
from .index import IndexPath, open_index
from .library import Library, LoraInfo, load_member
from .members import Member, members
from .originals import Originals
from .similarity import are_copies

_MATCHES = 10


class ScannedFile(TypedDict):
    file: str  # its path from the folder
    family: str | None  # None if its layers do not tell
    bytes: int
    rank: int  # the highest
    dtype: str
    triggers: list[str]
    sha256: str  # of the weights file
    loads: bool | None  # whether ComfyUI loads all its keys; None for an unknown model
    norm: float
    suggestion: SizePoint | None  # the smallest file within 5% error, if that saves anything
    earlier_error: float  # a bound on what it lost when it was resized, as its recipe says
    # For a file in a group of `duplicates`, both are relative to the first file of that group.
    cosine: float | None
    strength: float | None


class ScanReport(Report):
    files: list[ScannedFile]
    failed: list[Json]  # a `file` and a `message` for each file that could not be read
    copies: list[Copies]
    duplicates: list[list[str]]  # relatives: every pair in a group has a cosine of 0.95 or more


class Match(TypedDict):
    file: str
    cosine: float
    strength: float  # its norm over the query's


class SimilarReport(Report):
    matches: list[Match]  # the nearest first
    failed: list[Json]  # a `file` and a `message` for each file that could not be read


def scan(
    folder: str | os.PathLike[str],
    *,
    index: IndexPath = None,
    device: Device = None,
    backend: str = "auto",
    progress: Progress = None,
) -> ScanReport:
    """The facts of every LoRA in `folder` and below it, with the groups of copies and relatives.

    `index` is the file that caches them, by default in the user's cache folder, so that only new
    and changed files are read. Files that cannot be read are listed under `failed`.
    """
    paths = _by_name(Path(folder))
    with open_index(index) as opened:
        library, failed = Library(opened, Run(device, backend, progress)), Failures()
        return _scan_report(library, library.entries(paths, failed), failed, Path(folder).name)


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
    path, paths = Path(file), _by_name(Path(folder))
    with open_index(index) as opened:
        library, failed = Library(opened, Run(device, backend, progress)), Failures()
        query = library.entry(path.name, path)
        if not query.facts["norm"]:
            raise LoraError("its layers change nothing, so no LoRA is like it", file=path.name)
        matches = _nearest(library, query, library.entries(paths, failed), failed)
        report = library.report("similar", [path.name, Path(folder).name])
        return {**report, "matches": matches, "failed": [*failed]}


def browse(paths: Mapping[str, Path], chosen: str, run: Run) -> dict[str, Any]:
    """The report of `scan` for these named files, with the `matches` of `similar` for one."""
    with open_index(None) as opened:
        library, failed = Library(opened, run), Failures()
        entries = library.entries(paths, failed)
        query = entries.get(chosen)
        matches = _nearest(library, query, entries, failed) if query and query.facts["norm"] else []
        return {**_scan_report(library, entries, failed, chosen), "matches": matches}


def set_aside(folder: Path, copies: Sequence[Copies]) -> Json:
    """Moves the spare files of these groups of a scan to `.originals`. `restore` undoes that.

    Files may have changed since the scan, so each is compared again with the one to keep. Returns
    the names that were `set_aside`, those that `failed`, and the `originals_bytes` in all.
    """
    failed, moved = Failures(), []
    with Originals(folder, failed) as originals:
        for group in copies:
            for name in sorted({*group["files"]} - {group["keep"]}):
                with failed.of(name):
                    spare, keep = Member.at(folder / name), Member.at(folder / group["keep"])
                    if spare.is_behind_link(folder) or keep.is_behind_link(folder):
                        raise LoraError("a link is never a copy")
                    content = spare.hashes()[1]
                    is_identical = content == keep.hashes()[1]
                    if not is_identical and not are_copies(load_member(spare), load_member(keep)):
                        raise LoraError(f"it is no longer a copy of {group['keep']}")
                    originals.set_aside(spare, content)
                    moved.append(name)
        return {"set_aside": moved, "failed": [*failed], "originals_bytes": originals.size()}


def _by_name(folder: Path) -> dict[str, Path]:
    """The folder's LoRAs by their paths from it. If it is a PEFT folder, that is its weights."""
    paths = (Member.at(x).files[0] if x == folder else x for x in members(folder))
    return {path.relative_to(folder).as_posix(): path for path in paths}


def _scan_report(
    library: Library, entries: Mapping[str, LoraInfo], failed: Failures, title: str
) -> ScanReport:
    relatives = find_relatives(library, [*entries.values()], failed)
    copies = find_copies(library, [*entries.values()], failed)
    files: dict[str, Any] = {
        name: {"file": name, "bytes": x.bytes, "sha256": x.sha256, **x.facts}
        | {"cosine": None, "strength": None}
        for name, x in entries.items()
    }
    for group in relatives:
        first_norm = files[next(iter(group))]["norm"]
        for name, cosine in group.items():
            strength = files[name]["norm"] / first_norm if first_norm else 1.0
            files[name] |= {"cosine": cosine, "strength": strength}
    return {
        **library.report("scan", [title]),
        "files": [*files.values()],
        "failed": [*failed],
        "copies": copies,
        "duplicates": [[*group] for group in relatives],
    }


def _nearest(
    library: Library, query: LoraInfo, entries: Mapping[str, LoraInfo], failed: Failures
) -> list[Match]:
    """The best matches for the query among the entries, the nearest first."""
    own_file, family = os.path.realpath(query.member.files[0]), query.facts["family"]
    others = [
        x
        for x in entries.values()
        if (not family or x.facts["family"] in (family, None))
        and (x.content != query.content or os.path.realpath(x.member.files[0]) != own_file)
    ]
    sketch = library.sketch(query)
    others.sort(key=lambda entry: -float(library.sketch(entry) @ sketch))
    matches: list[Match] = []
    for other in others[:_MATCHES]:
        with failed.of(other.name):
            if (cosine := library.cosine(query, other)) is not None:
                strength = other.facts["norm"] / query.facts["norm"]
                matches.append({"file": other.name, "cosine": cosine, "strength": strength})
    return sorted(matches, key=lambda match: -match["cosine"])
