"""From named tensors to a LoRA."""

from collections import Counter
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from ..core.errors import LoraError, in_file
from ..core.layers import Layer, LowRank, factors
from ..core.notes import note
from ..core.spelling import COMFY, Key, Manifest, Spelling, Style
from ..core.value import Lora
from ..families import rows
from ..families.fusion import fuse_vectors
from ..families.stems import Naming, read_stems
from ..runtime.dtypes import DTYPES, all_finite
from . import kinds
from .header import check_count
from .keys import CARRIED, VECTORS, Keys, sort_keys
from .metadata import RECIPE_FIELD, read_recipe
from .modules import Module, ModuleReader, read_alphas


def from_state_dict(
    tensors: Mapping[str, Tensor], *, name: str = "lora", metadata: Mapping[str, str] | None = None
) -> Lora:
    """The LoRA in these tensors, which it shares and never changes."""
    with in_file(name):
        check_count(len(tensors))
        for key, tensor in tensors.items():
            if not isinstance(key, str) or not isinstance(tensor, Tensor):
                raise LoraError(f"its entry {key} is no named tensor")
        keys = sort_keys(tensors.keys())
        tensors = {key: tensor.detach() for key, tensor in tensors.items()}
        manifest = Manifest({key: x.shape for key, x in tensors.items()}, {}, metadata or {})
        return parse(tensors, keys, name, manifest, all_finite(tensors.values()))


def parse(
    tensors: Mapping[str, Tensor],
    keys: Keys,
    name: str,
    manifest: Manifest,
    finite: bool,
) -> Lora:
    """Build the LoRA from tensors whose `keys` are sorted already.

    If `finite` is False, the tensor that holds a NaN is looked for.
    """
    manifest = manifest._replace(alphas=read_alphas(tensors, keys))
    reader = ModuleReader(tensors, keys, manifest, finite)
    modules = {}
    for stem in sorted(keys.modules):
        try:
            modules[stem] = reader.module(stem, keys.modules[stem])
        except LoraError as error:
            raise LoraError(error.cause, layer=stem) from error
    naming = read_stems({stem: x.layer.shape if x.layer else None for stem, x in modules.items()})
    shadowed = {} if keys.control else _shadowed(modules, naming)
    modules = {k: _unmixed(k, x, naming, keys) for k, x in modules.items() if k not in shadowed}
    layers, vectors, carried, spelled = _by_name(modules, naming, keys, tensors)
    carried |= {key: reader.checked(key) for key in keys.others}
    wide = _widened(keys, naming, carried)
    if wide and wide in layers and f"{wide}.reshape_weight" not in carried:
        # ComfyUI widens the base's layer for such a file, and must be told to in any other dialect.
        carried[f"{wide}.reshape_weight"] = torch.tensor(layers[wide].shape)
        spelled[f"{wide}.reshape_weight"] = Key("", loads=bool(keys.control))

    dtype = _main_dtype(
        [x for layer in layers.values() for x in factors(layer)] or vectors.values()
    )
    fields = dict(manifest.metadata)
    recipe = read_recipe(fields.pop(RECIPE_FIELD)) if RECIPE_FIELD in fields else ()
    spelling = Spelling(
        style=COMFY if keys.control else _style(naming, [spelled[name] for name in layers]),
        keys=spelled,
        family=naming.family.name if naming.family else None,
        families=naming.families,
        adapter_config=manifest.config or {},
        vector_dtype=_main_dtype(vectors.values()) if vectors else None,
        control=keys.control,
        sources=(manifest,),
        steps_read=len(recipe or ()),
    )
    notes = reader.notes
    if shadowed:
        stem = min(shadowed)
        text = (
            f"{len(shadowed)} layers, such as {stem}, are left out, as in ComfyUI: the file has "
            f"their weights under names that it takes too, such as {shadowed[stem]}."
        )
        notes.append(note("shadowed", text, shadowed))
    if respelled := [key.stem for key in spelled.values() if not key.loads]:
        text = (
            f"ComfyUI does not take {len(respelled)} of its names as they are, such as "
            f"{respelled[0]}; a .safetensors file saved from it has names that it takes."
        )
        notes.append(note("keys_not_loaded", text))
    if carried:
        text = f"{len(carried)} tensors, such as {min(carried)}, are carried over unchanged."
        notes.append(note("carried", text, carried))
    if naming.family:
        vectors = fuse_vectors(vectors, naming.family)
    if recipe is None:
        text = "Its recipe is damaged or of a later format; a saved file starts a new one."
        notes.append(note("recipe_unreadable", text))
    return Lora(layers, vectors, carried, fields, name, dtype, tuple(notes), recipe or (), spelling)


