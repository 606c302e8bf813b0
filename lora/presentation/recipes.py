"""A LoRA's recipe in words: as the commands that repeat it, and as a name for its file."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import PurePath
from typing import Any

from ..core.recipe import digest, inputs_in, own_steps
from ..core.value import Lora

_VERBS = {name: name for name in ("resize", "merge", "extract", "align", "dora_to_lora")}
_VERBS |= {"reweight": "convert", "save": "convert"}
_LIMITS = "rank", "energy", "max_error", "size_mb", "max_effect_error"
_FLAGS = *_LIMITS, "method", "density", "weights", "strength_model", "strength_clip", "blocks"
_LONGEST_SOURCE = 45


def commands(steps: Sequence[Any], file: str) -> list[str]:
    """The command lines that make `file` again. Comments give the hash of each file they read."""
    with suppress(LookupError, TypeError, AttributeError, RecursionError):
        return _commands(steps, file)
    return ["# Its recipe is damaged."]


def _commands(steps: Sequence[Any], file: str) -> list[str]:
    made: dict[str, str] = {}  # the file of each step, by its digest
    lines, previous = [], ""
    steps = [*{digest(x): x for x in _flat(steps)}.values()]
    for number, step in enumerate(steps, 1):
        verb, names = step["command"], []
        if verb in ("omitted", "credits"):
            lines.append("# The earlier steps were not kept.")
            continue
        for name, own in inputs_in(step) or [(x, "") for x in step.get("inputs", [previous])]:
            names.append(made.get(own) or re.sub("^-", "./-", name))  # No name reads as a flag.
            if own and own not in made:
                lines.append(f"# {_quoted(name)} had the hash {_quoted(own)}.")
        output = file if number == len(steps) else f"step-{number}.safetensors"
        words = [_VERBS.get(verb, verb), *names, *_flags(step)]
        if verb == "align":
            outputs = [output, f"step-{number}-other.safetensors"][
                :: -1 if step.get("output") else 1
            ]
            words = [verb, names[0], "--to", names[1], "--reference-out", outputs[1]]
            words += ["-o", outputs[0]]
        elif verb == "dora_to_lora":
            verb = "resize" if step.keys() & _LIMITS else "convert"
            flags = _flags({**step, "seed": None})  # These verbs take no seed.
            words = [verb, names[0], "--base", *names[1:], *flags, "-o", output]
        else:
            words += ["-o", output]
        # A step that was not rounded stays exact in its file too.
        words += ["--dtype", step.get("dtype", "fp32")] * ("dtype" in step or number < len(steps))
        line = " ".join(["lora-spectra", *map(_quoted, words)])
        has_command = step["command"] in _VERBS and "" not in names
        lines.append(line if has_command else f"# No command repeats the step {_quoted(verb)}.")
        made[digest(step)] = previous = output
    return lines


def _flat(steps: Sequence[Any]) -> Iterator[Any]:
    """An `align` step holds the steps that made its other input."""
    for step in steps:
        yield from _flat(step.get("other", ()))
        yield step


def _flags(step: Any) -> list[object]:
    words: list[object] = []
    for name in (*_FLAGS, "seed", "dora"):
        if (value := step.get(name)) not in (None, {}):
            if name == "blocks":
                value = ", ".join(f"{pattern}={weight}" for pattern, weight in value.items())
            words += [f"--{name.replace('_', '-')}", *(value if name == "weights" else [value])]
    return words + [f"--{name}" for name in ("calibrated", "partial") if step.get(name)]


def _quoted(word: object) -> str:
    """A word for any common shell. A character that one of them would act on becomes a _."""
    text = re.sub(r'["“”„$`\\%!\0-\x1f\x7f-\x9f\u2028-\u202e]', "_", str(word))
    return text if re.fullmatch(r"[\w.+-]+", text) else f'"{text}"'


def file_name(lora: Lora) -> str:
    """A name without its extension, such as "ink+paper-sum-rank8", from the steps since loading."""
    source = PurePath(lora.name).name
    source = re.sub(r"(_\d{5}_)?\.(safetensors|sft|bin|pt|pth|ckpt)$", "", source, flags=re.I)
    words = [source.replace(" + ", "+")[:_LONGEST_SOURCE]]
    words += [word for step in own_steps(lora) for word in _in_a_name(step)]
    return re.sub(r"[^\w.+-]+", "_", "-".join(words)).strip("._") or "lora"


def _in_a_name(step: Any) -> list[str]:
    verbs = {"align": "aligned", "reweight": "weighted", "refit": "refitted"}
    verbs |= {"extract": "extracted", "dora_to_lora": "plain", "merge": step.get("method")}
    words = [verbs.get(step["command"])]
    words += [f"rank{step['rank']}"] if "rank" in step else []
    words += [f"{step['size_mb']:.3g}MB"] if "size_mb" in step else []
    for name in ("energy", "max_error", "max_effect_error"):
        words += [f"{name.removeprefix('max_')}{100 * step[name]:.3g}"] if name in step else []
    return [word for word in words if word]
