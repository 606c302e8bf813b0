"""Checks of the verbs' arguments, with messages that say what to pass."""

import inspect
import os
from collections.abc import Collection, Mapping
from typing import Any

from .errors import LoraError
from .value import Lora


def check_lora(value: object, argument: str = "lora") -> None:
    """Refuses anything but a `Lora` for the argument of this name."""
    if isinstance(value, Lora):
        return
    if isinstance(value, str | os.PathLike):
        advice = f"a path: pass load({os.fspath(value)!r})"
    elif isinstance(value, tuple) and value and isinstance(value[0], Lora):
        advice = "all that a verb returned: unpack it, as in lora, report = resize(...)"
    else:
        advice = f"a {type(value).__name__}: load(path) gives one"
    raise LoraError(f"{argument} must be a Lora, not {advice}")


def check_loras(values: object, argument: str = "loras") -> None:
    """The same for a list of them."""
    if isinstance(values, str | Mapping) or not isinstance(values, Collection):
        kind = type(values).__name__
        raise LoraError(f"{argument} must be a list, such as [a, b], not a {kind}")
    for index, value in enumerate(values):
        check_lora(value, f"{argument}[{index}]")


def dora_layers(lora: Lora) -> list[str]:
    """The names of the layers that have a magnitude."""
    return [name for name, layer in lora.layers.items() if layer.magnitude is not None]


def refuse_dora(lora: Lora, done: str) -> None:
    """What a DoRA does is not linear in its factors, and depends on the weights that it is for."""
    if doras := dora_layers(lora):
        cause = f"a DoRA cannot be {done} without the base model's weights"
        raise LoraError(cause, file=lora.name, layer=doras[0], code="needs_base")


def check_run(run: object) -> None:
    """Refuses anything but a function that needs no argument."""
    advice = "run must be a function without arguments, such as lambda: sample(model, prompt)"
    if not callable(run):
        raise LoraError(f"{advice}, not a {type(run).__name__}")
    try:
        inspect.signature(run, follow_wrapped=False).bind()
    except TypeError as error:
        raise LoraError(f"{advice}: this one is {error}") from None
    except ValueError:  # a built-in function may have no signature
        pass


def check_path(value: object) -> None:
    """Refuses anything but a path."""
    if not isinstance(value, str | os.PathLike):
        kind = type(value).__name__
        raise LoraError(f'give a path, such as "a.safetensors", not a {kind}')


def check_checkpoint(value: object) -> None:
    """Refuses anything but a path or a mapping of names to tensors."""
    if not isinstance(value, str | os.PathLike | Mapping):
        advice = ": pass its state_dict()" if hasattr(value, "state_dict") else ""
        kind = type(value).__name__
        raise LoraError(f"a checkpoint is a path or a dict of tensors, not a {kind}{advice}")


def weight_list(weights: Any) -> list[float]:
    """A sequence or an array of numbers, as plain floats."""
    try:
        if not isinstance(weights, str | bytes | Mapping | set):
            return [float(weight) for weight in weights]
    except (TypeError, ValueError):
        pass
    raise LoraError(
        "weights must be a list with a number for each LoRA, in their order, such as [1, 0.5]; "
        f"not {weights!r:.80}"
    )
