"""Weights in fp8 or ComfyUI's int8, with their scales. Other quantisation is refused by name."""

import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, reduce

import torch
from torch import Tensor

from ...core.errors import LoraError
from ...runtime.dtypes import precise
from .shards import Fetch

_SCALES = (".scale_weight", ".weight_scale", ".weight_scale_inv", ".fp8_scale")
_CONFIGURATION = ".comfy_quant"
_BESIDE_A_WEIGHT = (".scale_input", ".input_scale", _CONFIGURATION)
_FIELD = "_quantization_metadata"  # where ComfyUI's files may have all layers' configurations
_BLOCK = 128  # the usual side of a block with its own scale; the last ones may be smaller
_REFUSED = {
    r"\.(absmax|quant_map|SCB)$|\.quant_state\.": "bitsandbytes (NF4, FP4 or int8)",
    r"\.(wscales|wcscales|smooth_factor)$": "SVDQuant",
    r"\.(qweight|qzeros|g_idx)$": "GPTQ or AWQ",
    r"\.(weight_scale_2|weight_global_scale)$": "NVFP4",
    r"\.pre_quant_scale$": "AWQ",
    r"\.weight_packed$": "compressed-tensors",
    r"\.weight\._data$": "Quanto",
    r"\.W_q$": "HQQ",
}


@dataclass(frozen=True)
class Quantisation:
    """How a checkpoint's stored tensors make its weights."""

    tensors: Mapping[str, Fetch]
    metadata: Mapping[str, str]

    @cached_property
    def scales(self) -> dict[str, str]:
        """The key of each scale, by that of its weight."""
        found = {f"{_module(key)}.weight": key for key in self.tensors if key.endswith(_SCALES)}
        return {weight: key for weight, key in found.items() if weight in self.tensors}

    def weight_keys(self) -> list[str]:
        """The keys of all tensors except scales and settings."""
        scales, others = set(self.scales.values()), (*_BESIDE_A_WEIGHT, "scaled_fp8")
        return [key for key in self.tensors if key not in scales and not key.endswith(others)]

    def check_readable(self, key: str | None = None) -> None:
        """Refuses a format that we cannot read, in the weight of this key or else in any."""
        causes = self._unreadable
        if cause := causes.get(_module(key)) if key else next(iter(causes.values()), None):
            raise LoraError(cause)

    def check_readable_names(self) -> None:
        """Refuses the formats in which a quantised layer has no tensor called `weight`."""
        for module, cause in self._unreadable.items():
            if f"{module}.weight" not in self.tensors:
                raise LoraError(cause)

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

    def read(self, key: str, device: torch.device) -> Tensor:
        """A weight, dequantised to float32 if it has a scale. Do not change it in place."""
        if key.endswith(".weight"):
            self.check_readable(key)
        weight = self.tensors[key](device)
        if not weight.is_floating_point() and key.endswith(".weight"):
            group = self.rotation(key, weight.dtype)
            return rotate(self._scaled(key, weight), group, key)
        # A wider one was never quantised, or is dequantised already, as ComfyUI hands it over.
        return self._scaled(key, weight) if key in self.scales and weight.itemsize == 1 else weight

    def rotation(self, key: str, dtype: torch.dtype) -> int:
        """The group size for `rotate`, or 1 if unrotated. Only ComfyUI's integers are accepted."""
        if dtype.is_floating_point:
            return 1
        try:
            stated = self._configuration(_module(key))
            stated = {**stated.get("params", {}), **stated}
            kind, group = stated.get("format"), int(stated.get("convrot_groupsize", 256))
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise LoraError("what it says of its quantisation is damaged", layer=key) from error
        if (kind, dtype) != ("int8_tensorwise", torch.int8) or key not in self.scales:
            kind = kind or str(dtype).removeprefix("torch.")
            raise LoraError(f"it is quantised to {kind}, which cannot be read", layer=key)
        return group if stated.get("convrot") else 1

    def companions(self, key: str) -> set[str]:
        """The tensors that a weight no longer needs once it is stored without a scale."""
        return {_module(key) + end for end in (*_SCALES, *_BESIDE_A_WEIGHT)} & self.tensors.keys()

    @cached_property
    def _stated_layers(self) -> dict[str, dict]:
        return json.loads(self.metadata[_FIELD])["layers"]

    def _configuration(self, module: str) -> dict:
        if _FIELD in self.metadata:
            layers = self._stated_layers
            return next((layers[name] for name in _names(module) if name in layers), {})
        fetch = self.tensors.get(module + _CONFIGURATION)
        return json.loads(fetch(torch.device("cpu")).numpy().tobytes()) if fetch else {}

    def _scaled(self, key: str, weight: Tensor) -> Tensor:
        scale = self.tensors[self.scales[key]](weight.device)
        result = weight.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
        matrix = result.view(len(result), -1)
        matrix.mul_(Scales.of(scale, matrix, key).at(slice(None)))
        return result


@dataclass(frozen=True)
class Scales:
    """A weight's scales: one in all, one for each row, or one for each block of the matrix."""

    grid: Tensor  # float32, (blocks down, blocks across)
    block: tuple[int, int]
    shape: tuple[int, int]  # of the matrix

    @classmethod
    def of(cls, scale: Tensor, matrix: Tensor, key: str) -> "Scales":
        if not scale.is_floating_point() or scale.itemsize == 1:
            raise LoraError("it is quantised with MXFP8, which cannot be read", layer=key)
        grid = scale.float().reshape(len(scale) if scale.ndim else 1, -1)
        (m, n), (down, across) = matrix.shape, grid.shape
        if (down, across) == (-(-m // _BLOCK), -(-n // _BLOCK)):
            return cls(grid, (_BLOCK, _BLOCK), (m, n))
        if m % down or n % across:
            shapes = f"{tuple(scale.shape)}, for a weight of {(m, n)}"
            raise LoraError(f"its quantisation cannot be read: the scale is {shapes}", layer=key)
        return cls(grid, (m // down, n // across), (m, n))

    def at(self, rows: slice) -> Tensor:
        """The scales of these rows' entries, in a shape that broadcasts to them."""
        down, across = (torch.arange(n, device=self.grid.device) for n in self.shape)
        grid = self.grid[down[rows] // self.block[0]]
        return grid[:, across // self.block[1]] if grid.shape[1] > 1 else grid


def rotate(matrix: Tensor, group: int, key: str) -> Tensor:
    """In place, each `group` of columns times a regular Hadamard matrix, which is its own inverse.

    ComfyUI's int8 may be stored so (ConvRot, arXiv 2512.03673), which spreads outliers out.
    """
    if group == 1:
        return matrix
    levels = round(math.log(max(group, 1), 4))
    if group != 4**levels or group > 4096 or matrix.ndim != 2 or matrix.shape[1] % group:
        raise LoraError(f"it cannot have been rotated in groups of {group}", layer=key)
    four = 0.5 - torch.eye(4, dtype=torch.float32, device=matrix.device).flip(0).contiguous()
    hadamard = precise(reduce(torch.kron, [four] * levels))  # Its entries are powers of two.
    for groups in matrix.view(-1, group).split(2**20 // group):
        groups.copy_((precise(groups) @ hadamard).to(groups.dtype))
    return matrix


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
