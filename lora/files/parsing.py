"""From named tensors to a LoRA."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from ..core.dtypes import DTYPES, all_finite
from ..core.errors import LoraError, in_file
from ..core.layers import Layer, LowRank, factors
from ..core.spelling import COMFY, Key, Spelling, Style
from ..core.value import Lora
from ..families.fusion import fuse_vectors
from ..families.stems import Naming, read_stems
from . import kinds
from .header import check_count
from .keys import CARRIED, VECTORS, Keys, sort_keys
from .metadata import RECIPE_FIELD, read_recipe
from .modules import Module, ModuleReader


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
        return parse(tensors, keys, name, metadata or {}, None, all_finite(tensors.values()))


def parse(
    tensors: Mapping[str, Tensor],
    keys: Keys,
    name: str,
    metadata: Mapping[str, str],
    config: Mapping[str, Any] | None,
    finite: bool,
) -> Lora:
    """Build the LoRA from tensors whose `keys` are sorted already.

    `config` is a PEFT folder's. If `finite` is False, the tensor that holds a NaN is looked for.
    """
    reader = ModuleReader(tensors, keys, metadata, config, finite)
    modules = {}
    for stem in sorted(keys.modules):
        try:
            modules[stem] = reader.module(stem, keys.modules[stem])
        except LoraError as error:
            raise LoraError(error.cause, layer=stem) from error
    naming = read_stems({stem: x.layer.shape if x.layer else None for stem, x in modules.items()})
    layers, vectors, carried, spelled = _by_name(modules, naming, keys, tensors)
    carried |= {key: reader.checked(key) for key in keys.others}
    if keys.control and (wide := keys.control.widens) in layers:
        # ComfyUI widens the base's layer for such a file, and must be told to in any other dialect.
        carried[f"{wide}.reshape_weight"] = torch.tensor(layers[wide].shape)
        spelled[f"{wide}.reshape_weight"] = Key("")

    dtype = _main_dtype(
        [x for layer in layers.values() for x in factors(layer)] or vectors.values()
    )
    spelling = Spelling(
        style=COMFY if keys.control else _style(naming, [spelled[name] for name in layers]),
        keys=spelled,
        family=naming.family.name if naming.family else None,
        families=naming.families,
        adapter_config=config or {},
        vector_dtype=_main_dtype(vectors.values()) if vectors else None,
        control=keys.control,
    )
    notes = reader.notes
    if respelled := [key.stem for key in spelled.values() if not key.loads]:
        notes.append(
            f"ComfyUI does not take {len(respelled)} of its names as they are, such as "
            f"{respelled[0]}; a .safetensors file saved from it has names that it takes."
        )
    if carried:
        notes.append(f"{len(carried)} tensors, such as {min(carried)}, are carried over unchanged.")
    if naming.family:
        vectors = fuse_vectors(vectors, naming.family)
    fields = dict(metadata)
    recipe = read_recipe(fields.pop(RECIPE_FIELD)) if RECIPE_FIELD in fields else ()
    if recipe is None:
        notes.append("Its recipe is damaged or of a later format; a saved file starts a new one.")
    return Lora(layers, vectors, carried, fields, name, dtype, tuple(notes), recipe or (), spelling)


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
        if stem in naming.unloaded and not keys.control:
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
                single = key._replace(ending=roles[role][len(stem) :])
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
