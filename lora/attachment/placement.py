"""Where in a `torch.nn.Module` each layer of a LoRA acts."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import NamedTuple

from torch.nn import Module

from ..core.errors import LoraError
from ..core.layers import Dense
from ..core.notes import Note, first_few, warning
from ..core.value import Lora
from ..families import is_text_encoder
from ..families.family import Shape
from ..families.model import Model, Target, shape_of
from ..families.names import as_family
from .branches import Term, is_transposed

COMPILED = "_orig_mod."  # torch.compile puts this into the path of every parameter.
_MOST_VALUES = 2**31  # of all plain factors together. Those of a LoKr can be larger than its model.


class Placement(NamedTuple):
    terms: list[Term]  # in the model's order
    lacking: list[str]  # the layers that have no weight in the model, or one of another shape


def locate(model: Module, lora: Lora, stems: Mapping[str, Target] | None = None) -> Placement:
    """`stems` is ComfyUI's key map, for a model of no known family. Nothing fitting is an error."""
    if not isinstance(model, Module):
        part = next((x for x in ("unet", "transformer") if getattr(model, x, None) is not None), "")
        advice = f": pass its .{part}" if part else ""
        raise LoraError(f"model must be a torch.nn.Module, not a {type(model).__name__}{advice}")
    owners, shapes = _parameters(model)
    own_stems = {stem: x for stem, x in (stems or {}).items() if x.path in shapes}
    found = Model("the model", shapes, own_stems)
    named = as_family(lora, found.family) if found.family else lora
    terms, lacking = [], list(lora.carried)
    for own, (name, layer) in zip(lora.layers, named.layers.items(), strict=True):
        key = named.spelling.keys.get(name)
        stem = key.stem if key else name
        if is_text_encoder(name) or not found.fits(name, layer.shape, stem):
            lacking.append(own)
            continue
        for part in found.parts(name, layer.shape, stem):
            path, slice_name = part.target.path, "" if part.name == name else part.name
            if slice_name and layer.magnitude is not None and len(layer.magnitude) == 1:
                lacking.append(own)  # This DoRA's norms run over rows that are in other modules.
                break
            terms.append(Term(own, layer, path, *owners[path], part.taken, part.placed, slice_name))
    for name, vector in named.vectors.items():
        for piece, change, where in found.vector_parts(name, vector):
            if where and (weight := getattr(*owners[where])).numel() == change.numel():
                layer = Dense(change.reshape(len(weight) if weight.ndim else 1, -1))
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
