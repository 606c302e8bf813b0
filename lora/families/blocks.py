"""The blocks of a model: which block a layer is in, and which layers a pattern selects."""

import re
from collections.abc import Iterable, Sequence
from fnmatch import translate
from functools import cache, lru_cache

import numpy as np

from ..core.limits import Floats
from .encoders import PREFIX, is_text_encoder
from .family import any_family

# A range of numbers, such as `[8-12]`. A range of single digits is left to fnmatch, which reads it
# as one character, so that `1[0-4]` is 10 to 14.
_RANGE = re.compile(r"\[(?!\d-\d\])(\d{1,9})-(\d{1,9})\]")
_ATTENTION = re.compile(r"attn|attention", re.IGNORECASE)


@lru_cache(maxsize=2**14)
def place(name: str) -> tuple[str, str]:
    """A layer's block and its kind in that block, such as ("blocks.3", "attn.qkv").

    A text encoder's blocks are named `<encoder>.11`. Layers outside any block are in "other".
    """
    name, encoder = re.sub(r"\.(weight|bias)$", "", name), ""
    if is_text_encoder(name):
        encoder, _, name = name.removeprefix(PREFIX).partition(".")
    if not (match := _block_and_kind().fullmatch(name)):
        return encoder or "other", name
    return f"{encoder}.{re.split(r'[._]', match[1])[-1]}" if encoder else match[1], match[2]


@cache
def _block_and_kind() -> re.Pattern[str]:
    """Splits a path after its first number, and skips any numbered stack inside the block."""
    block = rf"({'|'.join(any_family().unnumbered_blocks)}|.*?[._]\d+)[._](?:\d+\.)?"
    inner_stack = rf"(?:(?:{'|'.join(any_family().inner_stacks)})[._]\d+[._])?"
    return re.compile(rf"{block}{inner_stack}((?=.*[a-zA-Z]).+)")


def block_of(name: str) -> str:
    return place(name)[0]


def in_order(blocks: Iterable[str]) -> list[str]:
    """In natural order: 2 comes before 10."""
    return sorted(blocks, key=lambda name: re.sub(r"\d+", lambda n: n[0].zfill(8), name))


class Blocks:
    """The blocks of some layers, in natural order."""

    def __init__(self, layer_names: Sequence[str]) -> None:
        blocks = list(map(block_of, layer_names))
        self.names = in_order(set(blocks))
        numbers = {name: number for number, name in enumerate(self.names)}
        self.index = np.fromiter(map(numbers.__getitem__, blocks), np.int64, len(blocks))

    def sum(self, values: Floats) -> Floats:
        """Add up values of the shape (layers, …) to the shape (blocks, …)."""
        sums = np.zeros((len(self.names), *values.shape[1:]))
        np.add.at(sums, self.index, values)
        return sums


def matching(pattern: str, names: Sequence[str]) -> list[str]:
    """The layers that a pattern such as `blocks.[20-37]` selects. `reweight` explains patterns."""
    if alone := _RANGE.fullmatch(pattern):
        # A range alone means block numbers. Other numbers in a name belong to parts of a block.
        wanted = range(int(alone[1]), int(alone[2]) + 1)
        numbers = ((x, re.search(r"\d+$", block_of(x))) for x in names if not is_text_encoder(x))
        return [name for name, number in numbers if number and int(number[0]) in wanted]
    match = _compiled(pattern, names).match
    matches = [x for x in names if match(f".{x.replace(':', '.')}.") or match(f".{block_of(x)}.")]
    if not matches and pattern == "attn":
        return [name for name in names if _ATTENTION.search(place(name)[1])]
    return matches or [name for name in names if pattern in (name, place(name)[1])]


def _compiled(pattern: str, names: Sequence[str]) -> re.Pattern[str]:
    """`translate` knows no number ranges, so a null character stands in for each until the end."""
    expression = translate(f"*.{_RANGE.sub(chr(0), pattern.replace(chr(0), '?'))}.*")
    for low, high in _RANGE.findall(pattern):
        numbers = set(re.findall(r"\d+", " ".join(names)))
        choice = "|".join(x for x in numbers if int(low) <= int(x[:18]) <= int(high)) or "(?!)"
        expression = expression.replace(chr(0), rf"(?<!\d)(?:{choice})(?!\d)", 1)
    return re.compile(expression)
