"""Where in its model a layer is."""

import re
from functools import cache

from .encoders import PREFIX, is_text_encoder
from .family import listed_by_any

_TENSOR = re.compile(r"\.(weight|bias)$")


def place(name: str) -> tuple[str, str]:
    """A layer's block and its kind in that block, as ("blocks.3", "attn.qkv").

    A text encoder's blocks are named as `<encoder>.11`. Layers outside any block are in "other".
    """
    name = _TENSOR.sub("", name)
    encoder = ""
    if is_text_encoder(name):
        encoder, _, name = name.removeprefix(PREFIX).partition(".")
    if not (match := _block_and_kind().fullmatch(name)):
        return encoder or "other", name
    block, kind = match.groups()
    if encoder:
        block = f"{encoder}.{re.split(r'[._]', block)[-1]}"
    return block, kind


@cache
def _block_and_kind() -> re.Pattern[str]:
    """A block ends at the path's first number. A stack inside a block is no part of the kind."""
    unnumbered, inner = ("|".join(listed_by_any(x)) for x in ("unnumbered_blocks", "inner_stacks"))
    block = rf"({unnumbered}|.*?[._]\d+)[._](?:\d+\.)?"
    return re.compile(rf"{block}(?:(?:{inner})[._]\d+[._])?((?=.*[a-zA-Z]).+)")
