"""What differs between GPUs, as far as the kernels care."""

from dataclasses import dataclass
from functools import cache

import torch

# A100, H100 and B200. Every other card runs float64 at 1/32 of float32 or less, and three TF32
# products no faster than one plain float32 product.
_DATA_CENTRE = {(8, 0), (9, 0), (10, 0)}


@dataclass(frozen=True)
class Card:
    fast_float64: bool
    processors: int

    def precision(self, dtype: torch.dtype, scaled: bool = False) -> str:
        """The fastest way of `tiles.dot` that is as exact as the dtype; `scaled` for float16."""
        if not self.fast_float64 or dtype != torch.float32:
            return "ieee"
        return "fp16x3" if scaled else "tf32x3"


@cache
def _detect(device: torch.device) -> Card:
    if device.type != "cuda":  # Triton's interpreter
        return Card(fast_float64=True, processors=1)
    found = torch.cuda.get_device_properties(device)
    return Card((found.major, found.minor) in _DATA_CENTRE, found.multi_processor_count)


# Set by tests and benchmarks to run one card's kernels on another.
override: Card | None = None


def card_of(device: torch.device) -> Card:
    return override or _detect(device)
