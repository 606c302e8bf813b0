"""Labelled variants of a LoRA, for trying one after another."""

from collections.abc import Iterator

from ..core.value import Lora
from ..families import is_text_encoder
from ..families.blocks import Blocks, block_of, matching
from .reweight import reweight

_TEXT_ENCODERS = "text_encoders"


def block_variants(lora: Lora, *, alone: bool) -> Iterator[tuple[Lora, str]]:
    """The LoRA without each of its blocks in turn, or with that block `alone`, and a label.

    The text encoders count as one block, which comes last.
    """
    names = [*lora.layers, *lora.vectors]
    model = [name for name in names if not is_text_encoder(name)]
    groups = {block: [x for x in model if block_of(x) == block] for block in Blocks(model).names}
    if encoders := [name for name in names if is_text_encoder(name)]:
        groups[_TEXT_ENCODERS] = encoders
    for block, own in groups.items():
        # A block's name may also be a part of other layers' names.
        patterns = [block] if matching(block, names) == own else own
        rules = {"*": 0} | dict.fromkeys(patterns, 1) if alone else dict.fromkeys(patterns, 0)
        yield reweight(lora, blocks=rules), f"{'only' if alone else 'without'} {block}"
