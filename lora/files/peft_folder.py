"""PEFT's format: a folder with a weights file and a configuration, which holds the scale.

diffusers stores the same settings in the header of a single file, once for each component.
"""

import json
import math
import os
import re
import time
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..core.errors import LoraError
from ..core.layers import Layer, LowRank
from ..core.notes import Note, note
from ..core.spelling import B_A, EMBEDDING, Key, Manifest
from ..core.value import Lora
from ..families import rows, trained
from ..families.encoders import is_text_encoder
from ..families.family import family_of, flat
from ..families.names import PEFT_PREFIX, split_prefix
from ..families.rules import expand
from . import limits

if TYPE_CHECKING:
    from torch import Tensor

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model"
HEADER_FIELD = "lora_adapter_metadata"

_CHANGE_THE_BASE = ("pissa", "olora", "corda", "lora_ga", "astra")
_NOT_ADDITIVE = (
    *("alora_invocation_tokens", "layer_replication", "target_parameters", "use_qalora"),
    *("use_bdlora", "arrow_config", "kasa_config"),
)
_COMPONENT = re.compile(r"(unet|transformer(?:_\d)?|text_encoder(?:_\d)?)\.(.+)")
# Weights, their calibration and a trainer's state. A folder's other files go with its adapter.
_STAYS_BEHIND = re.compile(
    r"\..*|.*\.(safetensors|sft|bin|pth?|ckpt|gguf|calibration)|trainer_state\.json"
)
_FOR_LOADING = re.compile(r"(?!.*train).*(token|vocab|merges|processor|template|generation).*")
_NAME = r"\^?(?:[\w.-]|\\\W)+"  # a pattern that is only the name of a module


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
    """Those of the `possible_files` that we read: the weights, and any configuration."""
    candidates, config = possible_files(lora)
    present = candidates if candidates == [lora] else [x for x in candidates if x.exists()]
    if not present and config and config.with_name("adapters.safetensors").exists():
        raise LoraError("it is an adapter of mlx-lm, which cannot be read")
    if not present:
        raise LoraError(f"it is a folder with no {' or '.join(x.name for x in candidates)}")
    return present[0], config if config and config.exists() else None


def companions(config: Path | None) -> tuple[Path, ...]:
    """The files that lie beside a PEFT configuration and its weights, such as a tokenizer's."""
    beside = sorted(config.parent.iterdir()) if config else []
    own = (x for x in beside if x != config and not _STAYS_BEHIND.fullmatch(x.name))
    return tuple(path for path in own if path.is_file())


def needed_for_loading(paths: Iterable[Path]) -> tuple[Path, ...]:
    """Those `companions` that a model needs, and that tell nothing about its training."""
    return tuple(path for path in paths if _FOR_LOADING.fullmatch(path.name))


def name_of(lora: Path) -> str:
    """What messages call the LoRA of this name. A PEFT LoRA has the name of its folder."""
    lora = Path(os.path.abspath(lora))
    in_folder = lora.name == CONFIG or (is_adapter(lora) and os.path.exists(lora.with_name(CONFIG)))
    return lora.parent.name if in_folder else lora.name


def read_config(path: Path | None) -> dict[str, Any] | None:
    if path and path.stat().st_size > limits.CONFIG_BYTES:
        raise LoraError(f"{CONFIG} is over the limit of {limits.CONFIG_BYTES:,} bytes")
    return _parse(path.read_bytes(), CONFIG) if path else None


def header_configs(text: str) -> dict[str, dict[str, Any]]:
    """The configurations in diffusers' header field, by component; "" is for a single model."""
    configs: dict[str, dict[str, Any]] = {}
    for key, value in _parse(text, HEADER_FIELD).items():
        component, field = split_component(key)
        configs.setdefault(component, {})[field] = value
    return configs


def split_component(key: str) -> tuple[str, str]:
    """The part of a pipeline that a key starts with, such as `unet`, and the rest of the key."""
    match = _COMPONENT.fullmatch(key)
    return (match[1], match[2]) if match else ("", key)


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


