"""What we know about a collection of LoRA files. A file is read only for what the index lacks.

Results are cached under a file's content hash, so they stay valid when it is moved or copied.
"""

import json
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from ..core.errors import LoraError, in_file
from ..core.recipe import earlier_error
from ..core.reports import InspectReport, Report, build_report
from ..core.value import Lora
from ..files.header import read_header
from ..files.inventory import take_inventory
from ..files.loading import load_files
from ..files.metadata import trigger_words
from ..operations.check import check
from ..operations.inspect import inspect_lora
from ..runtime.devices import Device, start_cuda_for
from ..runtime.dtypes import DTYPES
from ..runtime.job import Run
from .folder_jobs import Failures
from .forecast import Forecast
from .index import Index
from .members import Member
from .similarity import Sketch, are_copies, sketch, total_inner_product


class LoraInfo(NamedTuple):
    """One LoRA of a library."""

    name: str  # As reports show it.
    member: Member
    stamp: str  # It changes whenever one of its files does.
    bytes: int
    sha256: str  # Of its weights file.
    content: str  # The hash of all its files.
    facts: Mapping[str, Any]  # What `Library._analyse` found.


def load_member(member: Member, device: Device = None) -> Lora:
    return load_files(member.files[0], member.config, member.path.name, device)


def hash_member(member: Member) -> tuple[str, str]:
    """`Member.hashes`, after a look at the header. Hashing a stray checkpoint would take long."""
    if header := read_header(member.files[0]):
        take_inventory(header.manifest(None))
    return member.hashes()


class Library:
    """Answers questions about LoRAs from the index. `run` says how to compute what is missing."""

    def __init__(self, index: Index, run: Run) -> None:
        self._index, self._run = index, run
        self._inspected_bytes = 0
        self._last_used: dict[str, Any] = {"backend": "torch", "device": "cpu"}
        # One file is usually compared with several others in a row.
        self._load = lru_cache(maxsize=2)(_load_unchanged)

    def entries(self, loras: Mapping[str, Path | Member], failed: Failures) -> dict[str, LoraInfo]:
        """The entry for each name. LoRAs that cannot be read go to `failed`."""
        entries = {}
        for done, (name, lora) in enumerate(loras.items(), 1):
            with failed.of(name):
                entries[name] = self.entry(name, lora)
            self.advance(done, len(loras))
        return entries

    def entry(self, name: str, lora: Path | Member) -> LoraInfo:
        with in_file(Path(name).name):
            member = Member.at(lora) if isinstance(lora, Path) else lora
            stamp = _stamp(member)
            sha256, content = self._json(f"hashes {stamp}", lambda: hash_member(member))
            entry = LoraInfo(name, member, stamp, member.size(), sha256, content, {})
            facts = self._json(f"facts {content}", lambda: self._analyse(entry))
        return entry._replace(facts=facts)

    def sketch(self, entry: LoraInfo) -> Sketch:
        data = self._cached(f"sketch {entry.content}", lambda: sketch(self._lora(entry)).tobytes())
        return np.frombuffer(data, np.float32)

    def forecast(
        self, entry: LoraInfo, dtype: torch.dtype | None, report: InspectReport | None = None
    ) -> Forecast:
        """What resizing would give, if the result has this dtype or else the file's own."""
        dtype = dtype or DTYPES[entry.facts["dtype"]]

        def compute() -> bytes:
            return Forecast.of(self._lora(entry), report or self._inspect(entry), dtype).encode()

        # The file's name is a part of the key, because the name takes room in the result's recipe.
        key = f"forecast {entry.content} {dtype} {entry.member.path.name}"
        return Forecast.decode(self._cached(key, compute))

    def cosine(self, first: LoraInfo, second: LoraInfo) -> float | None:
        """The exact cosine of two LoRAs' changes, or None if they are for different models."""
        if first.content == second.content:
            return 1.0
        product = self._compare(total_inner_product, first, second)
        norms = first.facts["norm"] * second.facts["norm"]
        return product and max(-1.0, min(product / (norms or np.inf), 1.0))

    def are_copies(self, first: LoraInfo, second: LoraInfo) -> bool:
        return first.content == second.content or self._compare(are_copies, first, second)

    def advance(self, done: int, total: int) -> None:
        if self._run.progress:
            self._run.progress(done, total)

    def report(self, command: str, inputs: list[str]) -> Report:
        """The start of a report. Its back end is that of the last file that was analysed."""
        return build_report(command, inputs, **self._last_used)

    def _cached(self, key: str, compute: Callable[[], bytes]) -> bytes:
        """A value from the index. If it is missing, it is computed and stored."""
        if not (value := self._index.get(key)):
            self._index.put(key, value := compute())
        return value

    def _json(self, key: str, compute: Callable[[], Any]) -> Any:
        return json.loads(self._cached(key, lambda: json.dumps(compute()).encode()))

    def _compare(
        self, function: Callable[[Lora, Lora], Any], first: LoraInfo, second: LoraInfo
    ) -> Any:
        key = " ".join([function.__name__, *sorted([first.content, second.content])])
        return self._json(key, lambda: function(self._lora(first), self._lora(second)))

    def _lora(self, entry: LoraInfo) -> Lora:
        return self._load(entry.member, entry.stamp)

    def _inspect(self, entry: LoraInfo) -> InspectReport:
        self._inspected_bytes += entry.bytes
        if self._run.device is None:
            start_cuda_for(self._inspected_bytes)
        run = replace(self._run, progress=None)  # Progress counts the files.
        report = inspect_lora(self._lora(entry), run)
        self._last_used = {"backend": report["backend"], "device": report["device"]}
        return report

    def _analyse(self, entry: LoraInfo) -> dict[str, Any]:
        """The facts of a new file. While it is in memory, we store its sketch and forecast too."""
        self._load.cache_clear()  # Only comparisons need two files in memory.
        lora, report = self._lora(entry), self._inspect(entry)
        self.sketch(entry)
        self.forecast(entry, lora.dtype, report)
        return {
            "family": lora.base.family,
            "rank": report["rank"],
            "dtype": report["dtype"],
            "triggers": trigger_words(lora.metadata),
            "loads": check(lora, "comfyui")["loaders"]["comfyui"]["loads"],
            "norm": report["norm"],
            "suggestion": report["suggestion"],
            "earlier_error": earlier_error(lora.recipe),
        }


def _load_unchanged(member: Member, stamp: str) -> Lora:
    """Without this check, the index could keep a new file's figures under the old file's hash."""
    lora = load_member(member)
    if _stamp(member) != stamp:
        raise LoraError("it changed during the run", file=member.path.name)
    return lora


def _stamp(member: Member) -> str:
    """A text that changes whenever a file does. It survives renaming the folder, given inodes."""
    stats = {file: file.stat() for file in member.files}
    states = [
        (x.st_ino or str(file.absolute()), x.st_size, x.st_mtime_ns, x.st_ctime_ns)
        for file, x in stats.items()
    ]
    return str([member.path.name, *states])
