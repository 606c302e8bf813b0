"""Where in a `torch.nn.Module` each layer of a LoRA acts."""

from collections.abc import Mapping
from typing import NamedTuple

from torch import Tensor
from torch.nn import Module

from ..core.errors import LoraError
from ..core.value import Lora
from ..families import is_text_encoder
from ..families.family import Shape, Spans
from ..families.model import Model, Target, shape_of
from ..families.names import as_family

_COMPILED = "_orig_mod."  # torch.compile puts this into every path


class Site(NamedTuple):
    """One layer, or one piece of a fused layer, at one parameter."""

    name: str  # the layer's, with the piece's tag after a colon
    layer: str
    path: str  # of the module
    module: Module
    parameter: str  # its name in the module
    taken: Spans  # the layer's rows that act here
    placed: Spans  # the module's outputs that they change

    @property
    def is_transposed(self) -> bool:
        return _is_transposed(self.module)


class Placement(NamedTuple):
    sites: list[Site]  # in the model's order
    vectors: list[tuple[Module, str, Tensor]]  # a module, its parameter's name, and the change
    lacking: list[str]  # what has no place in the model, or one of another shape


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
    sites, vectors, lacking = [], [], list(lora.carried)
    for own, (name, layer) in zip(lora.layers, named.layers.items(), strict=True):
        key = named.spelling.keys.get(name)
        stem = key.stem if key else name
        if is_text_encoder(name) or not found.fits(name, layer.shape, stem):
            lacking.append(own)
            continue
        for part in found.parts(name, layer.shape, stem):
            tag = "" if part.name == name else f":{part.name.rpartition(':')[2]}"
            owner = owners[part.target.path]
            sites.append(Site(own + tag, own, part.target.path, *owner, part.taken, part.placed))
    for name, vector in named.vectors.items():
        for piece, change, path in found.vector_parts(name, vector):
            if path and getattr(*owners[path]).numel() == change.numel():
                vectors.append((*owners[path], change))
            else:
                lacking.append(piece)
    if not sites and not vectors and lacking:
        cause = "none of its layers is in this model: it was made for another one"
        raise LoraError(cause, file=lora.name, layer=lacking[0])
    order = {path: number for number, path in enumerate(owners)}
    return Placement(sorted(sites, key=lambda site: order[site.path]), vectors, lacking)


def _parameters(model: Module) -> tuple[dict[str, tuple[Module, str]], dict[str, Shape | None]]:
    """By the paths that a `Model` has: each parameter's module and name, and its shape."""
    owners, shapes = {}, {}
    for prefix, module in model.named_modules():
        for name, weight in module.named_parameters(recurse=False):
            path = f"{prefix}.{name}".replace(_COMPILED, "").strip(".").removesuffix(".weight")
            matrix = weight.t() if _is_transposed(module) else weight
            owners[path], shapes[path] = (module, name), shape_of(matrix)
    return owners, shapes


def _is_transposed(module: Module) -> bool:
    """GPT-2's `Conv1D` stores its weight as (in, out)."""
    return type(module).__name__ == "Conv1D"