class PeftSettings:
    """All the PEFT configurations of one file. Those in the header win over the folder's."""

    def __init__(self, manifest: Manifest) -> None:
        self._folder = None if manifest.config is None else _Config(manifest.config, CONFIG)
        self.configs = {"": self._folder} if self._folder else {}  # by component
        if HEADER_FIELD in manifest.metadata:
            stated = header_configs(manifest.metadata[HEADER_FIELD])
            self.configs = {name: _Config(fields, HEADER_FIELD) for name, fields in stated.items()}
        self._has_peft_keys = any(key.startswith(PEFT_PREFIX) for key in manifest.shapes)
        text = (
            "It was initialised by LoftQ, so it belongs to the quantised base that LoftQ saved "
            "with it. On the original base it gives another model."
        )
        self.notes = [note("loftq_base", text) for x in self.configs.values() if x.is_loftq]

    def scale(self, stem: str, rank: int | None, notes: set[Note]) -> float:
        """The scale of a layer without an alpha. `rank` is that of its tensors, if any."""
        component, module = split_component(stem)
        if not component or component not in self.configs:
            # In a file with PEFT's prefix, the settings are only for the layers that have it.
            if "" not in self.configs or self._has_peft_keys != stem.startswith(PEFT_PREFIX):
                return 1.0
            component, module = "", stem.removeprefix(PEFT_PREFIX)
        module = split_prefix(module)[1] if ".processor.to_" in module else module
        config = self.configs[component]
        scale = config.scale(module, rank)
        if self._folder not in (None, config) and not self._folder_gives(scale, module, rank):
            text = (
                f"{CONFIG} states another scale than the header of the weights: "
                "the header's is applied here, and the other by PEFT."
            )
            notes.add(note("scales_disagree", text))
        if scale != 1:
            text = f"The scale in {config.origin} is applied, which ComfyUI's loader ignores."
            notes.add(note("peft_scale", text))
        return scale

    def _folder_gives(self, scale: float, module: str, rank: int | None) -> bool:
        try:
            return self._folder is None or math.isclose(self._folder.scale(module, rank), scale)
        except LoraError:
            return False


class _Config:
    """One configuration. It refuses the settings under which the tensors are no plain LoRA."""

    def __init__(self, fields: Mapping[str, Any], origin: str) -> None:
        kind = str(fields.get("peft_type") or "LORA").upper().removeprefix("PEFTTYPE.")
        if kind not in ("LORA", "LOHA", "LOKR"):
            raise LoraError(f"{origin} makes it {kind}, which is no LoRA, LoHa or LoKr")
        start = str(fields.get("init_lora_weights")).lower()
        if start.startswith(_CHANGE_THE_BASE):
            raise LoraError(
                f"{origin} says that it was trained with {start}, on changed base weights: save "
                "it from PEFT with path_initial_model_for_weight_conversion"
            )
        for option in filter(fields.get, _NOT_ADDITIVE):
            raise LoraError(f"{origin} sets {option}, so it is no plain change to weights")
        alpha = "lora_alpha" if kind == "LORA" else "alpha"
        if fields.get(alpha) is None:
            raise LoraError(f"{origin} has no {alpha}, so the scale is not known")
        self.origin, self.is_loftq = origin, start == "loftq"
        self._alphas = _ByModule(fields, alpha, "alpha_pattern", origin)
        self._ranks = _ByModule(fields, "r", "rank_pattern", origin)
        self._rslora = fields.get("use_rslora") or False
        if not isinstance(self._rslora, bool):
            raise LoraError(f"in {origin}, use_rslora is {self._rslora!r}, not true or false")

    def scale(self, module: str, rank: int | None) -> float:
        stated = self._ranks.get(module)
        if rank is not None and stated is not None and rank != stated:
            cause = f"its rank is {rank} where {self.origin} says {stated:g}"
            raise LoraError(f"{cause}, so that does not belong to these weights")
        if (divisor := rank or stated or 0) <= 0:
            raise LoraError(f"{self.origin} gives it no rank")
        return (self._alphas.get(module) or 0.0) / (math.sqrt(divisor) if self._rslora else divisor)


class _ByModule:
    """A setting, with other values for the modules whose paths end in a regular expression."""

    def __init__(self, fields: Mapping[str, Any], default: str, table: str, origin: str) -> None:
        if not isinstance(patterns := fields.get(table) or {}, dict):
            raise LoraError(f"in {origin}, {table} is no table of names and numbers")
        self._default, self._values = fields.get(default), list(patterns.values())
        self._origin, self._seconds = origin, 0.0
        for name, value in [(default, self._default or 0), *patterns.items()]:
            if type(value) not in (int, float) or not abs(value) < 1e30:
                raise LoraError(f"in {origin}, {name} is {value!r}, not a finite number")
        # A file may have a pattern for each of its modules. Looking names up keeps that fast.
        self._names: dict[str, int] = {}  # the position of each pattern, since the first one wins
        self._expressions: dict[str, int] = {}
        for position, pattern in enumerate(patterns):
            if "|".join(names := re.findall(_NAME, pattern)) != pattern:
                self._expressions[pattern] = position
                continue
            for name in names:
                start = "\0" if name.startswith("^") else ""  # This marks the start of a path.
                self._names.setdefault(start + re.sub(r"\\(.)", r"\1", name.lstrip("^")), position)

    def get(self, module: str) -> float | None:
        ends = [f"\0{module}", *path_ends(module)] if self._names else []
        positions = [self._names[end] for end in ends if end in self._names]
        positions += [
            at for pattern, at in self._expressions.items() if self._matches(pattern, module)
        ]
        return self._values[min(positions)] if positions else self._default

    def _matches(self, pattern: str, module: str) -> bool:
        """Python cannot interrupt a match, so we refuse a pattern that could take very long."""
        plain = pattern.replace("(?:", "(")
        repeats, choices = 1 + sum(map(plain.count, "*+{")), sum(map(plain.count, "?|"))
        ways = math.comb(len(module) + repeats, len(module)) * 2**choices
        repeats_a_group = re.search(r"\)[*+{]|\(\?[^=!<]", plain)  # Flags could hide such a repeat.
        if ways > limits.PATTERN_STEPS or repeats_a_group or self._seconds > limits.PATTERN_SECONDS:
            raise LoraError(f"in {self._origin}, the pattern {pattern!r:.100} is too intricate")
        start = time.thread_time()
        try:
            return bool(re.match(rf"(.*\.)?({pattern})$", module))
        except (re.error, RecursionError, OverflowError) as error:
            raise LoraError(f"in {self._origin}, {pattern!r} is no valid pattern") from error
        finally:
            self._seconds += time.thread_time() - start


