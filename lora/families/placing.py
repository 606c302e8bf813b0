"""Which weight of a model, and which rows of it, each part of a LoRA changes."""

from collections.abc import Iterator
from typing import NamedTuple

from ..core.errors import LoraError
from ..core.layers import Dense, Layer
from ..core.value import Lora
from . import fusion
from .encoders import is_text_encoder
from .model import Model, Target, match


class Placed(NamedTuple):
    name: str  # in the LoRA
    layer: Layer  # a bias or a norm is a `Dense` one
    target: Target


def placed(lora: Lora, model: Model) -> Iterator[Placed]:
    """Every layer and vector, fused or split as in the model. One with no weight is an error."""
    lora, family = match(lora, model), model.family
    for name, layer in lora.layers.items():
        whole = fusion.whole_of(name, family) if family else name
        if not family or model.exact(name) or name not in family.paths:
            yield Placed(name, layer, Target(_path(name, model.find(name), model)))
        elif path := model.exact(whole):
            yield Placed(name, layer, Target(path, fusion.spans_of(name, layer.shape[1], family)))
        else:
            parts = fusion.split({name: layer}, family, any_kind=True)
            pieces = fusion.pieces_of(name, layer.shape, family)
            if layer.magnitude is not None and name in parts and any(map(model.exact, pieces)):
                cause = (
                    f"this DoRA's norms run over all of a fused weight, which {model.name} has in "
                    "pieces. Use a checkpoint that has it fused"
                )
                raise LoraError(cause, layer=name)
            for piece, part in parts.items():
                yield Placed(piece, part, Target(_path(piece, model.exact(piece), model)))

    vectors = fusion.fuse_vectors(lora.vectors, family) if family else lora.vectors
    for name, vector in vectors.items():
        split = {name: vector}
        if family and not model.exact(name.removesuffix(".weight")):
            split = fusion.split_vectors(split, family)
        for piece, values in split.items():
            path = _path(piece, model.find(piece.removesuffix(".weight")), model)
            column = values.reshape(len(values) if values.ndim else 1, -1)
            yield Placed(piece, Dense(column), Target(path))


def _path(name: str, found: str | None, model: Model) -> str:
    if found:
        return found
    cause = f"{model.name} has no such weight: the LoRA may be for another model"
    if is_text_encoder(name) and not model.has_encoders:
        cause = (
            f"{model.name} has no text encoders. Leave these layers out first, with a strength "
            "of 0 for the CLIP"
        )
    raise LoraError(cause, layer=name)
