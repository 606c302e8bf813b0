"""One real model's weights by name and shape, and where in them a LoRA's layers go.

This needs only the model's own names, so it also works for a model of no known family.
"""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

from ..core.errors import LoraError
from ..core.layers import Dense, Layer
from ..core.spelling import COMFY, KOHYA, BaseModel
from ..core.value import Lora
from . import names, rows, trained
from .encoders import UNNAMED, is_text_encoder, split_name
from .family import UNKNOWN, Family, Shape, Shapes, Spans, flat
from .names import PEFT_PREFIX, split_prefix

if TYPE_CHECKING:
    from torch import Tensor

# transformers adds, drops and moves these modules as it loads a checkpoint of an older release.
_MOVED = re.compile(r"(?<![^.])(?:model|language_model)\.|(?<=vision_tower\.)vision_model\.")
_LLAMA_CPP = re.compile(r"(enc\.)?blk\.\d+\.attn_")


class Target(NamedTuple):
    """The weight that a layer changes."""

    path: str  # of a module, or of a parameter that belongs to no module
    rows: Spans | None = None  # if the layer changes only some rows, or has another order


class LayerPart(NamedTuple):
    """The rows of a layer that change one weight. A fused layer may have several parts."""

    name: str  # of the layer, or of its slice
    taken: Spans  # the rows of the layer
    target: Target

    @property
    def placed(self) -> Spans:
        """The rows of the weight."""
        return self.target.rows or [(0, rows.count(self.taken))]

    @property
    def is_whole(self) -> bool:
        """Whether its rows are all of the weight's, in their own order."""
        return len(self.taken) == 1 and not self.target.rows

    def fits(self, weight: Shape | None, layer: Shape) -> bool:
        """Whether a weight of this shape has these rows. An unknown shape counts as fitting."""
        if weight is None:
            return True
        last = max(self.placed)[1]
        has_rows = last <= weight[0] if self.target.rows else last == weight[0]
        as_many = rows.count(self.taken) == rows.count(self.placed)
        return has_rows and as_many and weight[1] == layer[1]


class Placed(NamedTuple):
    """A tensor of a LoRA, or a part of one, with the weight that it changes."""

    name: str  # in the LoRA
    layer: Layer  # A bias, a norm or a trained tensor is given as a `Dense` layer.
    target: Target
    replaces: bool = False  # whether it has the weight's new values, and not a change
    resizes: bool = False  # whether the weight takes the layer's shape, or is made if it is missing
    stage: trained.Stage = trained.Stage.LORAS


