"""Writing a copy of a checkpoint in which some tensors are replaced."""

import json
import os
import shutil
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

import torch
from torch import Tensor

from ...core.errors import LoraError
from ...runtime.devices import CPU
from ...runtime.transfer import fetch
from ..outputs import SAFETENSORS_SUFFIXES, SUFFIXES
from .container import Container, FileLayout
from .gguf_container import GgufContainer
from .shards import shard_paths

_CONFIG = "config.json"  # diffusers and transformers need it beside the weights.
_COPIED_BYTES = 2**25  # at a time
_QUEUED_BYTES = 2**27  # enough to keep the disk busy while the next tensor is made


def new_paths(containers: Sequence[Container], output: str | os.PathLike[str]) -> list[Path]:
    """A single file gets the name given. Shards keep their names, in a folder of that name."""
    path = Path(output)
    endings = (".gguf",) if isinstance(containers[0], GgufContainer) else SAFETENSORS_SUFFIXES
    # An unknown extension of letters is a typing error, but `name.1-dev` is a folder.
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


def companions(outlines: Mapping[Path, FileLayout]) -> dict[str, bytes]:
    """The configuration and the index for the copy, by name. `outlines` is by the old paths."""
    folder = next(iter(outlines)).parent
    found = {_CONFIG: (folder / _CONFIG).read_bytes()} if (folder / _CONFIG).is_file() else {}
    slots = {key: x for outline in outlines.values() for key, x in outline.slots.items()}
    for path in sorted(folder.glob("*.index.json")):
        with suppress(LoraError):  # It may be the index of another checkpoint.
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


def rewrite(
    file: BinaryIO,
    old: Container,
    new: FileLayout,
    replaced: Collection[str],
    make: Callable[[str], Mapping[str, Tensor]],
    advance: Callable[[int], None],
) -> None:
    """Write the new version of one file, a tensor at a time.

    For a key in `replaced`, `make` returns that tensor and those that are made with it, such as
    its scale. For those others it returns nothing. `advance` is told the bytes of each tensor.
    """

    def blocks(key: str) -> Iterator[tuple[int, Tensor]]:
        """The bytes to write for this key, each with its offset in the new file."""
        if key not in replaced:
            start, stop = old.slots[key][:2]
            for at in range(start, stop, _COPIED_BYTES):
                data = old.read_bytes(at, min(at + _COPIED_BYTES, stop), CPU)
                yield new.slots[key].start + at - start, data
            return
        for name, tensor in make(key).items():
            offset, stop = new.slots[name][:2]
            assert tensor.nbytes == stop - offset
            for data in fetch(tensor.reshape(-1).view(torch.uint8)):
                yield offset, data
                offset += len(data)

    def write(offset: int, data: Tensor) -> None:
        file.seek(offset)
        file.write(data.numpy().data)

    file.write(new.header)
    queue: deque[tuple[Future[None], int]] = deque()
    # Another thread writes, while this one makes the next tensors.
    with ThreadPoolExecutor(1) as writer:
        for key, slot in new.slots.items():
            for offset, data in blocks(key):
                queue.append((writer.submit(write, offset, data), len(data)))
                del data
                while len(queue) > 1 and sum(size for _, size in queue) > _QUEUED_BYTES:
                    queue.popleft()[0].result()
            while queue and queue[0][0].done():
                queue.popleft()[0].result()
            advance(slot.stop - slot.start)
        for written, _ in queue:
            written.result()
    file.truncate(new.size)  # A GGUF file may end with padding.
