"""A stack of LoRAs on a MODEL: ordinary patches that turn into branches when it samples.

Nodes that save, merge or extract a MODEL look only at its patches, so the stack gives it ordinary
ones. A wrapper around the sampler swaps in a clone without those patches, and runs them as
branches. That clone's weights do not change when a strength does, so ComfyUI keeps them loaded.
"""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple
from uuid import uuid4
from weakref import WeakKeyDictionary

from torch import nn

from ...lora.attachment.placement import Term
from ...lora.core.errors import LoraError
from ...lora.families import is_text_encoder
from ...lora.families.family import Spans
from ...lora.operations.stack import Row
from .held_factors import HeldFactors
from .patching import Fitted, Patch, attach_metadata

Patches = dict[str, list[tuple[Any, ...]]]  # as a patcher holds them, by the weight's key

_WRAPPER = "lora_spectra_stack"
_ADDITIVE_ADAPTERS = {"lora": 4, "loha": 7, "lokr": 8}  # with the index of each one's DoRA scale
# For each model, the keys of the weights that it has used without calling their module.
_used_directly: WeakKeyDictionary[nn.Module, set[str]] = WeakKeyDictionary()


class StackedLora(NamedTuple):
    """One row of a stack, ready to be applied."""

    fitted: Fitted
    row: Row
    gains: Mapping[str, float]  # by the name of each layer and vector


class _StackPatch(tuple[Any, ...]):
    """An entry of a patcher's `patches` that knows where it came from."""

    lora: StackedLora
    patch: Patch
    may_branch: bool


def stack_on(
    model: Any, clip: Any, loras: Sequence[StackedLora], held: HeldFactors, branch: bool = True
) -> tuple[Any, Any]:
    """The MODEL and the CLIP with these LoRAs. Without `branch`, they sample with patches too."""
    from comfy.patcher_extension import WrappersMP

    entries = [entry for lora in loras for entry in _entries(lora, branch)]
    for_model = [x for x in entries if not is_text_encoder(x.patch.name)]
    stacked = model.clone()
    if for_model:
        stacked.patches, stacked.patches_uuid = _with_entries(model.patches, for_model), uuid4()
        stacked.remove_wrappers_with_key(WrappersMP.OUTER_SAMPLE, _WRAPPER)  # of an earlier stack
        stacked.add_wrapper_with_key(WrappersMP.OUTER_SAMPLE, _WRAPPER, partial(_sample, held))
    if for_clip := [x for x in entries if is_text_encoder(x.patch.name)]:
        source, clip = clip.patcher, clip.clone()
        clip.patcher = _clone_with(source, source, _with_entries(source.patches, for_clip))
    for patcher, own in ((stacked, for_model), (clip and clip.patcher, for_clip)):
        for lora in dict.fromkeys(entry.lora.fitted.whole for entry in own):
            attach_metadata(patcher, lora)
    return stacked, clip


def patched_layers(model: Any, loras: Sequence[StackedLora]) -> list[int]:
    """For each LoRA, how many of its layers the MODEL from `stack_on` keeps in its weights."""
    kept = [x for own in _split(model)[0].values() for x in own if isinstance(x, _StackPatch)]
    return [sum(entry.lora is lora for entry in kept) for lora in loras]


def _entries(lora: StackedLora, branch: bool) -> list[_StackPatch]:
    entries = []
    for patch in lora.fitted.patches:
        # A carried tensor has no gain of its own. It replaces a weight, whatever the strength.
        if gain := lora.gains.get(patch.name, lora.row.strength):
            entry = _StackPatch(patch.at(gain))
            entry.lora, entry.patch, entry.may_branch = lora, patch, branch
            entries.append(entry)
    return entries


def _with_entries(patches: Patches, entries: Sequence[_StackPatch]) -> Patches:
    result = {key: list(own) for key, own in patches.items()}
    for entry in entries:
        result.setdefault(entry.patch.key, []).append(entry)
    return result


