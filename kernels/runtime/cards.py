"""All that differs between GPUs, as far as the kernels care."""

from functools import cache
from typing import NamedTuple

import torch


class Card(NamedTuple):
    fast_float64: bool  # without it, float64 runs at 1/32 of float32 or less
    fp8: bool  # whether a kernel can read and write it
    shared_kilobytes: int  # the shared memory that one program may have
    tensor_cores: bool = True  # that Triton uses
    processors: int = 1

    def precision(self, dtype: torch.dtype, scaled: bool = False) -> str:
        """The fastest way of `tiles.dot` that is as exact as the dtype; `scaled` for float16."""
        if not self.tensor_cores or dtype != torch.float32:
            return "ieee"
        return "fp16x3" if scaled else "tf32x3"


# By compute capability. `auto` takes torch on a card older than the first.
PROFILES = {
    (7, 5): Card(fast_float64=False, fp8=False, shared_kilobytes=64, tensor_cores=False),  # RTX 20
    (8, 0): Card(fast_float64=True, fp8=False, shared_kilobytes=163),  # A100
    (8, 6): Card(fast_float64=False, fp8=False, shared_kilobytes=99),  # RTX 30
    (8, 9): Card(fast_float64=False, fp8=True, shared_kilobytes=99),  # RTX 40
    (9, 0): Card(fast_float64=True, fp8=True, shared_kilobytes=227),  # H100
    (10, 0): Card(fast_float64=True, fp8=True, shared_kilobytes=227),  # B200
    (12, 0): Card(fast_float64=False, fp8=True, shared_kilobytes=99),  # RTX 50
}
# Set by tests and benchmarks to run one card's kernels on another.
override: Card | None = None


def profile(capability: tuple[int, int]) -> Card:
    """A card that is not listed is like the one before it, but is not trusted with float64."""
    before = max((known for known in PROFILES if known <= capability), default=min(PROFILES))
    return PROFILES.get(capability) or PROFILES[before]._replace(fast_float64=False)


@cache
def _detect(device: torch.device) -> Card:
    if device.type != "cuda":  # Triton's interpreter
        return PROFILES[8, 0]
    found = torch.cuda.get_device_properties(device)
    return profile((found.major, found.minor))._replace(processors=found.multi_processor_count)


def card_of(device: torch.device) -> Card:
    return override or _detect(device)
