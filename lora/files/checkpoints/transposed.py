"""Which weights a checkpoint stores as (in, out), as GPT-2 does with transformers' `Conv1D`.

A LoRA's layers are (out, in) for every model, so nothing in a square one shows how its weight is
stored. The checkpoint does: a bias has a value for each output.
"""

from collections.abc import Callable, Collection, Sequence

# Each attention and each MLP that is built of `Conv1D` ends in a layer of this name. So do some
# that are built of `Linear`.
_LAST_LAYER = "c_proj"


def transposed_weights(keys: Collection[str], shape_of: Callable[[str], Sequence[int]]) -> set[str]:
    """Those of the keys whose weights are (in, out). Few shapes are asked for, and most often none.

    The layers of one block are stored alike, so one that is not square tells for the square ones.
    """
    layers = [key.removesuffix(".weight") for key in keys if key.endswith(".weight")]
    modules = {_parent(layer) for layer in layers if layer.rpartition(".")[2] == _LAST_LAYER}
    shapes = {
        layer: shape
        for layer in layers
        if _parent(layer) in modules
        and f"{layer}.bias" in keys
        and len(shape := shape_of(f"{layer}.weight")) == 2
    }
    blocks = {
        _parent(_parent(layer))
        for layer, (rows, columns) in shapes.items()
        if rows != columns and tuple(shape_of(f"{layer}.bias")) == (columns,)
    }
    return {f"{layer}.weight" for layer in shapes if _parent(_parent(layer)) in blocks}


def _parent(path: str) -> str:
    return path.rpartition(".")[0]
