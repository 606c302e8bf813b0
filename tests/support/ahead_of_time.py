"""Run the kernels' host code with no GPU, compiling each launch for a named one instead."""

from contextlib import contextmanager
from unittest.mock import patch

import triton
from triton.backends.compiler import GPUTarget

from lora_spectra.kernels.fused import card, launch


class _Driver:
    def __init__(self, capability):
        self.capability = capability

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)

    def get_current_device(self):
        return self.capability  # Triton keeps its compiled kernels by device

    def get_current_stream(self, device):
        return 0


@contextmanager
def compiling_for(capability, fast_float64):
    """Yields {hash: compiled kernel}, which fills as launches are made. Outputs stay unwritten."""
    compiled = {}

    def compile_only(self, *tensors):
        kernel = self.kernel.warmup(*tensors, grid=self.grid, **self.arguments)
        compiled[kernel.hash] = kernel

    triton.runtime.driver.set_active(_Driver(capability))
    with (
        patch.object(launch.Launch, "__call__", compile_only),
        patch.object(card, "override", card.Card(fast_float64, 132)),
    ):
        yield compiled
