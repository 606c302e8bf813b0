"""The batched SVD, Procrustes and Kabsch against their fastest peers, with everyone's accuracy.

    python benchmarks/svd.py [--plot FILE.svg]

Needs a CUDA GPU. Install CuPy too: its batched `eigh` can make the fastest peer.
"""

import argparse
import math
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from gpu_timing import all_fp32, kernel_ms, machine
from plain_torch import Factors, plain_kabsch, plain_procrustes, svd_peers
from result_tables import print_head, print_row, verdict
from torch import Tensor

from lora_spectra.kernels import batched_procrustes, batched_svd, kabsch

sys.path.append(str(Path(__file__).parents[1] / "tests" / "support"))
from matrices import svd_errors

Shape = tuple[int, int, int]

CONDITIONS = 1, 100, 10_000  # 1 stands for plain Gaussian matrices
# Each shape's least ratio to the fastest peer, at each condition.
TALL = {
    **dict.fromkeys((2, 3, 4, 8), (3, 3, 2.5)),
    16: (5, 4, 3),
    32: (4, 3.5, 2.5),
    48: (3, 3, 2.5),
    64: (7, 6, 5),
    96: (3, 3, 2.5),
    128: (8, 7, 5),
    256: (6, 5, 4),
}
OTHERS = {(64, 2048, 512): (3, 3, 3), (304, 128, 128): (4, 4, 4)} | dict.fromkeys(
    [
        *[(2**15, 3, 3), (16384, 8, 8), (16384, 16, 16), (1024, 32, 32), (1024, 64, 64)],
        *[(333, 777, 5), (701, 999, 27), (500, 1001, 51), (301, 1500, 101), (7, 50001, 19)],
        *[(512, 40, 1000), (1000, 333, 11), (129, 2049, 33), (250, 700, 70), (304, 3072, 40)],
    ],
    (3, 3, 2.5),
)


def conditioned(batch: int, m: int, n: int, condition: float) -> Tensor:
    """Gaussian matrices, times values that fall evenly on a log scale, times a rotation."""
    if m < n:
        return conditioned(batch, n, m, condition).mT.contiguous()
    rotation, values = torch.linalg.qr(torch.randn(n, n)).Q, condition ** -torch.linspace(0, 1, n)
    return torch.randn(batch, m, n, device="cuda") @ (values[:, None] * rotation).cuda()


class Entry(NamedTuple):
    ms: float
    name: str
    error: float  # the worst of S, of U S Vh, and of how far U and V are from orthonormal


def measure(name: str, svd: Callable[[Tensor], Factors], a: Tensor) -> Entry:
    """The error is that of the first matrix. A contestant that raises takes forever."""
    try:
        factors = svd(a)
    except RuntimeError:
        return Entry(math.inf, name, math.inf)
    errors = svd_errors(*(x[:1] for x in (a, *factors))).values()
    error = max(x.nan_to_num(math.inf, math.inf).item() for x in errors)
    return Entry(kernel_ms(partial(svd, a)), name, error)


def contest(shape: Shape, targets: Sequence[float]) -> dict[str, float]:
    """Prints one row, and returns the times at a condition of 100.

    The fastest peer counts however wrong its result is.
    """
    peers, ours, single = [], [], []
    for condition in CONDITIONS:
        a = conditioned(*shape, condition)
        peers.append(min(measure(*peer, a) for peer in svd_peers(*shape[1:]).items()))
        ours.append(measure("ours", batched_svd, a))
        with all_fp32():
            single.append(measure("all fp32", batched_svd, a))
    copy, results = kernel_ms(a.clone), zip(peers, ours, targets, strict=True)
    print_row(
        [
            " × ".join(map(str, shape)),
            copy,
            "; ".join(f"{x.name} {x.ms:.3g} ({x.error:.0e})" for x in peers),
            *(", ".join(f"{x.ms:.3g}" for x in entries) for entries in (ours, single)),
            ", ".join(verdict(peer.ms / own.ms, least) for peer, own, least in results),
            f"{max(x.error for x in ours + single):.0e}",
        ]
    )
    return {
        "fastest peer": peers[1].ms,
        "all fp32": single[1].ms,
        "ours": ours[1].ms,
        "one copy": copy,
    }


