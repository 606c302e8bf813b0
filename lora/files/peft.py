"""The scale that PEFT and diffusers state outside the tensors."""

import json
import math
import re
import time
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ..core.errors import LoraError
from ..families.family import flat
from . import limits

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model"
HEADER_FIELD = "lora_adapter_metadata"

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
_LITERAL = re.compile(r"\^?(?:[\w.-]|\\\W)+")  # a pattern that is just a name
_ALTERNATIVE = re.compile(r"(?:[^|\\]|\\.)+", re.DOTALL)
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
        self._alphas = _ByModule(config, alpha, "alpha_pattern", origin)
        self._ranks = _ByModule(config, "r", "rank_pattern", origin)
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


class _ByModule:
    """A number, and patterns for the ends of the paths that have another. The first one wins."""

    def __init__(self, config: Mapping[str, Any], field: str, patterns: str, origin: str) -> None:
        def number(value: Any, name: str) -> float:
            if type(value) not in (int, float) or not abs(value) < 1e30:
                raise LoraError(f"in {origin}, {name} is {value!r}, not a finite number")
            return float(value)

        self.default = None if config.get(field) is None else number(config[field], field)
        table = config.get(patterns) or {}
        if not isinstance(table, dict):
            raise LoraError(f"in {origin}, {patterns} is no table of names and numbers")
        self._literals: dict[str, tuple[int, float]] = {}
        self._patterns: list[tuple[_Pattern, tuple[int, float]]] = []
        self._origin, self._seconds = origin, 0.0
        for order, (key, value) in enumerate(table.items()):
            found = order, number(value, f"{patterns}[{key!r}]")
            names = _ALTERNATIVE.findall(key)
            if "|".join(names) == key and names and all(map(_LITERAL.fullmatch, names)):
                for name in names:
                    start = "\0" if name.startswith("^") else ""
                    plain = re.sub(r"\\(.)", r"\1", name.removeprefix("^"), flags=re.DOTALL)
                    self._literals.setdefault(start + plain, found)
            else:
                self._patterns.append((_Pattern.of(key, origin), found))

    def get(self, module: str) -> float | None:
        if not self._literals and not self._patterns:
            return self.default
        steps = module.split(".")
        ends = [f"\0{module}", *(".".join(steps[n:]) for n in range(len(steps)))]
        found = [self._literals[end] for end in ends if end in self._literals]
        for pattern, value in self._patterns:
            start = time.thread_time()
            if (
                pattern.steps(module) > limits.PATTERN_STEPS
                or self._seconds > limits.PATTERN_SECONDS
            ):
                raise LoraError(f"in {self._origin}, the pattern {pattern.text!r} is too intricate")
            found += [value] if pattern.compiled.match(module) else []
            self._seconds += time.thread_time() - start
        return min(found)[1] if found else self.default


class _Pattern(NamedTuple):
    """One of PEFT's regular expressions, with what bounds the time that it can take."""

    text: str
    compiled: re.Pattern[str]
    choices: int  # the ways through its alternatives and optional parts
    repeats: int

    @classmethod
    def of(cls, text: str, origin: str) -> "_Pattern":
        bare = re.sub(r"\\.|\[\^?\]?(?:\\.|[^\]\\])*\]", "x", text, flags=re.DOTALL)
        bare = bare.replace("(?:", "(")
        # A repeated group multiplies its choices without end, and flags change what the rest means.
        if re.search(r"\)[*+{]|\(\?[^=!<]", bare):
            raise LoraError(f"in {origin}, the pattern {text!r} is too intricate")
        try:
            compiled = re.compile(rf"(.*\.)?({text})$")
        except (re.error, RecursionError, OverflowError) as error:
            raise LoraError(f"in {origin}, {text!r} is no valid pattern") from error
        bars, choices = [0], 2 ** bare.count("?")  # for each open group, its `|` so far
        for sign in f"{bare})":
            if sign == "(":
                bars.append(0)
            elif sign == "|" and bars:
                bars[-1] += 1
            elif sign == ")" and bars:
                choices *= bars.pop() + 1
        return cls(
            text,
            compiled,
            choices * math.prod(x + 1 for x in bars),
            len(re.findall(r"[*+{]", bare)),
        )

    def steps(self, module: str) -> int:
        """A bound: each repeat can end anywhere after the last, and a match starts at any dot."""
        ends = math.comb(len(module) + self.repeats, self.repeats)
        return self.choices * ends * (module.count(".") + 1)


def read_config(path: Path) -> dict[str, Any]:
    if path.stat().st_size > limits.CONFIG_BYTES:
        raise LoraError(f"{CONFIG} is over the limit of {limits.CONFIG_BYTES:,} bytes")
    return _parse(path.read_bytes(), CONFIG)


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