def _shadowed(modules: Mapping[str, Module], naming: Naming) -> dict[str, str]:
    """Some files hold a weight's layer twice, under a stem that ComfyUI takes and one it ignores.

    Returns each such ignored stem with the stem that is taken in its place. One of the two may be
    a fused weight, `qkv`, and the other a piece of it, `qkv:q`.
    """
    stems = [stem for stem, module in modules.items() if module.layer]
    ignored = [stem for stem in stems if naming.taken[stem] is False]
    if not ignored:
        return {}
    taken = {naming.names[stem]: stem for stem in stems if naming.taken[stem]}
    taken_in_part = {_fused_name(name): stem for name, stem in taken.items()}
    found = {}
    for stem in ignored:
        name = naming.names[stem]
        if other := taken.get(name) or taken.get(_fused_name(name)) or taken_in_part.get(name):
            found[stem] = other
    return found


def _fused_name(name: str) -> str:
    """That of the weight of which this is a piece, or else its own."""
    return name.partition(":")[0]


def _unmixed(stem: str, module: Module, naming: Naming, keys: Keys) -> Module:
    """One trainer orders a fused weight's rows head by head, where ComfyUI has all q, k and v."""
    rule = naming.family.fields.get("interleaved") if naming.family else None
    if (
        not rule
        or naming.taken[stem]
        or not keys.modules[stem].get("up", "").endswith(rule["ending"])
    ):
        return module
    step, height = rule["rows"], module.layer.shape[0] if module.layer else 0
    if not module.layer or height % (3 * step):
        raise LoraError(f"its {height} rows are no whole number of heads", layer=stem)
    starts = (start for part in range(3) for start in range(part * step, height, 3 * step))
    return module._replace(layer=rows.cut(module.layer, [(x, x + step) for x in starts]))


def _widened(keys: Keys, naming: Naming, carried: Mapping[str, Tensor]) -> str | None:
    """The layer that a control LoRA widens, in its maker's form or in diffusers'."""
    control = naming.family.fields.get("control") if naming.family else None
    if control and any(name.endswith(".set_weight") for name in carried):
        return str(control["widens"])
    return keys.control.widens if keys.control else None


def _by_name(
    modules: Mapping[str, Module], naming: Naming, keys: Keys, tensors: Mapping[str, Tensor]
) -> tuple[dict[str, Layer], dict[str, Tensor], dict[str, Tensor], dict[str, Key]]:
    """The layers, the vectors, the carried tensors and the keys of all three, by their names."""
    layers, vectors, carried = {}, {}, {}
    spelled: dict[str, Key] = {}

    def spell(name: str, key: Key) -> str:
        if name in spelled:
            both = " and ".join(x.stem + x.ending for x in (spelled[name], key))
            raise LoraError(f"{both} change the same weight, and only one would apply", layer=name)
        spelled[name] = key
        return name

    for stem, (layer, key, found) in modules.items():
        name, roles = naming.names[stem], keys.modules[stem]
        if naming.taken[stem] is False and not keys.control:
            key = key._replace(loads=False)
        if layer and not (isinstance(layer, LowRank) and layer.rank == 0):
            family = naming.family
            kernel = family and "kernels" in family.fields and family.lookup("kernels", name)
            layers[spell(name, key)] = kinds.with_kernel(layer, tuple(kernel)) if kernel else layer
        for role, vector in found.items():
            loads = key.loads and (role != "up_bias" or keys.control or not naming.family)
            # ComfyUI takes no bias for a part of a fused weight.
            loads = loads and not (VECTORS[role] == "bias" and ":" in name and naming.family)
            single = key._replace(ending=roles[role][len(stem) :], loads=bool(loads))
            vectors[spell(f"{name}.{VECTORS[role]}", single)] = vector
        for role in CARRIED:
            if role in roles:
                ending = roles[role][len(stem) :]
                single = key._replace(ending=ending, loads=key.loads and ending != ".weight")
                carried[spell(f"{name}.{role}", single)] = tensors[roles[role]]
    return layers, vectors, carried, spelled


def _style(naming: Naming, keys: list[Key]) -> Style:
    """The file's style, with the endings of most of the layers that ComfyUI takes."""
    endings = Counter((key.pair, key.alpha) for key in keys if key.loads)
    for (pair, alpha), _ in endings.most_common(1):
        return naming.style._replace(pair=pair, alpha=alpha)
    return naming.style


def _main_dtype(tensors: Iterable[Tensor]) -> torch.dtype:
    """The dtype that holds most of the values."""
    counts: Counter[torch.dtype] = Counter()
    for tensor in tensors:
        counts[tensor.dtype] += tensor.numel()
    return max(DTYPES.values(), key=counts.__getitem__)
