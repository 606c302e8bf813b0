"""The folder `.originals`, which lets the user undo a job that changed a folder of LoRAs.

Each LoRA that was moved there has a numbered subfolder:

    .originals/0001/ink.safetensors.original    the user's file, under a name that no loader lists
    .originals/0001/record.json                 where it came from, and the result that replaced it

Four rules keep every file safe, whenever a run is killed and whatever other programs do:

1. A file is only ever renamed, and never to a name that is taken.
2. A file is first moved in here, and only then compared with the hash that we expect. So a file
   that another program saves at the last moment is not mistaken for the one that we read.
3. Nothing is deleted except our own unchanged results, a second copy of the same bytes, and
   originals that the user discards.
4. The record says "moving" before anything moves. The next run moves such files back.
"""

import filecmp
import json
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from ..core.errors import LoraError, in_file
from ..core.notes import first_few, warning
from ..core.reports import Json, build_report
from ..files.transaction import copy_permissions, remove, rename_new, retry, write_text
from .folder_jobs import Failures, Listener
from .members import Member, find_loras, sha256_of, stem_of

ORIGINALS = ".originals"
MAX_ERROR_TO_DISCARD = 0.25
_FORMAT = 1
_RECORD, _NEW_RESULT, _OLD_RESULT = "record.json", "result.new", "result.old"
_MOVING, _STORED, _DELETING = "moving", "stored", "deleting"


@dataclass
class Record:
    """The content of `record.json`. Its paths start at the folder that holds `.originals`."""

    lora: str  # The file or the PEFT folder.
    files: dict[str, str]  # For the name of each stored file, the path that it came from.
    result: str = ""  # A file that was only set aside has no result.
    result_bytes: int = 0
    result_sha256: str = ""
    error: float = 0.0  # The most by which the result differs from the very first original.
    state: str = _MOVING
    format: int = _FORMAT
    command: str = "resize"  # the job that made the result


