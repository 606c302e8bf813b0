"""From named tensors to a LoRA."""

import json
import math
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..errors import LoraError, in_file
from ..layers import Dense, Kronecker, Layer, LowRank, factors
from ..names.fusion import fuse_vectors
from ..names.stems import PEFT_PREFIX, Naming, read_stems, split_prefix
from ..spelling import B_A, COMFY, EMBEDDING, UP_DOWN, Key, Pair, Spelling, Style
from ..value import Lora
from . import kinds, peft
from .header import CODES, check_count
from .keys import CARRIED, FACTORS, VECTORS, Keys, sort_keys
from .metadata import RECIPE_FIELD
from .numbers import DTYPES, all_finite

_LOADED_PAIRS = {
    pair.up: pair
    for pair in (
        UP_DOWN,
        B_A,
        Pair(".lora_B.default.weight", ".lora_A.default.weight"),
        Pair(".lora_B", ".lora_A"),
        *(
            Pair(f"{start}.up.weight", f"{start}.down.weight")
            for start in ("_lora", ".lora", ".lora_linear_layer")
        ),
    )
}


class _Module(NamedTuple):
    layer: Layer | None
    key: Key
    vectors: dict[str, Tensor]  # by role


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
    """`config` is a PEFT folder's. Unless all tensors are `finite`, the one at fault is sought."""
    reader = _Reader(tensors, keys, metadata, config, finite)
    modules = {}
    for stem in sorted(keys.modules):
        try:
            modules[stem] = reader.module(stem, keys.modules[stem])
        except LoraError as error:
            raise LoraError(error.cause, layer=stem) from error
    naming = read_stems({stem: x.layer.shape if x.layer else None for stem, x in modules.items()})
    layers, vectors, carried, spelled = _by_name(modules, naming, keys, tensors)
    carried |= {key: reader.checked(key) for key in keys.others}
    if keys.control and "img_in" in layers:
        # ComfyUI widens the base's first layer for these, and must be told to in any other dialect.
        carried["img_in.reshape_weight"] = torch.tensor(layers["img_in"].shape)
        spelled["img_in.reshape_weight"] = Key("")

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
            f"{respelled[0]}; a saved file has names that it takes."
        )
    if carried:
        notes.append(f"{len(carried)} tensors, such as {min(carried)}, are carried over unchanged.")
    if naming.family:
        vectors = fuse_vectors(vectors, naming.family)
    recipe = _recipe(metadata)
    metadata = {key: text for key, text in metadata.items() if not (recipe and key == RECIPE_FIELD)}
    return Lora(layers, vectors, carried, metadata, name, dtype, tuple(notes), recipe, spelling)


