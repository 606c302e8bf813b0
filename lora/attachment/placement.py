"""Where in a `torch.nn.Module` each layer of a LoRA acts."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from torch import Tensor
from torch.nn import Conv1d, Conv2d, Conv3d, Module

from ..core.errors import LoraError
from ..core.layers import Dense, Kronecker, Layer, LowRank, Tucker
from ..core.notes import Note, first_few, warning
from ..core.value import Lora
from ..families import is_text_encoder
from ..families.family import Shape, Spans
from ..families.model import Model, Target, shape_of
from ..families.names import as_family

CONVOLUTIONS = Conv1d, Conv2d, Conv3d
COMPILED = "_orig_mod."  # torch.compile puts this into the path of every parameter.
# A limit on all values of a LoRA as plain factors. Those of a LoKr can be larger than its model.
_MOST_VALUES = 2**31


@dataclass(eq=False)
class Term:
    """One layer of one LoRA, or one slice of that layer, at one parameter of a model."""

    name: str  # of the layer, in its LoRA
    layer: Layer  # A bias or a norm is a `Dense` layer with one column.
    path: str  # of the module
    module: Module
    parameter: str  # its name in the module
    taken: Spans  # the layer's rows that act here
    placed: Spans  # the module's outputs that those rows change
    slice_name: str = ""  # the name of the slice, if the model has this layer in several modules
    # Calibration sets this. It is given the module's input, down·x, and the outputs in `placed`.
    watch: Callable[[Tensor, Tensor, list[Tensor]], None] | None = None

    @property
    def identity(self) -> Hashable:
        """Two terms of one module make the same change if this is equal."""
        return self.layer, *self.taken, *self.placed

    @property
    def is_transposed(self) -> bool:
        return is_transposed(self.module)

    @property
    def can_branch(self) -> bool:
        """Whether the term can be added to the module's output, at a small cost.

        A DoRA depends on the weight. A LoHa or a dense change would cost as much as the module.
        """
        module, layer = self.module, self.layer
        is_linear = hasattr(module, "in_features") or self.is_transposed
        if not (is_linear or (isinstance(module, CONVOLUTIONS) and module.groups == 1)):
            return False
        has_factors = isinstance(layer, LowRank | Tucker | Kronecker) and layer.magnitude is None
        return self.parameter == "bias" or (self.parameter == "weight" and has_factors)


def is_transposed(module: Module) -> bool:
    """GPT-2's `Conv1D` is a linear layer that stores its weight as (in, out)."""
    return type(module).__name__ == "Conv1D"


class Placement(NamedTuple):
    terms: list[Term]  # in the model's order
    lacking: list[str]  # the layers that have no weight in the model, or one of another shape


def locate(model: Module, lora: Lora, stems: Mapping[str, Target] | None = None) -> Placement:
    """Finds the parameter that each layer changes. It is an error if no layer has one.

    `stems` is ComfyUI's key map, which finds the layers in a model of no known family.
    """
    if not isinstance(model, Module):
        part = next((x for x in ("unet", "transformer") if getattr(model, x, None) is not None), "")
        advice = f": pass its .{part}" if part else ""
        raise LoraError(f"model must be a torch.nn.Module, not a {type(model).__name__}{advice}")
    owners, shapes = _parameters(model)
    own_stems = {stem: x for stem, x in (stems or {}).items() if x.path in shapes}
    weights = Model("the model", shapes, own_stems)
    named = as_family(lora, weights.family) if weights.family else lora
    terms, lacking = [], list(lora.carried)
    for own, (name, layer) in zip(lora.layers, named.layers.items(), strict=True):
        key = named.spelling.keys.get(name)
        stem = key.stem if key else name
        if is_text_encoder(name) or not weights.fits(name, layer.shape, stem):
            lacking.append(own)
            continue
        for part in weights.parts(name, layer.shape, stem):
            path, slice_name = part.target.path, "" if part.name == name else part.name
            if slice_name and layer.magnitude is not None and len(layer.magnitude) == 1:
                lacking.append(own)  # This DoRA's norms run over rows that are in other modules.
                break
            terms.append(Term(own, layer, path, *owners[path], part.taken, part.placed, slice_name))
    for name, vector in named.vectors.items():
        for piece, change, where in weights.vector_parts(name, vector):
            if where and (stored := getattr(*owners[where])).numel() == change.numel():
                layer = Dense(change.reshape(len(stored) if stored.ndim else 1, -1))
                every_row = [(0, layer.shape[0])]
                terms.append(Term(piece, layer, where, *owners[where], every_row, every_row))
            else:
                lacking.append(piece)
    if not terms and lacking:
        cause = "none of its layers is in this model: it was made for another one"
        raise LoraError(cause, file=lora.name, layer=lacking[0])
    order = {path: number for number, path in enumerate(owners)}
    return Placement(sorted(terms, key=lambda term: order[term.path]), lacking)


def locate_as_factors(
    model: Module, lora: Lora, stems: Mapping[str, Target] | None = None
) -> Placement:
    """`locate`, with every layer as two plain factors, so that calibration can watch it."""
    terms, lacking = locate(model, lora, stems)
    layers = {term.name: term.layer for term in terms if term.name in lora.layers}
    if sum(layer.rank * sum(layer.shape) for layer in layers.values()) > _MOST_VALUES:
        cause = "as plain factors it is too large to calibrate: resize it to a lower rank"
        raise LoraError(cause, file=lora.name)
    plain = {name: layer.low_rank() for name, layer in layers.items()}
    return Placement([replace(x, layer=plain.get(x.name, x.layer)) for x in terms], lacking)


def left_out(lora: Lora, names: Iterable[str]) -> list[Note]:
    """The warning for a run without these layers, if there are any."""
    if not (names := list(dict.fromkeys(names))):
        return []
    cause = f"ran without {len(names):,} of its layers, which the model did not take"
    return [warning("not_applied", f"{lora.name} {cause}: {first_few(names)}.", names)]


def _parameters(model: Module) -> tuple[dict[str, tuple[Module, str]], dict[str, Shape | None]]:
    """By the paths that a `Model` has: each parameter's module and name, and its shape."""
    owners, shapes = {}, {}
    for prefix, module in model.named_modules():
        for name, weight in module.named_parameters(recurse=False):
            path = f"{prefix}.{name}".replace(COMPILED, "").strip(".").removesuffix(".weight")
            matrix = weight.t() if is_transposed(module) else weight
            owners[path], shapes[path] = (module, name), shape_of(matrix)
    return owners, shapes
