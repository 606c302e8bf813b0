"""`compare` for a folder: the cosine of every pair of LoRAs that are for the same model."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path

from ..core.reports import Json, build_report
from ..core.value import Lora
from ..families.matching import are_for_one_model
from ..files.loading import load
from ..operations.compare import compare_loras
from ..runtime.job import Run
from ..spectral.relations import relation
from .folder_jobs import Failures, Listener
from .members import is_collection, members


def compare_folder(paths: Sequence[Path], tell: Listener, run: Run) -> Json:
    """The report for these files and folders, with a report of `compare` for each model."""
    failed = Failures(tell)
    loras = _load_all(paths, failed)
    names, reports, near = [lora.name for lora in loras], [], []
    cosines: dict[tuple[str, str], float] = {}
    for group in _by_model(loras):
        cosines[group[0].name, group[0].name] = 1.0  # A group of one gets no report.
        if report := _compare_group(group, failed, run):
            reports.append(report)
            for (i, a), (j, b) in product(enumerate(report["inputs"]), repeat=2):
                cosines[a, b] = report["cosine"][i][j]
                if i < j and relation(cosines[a, b]) == "near copies":
                    near.append({"inputs": [a, b], "cosine": cosines[a, b]})
    matrix = [[cosines.get((a, b)) for b in names] for a in names]
    fields = {"cosine": matrix, "near_duplicates": near, "groups": reports, "failed": [*failed]}
    return {**build_report("compare", names), **fields}


def _load_all(paths: Sequence[Path], failed: Failures) -> list[Lora]:
    loras = []
    for given in paths:
        for path in members(given) if is_collection(given) else [given]:
            name = str(path.relative_to(given) if len(paths) == 1 and path != given else path)
            with failed.of(name):
                loras.append(replace(load(path), name=name))
    return loras


def _by_model(loras: Sequence[Lora]) -> list[list[Lora]]:
    groups: list[list[Lora]] = []
    for lora in loras:
        for group in groups:
            if all(are_for_one_model(member, lora) for member in group):
                group.append(lora)
                break
        else:
            groups.append([lora])
    return groups


def _compare_group(group: list[Lora], failed: Failures, run: Run) -> Json | None:
    """Compares the LoRAs, and tries again without one that causes an error."""
    while len(group) > 1:
        try:
            return compare_loras(group, run)
        except Exception as error:
            # An error that names no file, such as a lack of memory, fails the whole group.
            blamed = [x for x in group if x.name == getattr(error, "file", None)] or group
            for lora in blamed:
                failed.add(lora.name, error)
            group = [x for x in group if x not in blamed]
    return None
