"""The scale that PEFT and diffusers state outside the tensors."""

import json
import math
import os
import re
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..core.errors import LoraError
from ..families.family import flat
from . import limits
from .peft_patterns import ByModule

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model"
HEADER_FIELD = "lora_adapter_metadata"
TRANSPOSED = "fan_in_fan_out"

_KINDS = ("LORA", "LOHA", "LOKR")
_CHANGE_THE_BASE = ("pissa", "olora", "corda", "lora_ga", "astra")
_NOT_ADDITIVE = (
    "alora_invocation_tokens",
    "layer_replication",
    "target_parameters",
    "use_qalora",
    "use_bdlora",
    "arrow_config",
    "kasa_config",
)
_COMPONENT = re.compile(r"(unet|transformer(?:_\d)?|text_encoder(?:_\d)?)\.(.+)")


class Scales:
    """One PEFT configuration."""

    def __init__(self, config: Mapping[str, Any], origin: str) -> None:
        self._origin = origin
        kind = str(config.get("peft_type") or "LORA").upper().removeprefix("PEFTTYPE.")
        if kind not in _KINDS:
            raise LoraError(f"{origin} makes it {kind}, which is no LoRA, LoHa or LoKr")
        start = str(config.get("init_lora_weights"))
        if start.lower().startswith(_CHANGE_THE_BASE):
            raise LoraError(
                f"{origin} says that it was trained with {start}, on changed base weights: save "
                "it from PEFT with path_initial_model_for_weight_conversion"
            )
        self.on_changed_base = start.lower() == "loftq"
        for option in _NOT_ADDITIVE:
            if config.get(option):
                raise LoraError(f"{origin} sets {option}, so it is no plain change to weights")
        alpha = "lora_alpha" if kind == "LORA" else "alpha"
        self._alphas = ByModule(config, alpha, "alpha_pattern", origin)
        self._ranks = ByModule(config, "r", "rank_pattern", origin)
        if self._alphas.default is None:
            raise LoraError(f"{origin} has no {alpha}, so the scale is not known")
        self._root = config.get("use_rslora") or False
        if not isinstance(self._root, bool):
            raise LoraError(f"in {origin}, use_rslora is {self._root!r}, not true or false")

    def scale(self, module: str, rank: int | None) -> float:
        """`rank` is that of the tensors, if they show one."""
        stated = self._ranks.get(module)
        if rank is not None and stated is not None and rank != stated:
            raise LoraError(
                f"its rank is {rank} where {self._origin} says {stated:g}, so that does not "
                "belong to these weights"
            )
        divisor = rank or stated
        if not divisor or divisor < 0:
            raise LoraError(f"{self._origin} gives it no rank")
        return (self._alphas.get(module) or 0.0) / (math.sqrt(divisor) if self._root else divisor)

    def gives(self, scale: float, module: str, rank: int | None) -> bool:
        try:
            return math.isclose(self.scale(module, rank), scale)
        except LoraError:
            return False


def is_adapter(path: Path) -> bool:
    """Whether a file has the name of PEFT's weights, so that a configuration beside it counts."""
    return path.stem.lower() == WEIGHTS


def possible_files(lora: Path) -> tuple[list[Path], Path | None]:
    """Where the LoRA of this name may have its weights, best first, and its configuration.

    A PEFT LoRA is named by its folder, its configuration or its weights. Any other is one file.
    """
    folder = lora.parent if lora.name == CONFIG else lora
    if os.path.isdir(folder) or lora.name == CONFIG:
        return [folder / f"{WEIGHTS}{x}" for x in (".safetensors", ".bin")], folder / CONFIG
    return [lora], lora.with_name(CONFIG) if is_adapter(lora) else None


def files_read(lora: Path) -> tuple[Path, Path | None]:
    """Those of the `possible_files` that are read: the weights, and any configuration."""
    candidates, config = possible_files(lora)
    found = candidates if candidates == [lora] else [x for x in candidates if x.exists()]
    if not found:
        raise LoraError(f"it is a folder with no {' or '.join(x.name for x in candidates)}")
    return found[0], config if config and config.exists() else None


def read_config(path: Path) -> dict[str, Any]:
    if path.stat().st_size > limits.CONFIG_BYTES:
        raise LoraError(f"{CONFIG} is over the limit of {limits.CONFIG_BYTES:,} bytes")
    return _parse(path.read_bytes(), CONFIG)


def stores_transposed(config: Mapping[str, Any]) -> bool:
    """Whether the configuration's model has weights as (in, out), as GPT-2 does."""
    return bool(config.get(TRANSPOSED))


def header_configs(text: str) -> dict[str, dict[str, Any]]:
    """diffusers' configurations by the prefix of their keys; "" is that of a lone model's."""
    configs: dict[str, dict[str, Any]] = {}
    for key, value in _parse(text, HEADER_FIELD).items():
        component, field = split_component(key)
        configs.setdefault(component, {})[field] = value
    return configs


def split_component(key: str) -> tuple[str, str]:
    match = _COMPONENT.fullmatch(key)
    return (match[1], match[2]) if match else ("", key)


def unit_scale_config(ranks: Mapping[str, int], *, compact: bool = False) -> dict[str, Any]:
    """The fields that give each of these modules its rank and a scale of 1.

    `compact` has one pattern for each rank. Other programs than PEFT expect one for each module.
    """
    usual = Counter(ranks.values()).most_common(1)[0][0]
    # PEFT matches a pattern to the end of a path, so one that ends another needs its start fixed.
    ends = {module.split(".", n)[-1] for module in ranks for n in range(1, module.count(".") + 1)}
    twins = Counter(map(flat, ranks))  # to PEFT, the dot of `a.b` matches the `_` of `a_b` too
    by_rank: dict[int, list[str]] = {}
    for module, rank in ranks.items():
        # Dots stay as they are, for the programs that read a pattern as a plain name.
        alike = twins[flat(module)] > 1
        text = re.sub(r"[^\w-]" if alike else r"[^\w.-]", r"\\\g<0>", module)
        by_rank.setdefault(rank, []).append(f"^{text}" if module in ends else text)
    if compact:
        patterns = {"|".join(modules): rank for rank, modules in by_rank.items()}
    else:
        patterns = {x: rank for rank, modules in by_rank.items() if rank != usual for x in modules}
    return {
        "peft_type": "LORA",
        "r": usual,
        "lora_alpha": usual,
        "rank_pattern": patterns if len(by_rank) > 1 else {},
        "alpha_pattern": patterns if len(by_rank) > 1 else {},
        "target_modules": list(ranks),
        "use_rslora": False,
    }


def _parse(text: str | bytes, origin: str) -> dict[str, Any]:
    def unambiguous(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        fields = dict(pairs)
        for key, value in pairs:
            if fields[key] is not value and fields[key] != value:
                raise ValueError(f"it gives {key} two values")
        return fields

    try:
        config = json.loads(text, object_pairs_hook=unambiguous)
    except (ValueError, RecursionError) as error:
        raise LoraError(f"{origin} is no valid JSON: {error}") from error
    if not isinstance(config, dict):
        raise LoraError(f"{origin} is no JSON object")
    return config
