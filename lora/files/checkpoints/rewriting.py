"""Writing a copy of a checkpoint in which some tensors are replaced."""

import json
import os
import shutil
import sys
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

import torch
from torch import Tensor

from ...core.errors import LoraError
from ...runtime.devices import CPU
from ...runtime.transfer import fetch
from ..outputs import SAFETENSORS_SUFFIXES, SUFFIXES
from . import model_folder
from .container import Container, FileLayout
from .gguf_container import GgufContainer
from .shards import shard_paths
from .weights import Weights

_COPIED_BYTES = 2**25  # at a time
_QUEUED_BYTES = 2**27  # enough to keep the disk busy while the next tensor is made
_LEAST_SENT_EARLY = 2**20  # bytes


class Copy(NamedTuple):
    """The files of a changed copy of a checkpoint."""

    weights: list[Path]  # one for each container
    beside: dict[Path, Path | bytes]  # the other files, each with its original or its content
    stale: list[str]  # the files that stay behind, because they hold the old weights again
    size: int  # of all files, in bytes


def plan_copy(base: Weights, layouts: Sequence[FileLayout], output: str | os.PathLike[str]) -> Copy:
    """A single file gets the name given. A folder gets all that the model needs to load."""
    path, old = Path(output), [file.source.path for file in base.containers]
    size = sum(layout.size for layout in layouts)
    if not _is_for_a_folder(base, output):
        if base.tie and base.tie.head in layouts[-1].slots:
            raise LoraError(
                "its head shares the embedding's weight, and the LoRAs change the two differently. "
                f"That needs a new {model_folder.CONFIG}: name a folder"
            )
        return Copy([path], {}, [], size)
    root, stale = base.folder or old[0].parent, list[Path]()
    if base.folder:
        along, stale = model_folder.other_files(root, old, path)
    else:
        along = [x for x in [root / model_folder.CONFIG] if x.is_file()]
    beside: dict[Path, Path | bytes] = {file: file for file in along}
    for folder in dict.fromkeys(file.parent for file in old):
        own = [x for x in zip(base.containers, layouts, strict=True) if x[0].folder == folder]
        beside |= _indices(folder, own) | _config(folder, own, base)
    size += sum(len(x) if isinstance(x, bytes) else x.stat().st_size for x in beside.values())
    return Copy(
        [path / file.relative_to(root) for file in old],
        {path / file.relative_to(root): content for file, content in beside.items()},
        [file.relative_to(root).as_posix() for file in stale if file not in beside],
        size,
    )


def plan_one_file(layout: FileLayout, output: str | os.PathLike[str], *, is_gguf: bool) -> Copy:
    """For a model in a new format, which is one file whatever it was before."""
    path, endings = Path(output), (".gguf",) if is_gguf else SAFETENSORS_SUFFIXES
    if path.suffix.lower() not in endings:
        raise LoraError(f"for this dtype, the name must end in {endings[0]}", file=path.name)
    return Copy([path], {}, [], layout.size)


def _is_for_a_folder(base: Weights, output: str | os.PathLike[str]) -> bool:
    """Whether the output's name is a folder's. It refuses a file's name that does not suit."""
    path, first, count = Path(output), base.containers[0], len(base.containers)
    endings = (".gguf",) if isinstance(first, GgufContainer) else SAFETENSORS_SUFFIXES
    # An unknown extension of letters is a typing error, but `name.1-dev` is a folder.
    is_folder = os.fspath(output).endswith(("/", os.sep)) or os.path.isdir(path)
    is_misspelt = count == 1 and path.suffix[1:].isalpha() and not is_folder
    if path.suffix.lower() not in (*SUFFIXES, ".gguf") and not is_misspelt:
        return True
    if count > 1 or first.prefix:
        what = "is a pipeline" if first.prefix else f"has {count} shards"
        raise LoraError(f"the checkpoint {what}: name a folder", file=path.name)
    if path.suffix.lower() not in endings:
        cause = f"the name must end in {endings[0]}, as the format stays"
        if path.suffix.lower() == ".gguf":
            cause += ". For a GGUF file, give a dtype such as q4_k"
        raise LoraError(cause, file=path.name)
    return False


def _indices(folder: Path, files: Sequence[tuple[Container, FileLayout]]) -> dict[Path, bytes]:
    """The new content of each index in the folder that lists these files."""
    names = {
        key.removeprefix(old.prefix): old.source.path.name
        for old, new in files
        for key in new.slots
    }
    contents = {}
    for path in sorted(folder.glob("*.index*.json")):
        with suppress(LoraError):  # It may be the index of another checkpoint.
            if set(shard_paths(path)) == {old.source.path for old, _ in files}:
                index = json.loads(text := path.read_bytes())
                updated = index | {"weight_map": names}
                if isinstance(index.get("metadata"), dict) and "total_size" in index["metadata"]:
                    size = sum(x.stop - x.start for _, new in files for x in new.slots.values())
                    updated["metadata"] = index["metadata"] | {"total_size": size}
                contents[path] = (
                    text if updated == index else json.dumps(updated, indent=2).encode()
                )
    return contents


def _config(
    folder: Path, files: Sequence[tuple[Container, FileLayout]], base: Weights
) -> dict[Path, bytes]:
    """The folder's new configuration, if a new head or a new shape makes the old one untrue."""
    slots = {key: slot for _, new in files for key, slot in new.slots.items()}
    resized = [k for k in slots.keys() & base.slots.keys() if slots[k].shape != base.slots[k].shape]
    is_untied = base.tie and base.tie.head in slots
    if not (resized or is_untied) or not (config := model_folder.read_config(folder)):
        return {}
    if is_untied:
        model_folder.with_own_head(config)
    for key in resized:
        model_folder.with_new_shape(config, base.slots[key].shape, slots[key].shape)
    return {folder / model_folder.CONFIG: json.dumps(config, indent=2).encode()}


def check_room(path: Path, size: int) -> None:
    """Refuses a disk that has fewer bytes free."""
    free = shutil.disk_usage(next(filter(os.path.isdir, path.absolute().parents))).free
    if size > free:
        cause = f"it needs {size / 1e6:,.0f} MB, and the disk has {free / 1e6:,.0f} MB free"
        raise LoraError(cause, file=str(path))


def rewrite(
    file: BinaryIO,
    base: Weights,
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
            old, (start, stop) = base.file_of(key), base.slots[key][:2]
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
        # Linux would keep gigabytes in memory before it starts the disk. This starts it now.
        if sys.platform == "linux" and len(data) >= _LEAST_SENT_EARLY:
            with suppress(OSError):  # It is only advice.
                os.posix_fadvise(file.fileno(), offset, len(data), os.POSIX_FADV_DONTNEED)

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
