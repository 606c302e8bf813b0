"""From a file, or from named tensors, to a `Lora`. inventory.py says what each tensor is."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..core.arguments import check_path
from ..core.errors import LoraError, in_file
from ..core.layers import Layer, LowRank, factors, map_factors
from ..core.notes import Note, note
from ..core.recipe import digest
from ..core.spelling import B_A, COMFY, EMBEDDING, Key, Manifest, Spelling
from ..core.value import AsRead, Lora
from ..families import rows
from ..families.family import by_ending
from ..runtime.devices import CPU, Device, memory_budget, named_device
from ..runtime.dtypes import DTYPES, all_finite
from . import inventory, kinds, peft_folder
from .header import check_count, read_header
from .inventory import VECTORS, Inventory, Module, take_inventory, with_scales
from .metadata import RECIPE_FIELD, read_recipe
from .pickles import Contents, read_pickle
from .safetensors import CODES, read_tensors


def load(path: str | os.PathLike[str] | Mapping[str, Tensor], *, device: Device = None) -> Lora:
    """The LoRA in a safetensors file, a torch file, a PEFT folder or a state dict.

    A file's tensors are on the CPU, or on `device` if they fit there with room to work. The file is
    closed on return, and may be replaced or deleted. A state dict's tensors are shared and never
    changed, and stay where they are unless `device` is given.
    """
    if isinstance(path, Mapping):
        if not path:
            raise LoraError("the state dict holds no tensors")
        if device is not None and device != "auto":
            place = named_device(device)
            path = {key: x.to(place) if isinstance(x, Tensor) else x for key, x in path.items()}
        return from_state_dict(path)
    check_path(path)
    with in_file(name := peft_folder.name_of(Path(path))):
        weights, config = peft_folder.files_read(Path(os.path.abspath(path)))
        lora, beside = load_files(weights, config, name, device), peft_folder.companions(config)
    return replace(lora, spelling=replace(lora.spelling, companions=beside))


def load_files(weights: Path, config: Path | None, name: str, device: Device = None) -> Lora:
    """`load`, given the weights file and any PEFT configuration. They may have any names."""
    with in_file(name):
        settings, notes = peft_folder.read_config(config), []
        if header := read_header(weights):
            # A file that is no LoRA is refused here, before its tensors take any memory.
            file = take_inventory(header.manifest(settings))
            file.refuse_faults()
            place = CPU if device is None or device == "auto" else named_device(device)
            fits = place.type == "cuda" and header.data_size <= memory_budget(place)
            tensors, finite = read_tensors(header, place if fits else CPU)
            if header.padding:
                text = f"It has {header.padding:,} zero bytes after its last tensor."
                notes.append(note("padding", text))
        else:
            contents = read_pickle(weights)
            tensors, beside = contents.tensors, contents.beside
            file = take_inventory(torch_manifest(contents, weights, settings))
            finite = all_finite(tensors.values())
            if beside:
                text = f"It also has tensors under {', '.join(beside)}, which are left out."
                notes.append(note("other_tensors", text))
        lora = _build(tensors, file, name, finite, weights)
        # An extraction from two equal models has no tensors either, but it has a recipe.
        if not tensors and not lora.recipe:
            raise LoraError("it holds no tensors")
    return lora.with_notes(*notes)


def from_state_dict(
    tensors: Mapping[str, Tensor], *, name: str = "lora", metadata: Mapping[str, str] | None = None
) -> Lora:
    """The LoRA in these tensors. It shares them, and never changes them."""
    with in_file(name):
        check_count(len(tensors))
        for key, tensor in tensors.items():
            if not isinstance(key, str) or not isinstance(tensor, Tensor):
                raise LoraError(f"its entry {key} is no named tensor")
        tensors = {key: tensor.detach() for key, tensor in tensors.items()}
        file = take_inventory(manifest_of(tensors, metadata or {}))
        return _build(tensors, file, name, all_finite(tensors.values()))


def manifest_of(
    tensors: Mapping[str, Tensor], metadata: Mapping[str, str], config: Any = None
) -> Manifest:
    """The manifest of a file with these tensors."""
    shapes = {key: tuple(tensor.shape) for key, tensor in tensors.items()}
    return Manifest(shapes, _alphas(tensors), metadata, config)


def torch_manifest(contents: Contents, path: Path, config: Any) -> Manifest:
    manifest = manifest_of(contents.tensors, contents.metadata, config)
    return manifest._replace(
        container="torch" if contents.is_plain else "nested", suffix=path.suffix
    )


def _alphas(tensors: Mapping[str, Tensor]) -> dict[str, float]:
    """Each alpha by its stem. They are read together, because on a GPU each read is a wait."""
    groups: dict[object, dict[str, Tensor]] = {}
    for key, x in tensors.items():
        if key.endswith(".alpha") and x.numel() == 1 and not x.is_complex():
            groups.setdefault((x.dtype, x.device, x.ndim), {})[key.removesuffix(".alpha")] = x
    alphas: dict[str, float] = {}
    for group in groups.values():
        values = torch.stack(list(group.values())).cpu().double().flatten().tolist()
        alphas.update(zip(group, values, strict=True))
    return alphas


def _build(
    tensors: Mapping[str, Tensor],
    file: Inventory,
    name: str,
    finite: bool,
    path: Path | None = None,
) -> Lora:
    """The LoRA. If `finite` is False, each tensor is searched for NaN and infinity."""
    file = with_scales(file, file.manifest.alphas or _alphas(tensors))
    file.refuse_faults()
    builder, shadowed = _Builder(tensors, file, finite), _shadowed(file)
    for module in file.modules:
        if module.stem not in shadowed:
            builder.add(module)
    layers, vectors, keys = builder.layers, builder.vectors, builder.keys
    carried = builder.carried | {key: builder.checked(key) for key in file.others}
    if file.widened in layers and (reshape := f"{file.widened}.reshape_weight") not in carried:
        # ComfyUI widens this layer for a control LoRA's keys. With other keys it must be told to.
        carried[reshape] = torch.tensor(layers[file.widened].shape)
        keys[reshape] = Key("", loads=bool(file.control))

    style = COMFY if file.control else file.style
    endings = Counter((keys[x].pair, keys[x].alpha) for x in layers if keys[x].loads)
    if endings and not file.control:
        pair, alpha = endings.most_common(1)[0][0]
        style = style._replace(pair=pair, alpha=alpha)
    layers = rows.unjoined(layers, file.family, any_kind=False)
    vector_dtype = _main_dtype(vectors.values()) if vectors else None
    metadata = dict(file.manifest.metadata)
    recipe = read_recipe(metadata.pop(RECIPE_FIELD)) if RECIPE_FIELD in metadata else ()
    all_factors = [factor for layer in layers.values() for factor in factors(layer)]
    return Lora(
        layers,
        rows.fuse_biases(vectors, file.family),
        carried,
        metadata,
        name,
        _main_dtype(all_factors or vectors.values()),
        (*file.notes, *_notes(file, builder, carried, shadowed, recipe is None)),
        recipe or (),
        Spelling(style, keys, file.manifest.config or {}, vector_dtype, bool(file.control)),
        base=file.base,
        source=file.manifest,
        read_as=AsRead(_sampled_hash(tensors, file.manifest, recipe), recipe or (), path),
    )


def _sampled_hash(tensors: Mapping[str, Tensor], manifest: Manifest, recipe: object) -> str:
    """A hash that tells LoRA files apart, and ignores metadata that model managers edit.

    It reads only the first values of some tensors. Reading all would take longer than a resize.
    """
    keys = sorted(key for key, x in tensors.items() if x.ndim and x.numel())
    starts = [tensors[key].reshape(-1)[:64].contiguous() for key in keys[:: len(keys) // 64 | 1]]
    on_device = [x.view(torch.uint8).to(starts[0].device) for x in starts]
    sample = torch.cat(on_device).cpu().numpy().tobytes().hex() if starts else ""
    single = (key for key, x in tensors.items() if key.endswith(".scalar") and x.numel() == 1)
    scalars = {key: str(tensors[key].item()) for key in single}
    return digest([sorted(manifest.shapes.items()), {**manifest.alphas, **scalars}, recipe, sample])


class _Builder:
    """Collects a file's layers, vectors and carried tensors, and the key of each, by name."""

    def __init__(self, tensors: Mapping[str, Tensor], file: Inventory, finite: bool) -> None:
        self._tensors, self._file, self._finite = tensors, file, finite
        self.layers: dict[str, Layer] = {}
        self.vectors: dict[str, Tensor] = {}
        self.carried: dict[str, Tensor] = {}
        self.keys: dict[str, Key] = {}
        self.rescaled: list[str] = []  # the layers with a `.scalar` other than 1

    def add(self, module: Module) -> None:
        module = self._with_scalar_folded(module)
        stem, name, layer, file = module.stem, module.name, module.layer, self._file
        key = Key(stem, loads=module.loads is not False or bool(file.control))
        if up := module.ending("up"):
            pair = inventory.COMFYUI_PAIRS.get(up, EMBEDDING if EMBEDDING.up in up else B_A)
            key = Key(stem, pair, "alpha" in module.roles, loads=key.loads)
        if layer and not (isinstance(layer, LowRank) and layer.rank == 0):
            self.layers[self._claim(name, key)] = self._layer(module, layer)
        for role in module.vectors:
            vector = self._floats(module.roles[role], stem)
            if role == "up_bias" and module.scale != 1:
                vector = vector.float() * module.scale
            # ComfyUI loads neither PEFT's name for a bias, nor the bias of a slice.
            is_peft_bias = role == "up_bias" and file.family and not file.control
            is_slice_bias = VECTORS[role] == "bias" and file.family.slice(name).part
            loads = key.loads and not is_peft_bias and not is_slice_bias
            single = key._replace(ending=module.ending(role), loads=loads)
            self.vectors[self._claim(f"{name}.{VECTORS[role]}", single)] = vector
        for role in filter(module.roles.get, inventory.CARRIED):
            ending = module.ending(role)
            single = key._replace(ending=ending, loads=key.loads and ending != ".weight")
            self.carried[self._claim(f"{name}.{role}", single)] = self.checked(stem + ending, stem)

    def checked(self, key: str, stem: str | None = None) -> Tensor:
        """The tensor of this key, if it has a known dtype and finite values."""
        tensor = self._tensors[key]
        if tensor.dtype not in CODES:
            raise LoraError(f"{key} is stored as {tensor.dtype}, which cannot be read", layer=stem)
        if not self._finite and not all_finite([tensor]):
            raise LoraError(f"{key} holds NaN or infinity", layer=stem)
        return tensor

    def _with_scalar_folded(self, module: Module) -> Module:
        """LyCORIS multiplies a layer by its `.scalar`. This moves that into the layer's scale."""
        key = module.roles.get("scalar")
        if not (key and module.layer and self._tensors[key].numel() == 1):
            return module
        if (scalar := float(self.checked(key, module.stem).double())) != 1:
            self.rescaled.append(module.name)
        roles = {role: x for role, x in module.roles.items() if role != "scalar"}
        return module._replace(roles=roles, scale=module.scale * scalar)

    def _floats(self, key: str, stem: str) -> Tensor:
        tensor = self.checked(key, stem)
        if not tensor.is_floating_point():
            cause = f"{key} is stored as {tensor.dtype}; quantised factors cannot be read"
            raise LoraError(cause, layer=stem)
        if tensor.dtype == torch.float64 and not all_finite([tensor := tensor.float()]):
            raise LoraError(f"{key} holds values too large for fp32", layer=stem)
        return tensor

    def _layer(self, module: Module, layer: Layer) -> Layer:
        """The layer with a tensor in place of each `TensorRef`."""

        def tensor(ref: Any) -> Tensor:
            values = self._floats(ref.key, module.stem)
            values = values.T if ref.transposed else values
            return values if values.shape == ref.shape else values.reshape(ref.shape)

        family = self._file.family
        magnitude = None if layer.magnitude is None else tensor(layer.magnitude)
        if isinstance(layer, LowRank):  # The usual kind is built directly, which is much faster.
            up, down = tensor(layer.up), tensor(layer.down)
            layer = LowRank(up, down, module.scale, layer.kernel, magnitude)
        else:
            layer = replace(map_factors(layer, tensor), scale=module.scale, magnitude=magnitude)
            if kernel := by_ending(family.kernels, module.name):
                layer = kinds.with_kernel(layer, tuple(kernel))
        for ending, step in family.interleaved.items():
            # One trainer stores q, k and v head by head. ComfyUI has all of q, then k, then v.
            if not module.loads and module.roles.get("up", "").endswith(ending):
                if (height := layer.shape[0]) % (3 * step):
                    cause = f"its {height} rows are no whole number of heads"
                    raise LoraError(cause, layer=module.stem)
                starts = [x for part in range(3) for x in range(part * step, height, 3 * step)]
                if not (ordered := rows.take_layer(layer, [(x, x + step) for x in starts])):
                    raise LoraError("its rows cannot be put in order", layer=module.stem)
                return ordered
        return layer

    def _claim(self, name: str, key: Key) -> str:
        if (earlier := self.keys.setdefault(name, key)) is not key:
            both = " and ".join(x.stem + x.ending for x in (earlier, key))
            raise LoraError(f"{both} change the same weight, and only one would apply", layer=name)
        return name


