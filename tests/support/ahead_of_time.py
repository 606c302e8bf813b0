"""Compile every kernel for a GPU that is not here: python ahead_of_time.py CAPABILITY [JOB]

The kernels' own host code picks the variants; each launch is compiled instead of run, and printed
as a line of JSON. Triton's interpreter must be off.
"""

import json
import re
import sys
from contextlib import contextmanager, nullcontext
from unittest.mock import patch

import prone_product
import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler.code_generator import CodeGenerator

from lora_spectra import kernels
from lora_spectra.kernels.backend import select_backend
from lora_spectra.kernels.bake import Dither, add_product
from lora_spectra.kernels.branch import fused as branch
from lora_spectra.kernels.matmul.fused import matmul
from lora_spectra.kernels.ragged import Ragged
from lora_spectra.kernels.ragged.fused import lengths, roots
from lora_spectra.kernels.runtime import cards, compiler, dispatch, launch, trial
from lora_spectra.kernels.svd import derivative, fused


class _Driver:
    def __init__(self, capability):
        self.capability = capability

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)

    def get_current_device(self):
        return self.capability  # Triton keeps its compiled kernels by device

    def get_current_stream(self, device):
        return 0


_find_carries = CodeGenerator._find_carries


def _checked_carries(self, loop, before, *rest, **keywords):
    """Refuses a loop that Triton compiles to something other than what its interpreter runs.

    Triton goes through the body once, and carries only the variables that have changed. After
    `a, b = b, c`, it takes `a` for a constant if `a` and `b` were the same value before the loop.
    """
    assigned, set_value = set(), self.set_value
    with patch.object(self, "set_value", lambda name, x: (assigned.add(name), set_value(name, x))):
        found = _find_carries(self, loop, before, *rest, **keywords)
    counter = getattr(getattr(loop, "target", None), "id", None)
    lost = {x for x in assigned - {*found[0], counter} if isinstance(before.get(x), tl.tensor)}
    assert not lost, f"the loop assigns to {lost}, which Triton would not carry"
    return found


@contextmanager
def compiling_for(capability):
    """Yields the list of compiled kernels that are launched. Their outputs stay unwritten."""
    launched = []

    def runner(kernel, grid):
        return lambda *arguments, stream: launched.append(kernel)

    triton.runtime.driver.set_active(_Driver(capability))
    card = cards.PROFILES[divmod(capability, 10)]._replace(processors=132)
    with (
        patch.object(triton.compiler.CompiledKernel, "__getitem__", runner),
        patch.object(torch.cuda, "current_device", lambda: -1),  # as a CPU tensor has it
        patch.object(torch.cuda, "device", lambda device: nullcontext()),
        patch.object(cards, "override", card),
        patch.object(CodeGenerator, "_find_carries", _checked_carries),
        patch.object(dispatch, "_preferred", lambda device: True),
    ):
        yield launched


def launch_everything():
    """Every kernel, with its largest tiles."""
    launch.Launch(trial.trial_kernel, 1)(torch.empty(1, dtype=torch.int32))
    small = (3, 3), (4096, 3), (64, 5), (16, 16), (32, 32), (64, 32)
    for shape in (*small, (64, 64), (256, 64), (384, 128), (2048, 1024)):
        kernels.batched_svd(torch.empty(1, *shape))
    for shape in ((256, 64), (256, 256)):
        factors = kernels.batched_svd(torch.empty(1, *shape, dtype=torch.float64))
    derivative.backward(*factors, *factors)
    points = torch.empty(1, 64, 64)
    kernels.batched_procrustes(points, points, rank=32)
    kernels.mhc_sinkhorn(torch.empty(1, 128, 128))
    kernels.l2_sinkhorn(torch.empty(8, 4096))
    x = torch.empty(2, 4096, dtype=torch.bfloat16)
    kernels.rms_norm_add_residual(x, x, x[0], 1e-6, x, x[0, :1], x[0, :1])
    dither = Dither(*torch.empty(2, 64, dtype=torch.int32))
    for dtype in (torch.bfloat16, torch.float8_e4m3fn):
        weight = points[0].to(dtype)
        add_product(weight, points[0], points[0], weight, dither, fused=True)
    for rank in (160, branch.MOST_RANK):
        half = torch.empty(256, rank, dtype=torch.bfloat16)
        if branch.takes(half, half):
            branch.add_branch(half, half, torch.empty(rank), half[:rank])
    backend, factor = select_backend(points.device), torch.empty(64, 64, dtype=torch.float16)
    left, right = Ragged([factor]), Ragged([factor], transposed=True)
    backend.product_svd(left, right, torch.empty(1, 1))
    backend.cross(left, left)
    made = backend.multiply(Ragged([factor.bfloat16()], width=512), torch.empty(1, 512, 512))
    backend.rounding_crosses(made, made.over(made.buffer.half()))
    lengths.row_lengths(points)
    matmul(points.mT, points, scaled=True)
    backend.multiply(right, points)
    backend.join([left, left], 128)
    sides = [backend.side_by_side([x] * 3, 192) for x in (left, right)]
    roots.roots(*sides)
    roots.roots(*[Ragged([torch.empty(128, 128)], transposed=x) for x in (False, True)])
    backend.multiply(sides[0], torch.empty(1, 192, 32))


