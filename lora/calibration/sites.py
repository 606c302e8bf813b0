"""Where in a `torch.nn.Module` each layer of a LoRA acts."""

from collections.abc import Mapping
from typing import NamedTuple

from torch import Tensor
from torch.nn import Module

from ..core.errors import LoraError
from ..core.value import Lora
from ..families import fusion, is_text_encoder
from ..families.family import Shape
from ..families.model import Model, Target
from ..families.renaming import as_family
from ..families.rows import Spans
from ..families.stems import PEFT_PREFIX, split_prefix
from ..files.checkpoints.headers import shape_of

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
        """GPT-2's `Conv1D` stores its weight as (in, out)."""
        return type(self.module).__name__ == "Conv1D"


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
    found = Model("the model", shapes, stems or {})
    named = as_family(lora, found.family) if found.family else lora
    sites, vectors, lacking = [], [], list(lora.carried)
    for own, (name, layer) in zip(lora.layers, named.layers.items(), strict=True):
        key = named.spelling.keys.get(name)
        parts = _parts(found, name, key.stem if key else name, layer.shape)
        if not parts or not all(_fits(shapes[x.path], x, layer.shape) for x in parts):
            lacking.append(own)
            continue
        sites += [Site(own + x.tag, own, x.path, *owners[x.path], x.taken, x.placed) for x in parts]
    for name, vector in named.vectors.items():
        pieces = {name: vector}
        if found.family and not found.exact(name.removesuffix(".weight")):
            pieces = fusion.split_vectors(pieces, found.family)
        for piece, change in pieces.items():
            path = found.find(piece.removesuffix(".weight"))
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
            is_turned = type(module).__name__ == "Conv1D" and weight.ndim == 2
            owners[path], shapes[path] = (module, name), shape_of(weight.T if is_turned else weight)
    return owners, shapes


class _Part(NamedTuple):
    path: str
    taken: Spans
    placed: Spans
    tag: str = ""
    is_all: bool = True  # of the module's outputs


def _parts(model: Model, name: str, stem: str, shape: Shape) -> list[_Part]:
    family, all_rows = model.family, [(0, shape[0])]
    if is_text_encoder(name):
        return []
    if path := model.exact(name):
        return [_Part(path, all_rows, all_rows)]
    if family and name in family.paths:
        whole = fusion.whole_of(name, family)
        if whole != name and (path := model.exact(whole)):
            return [_Part(path, all_rows, fusion.spans_of(name, shape[1], family), is_all=False)]
        return [
            _Part(path, spans, [(0, _height(spans))], f":{piece.rpartition(':')[2]}")
            for piece, spans in fusion.pieces_of(name, shape, family).items()
            if (path := model.exact(piece))
        ]
    if (target := model.stems.get(stem)) and target.path in model.shapes:
        return [_Part(target.path, all_rows, target.rows or all_rows, is_all=not target.rows)]
    # In GPT-2 and its like, `transformer.` is a step of the path, and not diffusers' prefix.
    paths = split_prefix(stem)[1], name, stem.removeprefix(PEFT_PREFIX)
    path = next(filter(None, map(model.find, paths)), None)
    return [_Part(path, all_rows, all_rows)] if path else []


def _fits(weight: Shape | None, part: _Part, layer: Shape) -> bool:
    if weight is None:  # packed by quantising
        return True
    last = max(part.placed)[1]
    has_rows = last == weight[0] if part.is_all else last <= weight[0]
    return has_rows and weight[1] == layer[1] and _height(part.taken) == _height(part.placed)


def _height(spans: Spans) -> int:
    return sum(stop - start for start, stop in spans)
