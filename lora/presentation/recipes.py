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
    """The command lines that make `file` again, under a new name.

    Comments give the hash of each file that they start from.
    """
    with suppress(LookupError, TypeError, AttributeError, RecursionError):
        return _commands([*{digest(x): x for x in _flat(steps)}.values()], file)
    return ["# Its recipe is damaged."]


def _commands(steps: Sequence[Any], file: str) -> list[str]:
    made: dict[str, str] = {}  # the file of each step, by its digest
    lines, previous = [], ""
    for number, step in enumerate(steps, 1):
        if step["command"] in ("omitted", "credits"):
            lines.append("# The earlier steps were not kept.")
            continue
        names = []
        unhashed = [(name, "", "") for name in step.get("inputs", [previous])]
        for name, own, made_by in inputs_in(step) or unhashed:
            names.append(made.get(made_by) or _not_a_flag(name))
            if own and made_by not in made:
                lines.append(f"# {_quoted(name)} had the hash {_quoted(own)}.")
        is_last = number == len(steps)
        stem = _not_a_flag(f"{PurePath(file).stem}-again") if is_last else f"step-{number}"
        made[digest(step)] = previous = f"{stem}.safetensors"
        if step["command"] not in _VERBS or "" in names:
            lines.append(f"# No command repeats the step {_quoted(step['command'])}.")
            continue
        words = _words(step, names, stem)
        if "dtype" in step or not is_last:  # A step that was not rounded stays exact in its file.
            words += ["--dtype", step.get("dtype", "fp32")]
        lines.append(" ".join(["lora-spectra", *map(_quoted, words)]))
    return lines


def _words(step: Any, inputs: list[str], stem: str) -> list[object]:
    """The arguments for one step, whose result is to be the file with this stem."""
    out, other = f"{stem}.safetensors", f"{stem}-other.safetensors"
    if step["command"] == "align":
        aligned, reference = (other, out) if step.get("output") else (out, other)
        return ["align", inputs[0], "--to", inputs[1], "--reference-out", reference, "-o", aligned]
    if step["command"] == "dora_to_lora":
        verb = "resize" if step.keys() & _LIMITS else "convert"
        flags = _flags({**step, "seed": None})  # These verbs take no seed.
        return [verb, inputs[0], "--base", inputs[1], *flags, "-o", out]
    return [_VERBS[step["command"]], *inputs, *_flags(step), "-o", out]


def _not_a_flag(name: str) -> str:
    return re.sub("^-", "./-", name)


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