def launch_a_prone_product():
    x = torch.empty(9)[1:]
    launch.Launch(prone_product.product, 1, m=3, n=37, depth=70)(x, x, x)


def launch_a_loop_that_triton_gets_wrong():
    launch.Launch(prone_product.last_but_one, 1, n=3)(torch.empty(4))


def launch_two_steps(order=1):
    """Kernels that call the same functions."""
    a, problem = fused._problem(torch.empty(1, 64, 48), 0, False, None)
    tall = fused.Tall(problem)
    for step in [tall._gram(0), tall._rewrite(1)][::order]:
        step.dispatch((a,) * 6, only_compile=True)  # here, so that no thread changes the order
        step(*(a,) * 6)


def launch_them_the_other_way_round():
    launch_two_steps(-1)


def launch_it_unguarded():
    compiler._AFFECTED = False
    launch_a_prone_product()


def launch_on_other_tensors():
    """One prepared launch, on two dtypes, off alignment, and as at first."""
    step, x = launch.Launch(trial.trial_kernel, 1), torch.empty(8, dtype=torch.int32)
    for tensor in (x, x.float(), x[1:], x):
        step(tensor)


def launch_while_another_card_is_current():
    """The tensors are on card -1. Each launch notes which card is current as it goes."""
    current, seen = [1], []

    @contextmanager
    def switched(device):
        current.append(device if isinstance(device, int) else -1)
        yield
        current.pop()

    def stream(self, device):
        seen.append(current[-1])

    with (
        patch.object(torch.cuda, "current_device", lambda: current[-1]),
        patch.object(torch.cuda, "device", switched),
        patch.object(_Driver, "get_current_stream", stream),
    ):
        launch.Launch(trial.trial_kernel, 1)(torch.empty(1, dtype=torch.int32))
    assert set(seen) <= {-1} and current == [1]


def launch_what_the_card_refuses():
    """The kernel compiles, but loading it fails, as it does where shared memory is short."""

    def refuse(kernel, grid):
        raise triton.OutOfResources(2, 1, "shared memory")

    step, x = launch.Launch(trial.trial_kernel, 1), torch.empty(1, dtype=torch.int32)
    with patch.object(triton.compiler.CompiledKernel, "__getitem__", refuse):
        step(x)


if __name__ == "__main__":
    with compiling_for(int(sys.argv[1])) as launched:
        launch.compiled_together(
            globals()[sys.argv[2] if len(sys.argv) > 2 else "launch_everything"]
        )
    for kernel in launched:
        # A thread's index times 2³¹, in 64 bits: the overflow that Triton 3.6 lets through.
        leaks = bool(re.search(r"mul\.wide\.u32.*, 2147483648;", kernel.asm["ptx"]))
        facts = {"name": kernel.name, "key": kernel.hash, "shared": kernel.metadata.shared}
        print(json.dumps({**facts, "leaks": leaks}))
