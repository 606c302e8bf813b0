"""What a bake will write. Only headers are read, so any fault shows before the work."""

from typing import NamedTuple

import torch

from ...core.errors import LoraError, in_file
from ...families import is_text_encoder
from ...families.trained import Stage
from ...files.checkpoints import Weights
from ...files.checkpoints.container import Container, FileLayout, Outline
from ...files.checkpoints.formats.format import SETTINGS, Format, Shape, settings_tensor
from ...files.checkpoints.gguf_container import new_gguf
from ...files.checkpoints.quantised import NEEDS_FLOATS, part_key, without_configurations
from ...files.publishing import without_hashes
from ...spectral.changes import Term
from .conversion import Conversion, Kind, in_gguf
from .placing import Placement, shares_one_change


class Change(NamedTuple):
    """To one stored tensor, or the making of a new one."""

    terms: list[Term]  # none if it only gets another format
    kind: Kind  # afterwards
    old_kind: Kind
    shape: Shape  # afterwards
    source: str | None  # the key of the stored tensor that has its old values, if there is one


def changes(placement: Placement, wanted: torch.dtype | Conversion | None) -> dict[str, Change]:
    """By the key of each tensor that the placed LoRAs change or add, or that is converted."""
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
    if isinstance(wanted, Conversion):
        if wanted.architecture and (others := sorted(terms.keys() - wanted.names.keys())):
            cause = "the LoRAs change it, but a GGUF file holds only the diffusion model"
            of_encoders = {x.key for name, x in base.places.items() if is_text_encoder(name)}
            code = "needs_no_clip" if others[0] in of_encoders else None
            raise LoraError(cause, file=base.name, layer=others[0], code=code)
        terms |= {key: [] for key in wanted.names if key not in terms}
    with in_file(base.name):
        planned = {
            key: _change(key, own, sources.get(key, key), shapes.get(key), base, wanted)
            for key, own in terms.items()
        }
    return {key: x for key, x in planned.items() if x.terms or x.kind != x.old_kind}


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


def layouts(
    base: Weights, planned: dict[str, Change], conversion: Conversion | None
) -> list[FileLayout]:
    """The new version of each of the checkpoint's files. A new format makes one file of them."""
    if conversion and conversion.architecture:
        tensors = _outline(base.containers, base, planned)
        metadata = without_hashes(base.quantisation.metadata)
        # ComfyUI reads the settings of some video models from this field.
        texts = {"general.architecture": conversion.architecture}
        texts |= {name: text for name, text in metadata.items() if name == "config"}
        own = {key: tensors[key] for key in conversion.names}
        return [new_gguf(own, conversion.names, texts, conversion.target.name)]
    as_one = conversion and not in_gguf(base)
    groups = [base.containers] if as_one else [[file] for file in base.containers]
    retyped = [key for key, x in planned.items() if x.kind != x.old_kind]
    result = []
    for files in groups:
        keys = [key.removeprefix(files[0].prefix) for key in retyped]
        metadata = {name: text for file in files for name, text in file.metadata.items()}
        metadata = without_hashes(without_configurations(metadata, keys))
        result.append(files[0].outline(_outline(files, base, planned), metadata))
    return result


def parts_of(key: str, change: Change, base: Weights) -> Outline:
    """All tensors that are written for this change."""
    kind = change.kind
    if not isinstance(kind, Format):
        return {key: (kind, change.shape)}
    if kind == change.old_kind:
        keys = (part_key(key, name) for name in ("weight", *kind.companions))
        return {x: (base.slots[x].kind, base.slots[x].shape) for x in keys}
    parts = dict(kind.outline(change.shape))
    if kind.settings():
        parts[SETTINGS] = torch.uint8, tuple(settings_tensor(kind.settings()).shape)
    return {part_key(key, name): x for name, x in parts.items()}


def _outline(files: list[Container], base: Weights, planned: dict[str, Change]) -> Outline:
    """What these files hold afterwards."""
    retyped = (key for key, x in planned.items() if x.kind != x.old_kind)
    dropped = set().union(*map(base.quantisation.companions, retyped))
    tensors = {
        key: (slot.kind, slot.shape)
        for file in files
        for key, slot in file.slots.items()
        if key not in dropped
    }
    for key, change in planned.items():
        if any(base.file_of(key) is file for file in files):
            tensors |= parts_of(key, change, base)
    return tensors


def _change(
    key: str,
    terms: list[Term],
    source: str | None,
    new_shape: Shape | None,
    base: Weights,
    wanted: torch.dtype | Conversion | None,
) -> Change:
    old_kind, old_shape = _stored_as(source, base) if source else (_usual_float(base), ())
    shape, kind = new_shape or old_shape, old_kind
    if isinstance(wanted, Conversion):
        kind = wanted.kind_of(key, shape, old_kind)
    elif wanted and len(shape) > 1:
        if in_gguf(base) and wanted.itemsize == 1:
            raise LoraError("a GGUF file cannot hold fp8")
        kind = wanted
    is_reshaped = key != source or shape != old_shape
    if is_reshaped and in_gguf(base):
        raise LoraError("a GGUF file cannot gain a tensor, or change its shape", layer=key)
    if terms and isinstance(kind, Format) and kind == old_kind:
        if not kind.is_writable:
            raise LoraError(f"its type {kind.name} cannot be written", layer=key, code=NEEDS_FLOATS)
        if is_reshaped:
            cause = "it gets a new shape or is a new tensor, so it cannot keep its scale"
            raise LoraError(f"{cause}: give a wider dtype", layer=key)
        if any(part_key(key, name) not in base.file_of(key).slots for name in kind.companions):
            raise LoraError("its scale is in another shard: give a wider dtype", layer=key)
    return Change(sorted(terms, key=lambda term: term.stage), kind, old_kind, shape, source)


def _stored_as(key: str, base: Weights) -> tuple[Kind, Shape]:
    kind = base.quantisation.format_of(key) or base.slots[key].kind
    if isinstance(kind, str):
        raise LoraError(f"it is stored as {kind}, which cannot be read", layer=key)
    return kind, base.quantisation.shape_of(key)


def _usual_float(base: Weights) -> torch.dtype:
    """The dtype for a new tensor."""
    kinds = [slot.kind for slot in base.slots.values()]
    return max((torch.float32, torch.bfloat16, torch.float16), key=kinds.count)