class Original:
    """One numbered subfolder of `.originals`, with the LoRA in it."""

    def __init__(self, folder: Path, record: Record) -> None:
        self.folder, self.record, self.root = folder, record, folder.parent.parent

    @classmethod
    def read(cls, folder: Path) -> "Original":
        with in_file(str(folder / _RECORD)):
            try:
                record = Record(**json.loads((folder / _RECORD).read_bytes()))
                paths = map(Path, (record.lora, record.result, *record.files.values()))
                # A record may have come with a download, so it must not lead out of its folder.
                leads_out = any(x.anchor or ".." in x.parts for x in paths)
                if record.format != _FORMAT or leads_out or any(map(os.path.dirname, record.files)):
                    raise ValueError(record)
            except (ValueError, TypeError, AttributeError, RecursionError) as error:
                cause = "it is damaged or from a later release, so the files beside it stay there"
                raise LoraError(cause) from error
        return cls(folder, record)

    @property
    def member(self) -> Member:
        """The LoRA under its own name, to be read from the stored files."""
        files = tuple(self.folder / name for name in self.record.files)
        return Member(self.root / self.record.lora, files)

    @property
    def result(self) -> Path | None:
        return self.root / self.record.result if self.record.result else None

    def is_gone(self) -> bool:
        """Whether the user has taken the stored files out by hand."""
        return not any(map(os.path.lexists, self.member.files))

    def follow(self, result: Path) -> None:
        """Notes that the user has renamed or moved the result. The original will go there too."""
        record, path = self.record, result.relative_to(self.root)
        old, new = (x.with_name(stem_of(x)).as_posix() for x in (Path(record.result), path))
        record.files = {name: new + x.removeprefix(old) for name, x in record.files.items()}
        record.lora, record.result = new + record.lora.removeprefix(old), path.as_posix()

    def move_in(self, content: str) -> None:
        """Moves the LoRA in and any new result out, if the LoRA still has this content hash."""
        self._set_state(_MOVING)
        try:
            for name, path in self.record.files.items():
                retry(os.rename, self.root / path, self.folder / name)
            if self.member.hashes()[1] != content:
                raise LoraError("it changed during the run, so it was left as it is")
            if self.result:
                retry(rename_new, self.folder / _NEW_RESULT, self.result)
                _sync(self.result.parent)
        except BaseException:
            self.put_back()
            raise
        self._set_state(_STORED)

    def put_back(self) -> bool:
        """Returns the LoRA to its place, and deletes our result. False if its name is taken."""
        self._set_state(_MOVING)
        places = {self.folder / name: self.root / x for name, x in self.record.files.items()}
        places = {stored: place for stored, place in places.items() if os.path.lexists(stored)}

        def is_blocked(besides: Path | None = None) -> bool:
            taken = [(x, place) for x, place in places.items() if os.path.lexists(place)]
            return any(place != besides and not _is_same(x, place) for x, place in taken)

        is_complete = len(places) == len(self.record.files)
        if self.result and is_complete and not is_blocked(besides=self.result):
            self._delete_result(self.result)
        if is_blocked():
            self._set_state(_STORED)
            return False
        # PEFT's configuration goes first, because the weights would be misread without it.
        for stored, place in reversed(places.items()):
            place.parent.mkdir(parents=True, exist_ok=True)
            if _is_same(stored, place):
                retry(remove, stored)
            else:
                retry(rename_new, stored, place)
            _sync(place.parent)
        retry(remove, self.folder / _RECORD)
        return True

    def discard(self) -> None:
        """Deletes the LoRA for good."""
        self._set_state(_DELETING)
        for name in (*self.record.files, _RECORD):
            retry(remove, self.folder / name)

    def _delete_result(self, result: Path) -> None:
        moved = self.folder / _OLD_RESULT
        if not os.path.lexists(moved) and self._is_result(result):
            retry(os.rename, result, moved)
        if self._is_result(moved) or _is_same(moved, result):
            retry(remove, moved)
        elif os.path.lexists(moved):  # Another program replaced the result at the last moment.
            retry(rename_new, moved, result)

    def _is_result(self, file: Path) -> bool:
        is_alike = _is_plain_file(file) and file.stat().st_size == self.record.result_bytes
        return is_alike and sha256_of(file) == self.record.result_sha256

    def _set_state(self, state: str) -> None:
        self.record.state = state
        write_text(self.folder / _RECORD, json.dumps(asdict(self.record), indent=1), force=True)
        _sync(self.folder)


