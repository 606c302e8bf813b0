"""The number formats of saved factors, and values that are no numbers."""

from collections.abc import Iterable

import torch
from torch import Tensor

from ..core.errors import LoraError

DTYPES = {
    "fp32": torch.float32,
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
    "fp8": torch.float8_e4m3fn,
    "fp8_e5m2": torch.float8_e5m2,
}
_BLOCK = 2**22


def dtype_name(dtype: torch.dtype) -> str:
    for name, known in DTYPES.items():
        if known == dtype:
            return name
    raise LoraError(f"dtype must be one of {', '.join(map(str, DTYPES.values()))}, not {dtype!r}")


def narrow(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """The tensor in this dtype, with what overflows not finite: a plain cast to fp8 may clamp."""
    if dtype.itemsize == 1 and tensor.dtype != dtype:
        tensor = tensor.float()
        tensor = tensor.masked_fill(tensor.abs() > torch.finfo(dtype).max, torch.nan)
    return tensor.to(dtype)


def all_finite(tensors: Iterable[Tensor]) -> bool:
    """One pass over each tensor, with no copy of its size, and one wait for a GPU."""
    ends: dict[torch.device, list[Tensor]] = {}
    for tensor in tensors:
        if tensor.is_floating_point() and tensor.numel():
            narrowest = tensor.dtype.itemsize == 1
            blocks = map(Tensor.half, tensor.reshape(-1).split(_BLOCK)) if narrowest else [tensor]
            for block in blocks:
                ends.setdefault(tensor.device, []).extend(block.aminmax())
    return all(torch.stack(found).isfinite().all() for found in ends.values())
