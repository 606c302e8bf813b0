"""Finding the LoRAs in a folder."""

import os
from collections.abc import Iterator
from pathlib import Path

from ..core.errors import LoraError
from ..files import peft
from ..files.outputs import SUFFIXES, is_adapter

# Beside PEFT's weights, torch files are a trainer's state, such as optimizer.pt.
_BESIDE_AN_ADAPTER = (".safetensors", ".sft")


def is_collection(path: Path) -> bool:
    """A PEFT folder is one LoRA. A stray configuration does not make a folder one."""
    is_peft = os.path.exists(path / peft.CONFIG) and any(path.glob(f"{peft.WEIGHTS}.*"))
    return os.path.isdir(path) and not is_peft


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