class _MissedBranches(Exception):
    """Ends a sampling run in which the model has used weights without calling their modules."""


def _sample(held: HeldFactors, executor: Any, *arguments: Any, **keywords: Any) -> Any:
    """ComfyUI calls this around a whole sampling run, before it loads the model."""
    guider = executor.class_obj
    model, conds = guider.model_patcher, guider.conds
    while True:
        patches, terms = _split(model)
        # Sampling changes the conditioning in place, so each attempt gets a copy.
        guider.conds = {name: [cond.copy() for cond in own] for name, own in conds.items()}
        with ExitStack() as undo:
            undo.callback(setattr, guider, "model_patcher", model)
            guider.model_patcher = _clone_with(model, _before_any_stack(model), patches)
            if terms:
                _add_branches(undo, guider, held, terms)
            try:
                return executor(*arguments, **keywords)
            except _MissedBranches:
                continue  # Sampling starts again, with patches for the weights in `_used_directly`.


def _split(model: Any) -> tuple[Patches, dict[Term, _StackPatch]]:
    """The model's patches that must stay in its weights, and the terms that replace the others."""
    kept: Patches = {}
    terms, direct = {}, _used_directly.get(model.model, set())
    hooks_work, modules = _calls_hooks(model), dict(model.model.named_modules())
    for key, entries in model.patches.items():
        path, _, parameter = key.rpartition(".")
        # A DoRA or a model merge acts on the patches before it, so those must be in the weight too.
        last_needed = max((i for i, x in enumerate(entries) if not _is_additive(x)), default=-1)
        for i, entry in enumerate(entries):
            if not isinstance(entry, _StackPatch):
                kept.setdefault(key, []).append(entry)
                continue
            term = _term(entry, path, modules.get(path), parameter)
            if term and entry.may_branch and hooks_work and i > last_needed and key not in direct:
                terms[term] = entry
            elif entry.lora.row.has_range:
                cause = (
                    "a range of steps works only beside the weights, and this layer must be "
                    "patched into its weight. Remove the row's range"
                )
                raise LoraError(cause, file=entry.lora.fitted.whole.name, layer=entry.patch.name)
            else:
                kept.setdefault(key, []).append(entry)
    return kept, terms


def _term(entry: _StackPatch, path: str, module: nn.Module | None, parameter: str) -> Term | None:
    """The entry as a branch beside its module, if it can be one."""
    patch, layer = entry.patch, entry.patch.layer
    if layer is None or module is None or (patch.offset and patch.offset[0] != 0):
        return None
    every_row: Spans = [(0, layer.shape[0])]
    term = Term(patch.name, layer, path, module, parameter, every_row, patch.placed or every_row)
    return term if term.can_branch and getattr(module, parameter, None) is not None else None


def _is_additive(entry: tuple[Any, ...]) -> bool:
    """Whether a patch only adds something that does not depend on the weight."""
    _, adapter, weight_strength, *_ = entry
    if isinstance(adapter, tuple):
        return weight_strength == 1 and (len(adapter) == 1 or adapter[0] == "diff")
    index = _ADDITIVE_ADAPTERS.get(getattr(adapter, "name", ""))
    return weight_strength == 1 and index is not None and adapter.weights[index] is None


def _calls_hooks(model: Any) -> bool:
    """Whether our hooks would run. They do not if the model is compiled, has copies on other GPUs,
    or has modules that another node replaces while it samples."""
    replaced = any(
        name.startswith("diffusion_model") and isinstance(value, nn.Module)
        for name, value in model.object_patches.items()
    )
    compiled = "torch_compile_kwargs" in model.model_options
    return not (replaced or compiled or model.additional_models.get("multigpu"))