def gradients() -> None:
    print_head("512 × 1024 ×", "forward, ms", "with the gradient of U, S and Vh", "ratio")
    for n in (16, 32, 64, 128, 256):
        a = conditioned(512, 1024, n, 100)
        forward, grads = (
            kernel_ms(partial(batched_svd, a)),
            [*map(torch.randn_like, batched_svd(a))],
        )
        a.requires_grad_()
        both = kernel_ms(lambda a=a, grads=grads: torch.autograd.grad(batched_svd(a), a, grads))
        print_row([n, forward, both, f"{both / forward:.1f}× (at most 3)"])


def alignment_contest(
    name: str, ours: Callable[[], Tensor], peers: dict[str, Callable[[], Tensor]], right: Tensor
) -> None:
    def entry(job: Callable[[], Tensor], ms: float) -> str:
        return f"{ms:.3g} ({(job() - right).abs().max() / right.abs().max():.0e})"

    times, own = {how: kernel_ms(job) for how, job in peers.items()}, kernel_ms(ours)
    others = ", ".join(f"{how} {entry(peers[how], ms)}" for how, ms in times.items())
    print_row([name, others, entry(ours, own), verdict(min(times.values()) / own, 3)])


def alignments() -> None:
    print_head("job", "plain torch, by its SVD: ms (error)", "ours", "ratio")
    for n in (32, 64):
        source = torch.randn(512, 1024, n, device="cuda")
        rotation = torch.linalg.qr(torch.randn(24, 24, device="cuda")).Q
        target = source @ torch.block_diag(rotation, torch.eye(n - 24, device="cuda")) + 1
        peers = {
            how: partial(plain_procrustes, source, target, svd)
            for how, svd in svd_peers(min(n, 32), min(n, 32)).items()
        }
        ours = partial(lambda x, y: batched_procrustes(x, y)[0], source, target)
        alignment_contest(f"Procrustes, 512 × 1024 × {n}", ours, peers, target)
    source = torch.randn(65536, 64, 3, device="cuda")
    rotation = torch.linalg.matrix_exp(torch.tensor([[0, 1, 2], [-1, 0, 3], [-2, -3, 0.0]])).cuda()
    target = source @ rotation.T + 1
    peers = {
        how: partial(lambda f: plain_kabsch(source, target, f)[0], f)
        for how, f in svd_peers(3, 3).items()
    }
    alignment_contest("Kabsch, 65536 × 64 × 3", lambda: kabsch(source, target)[0], peers, rotation)


def plot(times: dict[int, dict[str, float]], path: str) -> None:
    from matplotlib import pyplot

    figure, axes = pyplot.subplots(figsize=(7, 4), layout="constrained")
    styles = {"fastest peer": "C1s-", "all fp32": "C0o:", "ours": "C0o-", "one copy": "k--"}
    for name, style in styles.items():
        axes.loglog(list(times), [x[name] for x in times.values()], style, label=name, markersize=4)
    axes.set_xticks(list(times), map(str, times))
    axes.set_xticks([], minor=True)
    axes.set(
        xlabel="N",
        ylabel="ms",
        title=f"SVD of 512 × 1024 × N at a condition of 100, {torch.cuda.get_device_name()}",
    )
    axes.legend()
    with pyplot.rc_context({"svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plot", metavar="FILE", help="draw the times for 512 × 1024 × N")
    path = parser.parse_args().plot
    torch.manual_seed(0)
    print(machine())
    print(f"Times are in ms, at the conditions {CONDITIONS}. A peer's error is in brackets.")
    print_head("shape", "one copy", "fastest peer", "ours", "all fp32", "ratio", "our worst error")
    tall = {n: contest((512, 1024, n), targets) for n, targets in TALL.items()}
    for shape, targets in OTHERS.items():
        contest(shape, targets)
    gradients()
    alignments()
    if path:
        plot(tall, path)


if __name__ == "__main__":
    main()
