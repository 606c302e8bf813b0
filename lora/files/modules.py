"""One module of a file at a time: its layer at the right scale, its vectors, and its key."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from ..core.errors import LoraError
from ..core.layers import Dense, Kronecker, Layer
from ..core.notes import Note, note
from ..core.spelling import B_A, EMBEDDING, UP_DOWN, Key, Manifest, Pair
from ..families.stems import PEFT_PREFIX, split_prefix
from ..runtime.dtypes import all_finite
from . import kinds, peft
from .header import CODES
from .keys import CARRIED, FACTORS, VECTORS, Keys
from .metadata import RECIPE_FIELD

# The endings that ComfyUI takes, by that of the up factor.
LOADED_PAIRS = {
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


class Module(NamedTuple):
    """What the tensors of one stem come to."""

    layer: Layer | None
    key: Key
    vectors: dict[str, Tensor]  # by role


class ModuleReader:
    """Reads the modules of one file. A module is all the tensors whose keys have one stem."""

    def __init__(
        self,
        tensors: Mapping[str, Tensor],
        keys: Keys,
        manifest: Manifest,
        finite: bool,
    ) -> None:
        metadata, config = manifest.metadata, manifest.config
        self._tensors, self._finite, self._metadata = tensors, finite, metadata
        self._alphas = manifest.alphas
        # In a file with PEFT's prefix, a configuration is of the layers that have that prefix.
        self._has_peft_keys = any(stem.startswith(PEFT_PREFIX) for stem in keys.modules)
        self._notes: dict[Note, None] = {}
        self._scales: dict[str, peft.Scales] = {}
        self._overruled: peft.Scales | None = None
        self._origin = peft.HEADER_FIELD if peft.HEADER_FIELD in metadata else peft.CONFIG
        if self._origin == peft.HEADER_FIELD:
            configs = peft.header_configs(metadata[peft.HEADER_FIELD])
            self._scales = {key: peft.Scales(x, self._origin) for key, x in configs.items()}
            self._overruled = None if config is None else peft.Scales(config, peft.CONFIG)
        elif config is not None:
            self._scales = {"": peft.Scales(config, self._origin)}
        if any(scales.on_changed_base for scales in self._scales.values()):
            self._note(
                "loftq_base",
                "It was initialised by LoftQ, so it belongs to the quantised base that LoftQ saved "
                "with it. On the original base it gives another model.",
            )

    @property
    def notes(self) -> list[Note]:
        return list(self._notes)

    def checked(self, key: str) -> Tensor:
        """The tensor of this key, if it has a known dtype and finite values."""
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

    def module(self, stem: str, roles: Mapping[str, str]) -> Module:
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
            return Module(None, Key(stem), vectors)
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
                self._note(
                    "peft_magnitudes",
                    "Its DoRA magnitudes are PEFT's; a saved file has them as ComfyUI's.",
                )
        pair = EMBEDDING if embedding else LOADED_PAIRS.get(ending, B_A if ending else UP_DOWN)
        return Module(layer, Key(stem, pair, "alpha" in roles or not ending), vectors)

    def _scale(self, stem: str, layer: Layer, alpha: float | None) -> float:
        """From the layer's own alpha, or else from a PEFT configuration, or else 1."""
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
        foreign = not component and self._has_peft_keys and not stem.startswith(PEFT_PREFIX)
        if component not in self._scales or foreign:
            if rank and not self._scales:
                self._note_lost_scale(stem, rank)
            return 1.0
        if ".processor.to_" in module:
            module = split_prefix(module)[1]
        full = isinstance(layer, Kronecker) and rank is None
        scale = self._scales[component].scale(module, None if full else rank)
        if self._overruled and not self._overruled.gives(scale, module, None if full else rank):
            self._note(
                "scales_disagree",
                f"{peft.CONFIG} states another scale than the header of the weights: "
                "the header's is applied here, and the other by PEFT.",
            )
        if scale != 1:
            self._note(
                "peft_scale",
                f"The scale in {self._origin} is applied, which ComfyUI's loader ignores.",
            )
        return scale

    def _note_lost_scale(self, stem: str, rank: int) -> None:
        stated = self._metadata.get("ss_network_alpha")
        if stated not in (None, "None", "Dynamic", str(rank), str(float(rank))):
            self._note(
                "alpha_ignored",
                "It has no alpha tensors; ss_network_alpha is not applied, as in ComfyUI.",
            )
        elif stem.startswith(PEFT_PREFIX) and RECIPE_FIELD not in self._metadata:
            self._note(
                "scale_assumed",
                f"It has PEFT's keys but is not the {peft.WEIGHTS} beside an {peft.CONFIG}, "
                "which holds the scale: 1 is assumed, as in ComfyUI.",
            )

    def _note(self, code: str, text: str) -> None:
        self._notes[note(code, text)] = None


def read_alphas(tensors: Mapping[str, Tensor], keys: Keys) -> dict[str, float]:
    """Each stem's alpha. They are fetched together, because on a GPU every fetch is a wait."""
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