@dataclass(frozen=True, eq=False)
class Model:
    """A checkpoint's header, a MODEL in a graph, or a `torch.nn.Module`."""

    name: str
    # By the path of each parameter, as `shape_of` gives it. A weight's path has no `.weight`, and
    # a text encoder's path is the name that a layer for it would have.
    shapes: Shapes
    stems: Mapping[str, Target] = field(default_factory=dict)  # ComfyUI's key map, in a graph
    path: str | None = None  # of a checkpoint, as the user gave it
    wrapper: str = ""  # the start of every key in that checkpoint, which the paths do not have
    transposed: frozenset[str] = frozenset()  # stored as (in, out); `shapes` has them as (out, in)
    known_family: Family = UNKNOWN  # if the caller knows it; otherwise the paths decide
    comfyui: str = ""  # the version of the running ComfyUI, in a graph
    outside: frozenset[str] = frozenset()  # the paths that are beside the model in its checkpoint

    @cached_property
    def family(self) -> Family:
        own = {k: x for k, x in self.shapes.items() if k not in self.outside}
        shapes = {_stem(k): x for k, x in own.items() if not k.endswith(".bias")}
        matrices = {stem: x for stem, x in shapes.items() if x is None or min(x) > 1}
        return self.known_family or names.recognise(matrices, is_model=True).family

    @cached_property
    def has_encoders(self) -> bool:
        return any(map(is_text_encoder, self.shapes))

    def check_naming(self, layers: Collection[str]) -> None:
        """Refuses a checkpoint in llama.cpp's names, unless the layers have those too."""
        if any(map(_LLAMA_CPP.match, self.shapes)) and not any(map(self.find, layers)):
            cause = "its weights have llama.cpp's names, which cannot be matched to a LoRA's"
            raise LoraError(f"{cause}. Use the model's safetensors checkpoint", file=self.name)

    def exact(self, name: str) -> str | None:
        """The path of the weight that a layer of this name changes as a whole."""
        return self._paths.get(flat(name))

    def find(self, name: str) -> str | None:
        """The path of a weight that a layer of this name changes, as a whole or in part."""
        if name in self.family.paths:
            weight = self.family.slice(name).weight
            others = (name, weight, *(x.name for x in self.family.slices_of(weight)))
            return next(filter(None, map(self.exact, others)), None)
        if is_text_encoder(name):
            return self.exact(name) or self._in_unnamed_encoder(split_name(name)[1])
        if path := self.exact(name) or self._as_renamed(name):
            return path
        # Trainers wrap a model in modules of their own, whose names then start every path.
        steps = name.split(".")
        for start in range(max(len(steps) - 1, 1)):
            if path := self.exact(".".join(steps[start:])):
                return path
            if steps[start].isdigit():
                break
        return self._bare_paths.get(flat(name))

    def target(self, name: str, stem: str) -> Target | None:
        """Where a layer goes that no family knows: by ComfyUI's key map, or else by its path."""
        if stem in self.stems:
            return self.stems[stem]
        # We may have named the layer for the wrong family, so the stem is tried first.
        path = self.find(split_prefix(stem)[1]) or self.find(name)
        return Target(path) if path else None

    def parts(self, name: str, shape: Shape, stem: str | None = None) -> list[LayerPart]:
        """Where the rows of a layer go, fused or split as in the model. Empty if any cannot."""
        every_row, own = [(0, shape[0])], self.family.slice(name)
        if path := self.exact(name):
            return [LayerPart(name, every_row, Target(path))]
        if name not in self.family.paths:
            target = self.target(name, stem or name)
            return [LayerPart(name, every_row, target)] if target else []
        if path := self.exact(own.weight):
            return [LayerPart(name, every_row, Target(path, own.rows(shape[1])))]
        slices = self.family.split(name, shape)
        parts = [
            LayerPart(k, x, Target(path)) for k, x in slices.items() if (path := self.exact(k))
        ]
        return parts if len(parts) == len(slices) else []

    def fits(self, name: str, shape: Shape, stem: str | None = None) -> bool:
        """Whether the model has weights of the right shape for all the `parts` of a layer."""
        parts = self.parts(name, shape, stem)
        return bool(parts) and all(x.fits(self.shapes[x.target.path], shape) for x in parts)

    def vector_parts(self, name: str, vector: Tensor) -> list[tuple[str, Tensor, str | None]]:
        """A bias or a norm, split as in the model: the name, values and path of each part."""
        name = re.sub(r"\.diff_m$", ".modulation.weight", name)  # lightx2v's ending
        parts = {name: vector}
        if not self.exact(name.removesuffix(".weight")):
            slices = self.family.slices_of(name.removesuffix(".bias"))
            parts = rows.split_biases(
                parts, self.family, [x.name for x in slices if self.exact(x.name)]
            )
        return [(key, x, self.find(key.removesuffix(".weight"))) for key, x in parts.items()]

    def _in_unnamed_encoder(self, path: str) -> str | None:
        """An encoder's own file, or its folder in a pipeline, does not say which encoder it is."""
        if not path or self.has_encoders:
            stored = UNNAMED + path
            return stored if stored in self.shapes else self._as_renamed(stored)
        return self._as_renamed(path) if self.is_language_model else None

    def _as_renamed(self, path: str) -> str | None:
        """The one weight that transformers may give this path to when it loads the checkpoint."""
        paths = self._renamed_paths.get(_without_moved(path), [])
        return paths[0] if len(paths) == 1 else None

    @cached_property
    def is_language_model(self) -> bool:
        return not self.family and any(map(trained.is_embedding, self.shapes))

    @cached_property
    def _renamed_paths(self) -> dict[str, list[str]]:
        paths: dict[str, list[str]] = {}
        for path in self.shapes:
            # Without a denoiser, a CLIP is a model of its own, as PEFT's paths have it.
            encoder, in_encoder = split_name(path)
            own = in_encoder if encoder and not self.family else path
            paths.setdefault(_without_moved(own), []).append(path)
        return paths

    @cached_property
    def _paths(self) -> dict[str, str]:
        """Each weight's path, by the flat name of a layer that changes it."""
        shapes = {_stem(path): shape for path, shape in self.shapes.items()}
        layers = names.read_stems(shapes, self.family).names if self.family else {}
        paths = {}
        for path in self.shapes:
            module = path.removesuffix(".bias")
            paths[flat(layers.get(_stem(module), module) + path[len(module) :])] = path
            if encoder_path := split_name(path)[1]:
                paths.setdefault(flat(UNNAMED + encoder_path), path)
        return {flat(path): path for path in self.shapes} | paths

    @cached_property
    def _bare_paths(self) -> dict[str, str]:
        """GPT-2's paths start with `transformer.`, which a layer's name loses as a prefix."""
        return {flat(split_prefix(path)[1]): path for path in self.shapes}


