"""What one job leaves on a GPU for the next, where a host runs a chain of them on one LoRA."""

from collections.abc import Callable, Hashable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

Item = TypeVar("Item")

_SHARE_OF_BUDGET = 0.25


class _Kept(NamedTuple):
    item: Any
    size: int
    layers: Sequence[object]  # while they live, no other object has their ids


@dataclass
class Shelf:
    kept: dict[Hashable, _Kept] = field(default_factory=dict)

    def fetch(
        self,
        layers: Sequence[object],
        how: Hashable,
        make: Callable[[], Item],
        size: int,
        budget: int,
    ) -> Item:
        """What was made of these very layers in this way, or else `make()`, which is then kept
        if its `size` fits. The oldest make room for it."""
        key, room = (how, *map(id, layers)), _SHARE_OF_BUDGET * budget - size
        if found := self.kept.get(key):
            return found.item
        if room < 0:
            return make()
        for oldest in [*self.kept]:
            if sum(x.size for x in [*self.kept.values()]) <= room:
                break
            self.kept.pop(oldest, None)
        self.kept[key] = kept = _Kept(make(), size, layers)
        return kept.item


# Set by a host, which also empties it.
host_shelf: ContextVar[Shelf | None] = ContextVar("host_shelf", default=None)