def path_ends(path: str) -> list[str]:
    """The path, and what follows each of its dots. PEFT matches a name against all of them."""
    return [path.split(".", n)[-1] for n in range(path.count(".") + 1)]


def as_pattern(module: str) -> str:
    """A regular expression for this module. Dots stay, as other programs read it as a name."""
    return re.sub(r"[^\w.-]", r"\\\g<0>", module)


def unit_scale_config(ranks: Mapping[str, int]) -> dict[str, Any]:
    """The settings that give each of these modules its rank and a scale of 1."""
    usual = Counter(ranks.values()).most_common(1)[0][0]
    ends_of_others = {end for module in ranks for end in path_ends(module)[1:]}
    twins = Counter(map(flat, ranks))  # In a pattern, the dot of `a.b` also matches `a_b`.
    by_rank: dict[int, list[str]] = {}
    for module, rank in ranks.items():
        text = as_pattern(module).replace(".", r"\." if twins[flat(module)] > 1 else ".")
        by_rank.setdefault(rank, []).append(f"^{text}" if module in ends_of_others else text)
    patterns = {"|".join(x): rank for rank, x in by_rank.items()} if len(by_rank) > 1 else {}
    config = {"peft_type": "LORA", "r": usual, "lora_alpha": usual}
    config |= {"rank_pattern": patterns, "alpha_pattern": patterns}
    return config | {"target_modules": list(ranks), "use_rslora": False}


def as_peft(lora: Lora) -> tuple[Lora, dict[str, Any]]:
    """A rounded LoRA with PEFT's keys, and the configuration that gives it a scale of 1.

    All layers get the highest rank, because llama.cpp and vLLM know only one rank for a folder.
    """
    family, old = family_of(lora), lora.spelling.keys
    if not (layers := rows.split(lora.layers, family)):
        raise _unfit("it has no layers", None)
    dora = any(layer.magnitude is not None for layer in layers.values())
    keys, modules, rank = {}, {}, max(layer.rank for layer in layers.values())
    parameters = {*lora.spelling.parameters, *expand(family.parameters)}
    for name, layer in layers.items():
        if name in parameters:
            raise _unfit("PEFT has LoRA layers only for the weights of modules", name)
        if (module := _module_path(lora, name)) is None:
            raise _unfit("PEFT's path for it is not known", name)
        layers[name], modules[name] = _padded(_plain(layer, name, dora), rank), module
        is_table = trained.is_lookup_table(module)
        if name in old and (old[name].pair == EMBEDDING or old[name].stem.startswith(PEFT_PREFIX)):
            is_table = old[name].pair == EMBEDDING  # PEFT's own key knows better than a name.
        keys[name] = Key(PEFT_PREFIX + module, EMBEDDING if is_table else B_A, False)
    for name in lora.carried:
        if not name.startswith(PEFT_PREFIX):
            raise _unfit("PEFT has no place for this tensor", name)

    config = dict(lora.spelling.adapter_config)
    if config.get("peft_type", "LORA") != "LORA":
        kept = "base_model_name_or_path", "task_type", "modules_to_save"
        config = {field: value for field, value in config.items() if field in kept}
    for selector in ("layers_to_transform", "layers_pattern", "exclude_modules"):
        config.pop(selector, None)  # We list the target modules in full, so none may be excluded.
    config |= unit_scale_config(dict.fromkeys(modules.values(), rank))
    config |= {"use_dora": dora, "init_lora_weights": True}

    in_base = {name.rpartition(".")[0] for name in lora.spelling.originals}
    vectors = rows.split_biases(lora.vectors, family, {*layers, *in_base})
    carried = dict(lora.carried)
    if vectors.keys() != {f"{name}.bias" for name in layers}:
        carried |= _whole_tensors(lora, vectors, modules.values(), config)
        vectors = {}
    if vectors or "lora_bias" in config:
        config["lora_bias"] = bool(vectors)
    _keep_only_saved(config, carried)
    keys |= {x: keys[x.removesuffix(".bias")]._replace(ending=".lora_B.bias") for x in vectors}
    keys |= {name: Key(name) for name in carried}
    spelling = replace(lora.spelling, keys=keys, loader="peft")
    return replace(lora, layers=layers, vectors=vectors, carried=carried, spelling=spelling), config