def shape_of(weight: Tensor) -> Shape | None:
    """The weight as a matrix (out, in). None for integers, which may be packed into bytes."""
    shape = weight.shape or (1,)
    return (shape[0], math.prod(shape[1:])) if weight.is_floating_point() else None


def _without_moved(path: str) -> str:
    """What stays of a path under transformers' renaming. Old BERTs have a `gamma` and a `beta`."""
    path = _MOVED.sub("", path).removeprefix("text_model.")
    return path.replace("LayerNorm.gamma", "LayerNorm").replace("LayerNorm.beta", "LayerNorm.bias")


def _stem(path: str) -> str:
    """A stem for a model's own path. The path may itself start like a trainer's prefix."""
    return COMFY.prefix + path if split_prefix(path)[0] else path


def match(lora: Lora, model: Model) -> Lora:
    """The LoRA under the model's own names, with keys that ComfyUI loads for that model."""
    if model.family and _agrees_with_comfyui(named := names.as_family(lora, model.family), model):
        return replace(named, base=named.base._replace(candidates=(model.family.name,)))
    model.check_naming(lora.layers)
    stems = {name: stem for name, stem in names.stems_of(lora).items() if not is_text_encoder(name)}
    by_stem = {
        stem: model.target(names.module_of(lora, name), stem) for name, stem in stems.items()
    }
    targets = {stem: target for stem, target in by_stem.items() if target}
    # Where ComfyUI maps a layer to some rows of a weight, we add it into a layer for all rows.
    slices = {k: x for k in lora.layers if (x := targets.get(stems.get(k, ""))) and x.rows}
    result = replace(lora, layers={k: x for k, x in lora.layers.items() if k not in slices})
    result = names.renamed_by_stem(result, {k: x.path for k, x in targets.items() if not x.rows})
    layers = dict(result.layers)
    by_weight: dict[str, list[tuple[Layer, Spans]]] = {}
    for name, target in slices.items():
        by_weight.setdefault(target.path, []).append((lora.layers[name], target.rows or []))
    for path, parts in by_weight.items():
        layers[path] = _joined(path, parts, layers.get(path), model)

    old = lora.spelling.style
    style = (KOHYA if old.flat else COMFY)._replace(pair=old.pair, alpha=old.alpha)
    keys = {name: key for name, key in result.spelling.keys.items() if key.stem not in targets}
    # A key that PEFT wrote shows best what PEFT has before the model's paths.
    wrappers = (
        stem.removeprefix(PEFT_PREFIX).removesuffix(target.path)
        for stem, target in targets.items()
        if stem.startswith(PEFT_PREFIX) and stem.endswith(f".{target.path}")
    )
    base = BaseModel(matched=True, wrapper=next(wrappers, lora.base.wrapper or model.wrapper))
    spelling = replace(result.spelling, style=style, keys=keys)
    return replace(result, layers=layers, spelling=spelling, base=base)


