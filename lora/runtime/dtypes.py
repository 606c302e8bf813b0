"""The dtypes that a LoRA can be saved as, rounding to them, and checking for NaN and infinity."""

from collections.abc import Iterable

import torch
from torch import Tensor

from ...kernels.runtime.precision import precise as precise  # float64, on a device that has it
from ..core.errors import LoraError

DTYPES = {
    "fp32": torch.float32,
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
    "fp8": torch.float8_e4m3fn,
    "fp8_e5m2": torch.float8_e5m2,
}
_BLOCK = 2**22  # Torch has no minimum of fp8, so this many values at a time are converted to fp16.


def dtype_name(dtype: torch.dtype) -> str:
    for name, known in DTYPES.items():
        if known == dtype:
            return name
    raise LoraError(f"dtype must be one of {', '.join(map(str, DTYPES.values()))}, not {dtype!r}")


def narrow(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """`tensor.to(dtype)`, except that an overflow of fp8 gives NaN and is not silently clamped."""
    if dtype.itemsize == 1 and tensor.dtype != dtype:
        tensor = tensor.float()
        tensor = tensor.masked_fill(tensor.abs() > torch.finfo(dtype).max, torch.nan)
    return tensor.to(dtype)


def all_finite(tensors: Iterable[Tensor]) -> bool:
    """Whether no value is NaN or infinite. Unlike `isfinite`, it makes no full-size copies."""
    extremes: dict[torch.device, list[Tensor]] = {}
    for tensor in tensors:
        if tensor.is_floating_point() and tensor.numel():
            is_fp8 = tensor.dtype.itemsize == 1
            for block in map(Tensor.half, tensor.reshape(-1).split(_BLOCK)) if is_fp8 else [tensor]:
                extremes.setdefault(tensor.device, []).extend(block.aminmax())
    return all(torch.stack(values).isfinite().all() for values in extremes.values())
