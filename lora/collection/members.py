"""Finding the LoRAs in a folder."""

from collections.abc import Iterator
from pathlib import Path

from ..core.errors import LoraError
from ..files import peft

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
