"""What a bake will write. Only headers are read, so any fault shows before the work."""

from typing import NamedTuple

import torch

from ...core.errors import LoraError, in_file
from ...families.trained import Stage
from ...files.checkpoints import Weights
from ...files.checkpoints.container import Container, FileLayout, Slot, StoredType
from ...files.checkpoints.gguf_container import GgufContainer
from ...files.checkpoints.quantised import without_configurations
from ...files.publishing import without_hashes
from ...spectral.changes import Term
from ...spectral.quantising import BLOCK_TYPES, NEAREST_TYPES
from .placing import Placement, shares_one_change

FOR_K_QUANTS = "Q8_0"


class Change(NamedTuple):
    """To one stored tensor, or the making of a new one."""

    terms: list[Term]
    kind: StoredType  # what it is stored as afterwards
    scale: str | None  # the key of its scale, if it has one afterwards
    shape: tuple[int, ...]  # afterwards
    source: str | None  # the key of the stored tensor that has its old values, if there is one


def changes(placement: Placement, dtype: torch.dtype | None) -> dict[str, Change]:
    """By the key of each tensor that the placed LoRAs change or add."""
    base, terms, shapes = placement.base, dict(placement.terms), dict(placement.shapes)
    if not terms:
        cause = f"no LoRA has a weight other than 0 and a layer that {base.name} has"
        raise LoraError(f"there is nothing to bake: {cause}")
    sources: dict[str, str | None] = {key: key if key in base.slots else None for key in terms}
    if tie := base.tie:
        terms |= _with_tie(terms.pop(tie.head, []), terms.pop(tie.embedding, []), *tie)
        sources |= dict.fromkeys(tie, tie.embedding)
        if shape := shapes.get(tie.embedding, shapes.get(tie.head)):
            shapes |= dict.fromkeys(tie, shape)
    with in_file(base.name):
        return {
            key: _change(key, found, sources[key], shapes.get(key), base, dtype)
            for key, found in terms.items()
        }


def _with_tie(
    of_head: list[Term], of_embedding: list[Term], head: str, embedding: str
) -> dict[str, list[Term]]:
    """The terms of a head and an embedding that share a weight. It stays shared if it can.

    PEFT writes a saved weight and trained tokens into the shared weight. A LoRA layer or a trained
    copy belongs to one of the two modules, so the head then needs a tensor of its own.
    """
    shared = [x for x in of_embedding if x.stage < Stage.LORAS]
    if all(x.stage != Stage.BASE for x in shared):
        shared += [x for x in of_head if x.stage < Stage.LORAS]
    own = [[x for x in terms if x.stage == Stage.LORAS] for terms in (of_embedding, of_head)]
    result = {embedding: shared + own[0]} if shared or own[0] else {}
    return result if shares_one_change(*own) else result | {head: shared + own[1]}


def outline(file: Container, base: Weights, planned: dict[str, Change]) -> FileLayout:
    """The new version of one of the checkpoint's files. The last one gets any new tensors."""
    kept = [key for key in planned if key in base.slots]
    retyped = [key for key in kept if planned[key].kind != base.slots[key].kind]
    dropped = set().union(*map(base.quantisation.companions, retyped))
    tensors = {key: (x.kind, x.shape) for key, x in file.slots.items() if key not in dropped}
    for key, change in planned.items():
        if key in file.slots or (key not in base.slots and file is base.containers[-1]):
            tensors[key] = change.kind, change.shape
    retyped = [key.removeprefix(file.prefix) for key in retyped]
    return file.outline(tensors, without_hashes(without_configurations(file.metadata, retyped)))


def _change(
    key: str,
    terms: list[Term],
    source: str | None,
    shape: tuple[int, ...] | None,
    base: Weights,
    dtype: torch.dtype | None,
) -> Change:
    terms = sorted(terms, key=lambda term: term.stage)
    in_gguf = isinstance(base.containers[0], GgufContainer)
    if dtype and in_gguf and dtype.itemsize == 1:
        raise LoraError("a GGUF file cannot hold fp8")
    slot = base.slots[source] if source else Slot(0, 0, _usual_float(base), shape or ())
    shape = shape or slot.shape
    kind = dtype if dtype and len(shape) > 1 else _own_kind(key, slot)
    is_narrow = isinstance(kind, torch.dtype) and kind.itemsize == 1
    scale = base.quantisation.scales.get(source or key) if is_narrow and kind == slot.kind else None
    if key != source or shape != slot.shape:
        if in_gguf:
            raise LoraError("a GGUF file cannot gain a tensor, or change its shape", layer=key)
        if scale:
            cause = "it gets a new shape or is a new tensor, so it cannot keep its scale"
            raise LoraError(f"{cause}: give a wider dtype", layer=key)
    if scale and not any({key, scale} <= file.slots.keys() for file in base.containers):
        raise LoraError("its scale is in another shard: give a wider dtype", layer=key)
    return Change(terms, kind, scale, shape, source)


def _usual_float(base: Weights) -> torch.dtype:
    """The dtype for a new tensor."""
    kinds = [slot.kind for slot in base.slots.values()]
    return max((torch.float32, torch.bfloat16, torch.float16), key=kinds.count)


def _own_kind(key: str, slot: Slot) -> StoredType:
    kind = slot.kind
    if not isinstance(kind, str) or kind in (*BLOCK_TYPES, *NEAREST_TYPES):
        return kind
    if kind.endswith("_K"):
        return FOR_K_QUANTS
    raise LoraError(f"its type {kind} cannot be written: give a dtype", layer=key)
