"""The weights of a MODEL and a CLIP with their patches, made one at a time as they are read."""

import inspect
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...lora.core.accounting import is_setting
from ...lora.core.errors import LoraError
from ...lora.files.checkpoints.container import Slot
from ...lora.files.checkpoints.formats.format import SETTINGS, Format
from ...lora.files.checkpoints.formats.gguf_others import unpacked
from ...lora.files.checkpoints.gguf_container import PLAIN_TYPES
from ...lora.files.checkpoints.quantised import Quantisation, part_key


class _Source(NamedTuple):
    key: str  # in its module
    weight: Tensor
    dequantise: Callable[..., Tensor] | None
    patches: list[Any]
    settings: Tensor | None = None  # what ComfyUI states about its quantisation


class PatchedWeights(Mapping[str, Tensor]):
    """In float32, or in fp8 where nothing changes that, under the names that LoRA keys use."""

    def __init__(self, model: Any, clip: Any) -> None:
        self._sources: dict[str, _Source] = {}
        self._shared: set[str] = set()  # `drop_shared` explains these
        if model is not None:
            self._sources |= {x.key: x for x in _sources(model, "diffusion_model.")}
        if clip is not None:
            self._sources |= {f"text_encoders.{x.key}": x for x in _sources(clip.patcher, "")}

    def __getitem__(self, name: str) -> Tensor:
        import comfy.lora

        key, weight, dequantise, patches, _ = self._sources[name]
        if hasattr(weight, "tensor_type"):
            weight = _from_gguf(weight)
        if key.endswith(".weight") and not (dequantise or weight.is_floating_point()):
            cause = "its weights are packed, as in NF4: load the model unquantised"
            raise LoraError(cause, layer=name)
        if weight.dtype.itemsize == 1 and not (patches or dequantise or name in self._shared):
            return weight.cpu()  # so that extraction knows how coarsely it was rounded
        weight = weight.to("cpu", torch.float32, copy=True)
        if dequantise:
            weight = dequantise(weight, inplace=True)
        return comfy.lora.calculate_weight(patches, weight, key)

    def __iter__(self) -> Iterator[str]:
        return iter(self._sources)

    def __len__(self) -> int:
        return len(self._sources)

    @property
    def dtype(self) -> torch.dtype:
        """The dtype for a LoRA of this model: that of most of its values, or fp16 for fp8."""
        counts: Counter[torch.dtype] = Counter()
        for source in self._sources.values():
            counts[source.weight.dtype] += source.weight.numel()
        usual = counts.most_common(1)[0][0]
        return usual if usual in (torch.float32, torch.bfloat16) else torch.float16

    def format_of(self, key: str) -> Format | None:
        """The format of a weight before its patches, if that rounding is part of a difference."""
        with suppress(LoraError):  # ComfyUI may dequantise a format that we do not know.
            if key not in self._shared and (stored := self._as_stored(key)):
                return stored.format_of(key)
        return None

    def steps(self, key: str, device: torch.device) -> Tensor:
        stored, weight = self._as_stored(key), self._sources[key].weight
        assert stored
        shape = getattr(weight, "tensor_shape", weight.shape)
        return stored.steps(key, device)[tuple(map(slice, shape))]  # without any padding

    def drop_shared(self, other: "PatchedWeights") -> None:
        """Takes out of both the weights that are one unpatched tensor, which cannot differ.

        If such a tensor has patches, it stays. Its rounding then cancels in the difference.
        """
        for name in self._sources.keys() & other._sources.keys():
            mine, theirs = self._sources[name], other._sources[name]
            if mine.weight is not theirs.weight:
                continue
            if mine.patches or theirs.patches:
                self._shared.add(name)
                other._shared.add(name)
            else:
                del self._sources[name], other._sources[name]

    def _as_stored(self, key: str) -> Quantisation | None:
        """A quantised weight as a file would hold it. None for any other."""
        source = self._sources[key]
        weight: Any = source.weight
        if hasattr(weight, "tensor_type") and weight.tensor_type.name not in PLAIN_TYPES:
            slot = Slot(0, 0, weight.tensor_type.name, tuple(weight.tensor_shape))
            return Quantisation({key: weight.as_subclass(Tensor).flatten().to}, {}, {key: slot})
        if source.settings is None or not hasattr(weight, "state_dict"):
            return None
        parts = weight.state_dict(key) | {part_key(key, SETTINGS): source.settings}
        return Quantisation({name: x.to for name, x in parts.items()}, {}, {})


def parameter(module: Any, key: str) -> Tensor | None:
    """The tensor of a key in a state dict, in its true shape even if it is quantised.

    It is None for an entry that is no weight, such as a layer's settings or ComfyUI-GGUF's `temp`.
    """
    for step in key.split("."):
        module = getattr(module, step, None)
    return module if isinstance(module, Tensor) and not is_setting(key) else None


def _from_gguf(weight: Any) -> Tensor:
    """The values of a weight that ComfyUI-GGUF has loaded."""
    data = weight.as_subclass(Tensor).cpu()
    if not data.is_floating_point():
        data = unpacked(data.reshape(-1), weight.tensor_type.name)
    return data.reshape(weight.tensor_shape)


def _sources(patcher: Any, prefix: str) -> Iterator[_Source]:
    """What ComfyUI's `get_key_patches` gives. That itself raises on a quantised model."""
    import comfy.model_patcher
    import comfy.utils

    bypassed = bypass_patches(patcher)
    for key in (state := patcher.model_state_dict(prefix)):
        if parameter(patcher.model, key) is None:
            continue
        path, _, attribute = key.rpartition(".")
        quantised = path and hasattr(comfy.utils.get_attr(patcher.model, path), "convert_weight")
        if quantised and attribute not in ("weight", "bias"):
            continue  # its scales, which dequantising applies
        weight, _, dequantise = comfy.model_patcher.get_key_weight(patcher.model, key)
        # Clones share one module, which holds the patches of whichever was loaded last.
        if key in patcher.backup:
            weight = patcher.backup[key].weight
        if key in patcher.hook_backup:
            weight = patcher.hook_backup[key][0]
        patches = [*patcher.patches.get(key, []), *bypassed.get(key, [])]
        yield _Source(key, weight, dequantise, patches, state.get(f"{path}.{SETTINGS}"))


def bypass_patches(patcher: Any) -> dict[str, list[Any]]:
    """As patches by key, the LoRAs that run beside their layers and so change no weight."""
    patches: dict[str, list[Any]] = {}
    for injection in patcher.injections.get("bypass_lora", ()):
        # ComfyUI keeps them nowhere but in the object whose function injects them.
        manager = inspect.getclosurevars(injection.inject).nonlocals["self"]
        for module, (adapter, strength) in manager.adapters.items():
            patches.setdefault(f"{module}.weight", []).append((strength, adapter, 1.0, None, None))
    return patches
