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
        parts = model.parts(name, layer.shape)
        if parts and parts[0].name == name:
            yield Placed(name, layer, parts[0].target)
        elif parts and family:
            pieces = fusion.split({name: layer}, family, any_kind=True)
            if name in pieces:
                cause = (
                    f"this DoRA's norms run over all of a fused weight, which {model.name} has in "
                    "pieces. Use a checkpoint that has it fused"
                )
                raise LoraError(cause, layer=name)
            yield from (Placed(x.name, pieces[x.name], x.target) for x in parts if x.name in pieces)
        else:
            raise _no_weight(name, model)
    vectors = fusion.fuse_vectors(lora.vectors, family) if family else lora.vectors
    for name, vector in vectors.items():
        for piece, values, path in model.vector_parts(name, vector):
            if not path:
                raise _no_weight(piece, model)
            column = values.reshape(len(values) if values.ndim else 1, -1)
            yield Placed(piece, Dense(column), Target(path))


def _no_weight(name: str, model: Model) -> LoraError:
    cause = f"{model.name} has no such weight: the LoRA may be for another model"
    if is_text_encoder(name) and not model.has_encoders:
        cause = (
            f"{model.name} has no text encoders. Leave these layers out first, with a strength "
            "of 0 for the CLIP"
        )
    return LoraError(cause, layer=name)
