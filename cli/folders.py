"""Verbs over a folder of LoRAs. They go on past a bad file, and end with a summary."""

from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import combinations
from pathlib import Path
from typing import Any

from .. import __version__
from ..lora.core.errors import LoraError
from ..lora.core.value import Lora
from ..lora.families import common_form
from ..lora.files import load, peft
from .terminal import complain, plain
from .wording import Json, Outcome, told

SUFFIXES = (".safetensors", ".sft", ".pt", ".pth", ".bin", ".ckpt")


def is_collection(path: Path) -> bool:
    """A PEFT folder is one LoRA. A stray configuration does not make a folder one."""
    is_peft = (path / peft.CONFIG).exists() and any(path.glob(f"{peft.WEIGHTS}.*"))
    return path.is_dir() and not is_peft


def members(folder: Path, leave_out: Path | None = None) -> list[Path]:
    """The LoRAs in a folder and below it, but for those in the folder `leave_out`."""
    seen = {folder.resolve(), *([leave_out.resolve()] if leave_out else [])}

    def walk(place: Path) -> Iterator[Path]:
        for path in sorted(place.iterdir()):
            if path.name.startswith("."):
                continue
            if not is_collection(path):
                if path.is_dir() or path.suffix.lower() in SUFFIXES:
                    yield path
            elif path.resolve() not in seen:  # links can lead in a circle
                seen.add(path.resolve())
                yield from walk(path)

    found = list(walk(folder))
    if not found:
        raise LoraError("the folder holds no LoRA", file=str(folder))
    return found


def for_each(
    args: Namespace, out: Path | None, suffix: str, work: Callable[[Path, Any], Outcome]
) -> Outcome:
    """`work(file, target)` for each LoRA, with targets laid out in `out` as the files are.

    Each file's text is printed as soon as it is done.
    """
    folder, gap = args.file, "\n\n" if args.verb == "inspect" else "\n"
    if out and (out.is_file() or (out.suffix.lower() == suffix and not out.is_dir())):
        raise LoraError("the output for a folder must be a folder", file=str(out))
    done: list[Outcome] = []
    failed: list[Json] = []
    targets: dict[Path, Path] = {}
    for path in members(folder, out):
        target = None
        try:
            if out:
                stem = path.name if path.is_dir() else path.stem
                target = out / path.parent.relative_to(folder) / (stem + suffix)
                if targets.setdefault(target, path) != path:
                    raise LoraError(f"{targets[target].name} also goes to {target}", file=path.name)
                target.parent.mkdir(parents=True, exist_ok=True)
            done.append(work(path, target))
        except (LoraError, OSError) as error:
            failed.append(_failure(path, error))
            continue
        if not args.json:
            print(done[-1].text, end=gap, flush=True)
    report = {"version": __version__, "command": args.verb, "files": [x.report for x in done]}
    return Outcome({**report, "failed": failed}, _summary(len(done), failed))


def find_duplicates(paths: Sequence[Path], compare: Callable[[list[Lora]], Json]) -> Outcome:
    """Compare the LoRAs of each model among themselves."""
    loras, failed = _load_all(paths)
    names = [lora.name for lora in loras]
    cosine: list[list[float | None]] = [[None] * len(loras) for _ in loras]
    groups: list[Json] = []
    near: list[Json] = []
    for group in _by_model(loras):
        cosine[group[0]][group[0]] = 1.0
        while len(group) > 1:
            try:
                groups.append(compare([loras[i] for i in group]))
            except LoraError as error:
                culprit = next((i for i in group if names[i] == error.file), None)
                if culprit is None:
                    raise
                failed.append(_failure(names[culprit], error))
                group.remove(culprit)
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
    report = {
        "version": __version__,
        "command": "compare",
        "inputs": names,
        "cosine": cosine,
        "near_duplicates": near,
        "groups": groups,
        "failed": failed,
    }
    lines = [
        f"Near-duplicates: {' and '.join(x['inputs'])} (cosine {x['cosine']:.3f})" for x in near
    ]
    compared = len(set(names) - {x["file"] for x in failed})
    return told(report, [*(lines or ["No near-duplicates."]), _summary(compared, failed)])


def _load_all(paths: Sequence[Path]) -> tuple[list[Lora], list[Json]]:
    loras, failed = [], []
    for given in paths:
        for path in members(given) if is_collection(given) else [given]:
            name = str(path.relative_to(given) if len(paths) == 1 and path != given else path)
            try:
                loras.append(replace(load(path), name=name))
            except (LoraError, OSError) as error:
                failed.append(_failure(name, error))
    return loras, failed


def _by_model(loras: Sequence[Lora]) -> list[list[int]]:
    def fit(i: int, j: int) -> bool:
        try:
            common_form([loras[i], loras[j]], fuse=True)
        except LoraError:
            return False
        return True

    groups: list[list[int]] = []
    for i in range(len(loras)):
        for group in groups:
            if all(fit(member, i) for member in group):
                group.append(i)
                break
        else:
            groups.append([i])
    return groups


def _failure(path: Path | str, error: Exception) -> Json:
    complain(error)
    return {"file": str(path), "message": str(error)}


def _summary(done: int, failed: list[Json]) -> str:
    names = ", ".join(plain(x["file"]) for x in failed)
    return f"{done} done, {len(failed)} failed" + (f": {names}" if failed else ".")
