"""PEFT's `rank_pattern` and `alpha_pattern`: regular expressions that may be from anyone."""

import math
import re
import time
from collections.abc import Mapping
from typing import Any, NamedTuple

from ..core.errors import LoraError
from . import limits

_LITERAL = re.compile(r"\^?(?:[\w.-]|\\\W)+")  # a pattern that is just a name
_ALTERNATIVE = re.compile(r"(?:[^|\\]|\\.)+", re.DOTALL)


class ByModule:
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
