"""What a bake will change and write. Only headers are read, so any fault shows before the work."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from ...core.errors import LoraError, in_file
from ...core.value import Lora
from ...families import rows
from ...families.model import Placed, placed
from ...files.checkpoints import Weights
from ...files.checkpoints.container import Container, FileLayout, Slot, StoredType
from ...files.checkpoints.gguf_container import GgufContainer
from ...files.checkpoints.quantised import without_configurations
from ...files.checkpoints.weights import Place
from ...files.publishing import without_hashes
from ...spectral.changes import Term, as_matrix
from ...spectral.quantising import BLOCK_TYPES, NEAREST_TYPES

_REPLACING = (".set_weight", ".reshape_weight")
FOR_K_QUANTS = "Q8_0"


class Change(NamedTuple):
    """To one stored tensor."""

    terms: list[Term]
    kind: StoredType  # what it is stored as afterwards
    scale: str | None  # the key of its scale, if it has one afterwards


def changes(
    weights: Weights,
    loras: Sequence[tuple[Lora, float]],
    dtype: torch.dtype | None,
) -> dict[str, Change]:
    """By the key of each tensor that the weighted LoRAs change."""
    terms: dict[str, list[Term]] = {}
    for lora, weight in loras:
        with in_file(lora.name):
            if name := next((x for x in lora.carried if x.endswith(_REPLACING)), None):
                raise LoraError("it replaces or widens a weight, which is no sum", layer=name)
            places = weights.as_seen_by(lora).places
            for part in placed(lora, weights.model):
                place = places[_key(part, weights)]
                terms.setdefault(place.key, []).append(_term(part, weight, place, weights))
    if not terms:
        raise LoraError("there is nothing to bake: no LoRA has a layer and a weight other than 0")
    with in_file(weights.name):
        return {key: _change(key, found, weights, dtype) for key, found in terms.items()}


def outline(file: Container, weights: Weights, planned: dict[str, Change]) -> FileLayout:
    """The new version of one of the checkpoint's files."""
    retyped = [key for key, x in planned.items() if x.kind != weights.slots[key].kind]
    dropped = set().union(*map(weights.quantisation.companions, retyped))
    kinds = {
        key: planned[key].kind if key in planned else slot.kind
        for key, slot in file.slots.items()
        if key not in dropped
    }
    return file.outline(kinds, without_hashes(without_configurations(file.metadata, retyped)))


def _key(part: Placed, weights: Weights) -> str:
    path = part.target.path
    for key in (f"{path}.weight", path):
        if key in weights.places:
            return key
    raise LoraError(f"in {weights.name}, {path} is no weight", layer=part.name)


def _term(part: Placed, weight: float, place: Place, weights: Weights) -> Term:
    """A part at its stored tensor, once their shapes are known to agree."""
    name, layer, (_, spans) = part
    stored = place.view(torch.empty(weights.slots[place.key].shape, device="meta"))
    height, width = as_matrix(stored).shape
    spans = spans or [(0, height)]
    shape = rows.count(spans), width
    channels = shape[0], *stored.shape[1:2]  # a DoRA has a magnitude for each output or each input
    magnitude_fits = layer.magnitude is None or layer.magnitude.numel() in channels
    if shape != layer.shape or max(spans)[1] > height or not magnitude_fits:
        with in_file(weights.name):
            _check_readable(place.key, weights)  # packed integers have another shape
        cause = "it is {}×{} where {} has {}×{}".format(*layer.shape, weights.name, height, width)
        raise LoraError(f"{cause}: it was made for another model", layer=name)
    return Term(layer, weight, place, spans)


def _change(key: str, terms: list[Term], weights: Weights, dtype: torch.dtype | None) -> Change:
    slot = weights.slots[key]
    _check_readable(key, weights)
    in_gguf = isinstance(weights.containers[0], GgufContainer)
    if dtype and in_gguf and dtype.itemsize == 1:
        raise LoraError("a GGUF file cannot hold fp8")
    kind = dtype if dtype and len(slot.shape) > 1 else _own_kind(key, slot)
    is_narrow = isinstance(kind, torch.dtype) and kind.itemsize == 1
    scale = weights.quantisation.scales.get(key) if is_narrow and kind == slot.kind else None
    if scale and not any({key, scale} <= file.slots.keys() for file in weights.containers):
        raise LoraError("its scale is in another shard: give a wider dtype", layer=key)
    return Change(terms, kind, scale)


def _own_kind(key: str, slot: Slot) -> StoredType:
    kind = slot.kind
    if not isinstance(kind, str) or kind in (*BLOCK_TYPES, *NEAREST_TYPES):
        return kind
    if kind.endswith("_K"):
        return FOR_K_QUANTS
    raise LoraError(f"its type {kind} cannot be written: give a dtype", layer=key)


def _check_readable(key: str, weights: Weights) -> None:
    kind = weights.slots[key].kind
    if isinstance(kind, torch.dtype):
        weights.quantisation.rotation(key, kind)
    if kind == torch.float64:
        raise LoraError("it is stored in float64, which cannot be baked into", layer=key)