class Originals:
    """All originals of the LoRAs in a folder, for one job. Use it in a `with` block.

    Earlier jobs may have run on a parent folder or a subfolder, so their `.originals` count too.
    All are locked against other runs, and what a killed run left unfinished is put right. With
    `read_only`, for a dry run, nothing is locked or changed.
    """

    def __init__(self, folder: Path, failed: Failures, *, read_only: bool = False) -> None:
        self._root, self._failed, self._read_only = _real(folder), failed, read_only
        self._all: list[Original] = []  # The newest comes first.
        self._last_number = 0

    def __enter__(self) -> "Originals":
        with in_file(str(self._root)), ExitStack() as stack:
            if not self._root.is_dir():
                raise LoraError("there is no such folder")
            own = self._root / ORIGINALS
            # We lock our own first. Of two runs on nested folders, one then sees the other's lock.
            if not self._read_only:
                stack.enter_context(_locked(own))
            below = (Path(x) for x, folders, _ in os.walk(self._root) if ORIGINALS in folders)
            stores = {_real(x) / ORIGINALS for x in (*self._root.parents, *below)}
            for store in sorted(filter(os.path.isdir, stores)):
                if store != own and not self._read_only:
                    stack.enter_context(_locked(store))
                self._read(store)
            self._all.sort(key=lambda x: int(x.folder.name), reverse=True)
            for original in [] if self._read_only else self.stored():
                with self._failed.of(original.member.path):
                    if original.record.state == _MOVING:
                        original.put_back()
                    elif original.record.state == _DELETING or original.is_gone():
                        original.discard()
            self._locks = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._locks.close()

    def stored(self) -> list[Original]:
        """The originals that belong in this folder or below it, the newest first."""
        return [x for x in self._all if self._holds(x) and (x.folder / _RECORD).exists()]

    def size(self) -> int:
        """The bytes that deleting them would free. A file with a second hard link frees none."""
        files = [file.stat() for x in self.stored() for file in x.member.files if file.exists()]
        return sum(file.st_size for file in files if file.st_nlink <= 1)

    def of_results(self, paths: Sequence[Path]) -> dict[Path, Original]:
        """The original for each of these files that is our unchanged result, even if moved."""
        unclaimed = [x for x in self._all if x.result and all(map(os.path.exists, x.member.files))]
        sizes, hashes = {x.record.result_bytes for x in unclaimed}, {}
        for path in paths:
            with suppress(OSError):
                is_inside = self._root in _real(path).parents
                if is_inside and _is_plain_file(path) and path.stat().st_size in sizes:
                    hashes[path] = sha256_of(path)
        by_hash: dict[str, list[Original]] = {digest: [] for digest in hashes.values()}
        for original in unclaimed:
            by_hash.get(original.record.result_sha256, []).append(original)

        def is_in_place(original: Original, place: Path) -> bool:
            return original.result == place

        def was_moved(original: Original, place: Path) -> bool:
            is_missing = self._holds(original) or not os.path.lexists(original.result or "")
            return is_missing and original.root in place.parents

        originals: dict[Path, Original] = {}
        for fits in (is_in_place, was_moved):
            for path, digest in hashes.items():
                match = next((x for x in by_hash[digest] if fits(x, _real(path))), None)
                if match and path not in originals:
                    by_hash[digest].remove(match)
                    match.follow(_real(path))
                    originals[path] = match
        return originals

    def new_result_path(self) -> Path:
        """Where to write a result before `replace` moves it into the folder."""
        return self._new_folder() / _NEW_RESULT

    def replace(
        self,
        lora: Member,
        content: str,
        new_result: Path,
        place: Path,
        error: float,
        command: str = "resize",
    ) -> Original:
        """Stores a LoRA that has this content hash, and moves its new result to `place`."""
        record = self._record(lora)
        record.result, record.error, record.command = self._relative(place), error, command
        record.result_bytes, record.result_sha256 = new_result.stat().st_size, sha256_of(new_result)
        copy_permissions(lora.files[0], new_result)
        try:
            return self._store(Original(new_result.parent, record), content)
        except OSError as failure:
            cause = f"{failure.strerror}. Until the next run, its result is kept as {new_result}"
            raise LoraError(cause) from failure

    def set_aside(self, lora: Member, content: str) -> None:
        """Stores a LoRA that has this content hash, and puts nothing in its place."""
        self._store(Original(self._new_folder(), self._record(lora)), content)

    def _store(self, original: Original, content: str) -> Original:
        copy_permissions(original.member.path.parent, original.folder)
        self._all.insert(0, original)
        original.move_in(content)
        return original

    def _record(self, lora: Member) -> Record:
        files = {f"{file.name}.original": self._relative(file) for file in lora.files}
        return Record(self._relative(lora.path), files)

    def _relative(self, path: Path) -> str:
        return (_real(path.parent) / path.name).relative_to(self._root).as_posix()

    def _holds(self, original: Original) -> bool:
        places = (_real((original.root / x).parent) for x in original.record.files.values())
        return all(place.is_relative_to(self._root) for place in places)

    def _new_folder(self) -> Path:
        self._last_number += 1
        folder = self._root / ORIGINALS / f"{self._last_number:04}"
        folder.mkdir(mode=0o700 if os.name == "posix" else 0o777)  # It is private until it is used.
        return folder

    def _read(self, store: Path) -> None:
        for folder in _numbered(store):
            self._last_number = max(self._last_number, int(folder.name))
            if (folder / _RECORD).exists() or any(folder.glob("*.original")):
                with self._failed.of(folder):
                    self._all.append(Original.read(folder))
            if not self._read_only:
                with suppress(OSError):  # An earlier run did not get to use this result.
                    remove(folder / _NEW_RESULT)