class _Reader:
    def __init__(
        self,
        tensors: Mapping[str, Tensor],
        keys: Keys,
        metadata: Mapping[str, str],
        config: Mapping[str, Any] | None,
        finite: bool,
    ) -> None:
        self._tensors, self._finite, self._metadata = tensors, finite, metadata
        self._alphas = _alphas(tensors, keys)
        self._notes: dict[str, None] = {}
        self._scales: dict[str, peft.Scales] = {}
        self._origin = peft.HEADER_FIELD if peft.HEADER_FIELD in metadata else peft.CONFIG
        if self._origin == peft.HEADER_FIELD:
            configs = peft.header_configs(metadata[peft.HEADER_FIELD])
            self._scales = {key: peft.Scales(x, self._origin) for key, x in configs.items()}
        elif config is not None:
            self._scales = {"": peft.Scales(config, self._origin)}

    @property
    def notes(self) -> list[str]:
        return list(self._notes)

    def checked(self, key: str) -> Tensor:
        tensor = self._tensors[key]
        if tensor.dtype not in CODES:
            raise LoraError(f"{key} is stored as {tensor.dtype}, which cannot be read")
        if not self._finite and not all_finite([tensor]):
            raise LoraError(f"{key} holds NaN or infinity")
        return tensor

    def _values(self, key: str) -> Tensor:
        tensor = self.checked(key)
        if not tensor.is_floating_point():
            raise LoraError(f"{key} is stored as {tensor.dtype}; quantised factors cannot be read")
        if tensor.dtype == torch.float64 and not all_finite([tensor := tensor.float()]):
            raise LoraError(f"{key} holds values too large for fp32")
        return tensor

    def module(self, stem: str, roles: Mapping[str, str]) -> _Module:
        parts, vectors = {}, {}
        for role, key in roles.items():
            if role in CARRIED:
                self.checked(key)
            elif role in VECTORS and (role != "diff" or not kinds.is_matrix(self._tensors[key])):
                vectors[role] = self._values(key)
            elif role in FACTORS:
                parts[role] = self._values(key)
        if not parts:
            if "magnitude" in roles or ("alpha" in roles and not vectors):
                raise LoraError(f"it has {', '.join(roles.values())} but no factors")
            return _Module(None, Key(stem), vectors)
        if "diff" in vectors or "w_norm" in vectors:
            raise LoraError("it has a dense difference beside a whole layer: only one would apply")

        ending = roles.get("up", "")[len(stem) :]
        embedding = ending.startswith(EMBEDDING.up)
        layer = kinds.read_layer(parts, transposed=embedding)
        scale = self._scale(stem, layer, self._alphas.get(stem))
        if scale != 1:
            layer = replace(layer, scale=scale)
            if "up_bias" in vectors:
                vectors["up_bias"] = vectors["up_bias"].float() * scale
        if "magnitude" in roles:
            magnitude = self._values(roles["magnitude"])
            if not roles["magnitude"].endswith(".dora_scale"):
                magnitude = magnitude.flatten()  # PEFT's is by output, in whatever shape
            layer = kinds.with_magnitude(layer, magnitude)
            if magnitude.ndim == 1:
                self._note("Its DoRA magnitudes are PEFT's; a saved file has them as ComfyUI's.")
        pair = EMBEDDING if embedding else _LOADED_PAIRS.get(ending, B_A if ending else UP_DOWN)
        return _Module(layer, Key(stem, pair, "alpha" in roles or not ending), vectors)

    def _scale(self, stem: str, layer: Layer, alpha: float | None) -> float:
        rank = kinds.alpha_rank(layer)
        if isinstance(layer, Dense) or rank == 0:
            return 1.0
        if alpha is not None:
            # Trainers do store an infinite alpha beside two full LoKr factors, which ignore it.
            if rank and not math.isfinite(alpha):
                raise LoraError(f"its alpha is {alpha}")
            return alpha / rank if rank else 1.0
        component, module = peft.split_component(stem)
        if not component or component not in self._scales:
            component, module = "", stem.removeprefix(PEFT_PREFIX)
        if component not in self._scales:
            if rank and not self._scales:
                self._note_lost_scale(stem, rank)
            return 1.0
        if ".processor.to_" in module:
            module = split_prefix(module)[1]
        full = isinstance(layer, Kronecker) and rank is None
        scale = self._scales[component].scale(module, None if full else rank)
        if scale != 1:
            self._note(f"The scale in {self._origin} is applied, which ComfyUI's loader ignores.")
        return scale

    def _note_lost_scale(self, stem: str, rank: int) -> None:
        stated = self._metadata.get("ss_network_alpha")
        if stated not in (None, "None", "Dynamic", str(rank), str(float(rank))):
            self._note("It has no alpha tensors; ss_network_alpha is not applied, as in ComfyUI.")
        elif stem.startswith(PEFT_PREFIX) and RECIPE_FIELD not in self._metadata:
            self._note(
                f"It has PEFT's keys but is not the {peft.WEIGHTS} beside an {peft.CONFIG}, "
                "which holds the scale: 1 is assumed, as in ComfyUI."
            )

    def _note(self, text: str) -> None:
        self._notes[text] = None


def _by_name(
    modules: Mapping[str, _Module], naming: Naming, keys: Keys, tensors: Mapping[str, Tensor]
) -> tuple[dict[str, Layer], dict[str, Tensor], dict[str, Tensor], dict[str, Key]]:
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
            window = naming.family.window(name) if naming.family else ()
            layers[spell(name, key)] = kinds.with_window(layer, window) if window else layer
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
    """With the endings that most of the layers have, where ComfyUI takes those layers."""
    endings = Counter((key.pair, key.alpha) for key in keys if key.loads)
    for (pair, alpha), _ in endings.most_common(1):
        return naming.style._replace(pair=pair, alpha=alpha)
    return naming.style


def _alphas(tensors: Mapping[str, Tensor], keys: Keys) -> dict[str, float]:
    """Fetched together: on a GPU, each on its own would be a wait."""
    groups: dict[object, dict[str, Tensor]] = {}
    for stem, roles in keys.modules.items():
        if "alpha" in roles:
            alpha = tensors[roles["alpha"]]
            if alpha.numel() != 1 or alpha.is_complex():
                raise LoraError("its alpha is not one number", layer=stem)
            groups.setdefault((alpha.dtype, alpha.device, alpha.ndim), {})[stem] = alpha
    alphas: dict[str, float] = {}
    for group in groups.values():
        values = torch.stack(list(group.values())).cpu().double().flatten().tolist()
        alphas.update(zip(group, values, strict=True))
    return alphas


def _main_dtype(tensors: Iterable[Tensor]) -> torch.dtype:
    """The one that holds most of the values."""
    counts: Counter[torch.dtype] = Counter()
    for tensor in tensors:
        counts[tensor.dtype] += tensor.numel()
    return max(DTYPES.values(), key=counts.__getitem__)


def _recipe(metadata: Mapping[str, str]) -> tuple[dict[str, object], ...]:
    try:
        steps = json.loads(metadata.get(RECIPE_FIELD, "[]"))
        json.dumps(steps, allow_nan=False)
    except (ValueError, RecursionError):
        return ()
    sound = isinstance(steps, list) and all(isinstance(step, dict) for step in steps)
    return tuple(steps) if sound else ()
