"""The members of a folder: which LoRAs it holds, and which files belong to each."""

import hashlib
import os
import re
import stat
from collections import deque
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ..core.errors import LoraError, in_file
from ..core.notes import Note, first_few, warning
from ..files.outputs import EXTENSION, SAFETENSORS_SUFFIXES, SUFFIXES
from ..files.peft_folder import CONFIG, WEIGHTS, files_read, is_adapter, possible_files

# Torch files that trainers save beside their checkpoints, in order to resume a run.
_TRAINER_STATE = re.compile(
    r"(optimizer|scheduler|scaler|sampler|rng_state|random_states|training_args|.*rank_.*_states)"
    r"(_\d+)?\.(pt|pth|bin)"
)


class Member(NamedTuple):
    """One LoRA on the disk."""

    path: Path  # The name by which its user knows it: a file, or a PEFT folder.
    files: tuple[Path, ...]  # The weights come first, and PEFT's configuration last.

    @classmethod
    def at(cls, path: Path) -> "Member":
        weights, config = files_read(path)
        if not stat.S_ISREG(weights.stat().st_mode):
            raise LoraError("it is not a regular file")
        # A PEFT folder may have its weights in two formats.
        all_weights = [file for file in possible_files(path)[0] if file.is_file()]
        return cls(path, (*all_weights, config) if config else (weights,))

    @classmethod
    def if_readable(cls, path: Path) -> "Member":
        """As `at`, but with no files in place of an error. A sidecar counts as one file."""
        with suppress(LoraError, OSError):
            return cls.at(path)
        return cls(path, ())

    @property
    def config(self) -> Path | None:
        return self.files[-1] if len(self.files) > 1 else None

    def size(self) -> int:
        return sum(file.stat().st_size for file in self.files)

    def hashes(self) -> tuple[str, str]:
        """The SHA-256 of its weights file, and its content hash, which covers all its files."""
        digests = [sha256_of(file) for file in self.files]
        return digests[0], hashlib.sha256("".join(digests).encode()).hexdigest()

    def is_behind_link(self, folder: Path) -> bool:
        """Whether a link or a junction lies on the way from this folder to any of its files."""
        root = Path(os.path.realpath(folder))
        return any(Path(os.path.realpath(x)) != root / x.relative_to(folder) for x in self.files)


def is_collection(path: Path) -> bool:
    """Whether this is a folder of LoRAs. A PEFT folder is not: it is one LoRA."""
    is_peft = os.path.exists(path / CONFIG) and any(path.glob(f"{WEIGHTS}.*"))
    return os.path.isdir(path) and not is_peft


def is_trainer_state(path: Path) -> bool:
    return bool(_TRAINER_STATE.fullmatch(path.name))


def find_loras(folder: Path, leave_out: Path | None = None) -> list[Path]:
    """The sorted paths of the LoRAs in a folder and below it, except in the folder `leave_out`.

    A PEFT folder is among them, and so are the LoRAs inside it.
    A subfolder that cannot be listed is among them, so that it is reported like a bad file.
    """
    loras: set[Path] = set()
    visited = {os.path.realpath(leave_out)} - {os.path.realpath(folder)} if leave_out else set()
    queue = deque([folder])
    while queue:
        place = queue.popleft()
        if (real := os.path.realpath(place)) in visited:
            continue
        visited.add(real)
        try:
            is_peft = not is_collection(place)
            paths = [x for x in sorted(place.iterdir()) if not x.name.startswith(".")]
        except OSError:
            if place == folder:
                raise
            is_peft, paths = True, []
        if is_peft:
            loras.add(place)
        for path in paths:
            if not os.path.isdir(path):
                if _is_other_lora(path) if is_peft else _is_lora_file(path):
                    loras.add(path)
            elif os.path.realpath(path) == os.path.join(real, path.name):
                queue.appendleft(path)
            else:  # Links come last, so that a folder with two names is found by its own.
                queue.append(path)
    return sorted(loras)


def members(folder: Path, leave_out: Path | None = None) -> list[Path]:
    """As `find_loras`, for a job that needs at least one."""
    with in_file(str(folder)):
        if loras := find_loras(folder, leave_out):
            return loras
        raise LoraError("the folder holds no LoRA")


def name_in_place(lora: Path, suffixes: Collection[str] = SAFETENSORS_SUFFIXES) -> Path:
    """The path of a result that replaces this LoRA.

    A file with one of these suffixes keeps its exact name, because workflows refer to that.
    """
    keeps_name = lora.suffix.lower() in suffixes and not lora.is_dir()
    return lora if keeps_name else lora.with_name(stem_of(lora) + EXTENSION)


def held_by_links(
    loras: Sequence[Path], folder: Path, suffixes: Collection[str] = SAFETENSORS_SUFFIXES
) -> set[Path]:
    """The LoRAs that a job in place must leave as they are.

    Those are the ones behind a link, and those that a link needs under their present name.
    """
    every = [Member.if_readable(path) for path in loras]
    real = {x.path: {*map(os.path.realpath, x.files)} for x in every}
    links = {x.path for x in every if x.is_behind_link(folder)}
    targets = {file for path in links for file in real[path]}
    return links | {x for x in loras if real[x] & targets and name_in_place(x, suffixes) != x}


def link_warnings(loras: Collection[Path]) -> list[Note]:
    text = (
        f"Left as they are because of links: {first_few(map(str, sorted(loras)))}. "
        "To change the files behind a link, name the folder where they really are."
    )
    return [warning("links_left", text)] if loras else []


def hidden_beside(lora: Path) -> list[Note]:
    """A warning if this is a PEFT folder with other LoRAs in it, which a job on it leaves out."""
    files = sorted(lora.iterdir()) if os.path.isdir(lora) else []
    if not (others := [file.name for file in files if _is_other_lora(file)]):
        return []
    text = (
        f"With its {CONFIG}, the folder is one LoRA: "
        f"{len(others)} more in it, such as {others[0]}, are left out."
    )
    return [warning("beside_peft_adapter", text)]


def sidecars(loras: Sequence[Path]) -> list[Path]:
    """The files that are named after these LoRAs, such as a.preview.png for a.safetensors.

    A calibration is none, because it fits no result that is made from its LoRA.
    """
    stems = {(path.parent, stem_of(path)) for path in loras}

    def is_sidecar(file: Path) -> bool:
        prefixes = (file.name[:at] for at, letter in enumerate(file.name) if letter == ".")
        is_named = any((file.parent, prefix) in stems for prefix in prefixes)
        is_weights = file.suffix.lower() in (*SUFFIXES, ".calibration")
        return is_named and not is_weights and os.path.isfile(file)

    folders = sorted({folder for folder, _ in stems})
    return [file for folder in folders for file in sorted(folder.iterdir()) if is_sidecar(file)]


def stem_of(lora: Path) -> str:
    """Its name without the extension. A PEFT folder has none, even if its name has a dot."""
    return lora.stem if lora.suffix.lower() in SUFFIXES else lora.name


def sha256_of(file: Path) -> str:
    digest = hashlib.sha256()  # hashlib.file_digest needs Python 3.11.
    with file.open("rb") as opened:
        while chunk := opened.read(2**22):
            digest.update(chunk)
    return digest.hexdigest()


def _is_lora_file(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES and not is_trainer_state(path)


def _is_other_lora(path: Path) -> bool:
    """For a file in a PEFT folder, where torch files are only ever the trainer's."""
    return path.suffix.lower() in SAFETENSORS_SUFFIXES and not is_adapter(path)
