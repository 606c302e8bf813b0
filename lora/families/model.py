"""One real model's weights by name and shape, and matching a LoRA to them.

This works for a model of no known family too, since it needs nothing but the model's own names.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

from torch import Tensor

from ..core.errors import LoraError
from ..core.layers import Layer
from ..core.spelling import COMFY, KOHYA
from ..core.value import Lora
from . import fusion, rows
from .encoders import UNNAMED, is_text_encoder, split_name
from .family import Family, Shape, flat
from .renaming import as_family, by_stems, stems_of
from .rows import Spans
from .stems import PEFT_PREFIX, read_stems, split_prefix


class Target(NamedTuple):
    """What ComfyUI patches for one stem."""

    path: str  # of a module, or of a parameter of its own
    rows: Spans | None = None  # where it patches only some rows, or in another order


class Part(NamedTuple):
    """The rows of a layer that change one weight. A fused layer may have several parts."""

    name: str  # the layer's, or that of its piece
    taken: Spans  # the rows of the layer
    target: Target

    @property
    def placed(self) -> Spans:
        """The rows of the weight."""
        return self.target.rows or [(0, rows.count(self.taken))]

    def fits(self, weight: Shape | None, layer: Shape) -> bool:
        """Whether a weight of this shape has its rows. One whose shape is not known may."""
        if weight is None:
            return True
        last = max(self.placed)[1]
        has_rows = last <= weight[0] if self.target.rows else last == weight[0]
        as_many = rows.count(self.taken) == rows.count(self.placed)
        return has_rows and as_many and weight[1] == layer[1]


@dataclass(frozen=True, eq=False)
class Model:
    """A checkpoint's header, a MODEL in a graph, or a `torch.nn.Module`."""

    name: str
    # By the path of each weight, bias and other parameter; None where it is packed by quantising.
    # A weight's path has no `.weight`, and a text encoder's is the name that its layer would have.
    shapes: Mapping[str, Shape | None]
    stems: Mapping[str, Target] = field(default_factory=dict)  # ComfyUI's key map, in a graph
    path: str | None = None  # of a checkpoint, as it was given
    wrapper: str = ""  # what leads every key of that checkpoint, and is left out of the paths
    known_family: Family | None = None  # where the caller knows it; else its paths tell

    @cached_property
    def family(self) -> Family | None:
        """Its family, if it is of a known one."""
        if self.known_family:
            return self.known_family
        matrices = {_stem(k): x for k, x in self.shapes.items() if x is None or min(x) > 1}
        return read_stems({k: x for k, x in matrices.items() if not k.endswith(".bias")}).family

    @cached_property
    def _by_name(self) -> dict[str, str]:
        """Each weight's path, by the flat name of a layer that changes it."""
        shapes = {_stem(path): shape for path, shape in self.shapes.items()}
        names = read_stems(shapes, self.family).names if self.family else {}
        found = {}
        for path in self.shapes:
            module = path.removesuffix(".bias")
            found[flat(names.get(_stem(module), module) + path[len(module) :])] = path
            if encoder_path := split_name(path)[1]:
                found.setdefault(flat(UNNAMED + encoder_path), path)
        return found | {flat(path): path for path in self.shapes if flat(path) not in found}

    @cached_property
    def has_encoders(self) -> bool:
        """Whether its text encoders are among its weights."""
        return any(map(is_text_encoder, self.shapes))

    def exact(self, name: str) -> str | None:
        """The path of the weight that a layer of this name changes as a whole."""
        return self._by_name.get(flat(name))

    def find(self, name: str) -> str | None:
        """The path of the weight that a layer of this name changes, all or in part."""
        if found := self.exact(name):
            return found
        if self.family and name in self.family.paths:
            whole = fusion.whole_of(name, self.family)
            others = (whole, *(f"{whole}:{tag}" for tag in self.family.pieces))
            return next(filter(None, (self._by_name.get(flat(x)) for x in others)), None)
        return self._unwrapped(name)

    def target(self, name: str, stem: str) -> Target | None:
        """Where a layer goes that no family places: by ComfyUI's key map, or else by its path."""
        if stem in self.stems:
            return self.stems[stem]
        # The LoRA may have been taken for a family that this model is not of, so its stem is first.
        path = self.find(split_prefix(stem)[1]) or self.find(name)
        return Target(path) if path else None

    def parts(self, name: str, shape: Shape, stem: str | None = None) -> list[Part]:
        """Where all the rows of a layer go, fused or split as the model has them; or nothing."""
        family, every_row = self.family, [(0, shape[0])]
        if path := self.exact(name):
            return [Part(name, every_row, Target(path))]
        if not family or name not in family.paths:
            target = self.target(name, stem or name)
            return [Part(name, every_row, target)] if target else []
        if path := self.exact(fusion.whole_of(name, family)):
            return [Part(name, every_row, Target(path, fusion.spans_of(name, shape[1], family)))]
        pieces = fusion.pieces_of(name, shape, family)
        found = [Part(k, x, Target(path)) for k, x in pieces.items() if (path := self.exact(k))]
        return found if len(found) == len(pieces) else []

    def fits(self, name: str, shape: Shape, stem: str | None = None) -> bool:
        """Whether the model has weights of the right shape for all the `parts` of a layer."""
        parts = self.parts(name, shape, stem)
        return bool(parts) and all(x.fits(self.shapes[x.target.path], shape) for x in parts)

    def vector_parts(self, name: str, vector: Tensor) -> Iterator[tuple[str, Tensor, str | None]]:
        """A bias or a norm, split as the model has it: each piece's name, values and any path."""
        pieces = {name: vector}
        if self.family and not self.exact(name.removesuffix(".weight")):
            pieces = fusion.split_vectors(pieces, self.family)
        return ((k, x, self.find(k.removesuffix(".weight"))) for k, x in pieces.items())

    def _unwrapped(self, name: str) -> str | None:
        """Trainers wrap a model in modules of their own, whose names then lead every path."""
        steps = name.split(".")
        for start in range(1, len(steps) - 1):
            if any(step.isdigit() for step in steps[:start]) or is_text_encoder(name):
                break
            if found := self._by_name.get(flat(".".join(steps[start:]))):
                return found
        return self._by_bare_path.get(flat(name))

    @cached_property
    def _by_bare_path(self) -> dict[str, str]:
        """GPT-2's paths start with `transformer.`, which a LoRA's names lose as a prefix."""
        return {flat(split_prefix(path)[1]): path for path in self.shapes}


