"""Planning a job's writes before it makes any, so that none of them harms another file."""

import os
from collections.abc import Hashable, Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

from ..core.errors import LoraError, in_file
from . import peft

EXTENSION = ".safetensors"
# A file with one of these endings is taken for a LoRA.
SUFFIXES = (EXTENSION, ".sft", ".pt", ".pth", ".bin", ".ckpt")


class Target(NamedTuple):
    """The files of one saved LoRA. Only a PEFT folder has a configuration."""

    weights: Path
    config: Path | None = None

    @property
    def path(self) -> Path:
        """What a user calls it: the file, or the PEFT folder."""
        return self.weights.parent if self.config else self.weights


Destination = str | os.PathLike[str] | Target


class Plan:
    """The files that one job will write. Each is checked as it is added, and nothing is written.

    `force` allows replacing files. It never reaches the `inputs`, but for an output that is added
    as the new version of its own input.
    """

    def __init__(self, force: bool, inputs: Iterable[Path] = ()) -> None:
        self._force = force
        self._real_folder = cache(os.path.realpath)  # a library's files share few folders
        self._inputs: dict[Hashable, set[Path]] = {}
        for path in inputs:
            weights, config = peft.possible_files(path)
            for file in filter(None, (*weights, config)):
                linked = [Path(os.path.realpath(file))] if os.path.islink(file) else []
                for place in (file, *linked):
                    self._inputs.setdefault(self._identity(place), set()).add(path)
        self._outputs: dict[Hashable, Path | None] = {}
        self._new_folders: set[Hashable] = set()

    def add_lora(self, destination: Destination, source: Path | None = None) -> Target:
        """The files that a name stands for. `source` is the input that it is made from."""
        target = destination if isinstance(destination, Target) else _target(destination)
        with in_file(target.path.name):
            for file in filter(None, target):
                self.add_file(file, source)
            _check_neighbours(target)
        return target

    def add_document(self, path: Path, example: str) -> None:
        """A page or a table, which takes the place of no LoRA. `example` is a good name for it."""
        if os.path.isdir(path) or path.suffix.lower() in SUFFIXES or path.name == peft.CONFIG:
            raise LoraError(f"give a name of its own, such as {example}", file=str(path))
        self.add_file(path)

    def add_file(self, path: Path, source: Path | None = None) -> None:
        if "\0" in str(path):
            raise LoraError("a file's name cannot hold a null character", file=str(path))
        identity = self._identity(path)
        if others := self._inputs.get(identity, set()) - {source}:
            raise LoraError(f"writing {path} would replace the input {min(others)}")
        if identity in self._outputs:
            raise LoraError(f"{self._outputs[identity] or 'another output'} also goes to {path}")
        check_free(path, self._force)
        folders = {self._identity(x) for x in path.parents if not os.path.lexists(x)}
        if identity in self._new_folders or not folders.isdisjoint(self._outputs):
            raise LoraError("one output would be both a regular file and a folder", file=str(path))
        self._outputs[identity] = source
        self._new_folders |= folders

    def _identity(self, path: Path) -> Hashable:
        """Equal for two spellings of one name: through linked folders, or where case is ignored."""
        name = os.path.normcase(os.path.join(self._real_folder(os.path.dirname(path)), path.name))
        return (os.lstat(name).st_ino, name.casefold()) if os.path.lexists(name) else name


def check_free(path: Path, force: bool) -> None:
    """Refuses a name that is taken, unless there is `force` and it is a file's or a link's."""
    with in_file(str(path)):
        try:
            path.lstat()  # also refuses a name that is too long, or a loop of links on the way
        except FileNotFoundError:
            # Its folder may be yet to be made. The nearest that is there can judge its length.
            with suppress(FileNotFoundError):
                Path(next(filter(os.path.isdir, path.parents), ""), path.name).lstat()
            return
        if not force:
            raise LoraError("it exists already", code="exists")
        if os.path.exists(path) and not os.path.isfile(path):
            raise LoraError("it is not a regular file")


def _target(name: str | os.PathLike[str]) -> Target:
    path = Path(name)
    with in_file(path.name or str(path)):
        if path.name.lower() == EXTENSION:
            raise LoraError(f"the name before {EXTENSION} is empty")
        if os.fspath(name).endswith(("/", os.sep)) or not path.suffix or os.path.isdir(path):
            if os.path.exists(path) and not os.path.isdir(path):
                raise LoraError(f"it is a file; a name without {EXTENSION} is for a PEFT folder")
            if path.suffix.lower() == EXTENSION:
                raise LoraError("it is a folder")
            path = path / f"{peft.WEIGHTS}{EXTENSION}"
        elif path.suffix.lower() != EXTENSION:
            raise LoraError(f"the name must end in {EXTENSION}, or in / for a PEFT folder")
    return Target(path, path.with_name(peft.CONFIG) if peft.is_adapter(path) else None)


def _check_neighbours(target: Target) -> None:
    """A configuration changes how the files beside it are read, though they are not touched."""
    folder = target.weights.parent
    if not peft.is_adapter(target.weights) or not folder.is_dir():
        return
    configured = (folder / peft.CONFIG).exists()
    if not target.config:
        if configured:
            raise LoraError(f"the {peft.CONFIG} in {folder} would be taken for its own")
        return
    for path in sorted(folder.iterdir()):
        if path.suffix.lower() not in SUFFIXES or _is_same_name(path, target.weights):
            continue
        if peft.is_adapter(path):
            raise LoraError(
                f"{path.name} would stay under a new {peft.CONFIG}, and change its strength: "
                "write to another folder"
            )
        if path.suffix.lower() == EXTENSION and not configured:  # it would pass for one LoRA
            raise LoraError(
                f"it is a folder of other files: give another name in it that ends in {EXTENSION}, "
                "or a new folder for PEFT"
            )


def _is_same_name(found: Path, asked: Path) -> bool:
    """For two names in one folder, of which the first exists."""
    alike = found.name.casefold() == asked.name.casefold() and os.path.lexists(asked)
    return alike and os.path.samestat(found.lstat(), asked.lstat())
