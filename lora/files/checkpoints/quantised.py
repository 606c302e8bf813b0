"""Which format each weight of a checkpoint is in. One that we cannot read is refused by name."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Protocol, runtime_checkable

import torch
from torch import Tensor

from ...core.errors import LoraError
from ...runtime.devices import CPU
from .container import Slot, StoredType
from .formats import KNOWN
from .formats.format import SETTINGS, Format, Parts, Shape, WeightHeader, rotate
from .shards import Fetch

NEEDS_FLOATS = "needs_float_model"  # the code of the errors whose remedy that is
_SCALES = {name for known in KNOWN for name in known.companions}
_BESIDE_A_WEIGHT = ("scale_input", "input_scale", SETTINGS)
_FIELD = "_quantization_metadata"  # where ComfyUI's files may have all layers' configurations
_REFUSED = {
    r"\.(absmax|quant_map|SCB)$|\.quant_state\.": "bitsandbytes (NF4, FP4 or int8)",
    r"\.(wscales|wcscales|smooth_factor)$": "SVDQuant",
    r"\.(qweight|qzeros|g_idx)$": "GPTQ or AWQ",
    r"\.pre_quant_scale$": "AWQ",
    r"\.(weight_packed|weight_global_scale)$": "compressed-tensors",
    r"\.weight_correction$": "an asymmetric W4A8",
    r"\.weight\._data$": "Quanto",
    r"\.W_q$": "HQQ",
}


@runtime_checkable
class KnowsRounding(Protocol):
    """Tells how weights were rounded, as `Quantisation` does. So can a mapping that dequantises."""

    def format_of(self, key: str) -> Format | None: ...

    def steps(self, key: str, device: torch.device) -> Tensor: ...


@dataclass(frozen=True)
class Quantisation:
    """How a checkpoint's stored tensors make its weights."""

    tensors: Mapping[str, Fetch]
    metadata: Mapping[str, str]
    slots: Mapping[str, Slot]  # empty for a mapping or a torch file
    _formats: dict[str, Format | None] = field(default_factory=dict)

    @cached_property
    def scales(self) -> dict[str, set[str]]:
        """By the key of each weight that has scales, the last words of their keys."""
        scales: dict[str, set[str]] = {}
        for module, _, name in (key.rpartition(".") for key in self.tensors):
            if name in _SCALES and f"{module}.weight" in self.tensors:
                scales.setdefault(f"{module}.weight", set()).add(name)
        return scales

    def weight_keys(self) -> list[str]:
        """The keys of all tensors except scales and settings."""
        scales = {part_key(key, name) for key, names in self.scales.items() for name in names}
        others = (*(f".{name}" for name in _BESIDE_A_WEIGHT), "scaled_fp8")
        return [key for key in self.tensors if key not in scales and not key.endswith(others)]

    def check_readable(self, key: str | None = None) -> None:
        """Refuses another program's format, in the weight of this key or else in any."""
        causes = self._unreadable
        if cause := causes.get(_module(key)) if key else next(iter(causes.values()), None):
            raise LoraError(cause, code=NEEDS_FLOATS)

    def check_readable_names(self) -> None:
        """Refuses the formats in which a quantised layer has no tensor called `weight`."""
        for module, cause in self._unreadable.items():
            if f"{module}.weight" not in self.tensors:
                raise LoraError(cause, code=NEEDS_FLOATS)

    def format_of(self, key: str) -> Format | None:
        """None for a tensor of plain numbers. It refuses a format that we cannot read."""
        if key not in self._formats:
            with _in_layer(key):
                self._formats[key] = self._recognise(key)
        return self._formats[key]

    def shape_of(self, key: str) -> Shape:
        """The shape of what `read` gives."""
        known, shape = self.format_of(key), self._outline(key)[1]
        return known.weight_shape(shape) if known else shape

    def read(self, key: str, device: torch.device) -> Tensor:
        """A weight, in float32 if it is quantised. Do not change it in place."""
        return self.decode(key, self.parts(key, device))

    def parts(self, key: str, device: torch.device) -> Parts:
        """The stored tensors of a weight."""
        if (known := self.format_of(key)) is None:
            return {"weight": self.tensors[key](device)}
        names = "weight", *known.companions
        return {name: self.tensors[part_key(key, name)](device).contiguous() for name in names}

    def decode(self, key: str, parts: Parts) -> Tensor:
        """The weight that these parts hold, as `read` gives it."""
        if known := self.format_of(key):
            shape = self.shape_of(key)
            with _in_layer(key):
                return rotate(known.read(parts, shape), known.rotation).view(shape)
        if key.endswith(".weight") and not parts["weight"].is_floating_point():
            raise _refusal(key, parts["weight"].dtype)
        return parts["weight"]

    def steps(self, key: str, device: torch.device) -> Tensor:
        """For each value of a quantised weight, the distance between those that it could have."""
        known = self.format_of(key)
        assert known
        return known.steps(self.parts(key, device), self.shape_of(key))

    def companions(self, key: str) -> set[str]:
        """The tensors that a weight no longer needs once it is stored in another format."""
        names = (*self.scales.get(key, ()), *_BESIDE_A_WEIGHT) if key.endswith(".weight") else ()
        return {part_key(key, name) for name in names} & self.tensors.keys()

    def _recognise(self, key: str) -> Format | None:
        if key.endswith(".weight"):
            self.check_readable(key)
        if key not in self.scales and key not in self.slots:
            return None  # Asking a mapping for the tensor could be slow.
        kind, scales = self._outline(key)[0], self.scales.get(key, set())
        is_float = isinstance(kind, torch.dtype) and kind.is_floating_point
        # A wide float with a scale is dequantised already, as ComfyUI hands it over.
        if is_float and (not scales or getattr(kind, "itemsize", 0) > 1):
            return None
        parts = {name: self._outline(part_key(key, name)) for name in ("weight", *scales)}
        header = WeightHeader(parts, self._settings(_module(key)) if scales else {})
        known = next(filter(None, (x.recognise(header) for x in KNOWN)), None)
        if known or not key.endswith(".weight"):
            return known
        if "weight_scale_2" in scales and not header.settings:
            raise _refusal(key, "NVFP4 in another layout than ComfyUI's")
        if is_float and not header.settings:
            raise _refusal(key, "MXFP8 in another layout than ComfyUI's")
        raise _refusal(key, header.settings.get("format") or kind)

    def _outline(self, key: str) -> tuple[StoredType, Shape]:
        if slot := self.slots.get(key):
            return slot.kind, slot.shape
        tensor = self.tensors[key](torch.device("meta"))
        is_exponent = str(tensor.dtype).endswith("e8m0fnu")
        return "F8_E8M0" if is_exponent else tensor.dtype, tuple(tensor.shape)

    @cached_property
    def _unreadable(self) -> dict[str, str]:
        """By module, why its weight cannot be read."""
        causes: dict[str, str] = {}
        for pattern, kind in _REFUSED.items():
            for match in filter(None, map(re.compile(pattern).search, self.tensors)):
                module = match.string[: match.start()].removesuffix(".weight")
                cause = f"it is quantised with {kind} ({match.string}), which cannot be read"
                causes.setdefault(module, cause)
        return causes

    @cached_property
    def _stated_layers(self) -> dict[str, dict]:
        return json.loads(self.metadata[_FIELD])["layers"] if _FIELD in self.metadata else {}

    def _settings(self, module: str) -> dict[str, Any]:
        """As in ComfyUI, the metadata comes before a layer's own tensor."""
        try:
            layers, fetch = self._stated_layers, self.tensors.get(f"{module}.{SETTINGS}")
            stated = next((layers[name] for name in _names(module) if name in layers), {})
            if fetch and not stated:
                stated = json.loads(fetch(CPU).numpy().tobytes())
            return {**stated.get("params", {}), **stated}
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise LoraError("what it says of its quantisation is damaged") from error


