"""fp8 weights with their scales. Other quantisation is refused by name."""

import re
from collections.abc import Mapping

import torch
from torch import Tensor

from ...core.errors import LoraError
from .shards import Fetch

_SCALES = (".scale_weight", ".weight_scale", ".weight_scale_inv", ".fp8_scale")
_NO_WEIGHTS = (".scale_input", ".input_scale", ".comfy_quant", "scaled_fp8")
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


def dequantised(tensors: Mapping[str, Fetch]) -> dict[str, Fetch]:
    """The weights alone, each with its scale applied."""
    for pattern, kind in _REFUSED.items():
        if key := next(filter(re.compile(pattern).search, tensors), None):
            raise LoraError(f"it is quantised with {kind} ({key}), which cannot be read")
    weights = {key: fetch for key, fetch in tensors.items() if not key.endswith(_NO_WEIGHTS)}
    for key in [key for key in weights if key.endswith(_SCALES)]:
        weight = f"{key.rpartition('.')[0]}.weight"
        if weight in weights:
            weights[weight] = _scaled(weight, weights[weight], weights.pop(key))
    return weights


def check_readable(key: str, weight: Tensor) -> None:
    if not weight.is_floating_point():
        kind = str(weight.dtype).removeprefix("torch.")
        raise LoraError(f"it is quantised to {kind}, which cannot be read", layer=key)


def _scaled(key: str, fetch_weight: Fetch, fetch_scale: Fetch) -> Fetch:
    def fetch(device: torch.device) -> Tensor:
        weight, scale = fetch_weight(device), fetch_scale(device)
        check_readable(key, weight)
        if weight.dtype.itemsize > 1:
            return weight  # never quantised, or dequantised already, as ComfyUI hands it over
        if not scale.is_floating_point():
            raise LoraError("it is quantised with MXFP8, which cannot be read", layer=key)
        result = weight.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
        if scale.numel() == 1:
            return result.mul_(scale.float().reshape(()))
        # One scale for each row, or for each block of rows and columns.
        matrix, grid = result.view(len(result), -1), scale.float().reshape(len(scale), -1)
        blocked = grid.shape == tuple(-(-size // _BLOCK) for size in matrix.shape)
        for axis, (size, count) in enumerate(zip(matrix.shape, grid.shape, strict=True)):
            block = _BLOCK if blocked else max(1, size // count)
            if not blocked and size % count:
                shapes = f"{tuple(scale.shape)}, for a weight of {tuple(weight.shape)}"
                raise LoraError(
                    f"its quantisation cannot be read: the scale is {shapes}", layer=key
                )
            if count > 1:
                grid = grid.repeat_interleave(block, axis).narrow(axis, 0, size)
        matrix.mul_(grid)
        return result

    return fetch