def _shadowed(file: Inventory) -> dict[str, str]:
    """Some files hold a layer twice, under a stem that ComfyUI loads and one that it ignores.

    Returns each ignored stem with the loaded one. One of them may be `qkv` and the other `qkv:q`.
    """
    modules = [] if file.control else [module for module in file.modules if module.layer]
    loaded = {x.name: x.stem for x in modules if x.loads}
    in_part = {file.family.slice(name).weight: stem for name, stem in loaded.items()}
    shadowed = {}
    for module in (x for x in modules if x.loads is False):
        name, weight = module.name, file.family.slice(module.name).weight
        if other := loaded.get(name) or loaded.get(weight) or in_part.get(name):
            shadowed[module.stem] = other
    return shadowed


def _notes(
    file: Inventory,
    built: _Builder,
    carried: Mapping[str, Tensor],
    shadowed: Mapping[str, str],
    lost_recipe: bool,
) -> Iterator[Note]:
    magnitudes = (x.roles["magnitude"] for x in file.modules if "magnitude" in x.roles)
    if any(len(file.manifest.shapes[x]) == 1 or ".dora_scale" not in x for x in magnitudes):
        text = "Its DoRA magnitudes are PEFT's; a saved file has them as ComfyUI's."
        yield note("peft_magnitudes", text)
    if built.rescaled:
        text = "Its .scalar tensors are applied; ComfyUI ignores them. A saved file needs none."
        yield note("scalar_applied", text, built.rescaled)
    if shadowed:
        text = (
            f"{len(shadowed)} layers, such as {min(shadowed)}, are left out, as in ComfyUI: the "
            f"file has them again under names that it loads, such as {shadowed[min(shadowed)]}."
        )
        yield note("shadowed", text, shadowed)
    if ignored := [key.stem for key in built.keys.values() if not key.loads]:
        text = (
            f"ComfyUI does not load {len(ignored)} names of the original file, such as "
            f"{ignored[0]}. Saving it as a .safetensors file fixes them."
        )
        yield note("keys_not_loaded", text)
    if carried:
        text = f"{len(carried)} tensors, such as {min(carried)}, are carried over unchanged."
        yield note("carried", text, carried)
    if lost_recipe:
        text = "Its recipe is damaged or of a later format; a saved file starts a new one."
        yield note("recipe_unreadable", text)


def _main_dtype(tensors: Iterable[Tensor]) -> torch.dtype:
    """The dtype that holds most of the values."""
    counts: Counter[torch.dtype] = Counter()
    for tensor in tensors:
        counts[tensor.dtype] += tensor.numel()
    return max(DTYPES.values(), key=counts.__getitem__)
