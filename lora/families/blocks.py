"""Adding up figures of layers by block."""

import re
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from ..core.limits import Floats
from . import place


@lru_cache(maxsize=2**14)
def block_of(name: str) -> str:
    return place(name)[0]


class Blocks:
    """The blocks of some layers, in natural order: 2 before 10."""

    def __init__(self, layer_names: Sequence[str]) -> None:
        blocks = list(map(block_of, layer_names))
        self.names = sorted(set(blocks), key=_natural)
        numbers = {name: number for number, name in enumerate(self.names)}
        self.index = np.fromiter(map(numbers.__getitem__, blocks), np.int64, len(blocks))

    def sum(self, values: Floats) -> Floats:
        """(layers, …) to (blocks, …)."""
        sums = np.zeros((len(self.names), *values.shape[1:]))
        np.add.at(sums, self.index, values)
        return sums


@lru_cache(maxsize=2**10)
def _natural(name: str) -> str:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(8), name)
