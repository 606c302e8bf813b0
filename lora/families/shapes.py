"""The shapes of a family's weights, in each size in which its model was released.

A data file gives a size as a table from a shape to the layers that have it. A layer is named by the
end of its name, as in `attn.qkv`. Where that is not enough, a start comes first: `blocks.3*qkv`.
"""

import re
from collections.abc import Mapping
from functools import cached_property
from typing import Any, NamedTuple

from .rules import expand

Shape = tuple[int, int]  # (out, in)

BLOCK = re.compile(r"(.*?\.(?:block)?)(\d+)\.")  # the name of a stack, and a block's number in it
_WEIGHT = re.compile(r"(\d+)(?:x(\d+))?(\+b)?")


class Weight(NamedTuple):
    shape: Shape  # A vector has one column.
    has_bias: bool


class Size:
    """One released size of a model. Its variants may differ in some layers, such as the first."""

    def __init__(self, table: Mapping[str, Any]) -> None:
        self._table = table
        self._cache: dict[str, list[Weight]] = {}

    def has_block(self, name: str) -> bool:
        """False if the layer is in a block that only a deeper model of the family has."""
        depths, block = self._table.get("depths"), BLOCK.match(name)
        depth = depths.get(block[1].removesuffix(".")) if depths and block else None
        return not block or depth is None or int(block[2]) < depth

    def weights(self, name: str) -> list[Weight]:
        """What the weight with this name can be. It is empty if the table does not say."""
        if name not in self._cache:
            self._cache[name] = self._look_up(name.split("."))
        return self._cache[name]

    def _look_up(self, steps: list[str]) -> list[Weight]:
        """The rule with the longest start counts, and then the one with the longest end."""
        for count in reversed(range(len(steps) + 1)):
            if ends := self._rules.get(".".join(steps[:count])):
                for first in range(count, len(steps) + 1):
                    if weights := ends.get(".".join(steps[first:])):
                        return weights
        return []

    @cached_property
    def _rules(self) -> dict[str, dict[str, list[Weight]]]:
        rules: dict[str, dict[str, list[Weight]]] = {}
        for text, layers in self._table.items():
            if match := _WEIGHT.fullmatch(text):
                weight = Weight((int(match[1]), int(match[2] or 1)), bool(match[3]))
                for start, _, end in (x.rpartition("*") for x in expand(layers.split())):
                    rules.setdefault(start, {}).setdefault(end, []).append(weight)
        return rules
