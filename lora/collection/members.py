"""Finding the LoRAs in a folder."""

import hashlib
import os
import stat
from collections.abc import Iterator, Sequence
from pathlib import Path

from ..core.errors import LoraError, in_file
from ..core.notes import Note, warning
from ..files import peft
from ..files.outputs import SUFFIXES
from ..files.peft import is_adapter

# Beside PEFT's weights, torch files are a trainer's state, such as optimizer.pt.
_BESIDE_AN_ADAPTER = (".safetensors", ".sft")


def is_collection(path: Path) -> bool:
    """A PEFT folder is one LoRA. A stray configuration does not make a folder one."""
    is_peft = os.path.exists(path / peft.CONFIG) and any(path.glob(f"{peft.WEIGHTS}.*"))
    return os.path.isdir(path) and not is_peft


def hidden_beside(lora: Path) -> list[Note]:
    """A warning if this is a PEFT folder with other LoRAs in it, which a job on it leaves out."""
    files = sorted(lora.iterdir()) if os.path.isdir(lora) else []
    others = [x.name for x in files if x.suffix.lower() in _BESIDE_AN_ADAPTER and not is_adapter(x)]
    cause = f"With its {peft.CONFIG}, the folder is one LoRA"
    if not others:
        return []
    text = f"{cause}: {len(others)} more in it, such as {others[0]}, are left out."
    return [warning("beside_peft_adapter", text)]


def members(folder: Path, leave_out: Path | None = None) -> list[Path]:
    """The LoRAs in a folder and below it, but for those in the folder `leave_out`.

    A folder below that cannot be listed is among them, so that it fails as a bad file does.
    """
    seen = {os.path.realpath(path) for path in (folder, leave_out) if path}

    def walk(place: Path, in_adapter: bool) -> Iterator[Path]:
        for path in sorted(place.iterdir()):
            if path.name.startswith("."):
                continue
            if not os.path.isdir(path):
                wanted = _BESIDE_AN_ADAPTER if in_adapter else SUFFIXES
                if path.suffix.lower() in wanted and not (in_adapter and is_adapter(path)):
                    yield path
            elif os.path.realpath(path) not in seen:  # links can lead in a circle
                seen.add(os.path.realpath(path))
                try:
                    if adapter := not is_collection(path):
                        yield path
                    yield from walk(path, adapter)
                except OSError:
                    yield path

    found = list(dict.fromkeys(walk(folder, in_adapter=False)))
    if not found:
        raise LoraError("the folder holds no LoRA", file=str(folder))
    return found


def named_members(folder: Path) -> dict[str, Path]:
    """The `members`, by their paths from the folder on."""
    with in_file(str(folder)):
        return {path.relative_to(folder).as_posix(): path for path in members(folder)}


def files_of(lora: Path) -> list[Path]:
    """What the LoRA of this name is read from: its weights, and any PEFT configuration."""
    weights, config = peft.files_read(lora)
    if not stat.S_ISREG(weights.stat().st_mode):
        raise LoraError("it is not a regular file")
    return [weights, config] if config and config.is_file() else [weights]


def hashes_of(files: Sequence[Path], sha256: str | None = None) -> tuple[str, str]:
    """For `files_of` a LoRA: the SHA-256 of its weights, unless known, and a hash of all files."""
    digests = [sha256 or _sha256(files[0]), *map(_sha256, files[1:])]
    return digests[0], hashlib.sha256("".join(digests).encode()).hexdigest()


def sidecars(loras: Sequence[Path]) -> list[Path]:
    """The files beside these that carry one's name, such as a.preview.png for a.safetensors."""
    stems = {(path.parent, stem_of(path)) for path in loras}

    def belongs(file: Path) -> bool:
        starts = (file.name[:at] for at, letter in enumerate(file.name) if letter == ".")
        named = any((file.parent, start) in stems for start in starts)
        return named and file.suffix.lower() not in SUFFIXES and os.path.isfile(file)

    folders = sorted({folder for folder, _ in stems})
    return [file for folder in folders for file in sorted(folder.iterdir()) if belongs(file)]


def stem_of(lora: Path) -> str:
    """Its name less the extension, which a PEFT folder does not have."""
    return lora.name if os.path.isdir(lora) else lora.stem


def _sha256(file: Path) -> str:
    digest = hashlib.sha256()
    with file.open("rb") as opened:
        while chunk := opened.read(2**22):
            digest.update(chunk)
    return digest.hexdigest()
