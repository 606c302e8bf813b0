"""Where the files of a changed checkpoint go, and what goes along with its shards."""

import json
import os
import shutil
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from ...core.errors import LoraError
from ..outputs import SAFETENSORS_SUFFIXES, SUFFIXES
from .container import Container, Outline
from .gguf_container import GgufContainer
from .shards import shard_paths

_CONFIG = "config.json"  # diffusers and transformers need it beside the weights


def new_paths(containers: Sequence[Container], output: str | os.PathLike[str]) -> list[Path]:
    """One file goes to the name given. Shards keep their own names, in the folder of that name."""
    path = Path(output)
    endings = (".gguf",) if isinstance(containers[0], GgufContainer) else SAFETENSORS_SUFFIXES
    # Any other ending in letters is taken for a misspelt one, but not that of `flux.1-dev`.
    is_folder = os.fspath(output).endswith(("/", os.sep)) or os.path.isdir(path)
    is_misspelt = len(containers) == 1 and path.suffix[1:].isalpha() and not is_folder
    if path.suffix.lower() not in (*SUFFIXES, ".gguf") and not is_misspelt:
        return [path / file.source.path.name for file in containers]
    if len(containers) > 1:
        raise LoraError(
            f"the checkpoint has {len(containers)} shards: name a folder", file=path.name
        )
    if path.suffix.lower() not in endings:
        raise LoraError(f"the name must end in {endings[0]}, as the format stays", file=path.name)
    return [path]


def companions(outlines: Mapping[Path, Outline]) -> dict[str, bytes]:
    """By name, the configuration and the index beside the old files, which are the keys here."""
    folder = next(iter(outlines)).parent
    found = {_CONFIG: (folder / _CONFIG).read_bytes()} if (folder / _CONFIG).is_file() else {}
    slots = {key: x for outline in outlines.values() for key, x in outline.slots.items()}
    for path in sorted(folder.glob("*.index.json")):
        with suppress(LoraError):  # that of some other checkpoint
            if set(shard_paths(path)) == outlines.keys():
                old = json.loads(text := path.read_bytes())
                new = old | {
                    "weight_map": {k: x for k, x in old["weight_map"].items() if k in slots}
                }
                if isinstance(old.get("metadata"), dict) and "total_size" in old["metadata"]:
                    size = sum(x.stop - x.start for x in slots.values())
                    new["metadata"] = old["metadata"] | {"total_size": size}
                found[path.name] = text if new == old else json.dumps(new, indent=2).encode()
    return found


def check_room(path: Path, size: int) -> None:
    """Refuses a disk that has fewer bytes free."""
    free = shutil.disk_usage(next(filter(os.path.isdir, path.absolute().parents))).free
    if size > free:
        cause = f"it needs {size / 1e6:,.0f} MB, and the disk has {free / 1e6:,.0f} MB free"
        raise LoraError(cause, file=str(path))
