"""`compare` for a folder: every pair of LoRAs for one model, and the near copies among them."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import combinations
from pathlib import Path
from typing import Any

from ... import __version__
from ..core.reports import Json
from ..core.value import Lora
from ..families.matching import are_for_one_model
from ..files import load
from ..operations.compare import compare
from .folder_jobs import Failures, Listener
from .members import is_collection, members


def compare_folder(paths: Sequence[Path], tell: Listener, **running: Any) -> Json:
    """The report for these files and folders. `running` holds keywords of `compare`."""
    failed = Failures(tell)
    loras = _load_all(paths, failed)
    names = [lora.name for lora in loras]
    cosine: list[list[float | None]] = [[None] * len(loras) for _ in loras]
    groups: list[Json] = []
    near: list[Json] = []
    for group in _by_model(loras):
        cosine[group[0]][group[0]] = 1.0
        while len(group) > 1:
            try:
                groups.append(compare([loras[i] for i in group], **running))
            except Exception as error:
                # An error that names no file, such as a lack of memory, fails the whole group.
                blamed = [i for i in group if names[i] == getattr(error, "file", None)]
                for i in blamed or [*group]:
                    failed.add(names[i], error)
                    group.remove(i)
                continue
            for i, row in zip(group, groups[-1]["cosine"], strict=True):
                for j, value in zip(group, row, strict=True):
                    cosine[i][j] = value
            near += [
                {"inputs": [names[i], names[j]], "cosine": cosine[i][j]}
                for (i, j), pair in zip(combinations(group, 2), groups[-1]["pairs"], strict=True)
                if pair["relation"] == "near copies"
            ]
            break
    report = {"version": __version__, "command": "compare", "inputs": names, "cosine": cosine}
    return {**report, "near_duplicates": near, "groups": groups, "failed": [*failed]}


def _load_all(paths: Sequence[Path], failed: Failures) -> list[Lora]:
    loras = []
    for given in paths:
        for path in members(given) if is_collection(given) else [given]:
            name = str(path.relative_to(given) if len(paths) == 1 and path != given else path)
            with failed.of(name):
                loras.append(replace(load(path), name=name))
    return loras


def _by_model(loras: Sequence[Lora]) -> list[list[int]]:
    groups: list[list[int]] = []
    for i, lora in enumerate(loras):
        for group in groups:
            if all(are_for_one_model(loras[member], lora) for member in group):
                group.append(i)
                break
        else:
            groups.append([i])
    return groups
