"""Planning a job's writes before it makes any, so that none of them harms another file."""

import errno
import os
from collections.abc import Hashable, Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

from ..core.errors import LoraError, in_file
from . import peft_folder

EXTENSION = ".safetensors"
SAFETENSORS_SUFFIXES = (EXTENSION, ".sft")
SUFFIXES = (*SAFETENSORS_SUFFIXES, ".pt", ".pth", ".bin", ".ckpt")  # Those that a LoRA may have.
_LONGEST_NAME = 255


class OutputFiles(NamedTuple):
    """The files of one saved LoRA. Only a PEFT folder has a configuration."""

    weights: Path
    config: Path | None = None

    @property
    def path(self) -> Path:
        """What a user calls it: the file, or the PEFT folder."""
        return self.weights.parent if self.config else self.weights


Destination = str | os.PathLike[str] | OutputFiles


class OutputPlan:
    """The files that one job will write. Each is checked as it is added, and nothing is written.

    `force` allows replacing existing files, but never one of the `inputs`.
    """

    def __init__(self, force: bool, inputs: Iterable[Path] = ()) -> None:
        self._force = force
        self._real_folder = cache(os.path.realpath)  # Many files share few folders.
        # These three hold the `_identity` of each path.
        self._inputs: dict[Hashable, Path] = {}
        self._outputs: set[Hashable] = set()
        self._new_folders: set[Hashable] = set()
        for path in inputs:
            weights, config = peft_folder.possible_files(path)
            for file in filter(None, (*weights, config)):
                self._inputs[self._identity(file)] = path
                if os.path.islink(file):
                    self._inputs[self._identity(Path(os.path.realpath(file)))] = path

    def add_lora(self, destination: Destination) -> OutputFiles:
        """Adds and returns the files that this name stands for: one, or a PEFT folder's two."""
        target = destination if isinstance(destination, OutputFiles) else _target(destination)
        with in_file(target.path.name):
            for file in filter(None, target):
                self.add_file(file)
            _check_neighbours(target)
        return target

    def add_document(self, path: Path, example: str) -> None:
        """Adds a page or a table, which must not replace a LoRA. `example` is a good name."""
        if (
            os.path.isdir(path)
            or path.suffix.lower() in SUFFIXES
            or path.name == peft_folder.CONFIG
        ):
            raise LoraError(f"give a name of its own, such as {example}", file=str(path))
        self.add_file(path)

    def add_file(self, path: Path) -> None:
        if "\0" in str(path):
            raise LoraError("a file's name cannot hold a null character", file=str(path))
        identity = self._identity(path)
        if identity in self._inputs:
            raise LoraError(f"writing {path} would replace the input {self._inputs[identity]}")
        if identity in self._outputs:
            raise LoraError(f"another output also goes to {path}")
        check_free(path, self._force)
        folders = {self._identity(x) for x in path.parents if not os.path.lexists(x)}
        if identity in self._new_folders or folders & self._outputs:
            raise LoraError("one output would be both a regular file and a folder", file=str(path))
        self._outputs.add(identity)
        self._new_folders |= folders

    def _identity(self, path: Path) -> Hashable:
        """It is equal for two names of one place, through a linked folder or by letter case."""
        name = os.path.normcase(os.path.join(self._real_folder(os.path.dirname(path)), path.name))
        return (os.lstat(name).st_ino, name.casefold()) if os.path.lexists(name) else name


def check_free(path: Path, force: bool) -> None:
    """Refuses a name that cannot be written. With `force`, a file or a link may have it."""
    with in_file(str(path)):
        try:
            path.lstat()  # This also fails for a name that is too long, or a loop of links.
        except FileNotFoundError:
            # Its folder may not exist yet, so we try the name's length in one that does.
            folder = Path(next(filter(os.path.lexists, path.parents), ""))
            with suppress(FileNotFoundError):
                (folder / path.name).lstat()
            # Windows reports these two faults only as a file that is not found.
            if folder.is_file():
                raise LoraError(os.strerror(errno.ENOTDIR)) from None
            if max(map(len, path.parts)) > _LONGEST_NAME:
                raise LoraError("File name too long") from None
            return
        if not force:
            raise LoraError("it exists already", code="exists")
        if os.path.exists(path) and not os.path.isfile(path):
            raise LoraError("it is not a regular file")


def _target(name: str | os.PathLike[str]) -> OutputFiles:
    """A name without an extension, or with a final slash, asks for a PEFT folder."""
    path = Path(name)
    with in_file(path.name or str(path)):
        if path.name.lower() == EXTENSION:
            raise LoraError(f"the name before {EXTENSION} is empty")
        if os.fspath(name).endswith(("/", os.sep)) or not path.suffix or os.path.isdir(path):
            if os.path.exists(path) and not os.path.isdir(path):
                raise LoraError(f"it is a file; a name without {EXTENSION} is for a PEFT folder")
            if path.suffix.lower() == EXTENSION:
                raise LoraError("it is a folder")
            path = path / f"{peft_folder.WEIGHTS}{EXTENSION}"
        elif path.suffix.lower() != EXTENSION:
            raise LoraError(f"the name must end in {EXTENSION}, or in / for a PEFT folder")
    return OutputFiles(
        path, path.with_name(peft_folder.CONFIG) if peft_folder.is_adapter(path) else None
    )


def _check_neighbours(target: OutputFiles) -> None:
    """Refuses a PEFT configuration that would change how another file beside it is read."""
    folder = target.weights.parent
    if not peft_folder.is_adapter(target.weights) or not folder.is_dir():
        return
    configured = (folder / peft_folder.CONFIG).exists()
    if not target.config:
        if configured:
            raise LoraError(f"the {peft_folder.CONFIG} in {folder} would be taken for its own")
        return
    for path in sorted(folder.iterdir()):
        if path.suffix.lower() not in SUFFIXES or _is_same_name(path, target.weights):
            continue
        if peft_folder.is_adapter(path):
            raise LoraError(
                f"{path.name} would stay under a new {peft_folder.CONFIG}, and change its "
                "strength: write to another folder"
            )
        if path.suffix.lower() == EXTENSION and not configured:  # It would hide this file.
            raise LoraError(
                f"it is a folder of other files: give another name in it that ends in {EXTENSION}, "
                "or a new folder for PEFT"
            )


def _is_same_name(listed: Path, asked: Path) -> bool:
    """Whether two names in a folder are one file, as they can be where letter case is ignored."""
    alike = listed.name.casefold() == asked.name.casefold() and os.path.lexists(asked)
    return alike and os.path.samestat(listed.lstat(), asked.lstat())
