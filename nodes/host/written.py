"""Writing a node's file once, and again only if it is deleted or changed."""

import weakref
from collections.abc import Callable, Hashable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

from ...lora.core.value import Lora
from .folders import Stamp, Watch, stamp


class _Entry(NamedTuple):
    path: Path
    stamp: Stamp
    result: dict[str, Any]


class Written:
    """The files that all nodes of one kind have written.

    ComfyUI asks a node's class what has changed, so one deleted file makes them all run again.
    """

    def __init__(self) -> None:
        self.watch = Watch()
        self._entries: dict[tuple[tuple[weakref.ref[Lora], ...], Hashable], _Entry] = {}

    def once(
        self,
        loras: Iterable[Lora],
        settings: Hashable,
        write: Callable[[], tuple[Path, dict[str, Any]]],
    ) -> dict[str, Any]:
        """The result of `write`, or the earlier one for these inputs if its file is intact."""
        self._entries = {key: x for key, x in self._entries.items() if all(r() for r in key[0])}
        key = tuple(map(weakref.ref, loras)), settings
        if key not in self._entries or stamp(self._entries[key].path) != self._entries[key].stamp:
            path, result = write()
            self.watch.add(path)
            self._entries[key] = _Entry(path, stamp(path), result)
        return self._entries[key].result
