"""The work on each LoRA when a folder is resized: its limit, its forecast and its result."""

import hashlib
import heapq
import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from ..core.arguments import dora_layers
from ..core.errors import LoraError, in_file
from ..core.limits import Limits
from ..core.reports import Json, build_report
from ..files.outputs import EXTENSION, OutputFiles
from ..operations.file_jobs import BaseWeights, Output, resize_file
from ..operations.reweight import Strengths
from ..runtime.dtypes import DTYPES
from ..runtime.job import Run
from .folder_jobs import is_in_place
from .index import IndexPath
from .library import Library, LoraInfo, hash_member, load_member
from .marks import HASH_DIGITS, Mark, marked, read_mark
from .members import Member

# Replacing a file is worthwhile only if the result has at most this share of its size.
_WORTHWHILE = 0.9


@dataclass(frozen=True)
class ResizeSettings:
    """What the user asked for. The fields that `resize_file` also takes mean the same here."""

    folder: Path
    output: Output  # Its path is a folder.
    limits: Limits
    strengths: Strengths
    base: BaseWeights | None
    run: Run
    total_mb: float | None = None  # In place of `limits`.
    dry_run: bool = False  # Only report. Nothing is written except the index.
    index: IndexPath = None
    discard_originals: bool = False

    @property
    def out(self) -> Path:
        return Path(str(self.output.path))

    @property
    def in_place(self) -> bool:
        return is_in_place(self.folder, self.out)

    def digest(self) -> str:
        """A hash of all that decides a result. Users' files hold it, so it must never change."""
        limits = dict.fromkeys(("rank", "energy", "max_error", "size_mb")) | self.limits.given()
        names = ("strength_model", "strength_clip", "blocks")
        values = zip(names, self.strengths, Strengths(), strict=True)
        strengths = {name: value for name, value, default in values if value != default}
        deciding = [limits, self.total_mb, self.output.dtype, strengths, self.base]
        text = json.dumps(deciding, sort_keys=True, default=str)
        return hashlib.sha256(text.encode()).hexdigest()[:HASH_DIGITS]


class Resized(NamedTuple):
    report: Json
    content: str  # The content hash of the files that were read.
    is_worthwhile: bool  # Whether it is a reason to replace those files.


@dataclass
class Task:
    """The work on one LoRA."""

    settings: ResizeSettings
    path: Path  # The LoRA that is in the folder now.
    source: Member  # What we resize: that LoRA, or its original if it is an earlier result.
    result: Path
    entry: LoraInfo | None = None  # What the index knows of the source, if the run uses it.

    def __post_init__(self) -> None:
        self.size = self.source.size()
        # None means that it is not resized. Under a total, `share_total` sets the limits.
        self.limits: Limits | None = None if self.settings.total_mb else self.settings.limits

    def finished_mark(self) -> Mark | None:
        """The mark of the file at `result`, if an earlier run made it with the same settings."""
        mark = read_mark(self.result)
        if not mark or mark.settings != self.settings.digest():
            return None
        return mark if self.limits is None or mark.size_mb == self.limits.size_mb else None

    def resize(self, path: Path, force: bool) -> Resized:
        """Writes the result to this path."""
        settings = self.settings
        with in_file(self.path.name):
            sha256, content = hash_member(self.source)
            if self.source.size() != self.size:
                raise LoraError("it changed during the run, so it was left as it is")
        lora = load_member(self.source, settings.run.device)
        report = resize_file(
            marked(lora, settings.digest(), sha256, content),
            settings.output._replace(path=OutputFiles(path), force=force),
            self.limits or Limits(),
            settings.strengths,
            settings.base,
            settings.run,
        )
        is_changed = settings.strengths != Strengths() or (settings.base and dora_layers(lora))
        return Resized(report, content, bool(is_changed) or self._is_worthwhile(report, lora.dtype))

    def predict(self, library: Library) -> Resized:
        """What `resize` would return. It comes from the index if possible, or else from a trial."""
        settings, entry = self.settings, self.entry
        if entry and settings.strengths == Strengths() and not settings.base:
            forecast = library.forecast(entry, settings.output.dtype)
            common = library.report("resize", [self.source.path.name])
            if report := forecast.report(self.limits or Limits(), common):
                is_worthwhile = self._is_worthwhile(report, DTYPES[entry.facts["dtype"]])
                return Resized(report, entry.content, is_worthwhile)
        with TemporaryDirectory() as trial:
            return self.resize(Path(trial, f"trial{EXTENSION}"), force=False)

    def curve(self, library: Library) -> list[tuple[int, float]]:
        """The sizes that it can have, from the smallest to its present one, each with its error."""
        if not self.entry:
            return [(self.size, 0.0)]
        points = library.forecast(self.entry, self.settings.output.dtype).curve.tolist()
        # A file that was resized before has lost something already. It is resized again only for
        # a real gain, so that a resumed run leaves the finished files alone.
        earlier = self.entry.facts["earlier_error"]
        largest = _WORTHWHILE * self.size if earlier else self.size
        smaller = [(int(size), earlier + error) for size, error in points if size < largest]
        return [*smaller, (self.size, earlier)]

    def plain_report(self, action: str, output: Path, size: int, error: float) -> Json:
        """The report for a LoRA that this run did not resize. It lists no layers."""
        fields = {"output": str(output), "bytes": size, "error": error, "action": action}
        return {**build_report("resize", [self.path.name]), "layers": [], **fields}

    def _is_worthwhile(self, report: Json, old_dtype: object) -> bool:
        size_limit = 1e6 * ((self.limits or Limits()).size_mb or math.inf)
        return (
            report["bytes"] <= _WORTHWHILE * self.size
            or self.size > size_limit
            or self.settings.output.dtype not in (None, old_dtype)
        )


def share_total(tasks: Sequence[Task], library: Library, total_mb: float, fixed_bytes: int) -> None:
    """Gives the tasks size limits that fit the total, with the worst error as small as possible.

    Every file starts at its smallest size. Then the file with the largest error moves to its next
    size, again and again, until the bytes run out. Other files take `fixed_bytes` of the total.
    """
    curves = [task.curve(library) for task in tasks]
    sizes = [curve[0][0] for curve in curves]
    least = fixed_bytes + sum(sizes)
    spare = math.floor(round(min(total_mb * 1e6, 2**62), 3)) - least
    if spare < 0:
        least_mb = math.ceil(least / 1e3) / 1e3
        raise LoraError(f"cannot fit in {total_mb:g} MB: the least possible is {least_mb:.12g} MB")

    worst_first = [(-curve[0][1], file, 0) for file, curve in enumerate(curves)]
    heapq.heapify(worst_first)
    while worst_first and spare:
        _, file, point = heapq.heappop(worst_first)
        if point + 1 < len(curves[file]):
            next_size, next_error = curves[file][point + 1]
            step = min(next_size - sizes[file], spare)
            sizes[file] += step
            spare -= step
            heapq.heappush(worst_first, (-next_error, file, point + 1))
    for task, size in zip(tasks, sizes, strict=True):
        task.limits = Limits(size_mb=size / 1e6) if size < task.size else None
