"""Compile every kernel for a GPU that is not here: python ahead_of_time.py CAPABILITY [JOB]

The kernels' own host code picks the variants; each launch is compiled instead of run, and printed
as a line of JSON. Triton's interpreter must be off.
"""

import json
import re
import sys
from contextlib import contextmanager
from unittest.mock import patch

import torch
import triton
from triton.backends.compiler import GPUTarget

from lora_spectra import kernels
from lora_spectra.kernels import dispatch
from lora_spectra.kernels.backend import select_backend
from lora_spectra.kernels.fused import card, compiler, launch, matmul, svd
from lora_spectra.kernels.fused.layout import followable
from lora_spectra.kernels.ragged import Ragged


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
        kernel = self.dispatch(tensors, only_compile=True)
        compiled[kernel.hash] = kernel

    triton.runtime.driver.set_active(_Driver(capability))
    with (
        patch.object(launch.Launch, "__call__", compile_only),
        patch.object(card, "override", card.Card(fast_float64, 132)),
        patch.object(dispatch, "_preferred", lambda device: True),
    ):
        yield compiled


def launch_everything():
    """Every kernel, with its largest tiles."""
    from lora_spectra.kernels.fused import trial

    launch.Launch(trial.trial_kernel, 1)(torch.empty(1, dtype=torch.int32))
    for shape in ((3, 3), (4096, 3), (64, 5), (16, 16), (32, 32), (64, 32), (128, 128), (512, 512)):
        kernels.batched_svd(torch.empty(1, *shape))
    kernels.batched_svd(torch.empty(1, 64, 64, dtype=torch.float64))
    points = torch.empty(1, 64, 64)
    kernels.batched_procrustes(points, points, rank=32)
    kernels.mhc_sinkhorn(torch.empty(1, 128, 128))
    kernels.l2_sinkhorn(torch.empty(8, 4096))
    x = torch.empty(2, 4096, dtype=torch.bfloat16)
    kernels.rms_norm_add_residual(x, x, x[0], 1e-6, x, x[0, :1], x[0, :1])
    backend, factor = select_backend(points.device), torch.empty(64, 64, dtype=torch.float16)
    left, right = Ragged([factor]), Ragged([factor], transposed=True)
    backend.product_svd(left, right, torch.empty(1, 1))
    backend.cross(left, left)
    matmul.matmul(points.mT, points, scaled=True)
    backend.multiply(right, points)
    backend.join([left, left], 128)
    backend.product_svd(
        *(backend.side_by_side([x] * 3, 192) for x in (left, right)), points[0, :1, :1], 8
    )


def launch_a_lopsided_cross():
    """The tiling that Triton 3.6 miscompiles when it is left to itself."""
    x, y = (Ragged([torch.empty(n, 70)], transposed=True) for n in (3, 37))
    select_backend(x.device).cross(x, y)


def launch_two_steps(order=1):
    """Kernels that call the same functions."""
    a = torch.empty(1, 64, 48)
    plan = svd._Plan(
        *a.shape, followable(a)[1], a.dtype, a.device, card.override, "basis", False, None
    )
    for step in [plan._gram(0), plan._rewrite(0)][::order]:
        step(a, a, a)


def launch_them_the_other_way_round():
    launch_two_steps(-1)


def launch_it_unguarded():
    with patch.object(compiler, "_AFFECTED", False):
        launch_a_lopsided_cross()


if __name__ == "__main__":
    capability = int(sys.argv[1])
    with compiling_for(capability, fast_float64=capability == 90) as compiled:
        globals()[sys.argv[2] if len(sys.argv) > 2 else "launch_everything"]()
    for kernel in compiled.values():
        # A thread's index times 2³¹, in 64 bits: the overflow that Triton 3.6 lets through.
        leaks = bool(re.search(r"mul\.wide\.u32.*, 2147483648;", kernel.asm["ptx"]))
        facts = {"name": kernel.name, "key": kernel.hash, "shared": kernel.metadata.shared}
        print(json.dumps({**facts, "leaks": leaks}))