def _whole_tensors(
    lora: Lora, vectors: Mapping[str, "Tensor"], targets: Collection[str], config: dict[str, Any]
) -> dict[str, "Tensor"]:
    """The base's tensors plus their changes, by PEFT's keys. It also tells `config` of them.

    PEFT has a change only for a bias beside every layer. It stores any other trained tensor whole.
    """
    originals = lora.spelling.originals
    for name in sorted(vectors.keys() - originals.keys()):
        cause = "PEFT needs a bias for every layer or for none"
        unknown = "PEFT needs its whole new value, and the base's value is not known"
        raise _unfit(cause if name.endswith(".bias") else unknown, name)
    paths = {name: _module_path(lora, name.rpartition(".")[0]) for name in originals}
    for name in (name for name in vectors if not paths[name]):
        raise _unfit("PEFT's path for it is not known", name)
    # PEFT loads a parameter that belongs to no module under its own path.
    bare = {f"{path}.weight" for path in lora.spelling.parameters}
    modules = {x: p for x, p in paths.items() if p and x.endswith(".weight") and x not in bare}
    changed = tuple(path for name, path in modules.items() if name in vectors)
    # Before 0.22, PEFT takes `a.norm` to mean `extra_a.norm` too, so we save both.
    saved = {path for path in modules.values() if path.endswith(changed)}
    tensors = {}
    for name, path in paths.items():
        # PEFT needs every tensor of each module whose path ends in a saved one.
        is_saved = path and not saved.isdisjoint(path_ends(path))
        if not (is_saved or name in vectors):
            continue
        ending = "" if name in bare else name[name.rfind(".") :]
        if ending == ".bias" and not is_saved:
            ending, config["bias"] = ".base_layer.bias" if path in targets else ending, "all"
        original, change = originals[name], vectors.get(name)
        whole = original if change is None else original.float() + change.cpu().float()
        is_wide = original.itemsize > 1
        tensors[f"{PEFT_PREFIX}{path}{ending}"] = whole.to(original.dtype) if is_wide else whole
    if saved:
        config["modules_to_save"] = sorted({*(config.get("modules_to_save") or ()), *saved})
    return tensors


def _keep_only_saved(config: dict[str, Any], carried: Collection[str]) -> None:
    """PEFT fails on a configuration that lists a trained module which the weights lack."""
    if isinstance(listed := config.get("modules_to_save"), list):
        kept = [x for x in listed if any(f".{x}." in key for key in carried)]
        config["modules_to_save"] = kept or None
    if config.get("trainable_token_indices") and not any("_tokens_delta" in x for x in carried):
        config["trainable_token_indices"] = None


def _padded(layer: LowRank, rank: int) -> LowRank:
    if layer.rank == rank:
        return layer
    (height, width), own = layer.shape, layer.rank
    up, down = layer.up.new_zeros((height, rank)), layer.down.new_zeros((rank, width))
    up[:, :own], down[:own] = layer.up, layer.down
    return replace(layer, up=up, down=down)


def _module_path(lora: Lora, name: str) -> str | None:
    """The path of a layer's module in the model that PEFT wraps; None if that is not known."""
    key, family = lora.spelling.keys.get(name), family_of(lora)
    if key and key.stem.startswith(PEFT_PREFIX):
        return key.stem.removeprefix(PEFT_PREFIX)
    if path := lora.spelling.parameters.get(name):
        return path
    if name in family.paths:
        return family.paths[name] or None
    is_flat = key is not None and "." not in key.stem
    return None if is_flat or is_text_encoder(name) else lora.base.wrapper + name


def _plain(layer: Layer, name: str, dora: bool) -> LowRank:
    if not isinstance(layer, LowRank):
        raise _unfit("it is no plain LoRA layer; resizing makes it one", name)
    if not dora:
        return layer
    if layer.magnitude is None or len(layer.magnitude) != layer.shape[0]:
        raise _unfit("PEFT's DoRA has a magnitude for every output of every layer", name)
    shape = (1, -1, *[1] * len(layer.kernel)) if layer.kernel else (-1,)
    return replace(layer, magnitude=layer.magnitude.reshape(shape))


def _unfit(cause: str, layer: str | None) -> LoraError:
    return LoraError(f"no PEFT folder can hold it: {cause}. Save it as .safetensors", layer=layer)
