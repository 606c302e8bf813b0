"""Which weights of a checkpoint are stored as (in, out), as GPT-2 stores them.

A LoRA's layers are (out, in) for every model, so a square layer does not show how its weight is
stored. The checkpoint's biases usually show it. If they do not, PEFT's configuration decides.
"""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace

from .family import Shape
from .model import Model

FAN_IN_FAN_OUT = "fan_in_fan_out"  # PEFT's setting for a model with transposed weights
_CONV1D_MODELS = ("gpt2", "openai-gpt", "imagegpt", "decision_transformer")  # by `model_type`
_BLOCK = re.compile(r".*?(?<![^.])\d+\.")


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


def in_doubt(model: Model, layers: Mapping[str, Shape], model_type: object) -> dict[str, str]:
    """The square layers that may meet a transposed weight, each with the reason for the doubt.

    That is in a block where some other weight seems to be transposed, though `model` has it as
    it is stored, or in a kind of model that is known for transposed weights.
    """
    paths = {name: path for name in layers if (path := model.find(name))}
    wanted = {path: layers[name] for name, path in paths.items()}
    reasons = {}
    for path, shape in model.shapes.items():
        if shape and shape[0] != shape[1]:
            by_bias = model.shapes.get(f"{path}.bias") == (shape[1], 1)
            by_name = path.endswith(".c_attn") and shape[1] == 3 * shape[0]
            if by_bias or by_name or wanted.get(path) == shape[::-1]:
                reasons[_block(path)] = f"{path} seems to be"
    by_kind = model_type in _CONV1D_MODELS and not model.transposed
    causes = {}
    for name, path in paths.items():
        usual = f"the weights of {model_type} are" if by_kind and _block(path) else None
        reason, (height, width) = reasons.get(_block(path), usual), layers[name]
        if reason and height == width and path not in model.transposed:
            causes[name] = (
                f"it is square, and {reason} stored as (in, out), so its own order is not known. "
                f"Use a PEFT folder that states {FAN_IN_FAN_OUT}"
            )
    return causes


def _block(path: str) -> str:
    """The path up to its first number, or "" outside all blocks."""
    return match[0] if (match := _BLOCK.match(path)) else ""


def _parent(path: str) -> str:
    return path.rpartition(".")[0]
