"""The batched SVD, Procrustes and Kabsch against their fastest peers, with everyone's accuracy.

    python benchmarks/svd.py [--plot FILE.svg]

Needs a CUDA GPU. Before torch 2.12, install CuPy too: it gives the Gram peer a batched `eigh`.
"""

import argparse
import sys
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import torch
from gpu_timing import all_fp32, kernel_ms, machine
from plain_torch import Factors, gram_svd, plain_kabsch, plain_procrustes
from result_tables import print_head, print_row, verdict
from torch import Tensor

from lora_spectra.kernels import batched_procrustes, batched_svd, kabsch

sys.path.append(str(Path(__file__).parents[1] / "tests" / "support"))
from matrices import svd_errors

Shape = tuple[int, int, int]

PEERS: dict[str, Callable[[Tensor], Factors]] = {
    "gesvda": partial(torch.linalg.svd, full_matrices=False, driver="gesvda"),
    "Gram": gram_svd,
    "default": partial(torch.linalg.svd, full_matrices=False),
}
FAST = ("gesvda", "Gram")
# (shape, peers, the least ratio to the fastest of them)
TALL = [
    *[((512, 1024, n), ("gesvda",), 9) for n in (2, 3)],
    *[((512, 1024, n), FAST, 3) for n in (4, 8)],
    *[((512, 1024, n), FAST, 6 if n == 64 else 5) for n in (16, 24, 32, 48, 64, 96, 128)],
    ((512, 1024, 256), FAST, 3),
]
SQUARE = [
    *[((2**20, n, n), ("default",), 1000) for n in (2, 3)],
    *[((batch, n, n), (*FAST, "default"), 3) for batch, n in ((16384, 8), (16384, 16), (1024, 32))],
    ((1024, 64, 64), FAST, 3),
    ((1024, 128, 128), FAST, 2),
]
ODD = [
    *[(333, 777, 5), (701, 999, 27), (500, 1001, 51), (301, 1500, 101), (7, 50001, 19)],
    *[(512, 40, 1000), (1000, 333, 11), (129, 2049, 33), (250, 700, 70), (304, 3072, 40)],
]


def ill_conditioned(batch: int, m: int, n: int) -> Tensor:
    """Singular values that fall evenly, on a log scale, from 1 to 1e-6."""
    if m < n:
        return ill_conditioned(batch, n, m).mT.contiguous()
    rotation = torch.linalg.qr(torch.randn(n, n, device="cuda")).Q
    basis = batched_svd(torch.randn(batch, m, n, device="cuda"))[0]
    return basis * torch.logspace(0, -6, n, device="cuda") @ rotation


def accuracy(svd: Callable[[Tensor], Factors], a: Tensor) -> str:
    """The worse error of S and of U S Vh / how far U or V is from orthonormal; of 4 matrices."""
    try:
        factors = svd(a)
    except torch.linalg.LinAlgError:
        return "raises"
    if not all(x[:4].isfinite().all() for x in factors):
        return "NaN"
    worst = {name: x.max() for name, x in svd_errors(*(x[:4] for x in (a, *factors))).items()}
    return f"{max(worst['S'], worst['USVh']):.0e} / {max(worst['U'], worst['Vh']):.0e}"


def contest(
    shape: Shape, peers: tuple[str, ...], target: float, fp32_target: float | None = None
) -> dict[str, float]:
    """Print one row; return the times."""
    easy, hard = torch.randn(shape, device="cuda"), ill_conditioned(*shape)

    def entry(svd: Callable[[Tensor], Factors], ms: float) -> str:
        return f"{ms:.3g} ({accuracy(svd, easy)}; {accuracy(svd, hard)})"

    times = {name: kernel_ms(partial(PEERS[name], easy)) for name in peers}
    cells = [", ".join(f"{name} {entry(PEERS[name], ms)}" for name, ms in times.items())]
    best = min(times.values())
    variants = ("ours", nullcontext, target), ("all fp32", all_fp32, fp32_target)
    for name, variant, least in variants:
        with variant():
            times[name] = kernel_ms(partial(batched_svd, easy))
            slowdown = kernel_ms(partial(batched_svd, hard)) / times[name]
            cells += [entry(batched_svd, times[name]), verdict(best / times[name], least)]
            cells.append(f"{slowdown:.1f}×")
    times["one copy"] = kernel_ms(easy.clone)
    print_row([" × ".join(map(str, shape)), times["one copy"], *cells])
    return times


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
        peers = {how: partial(plain_procrustes, source, target, PEERS[how]) for how in FAST}
        ours = partial(lambda x, y: batched_procrustes(x, y)[0], source, target)
        alignment_contest(f"Procrustes, 512 × 1024 × {n}", ours, peers, target)
    source = torch.randn(65536, 64, 3, device="cuda")
    rotation = torch.linalg.matrix_exp(torch.tensor([[0, 1, 2], [-1, 0, 3], [-2, -3, 0.0]])).cuda()
    target = source @ rotation.T + 1
    peers = {
        how: partial(lambda f: plain_kabsch(source, target, f)[0], f) for how, f in PEERS.items()
    }
    alignment_contest("Kabsch, 65536 × 64 × 3", lambda: kabsch(source, target)[0], peers, rotation)


def plot(times: dict[int, dict[str, float]], path: str) -> None:
    from matplotlib import pyplot

    figure, axes = pyplot.subplots(figsize=(7, 4), layout="constrained")
    styles = {
        "gesvda": "C1s-",
        "Gram": "C4^-",
        "all fp32": "C0o:",
        "ours": "C0o-",
        "one copy": "k--",
    }
    for name, style in styles.items():
        widths = [n for n in times if name in times[n]]
        axes.loglog(widths, [times[n][name] for n in widths], style, label=name, markersize=4)
    axes.set_xticks(list(times), map(str, times))
    axes.set_xticks([], minor=True)
    axes.set(
        xlabel="N", ylabel="ms", title=f"SVD of 512 × 1024 × N, {torch.cuda.get_device_name()}"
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
    print("Each contestant: ms (error / orthonormality on Gaussian input; at condition 1e6).")
    variant = ("ratio", "time at 1e6")
    print_head("shape", "one copy", "peers", "ours", *variant, "ours, all fp32", *variant)
    tall = {row[0][2]: contest(*row) for row in TALL}
    for row in SQUARE:
        contest(*row)
    for shape in ODD:
        contest(shape, FAST, 3, 2)
    alignments()
    if path:
        plot(tall, path)


if __name__ == "__main__":
    main()
