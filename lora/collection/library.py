"""LoRA files as the index knows them. A file is read only for what the index lacks."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from ..core.reports import Report
from ..core.value import Lora
from ..families.matching import are_for_one_model
from ..files import load
from ..files.metadata import trigger_words
from ..files.reader import hashing
from ..operations.check import check
from ..operations.compare import compare
from ..operations.inspect import inspect
from ..runtime.devices import CPU, Device
from ..runtime.dtypes import DTYPES
from ..runtime.job import Job, Progress
from .folder_jobs import Failures
from .forecast import Forecast
from .index import Index
from .members import files_of, hashes_of
from .sketch import Sketch, sketch

_FACTS, SKETCH = "facts", "sketch"


class Entry(NamedTuple):
    """One LoRA of a library."""

    name: str  # as reports give it
    path: Path
    bytes: int  # of all its files
    sha256: str  # of its weights file
    content: str  # equal for exact copies; a PEFT folder's configuration counts in it
    facts: Mapping[str, Any]


class Library:
    """`device` and `backend` are for whatever has to be worked out anew."""

    def __init__(self, index: Index, device: Device, backend: str, progress: Progress) -> None:
        self.index, self._progress = index, progress
        self._running: dict[str, Any] = {"device": device, "backend": backend}
        self._last: Report = Job(CPU, CPU).report("", (), ())  # of the last work on a file

    def entries(self, paths: Mapping[str, Path], failed: Failures) -> list[Entry]:
        """For paths by their names. Those that cannot be read go to `failed`."""
        entries = []
        for done, (name, path) in enumerate(paths.items(), 1):
            with failed.of(name):
                entries.append(self.entry(name, path))
            self.advance(done, len(paths))
        return entries

    def entry(self, name: str, path: Path) -> Entry:
        files = files_of(path)
        states = [file.stat() for file in files]
        # The change time tells a new file from an old one whose number and dates it has taken over.
        marks = [(x.st_ino, x.st_size, x.st_mtime_ns, x.st_ctime_ns) for x in states]
        stamp = ascii([path.name, *marks])
        hashes = self.index.hashes(stamp)
        facts = hashes and self.index.read_json(hashes[1], _FACTS)
        if not hashes or not facts:
            with hashing() as sha256:  # it stays empty for a torch file
                lora = load(path)
            hashes = hashes_of(files, *sha256)
            # A file that was moved or copied is known by its content.
            facts = self.index.read_json(hashes[1], _FACTS) or self._learn(lora, path, hashes[1])
            self.index.add_hashes(stamp, *hashes)
        return Entry(name, path, sum(x.st_size for x in states), *hashes, facts)

    def sketch(self, entry: Entry) -> Sketch:
        return np.frombuffer(self.index.read(entry.content, SKETCH) or b"", np.float32)

    def forecast(self, entry: Entry, dtype: torch.dtype | None) -> Forecast:
        """For resizing it to `dtype`, by default its own. Another one takes one more reading."""
        topic = _forecast_topic(entry.path, dtype or DTYPES[entry.facts["dtype"]])
        if stored := self.index.read(entry.content, topic):
            return Forecast.decode(stored)
        lora = load(entry.path)
        self._last = seen = inspect(lora, channels=False, **self._running)
        forecast = Forecast.of(lora, seen, dtype or lora.dtype)
        self.index.write(entry.content, topic, forecast.encode())
        return forecast

    def cosine(self, first: Entry, second: Entry, failed: Failures) -> float | None:
        """The exact cosine of two LoRAs' changes; None if they are for different models."""
        pair = sorted((first, second), key=lambda entry: entry.content)
        place = pair[0].content, f"cosine {pair[1].content}"
        if known := self.index.read_json(*place):
            return known["cosine"]
        cosine = None
        with failed.of(second.name):
            loras = [load(entry.path) for entry in pair]
            if are_for_one_model(*loras):
                self._last = report = compare(loras, **self._running)
                cosine = report["cosine"][0][1]
            self.index.write_json(*place, {"cosine": cosine})
        return cosine

    def advance(self, done: int, total: int) -> None:
        if self._progress:
            self._progress(done, total)

    def report(self, command: str, inputs: list[str]) -> Report:
        """The fields of every report. The back end is that of the last file worked on."""
        report = Job(CPU, CPU).report(command, inputs, ())
        return {**report, "backend": self._last["backend"], "device": self._last["device"]}

    def _learn(self, lora: Lora, path: Path, content: str) -> dict[str, Any]:
        self._last = report = inspect(lora, channels=False, **self._running)
        facts = {
            "family": lora.spelling.family,
            "rank": report["rank"],
            "dtype": report["dtype"],
            "triggers": trigger_words(lora.metadata),
            "loads": _loads(lora),
            "norm": report["norm"],
            "suggestion": report["suggestion"],
        }
        forecast = Forecast.of(lora, report, lora.dtype)
        self.index.write(content, _forecast_topic(path, lora.dtype), forecast.encode())
        self.index.write(content, SKETCH, sketch(lora).tobytes())
        self.index.write_json(content, _FACTS, facts)  # last, since it vouches for the others
        return facts


def _forecast_topic(path: Path, dtype: torch.dtype) -> str:
    return f"forecast {dtype} {path.name!a}"  # the name takes room in the result's recipe


def _loads(lora: Lora) -> bool | None:
    """Whether ComfyUI takes all its keys; None where the model is not known."""
    return check(lora, "comfyui")["loaders"]["comfyui"]["loads"]