def _add_branches(
    undo: ExitStack, guider: Any, held: HeldFactors, terms: dict[Term, _StackPatch]
) -> None:
    """Gives the guider's model the branches, until `undo` closes."""
    from comfy.patcher_extension import WrappersMP, add_wrapper_with_key

    model = guider.model_patcher
    dtype = model.get_model_object("manual_cast_dtype") or model.model_dtype()
    # They are loaded before the model is, so that ComfyUI plans with the memory that is left.
    branches = undo.enter_context(held.loaded([*terms], model.load_device, dtype))
    has_ranges = any(entry.lora.row.has_range for entry in terms.values())

    def set_position(position: float) -> None:
        def gain(term: Term) -> float:
            entry = terms[term]
            return entry[0] * entry.lora.row.level_at(position)  # entry[0] is its strength.

        branches.set_gains(gain)

    def load(executor: Any, *arguments: Any, **keywords: Any) -> Any:
        loaded = executor(*arguments, **keywords)
        undo.enter_context(branches.watching_reads())  # Not earlier: loading reads every weight.
        return loaded

    def step(executor: Any, x: Any, sigma: Any, *arguments: Any, **keywords: Any) -> Any:
        if has_ranges:
            set_position(_position(executor.class_obj.model_sampling, float(sigma.flatten()[0])))
        output = executor(x, sigma, *arguments, **keywords)
        if missed := branches.missed():
            keys = (f"{term.path}.{term.parameter}" for term in missed)
            _used_directly.setdefault(model.model, set()).update(keys)
            raise _MissedBranches
        return output

    undo.enter_context(branches.hooked())
    set_position(0.0)
    for kind, wrapper in ((WrappersMP.PREPARE_SAMPLING, load), (WrappersMP.APPLY_MODEL, step)):
        add_wrapper_with_key(kind, _WRAPPER, wrapper, guider.model_options, is_model_options=True)
        undo.callback(guider.model_options["transformer_options"]["wrappers"][kind].pop, _WRAPPER)


def _position(sampling: Any, sigma: float) -> float:
    """How far sampling has come at this noise level, as ComfyUI's `start_percent` counts it.

    ComfyUI has only the opposite function, `percent_to_sigma`, so this inverts it by bisection.
    """
    low, high = 0.0, 1.0
    for _ in range(14):
        middle = (low + high) / 2
        low, high = (middle, high) if sampling.percent_to_sigma(middle) > sigma else (low, middle)
    return round(high, 3)


def _before_any_stack(model: Any) -> Any:
    """The nearest patcher that this one was cloned from, and that has none of our patches."""
    source = model
    while any(isinstance(x, _StackPatch) for own in source.patches.values() for x in own):
        if source.parent is None or source.parent.model is not model.model:
            break
        source = source.parent
    return source


def _clone_with(model: Any, source: Any, patches: Patches) -> Any:
    """A clone of `model` with these patches, which ComfyUI applies only if they are new.

    ComfyUI patches the weights again whenever `patches_uuid` changes. So the clone takes the id of
    an earlier patcher that has the same patches. That is `source`, or the one that the last call
    stored in `source.spectra_last_patched`. It also becomes the clone's parent: when a loaded clone
    is deleted, ComfyUI treats its parent as the loaded model.
    """
    earlier = filter(None, (source, getattr(source, "spectra_last_patched", None)))
    parent = next(filter(partial(_same_weights, model, patches), earlier), None)
    if parent is None:
        parent = source.spectra_last_patched = model.clone()
        parent.patches, parent.patches_uuid, parent.parent = patches, uuid4(), source
    clone = model.clone()
    clone.patches = _with_entries(patches, [])
    clone.patches_uuid, clone.parent = parent.patches_uuid, parent
    return clone


def _same_weights(model: Any, patches: Patches, other: Any) -> bool:
    def identities(all_patches: Patches) -> dict[str, Any]:
        return {k: [(x[0], id(x[1]), *x[2:]) for x in own] for k, own in all_patches.items() if own}

    return (
        identities(patches) == identities(other.patches)
        and model.weight_wrapper_patches == other.weight_wrapper_patches
        and model.force_cast_weights == other.force_cast_weights
    )