def _agrees_with_comfyui(lora: Lora, model: Model) -> bool:
    """Whether our family puts each layer where the running ComfyUI does, which decides."""
    for name, key in lora.spelling.keys.items() if model.stems else ():
        if name in lora.layers and (theirs := model.stems.get(key.stem)):
            ours = [part.target for part in model.parts(name, lora.layers[name].shape)]
            if ours != [theirs]:
                return False
    return True


def _joined(
    path: str, parts: list[tuple[Layer, Spans]], whole: Layer | None, model: Model
) -> Layer:
    """One layer for all rows of a weight: the sum of `whole`, and of each part at its rows."""
    height = (model.shapes[path] or (0,))[0]
    parts = [*parts, (whole, [(0, height)])] if whole else parts
    fits = all(rows.count(x) == layer.shape[0] and max(x)[1] <= height for layer, x in parts)
    fits = fits and len({layer.shape[1] for layer, _ in parts}) == 1
    layers, spans = [layer.low_rank() for layer, _ in parts], [x for _, x in parts]
    if not fits or not (total := rows.stack(layers, spans, height)):
        raise LoraError(f"a part of it cannot be placed in {model.name}", layer=path)
    return total


def placed(lora: Lora, model: Model) -> tuple[list[Placed], dict[str, str]]:
    """Every tensor of a matched LoRA, fused or split as in the model. Shapes are not compared.

    The second result has the names of those that have no place, each with the cause.
    """
    outcomes = {name: _placed_layer(lora, name, model) for name in lora.layers}
    outcomes |= {name: _placed_vector(name, x, model) for name, x in lora.vectors.items()}
    outcomes |= {name: _placed_replacement(lora, name, model) for name in lora.carried}
    parts = [part for x in outcomes.values() if not isinstance(x, str) for part in x]
    return parts, {name: x for name, x in outcomes.items() if isinstance(x, str)}


def _placed_layer(lora: Lora, name: str, model: Model) -> list[Placed] | str:
    layers = {name: lora.layers[name]}
    if not (parts := model.parts(name, layers[name].shape)):
        return _no_weight(name, model)
    if parts[0].name != name and name in (layers := rows.split(layers, model.family, True)):
        return (
            f"this DoRA's norms run over all of a fused weight, which {model.name} has in "
            "slices. Use a checkpoint that has it fused"
        )
    widens = f"{name}.reshape_weight" in lora.carried
    return [
        Placed(name, layers[x.name], x.target, resizes=widens) for x in parts if x.name in layers
    ]


def _placed_vector(name: str, vector: Tensor, model: Model) -> list[Placed] | str:
    parts = []
    for _, values, path in model.vector_parts(name, vector):
        if not path:
            return _no_weight(name, model)
        parts.append(Placed(name, _as_layer(values), Target(path)))
    return parts


def _placed_replacement(lora: Lora, name: str, model: Model) -> list[Placed] | str:
    if not (new := trained.replacement(lora, name)):
        return "it is no change to a weight"
    layer, module = _as_layer(new.values), new.path.removesuffix(".bias")
    path = (model.family.name_of(module, layer.shape) or module) + new.path[len(module) :]
    if not (parts := model.parts(path, layer.shape)):
        if trained.is_new_head(lora, path):
            return [Placed(name, layer, Target(path), replaces=True, resizes=True)]
        return _no_weight(path, model)
    pieces, resizes = [], not new.rows and trained.has_a_row_per_token(path)
    for _, taken, target in parts:
        values = rows.take(layer.delta, taken) if parts[0].name != path else layer.delta
        values = values.T if target.path in model.transposed else values  # It is saved as stored.
        target = Target(target.path, new.rows or target.rows)
        pieces.append(Placed(name, Dense(values), target, True, resizes, new.stage))
    return pieces


def _as_layer(values: Tensor) -> Dense:
    return Dense(values.reshape(len(values) if values.ndim else 1, -1))


def _no_weight(name: str, model: Model) -> str:
    if is_text_encoder(name) and not (model.has_encoders or model.is_language_model):
        return f"{model.name} has no text encoders"
    return f"{model.name} has no such weight: the LoRA may be for another model"