def part_key(key: str, name: str) -> str:
    """The key of one part of the weight that has this key."""
    return key if name == "weight" else f"{_module(key)}.{name}"


def _refusal(key: str, kind: object) -> LoraError:
    cause = f"it is quantised to {str(kind).removeprefix('torch.')}, which cannot be read"
    return LoraError(cause, layer=key, code=NEEDS_FLOATS)


@contextmanager
def _in_layer(key: str) -> Iterator[None]:
    try:
        yield
    except LoraError as error:
        raise LoraError(error.cause, file=error.file, layer=key, code=error.code) from error


def without_configurations(metadata: Mapping[str, str], keys: list[str]) -> Mapping[str, str]:
    """The metadata of a file in which these weights are no longer quantised."""
    if _FIELD not in metadata or not keys:
        return metadata
    stated = json.loads(metadata[_FIELD])
    changed = {name for key in keys for name in _names(_module(key))}
    stated["layers"] = {name: x for name, x in stated["layers"].items() if name not in changed}
    return {**metadata, _FIELD: json.dumps(stated)}


def _module(key: str) -> str:
    return key.rpartition(".")[0]


def _names(module: str) -> tuple[str, str]:
    """The names that the metadata may use for a layer: with the model's prefix, and without."""
    return module, module.split("diffusion_model.", 1)[-1].rpartition("/")[2]
