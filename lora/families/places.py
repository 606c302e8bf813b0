"""Where in its model a layer is."""

import re

from .encoders import PREFIX, is_text_encoder

_TENSOR = re.compile(r"\.(weight|bias)$")
_BLOCK = re.compile(r"(middle_block|.*?[._]\d+)[._](?:\d+\.)?((?=.*[a-zA-Z]).+)")
_INNER_BLOCK = re.compile(r"^transformer_blocks[._]\d+[._]")


def place(name: str) -> tuple[str, str]:
    """A layer's block and its kind in that block, as ("double_blocks.3", "img_attn.qkv").

    A text encoder's blocks are named as `clip_l.11`. Layers outside any block are in "other".
    """
    name = _TENSOR.sub("", name)
    encoder = ""
    if is_text_encoder(name):
        encoder, _, name = name.removeprefix(PREFIX).partition(".")
    if not (match := _BLOCK.fullmatch(name)):
        return encoder or "other", name
    block, kind = match.groups()
    if encoder:
        block = f"{encoder}.{re.split(r'[._]', block)[-1]}"
    return block, _INNER_BLOCK.sub("", kind)