def restore(
    folder: Path,
    *,
    discard: bool = False,
    only_set_aside: bool = False,
    tell: Listener = lambda _: None,
) -> Json:
    """Puts every original of this folder back, or with `discard` deletes them for good.

    With `only_set_aside`, the originals of resized files stay. So does an original whose name is
    taken by another file. The report lists the LoRAs that were `restored`, `discarded` or `left`,
    and the `originals_bytes` that remain.
    """
    failed, root = Failures(tell), _real(folder)
    names: dict[str, list[str]] = {"restored": [], "discarded": [], "left": []}
    with Originals(folder, failed) as originals:
        originals.of_results(find_loras(folder))  # This follows the results that were moved.
        stored = [x for x in originals.stored() if not (only_set_aside and x.result)]
        if discard:
            in_use = [x for x in stored if x.result and x.result.exists()]
            check_discarding({x.record.result: x.record.error for x in in_use})
        for original in stored:
            name = Path(os.path.relpath(original.member.path, root)).as_posix()
            with failed.of(name):
                if discard and original.record.state != _MOVING:
                    original.discard()
                    names["discarded"].append(name)
                else:
                    names["restored" if original.put_back() else "left"].append(name)
        size = originals.size()
    text = (
        f"Other files now have the names of these originals, which stay in {ORIGINALS}: "
        f"{first_few(names['left'])}. To get them, rename those files and restore again."
    )
    notes = [warning("name_taken", text)] if names["left"] else []
    report = build_report("restore", [root.name], notes)
    fields = {field: sorted(loras) for field, loras in names.items()}
    return {**report, **fields, "failed": [*failed], "originals_bytes": size}


def recover(folder: Path) -> None:
    """Puts right what a killed run left unfinished. Any failure shows again in the next job."""
    with Originals(folder, Failures()):
        pass


def check_discarding(errors: dict[str, float]) -> None:
    """Refuses if any result, given by name with its error, is too poor to lose its original."""
    poor = [f"{name} ({x:.1%})" for name, x in errors.items() if x > MAX_ERROR_TO_DISCARD]
    if poor:
        raise LoraError(
            f"originals are discarded only if no result has an error over "
            f"{MAX_ERROR_TO_DISCARD:.0%} against its first original: {first_few(poor)}"
        )


@contextmanager
def _locked(store: Path) -> Iterator[None]:
    """Holds the lock of a `.originals`, and removes what is empty at the end.

    The system releases the lock if the process is killed.
    """
    with suppress(FileExistsError):
        store.mkdir()
        copy_permissions(store.parent, store)
    lock = FileLock(store / "lock")
    try:
        lock.acquire(timeout=0)
    except Timeout as error:
        raise LoraError("another run is working on this folder: try again when it ends") from error
    try:
        yield
    finally:
        for folder in _numbered(store):
            with suppress(OSError):
                for partial in (*folder.glob(".*.partial"), *folder.glob(f"{_RECORD}.*.new")):
                    remove(partial)
                folder.rmdir()
        if os.name == "nt":  # Windows cannot delete an open file. Elsewhere, we must still hold it.
            lock.release()
        with suppress(OSError):
            (store / "lock").unlink(missing_ok=True)
            store.rmdir()
        lock.release()


def _numbered(store: Path) -> list[Path]:
    return [x for x in store.iterdir() if x.name.isdecimal() and x.is_dir() and not x.is_symlink()]


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))


def _is_plain_file(path: Path) -> bool:
    return os.path.isfile(path) and not os.path.islink(path)


def _is_same(first: Path, second: Path) -> bool:
    """Whether two files have the same bytes, so that one of them is enough."""
    filecmp.clear_cache()  # Its cache would miss a change that keeps the size and the date.
    are_files = _is_plain_file(first) and _is_plain_file(second)
    return are_files and filecmp.cmp(first, second, shallow=False)


def _sync(folder: Path) -> None:
    """Writes a folder's list of names to the disk, on the systems that have a call for that."""
    with suppress(OSError), ExitStack() as stack:
        stack.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
        os.fsync(descriptor)