def match(lora: Lora, model: Model) -> Lora:
    """The LoRA under the model's own names, with keys that ComfyUI takes for that model."""
    if model.family:
        lora = as_family(lora, model.family)
        families = (model.family.name,)
        return replace(lora, spelling=replace(lora.spelling, families=families))
    stems = stems_of(lora)
    targets = {stem: _target(stem, name, lora, model) for name, stem in stems.items()}
    # Keys that this ComfyUI maps to a part of a weight are added into a layer for all of it.
    parts = {k: x for k in lora.layers if (x := targets.get(stems.get(k, ""))) and x.rows}
    kept = replace(lora, layers={k: x for k, x in lora.layers.items() if k not in parts})
    kept = by_stems(kept, {stem: x.path for stem, x in targets.items() if x and not x.rows})
    layers = dict(kept.layers)
    for name, target in parts.items():
        layers[target.path] = _placed(lora.layers[name], target, layers.get(target.path), model)

    old = lora.spelling.style
    style = (KOHYA if old.flat else COMFY)._replace(pair=old.pair, alpha=old.alpha)
    keys = {
        name: key
        for name, key in kept.spelling.keys.items()
        if is_text_encoder(name) or not targets.get(key.stem)
    }
    spelling = replace(kept.spelling, style=style, keys=keys, family=None, families=())
    spelling = replace(spelling, matched=True, wrapper=_wrapper(targets, lora, model))
    return replace(kept, layers=layers, spelling=spelling)


def _stem(path: str) -> str:
    """A stem for a model's own path, whose first step may be one that trainers use as a prefix."""
    return COMFY.prefix + path if split_prefix(path)[0] else path


def _target(stem: str, name: str, lora: Lora, model: Model) -> Target | None:
    module = name if name in lora.layers else name.rpartition(".")[0]
    return None if is_text_encoder(name) else model.target(module, stem)


def _wrapper(targets: Mapping[str, Target | None], lora: Lora, model: Model) -> str:
    """What leads the model's paths for PEFT. A key that PEFT wrote knows that best."""
    for stem, target in targets.items():
        if target and stem.startswith(PEFT_PREFIX) and stem.endswith(f".{target.path}"):
            return stem.removeprefix(PEFT_PREFIX).removesuffix(target.path)
    return lora.spelling.wrapper or model.wrapper


def _placed(layer: Layer, target: Target, earlier: Layer | None, model: Model) -> Layer:
    height = (model.shapes[target.path] or (0,))[0]
    pieces = [rows.Piece(layer.low_rank(), target.rows or ())]
    pieces += [rows.Piece(earlier.low_rank(), [(0, height)])] if earlier else []
    fits = height and rows.count(pieces[0].spans) == layer.shape[0]
    if not fits or (whole := rows.stack(pieces, height)) is None:
        raise LoraError(f"a part of it cannot be placed in {model.name}", layer=target.path)
    return whole
