"""What the nodes have in common: their base class, kinds of input, and the form of a result."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import torch

from ..lora.core.errors import LoraError
from ..lora.core.limits import Limits
from ..lora.core.value import Lora
from ..lora.presentation.panels import Panel
from ..lora.runtime.dtypes import DTYPES
from ..lora.spectral.dora import MEANINGS
from .host.dora import AUTO

LORA = "SPECTRA_LORA"
KEEP = "keep"
NO_LIMIT = "none"
_LONGEST_NAME = 70  # in characters, each of which may take three of a name's 255 bytes
_LIMITS = ["rank", "size_mb", "max_error", "energy"]

Input = tuple[Any, dict[str, Any]]
Inputs = Mapping[str, Input]
Result = dict[str, Any]

REPORT = ("STRING", "The full report, as JSON.")


@dataclass(eq=False)
class Deferred:
    """A LoRA output that is made only when one of our nodes takes it as an input."""

    make: Callable[[], Lora]

    @cached_property
    def lora(self) -> Lora:
        return self.make()


class Node:
    """A subclass states its inputs and outputs, and its docstring describes it to users."""

    FUNCTION = "execute"
    OUTPUT_NODE = True  # A node with a panel runs without anything after it.
    CATEGORY: ClassVar[str]
    DESCRIPTION: ClassVar[str]
    RETURN_NAMES: ClassVar[tuple[str, ...]]
    RETURN_TYPES: ClassVar[tuple[str, ...]]
    OUTPUT_TOOLTIPS: ClassVar[tuple[str, ...]]

    run: ClassVar[Callable[..., Any]]  # takes the inputs by name, and does the node's work
    title: ClassVar[str]
    menu: ClassVar[str] = ""  # the sub-category, if it has one
    required: ClassVar[Inputs] = {}
    optional: ClassVar[Inputs] = {}
    outputs: ClassVar[Mapping[str, tuple[str, str]]] = {}  # name: (type, tooltip)

    def __init_subclass__(cls) -> None:
        cls.CATEGORY = f"LoRA Spectra/{cls.menu}".rstrip("/")
        cls.DESCRIPTION = " ".join((cls.__doc__ or "").split())
        cls.RETURN_NAMES = tuple(cls.outputs)
        cls.RETURN_TYPES = tuple(kind for kind, _ in cls.outputs.values())
        cls.OUTPUT_TOOLTIPS = tuple(tooltip for _, tooltip in cls.outputs.values())

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Inputs]:
        return {"required": cls.required, "optional": cls.optional}

    def execute(self, **inputs: Any) -> Any:
        """What ComfyUI calls. An error gets the remedy that works in a graph."""
        try:
            made = {name: x.lora if isinstance(x, Deferred) else x for name, x in inputs.items()}
            return self.run(**made)
        except LoraError as error:
            error.args = (error.message("node"),)
            raise


def field(kind: str | Sequence[str], tooltip: str, **options: Any) -> Input:
    """A socket or widget of a type, or a choice among names."""
    return kind if isinstance(kind, str) else [*kind], {"tooltip": tooltip, **options}


DORA = field(
    [AUTO, *MEANINGS],
    "Trainers and ComfyUI apply some DoRAs differently. auto: as this ComfyUI does, so that the "
    "result generates what the DoRA generates here.",
)
PARTIAL = field(
    "BOOLEAN",
    "Go on without the tensors that cannot be used. The report lists them, and the error counts "
    "them.",
    default=False,
)


def strength(tooltip: str) -> Input:
    return field("FLOAT", tooltip, default=1.0, min=-100.0, max=100.0, step=0.01)


def limit_inputs(*, optional: bool = False, effect: bool = False) -> Inputs:
    """`optional` adds the choice of no limit, and `effect` the limit for a calibrated LoRA."""
    by_effect = " max_effect_error: as max_error, but of the effect of a calibrated LoRA."
    cap = "A cap on each layer's rank, beside the limit"
    cap += ". Also applies when limit is none. 0 is no cap." if optional else ". 0 is no cap."
    return {
        "limit": field(
            [NO_LIMIT] * optional + _LIMITS + ["max_effect_error"] * effect,
            "rank: at most this many components in each layer. size_mb: the least error in a file "
            "of this size. max_error: the smallest file within this error (0.05 is 5%). energy: "
            "each layer keeps this share of its energy." + by_effect * effect,
        ),
        "value": field("FLOAT", "The limit's value.", default=16.0, min=0.0, max=1e6, step=0.001),
        "max_rank": field("INT", cap, default=0, min=0),
    }


def limits(limit: str, value: float, max_rank: int, dtype: torch.dtype | None = None) -> Limits:
    """The `Limits` for the values of `limit_inputs`.

    A limit must hold for the saved file, so the result is rounded. With no limit it stays exact.
    """
    chosen: dict[str, Any] = {"rank": max_rank} if max_rank else {}
    if limit == "rank":
        chosen["rank"] = min(round(value), max_rank or round(value))
    elif limit != NO_LIMIT:
        chosen[limit] = value
    return Limits(**chosen).for_file(dtype) if chosen else Limits()


def prefix_input() -> Input:
    tooltip = (
        "The file's name, with any subfolder or %date:yyyy-MM-dd%. {name} stands for the source "
        "and what was done to it. A number is added."
    )
    return field("STRING", tooltip, default="{name}")


def prefix_for(text: str, name: str, suffix: str) -> str:
    """The start of a file's name, from the text of `prefix_input`."""
    return (text.strip().removesuffix(suffix) or "{name}").replace("{name}", name[:_LONGEST_NAME])


def dtype_input(tooltip: str) -> Input:
    return field([KEEP, *DTYPES], tooltip)


def result(panel: Panel, *outputs: Any, report: Mapping[str, Any] | None = None) -> Result:
    """What `run` returns to show a panel. A report becomes the last output, as JSON."""
    last = () if report is None else (json.dumps(report),)
    return {"ui": {"spectra": [panel]}, "result": (*outputs, *last)}
