"""Which weights of a checkpoint are stored as (in, out), as GPT-2 stores them.

A LoRA's layers are (out, in) for every model, so a square layer does not show how its weight is
stored. The checkpoint's biases usually show it. If they do not, PEFT's configuration decides.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace

from .family import Shape
from .model import Model

FAN_IN_FAN_OUT = "fan_in_fan_out"  # PEFT's setting for a model with transposed weights


def shown_by_biases(keys: Collection[str], shape_of: Callable[[str], Sequence[int]]) -> set[str]:
    """The keys of the transposed weights. For most models, this asks for no shape at all.

    A bias has one value for each output, so a layer that is not square shows how it is stored.
    The square layers of the same block are stored in the same way.
    """
    layers = [key.removesuffix(".weight") for key in keys if key.endswith(".weight")]
    # Every attention and MLP that uses transformers' `Conv1D` has a layer with this name.
    modules = {_parent(layer) for layer in layers if layer.rpartition(".")[2] == "c_proj"}
    suspects = [x for x in layers if _parent(x) in modules and f"{x}.bias" in keys]
    shapes = {x: shape for x in suspects if len(shape := shape_of(f"{x}.weight")) == 2}
    blocks = {
        _parent(_parent(layer))
        for layer, (rows, columns) in shapes.items()
        if rows != columns and tuple(shape_of(f"{layer}.bias")) == (columns,)
    }
    return {f"{layer}.weight" for layer in shapes if _parent(_parent(layer)) in blocks}


def as_seen_by(model: Model, layers: Mapping[str, Shape], fan_in_fan_out: bool) -> Model:
    """The model with each weight the way round in which a LoRA with these layers changes it."""
    shapes = {path: shape for name, shape in layers.items() if (path := model.find(name))}
    reverse = {path for path, shape in shapes.items() if model.shapes[path] == shape[::-1]}
    if not model.transposed:
        turned = frozenset(reverse if fan_in_fan_out else ())
    elif any(len(set(shapes[path])) > 1 for path in reverse & model.transposed):
        turned = model.transposed  # Release 0.1 extracted layers the way round they are stored.
    else:
        return model
    new = {k: (x[1], x[0]) if x and k in turned else x for k, x in model.shapes.items()}
    return replace(model, shapes=new, transposed=model.transposed ^ turned)


def _parent(path: str) -> str:
    return path.rpartition(".")[0]
