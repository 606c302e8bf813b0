"""The Sinkhorn and RMS norm kernels against torch, and what `compatible_linear` changes.

    python benchmarks/row_kernels.py

Each time is followed by the result's largest error against float64, relative to its largest entry.
"""

from collections.abc import Callable
from functools import partial

import torch
from gpu_timing import kernel_ms, machine
from result_tables import print_head, print_row, verdict
from torch import Tensor
from torch.nn import functional

from lora_spectra import kernels
from lora_spectra.kernels.sinkhorn import reference as eager

Job = Callable[[], Tensor]


def contest(
    name: str, exact: Tensor, ours: Job, peers: dict[str, tuple[Job, float | None]]
) -> None:
    """`peers` gives each one's job, and the least ratio to it."""

    def entry(job: Job) -> tuple[float, str]:
        error = (job() - exact).abs().max() / exact.abs().max()
        ms = kernel_ms(job)
        return ms, f"{ms:.3g} ({error:.0e})"

    own, cell = entry(ours)
    for peer, (job, target) in peers.items():
        ms, peer_cell = entry(job)
        print_row([name, cell, peer, peer_cell, verdict(ms / own, target)])


def l2_by_squares(x: Tensor) -> Tensor:
    """Not the contract's formula but the same result: square once, then matrix-vector products."""
    squares, columns, aim = x * x, x.new_ones(x.shape[1]), x.shape[0] / x.shape[1]
    for _ in range(8):
        columns = aim / ((1 / (squares @ columns)) @ squares)
    return x * columns.sqrt() * (x.shape[1] / (squares @ columns)).sqrt()[:, None]


def sinkhorn() -> None:
    for shape in ((65536, 4, 4), (1024, 32, 32)):
        x, plain = (
            torch.randn(shape, device="cuda"),
            partial(eager.mhc_sinkhorn, repeat=10, eps=1e-6),
        )
        compiled = torch.compile(plain, dynamic=False)
        peers = {"eager": (partial(plain, x), 10), "torch.compile": (partial(compiled, x), 1)}
        name = "mhc_sinkhorn, " + " × ".join(map(str, shape))
        contest(name, plain(x.double()), partial(kernels.mhc_sinkhorn, x), peers)

    def balance(x: Tensor) -> Tensor:
        return eager.l2_sinkhorn(x, 8, 1e-20, 128**0.5)[0]

    x = torch.randn(131072, 128, device="cuda")
    peers = {
        "eager": (partial(balance, x), 4),
        "torch.compile": (partial(torch.compile(balance), x), 1),
        "eager, on the squares": (partial(l2_by_squares, x), None),
    }
    contest(
        "l2_sinkhorn, 131072 × 128", balance(x.double()), lambda: kernels.l2_sinkhorn(x)[0], peers
    )


def rms_norm() -> None:
    x, start = torch.randn(2, 16384, 4096, device="cuda", dtype=torch.bfloat16)
    weight, out, residual = x[0].clone(), torch.empty_like(x), start.clone()

    def plain(rows: Tensor) -> Tensor:
        return functional.rms_norm(rows, (4096,), weight.to(rows.dtype), 1e-6)

    def ours() -> Tensor:
        kernels.rms_norm(x, weight, out, 1e-6)
        return out

    def ours_adding() -> Tensor:
        kernels.rms_norm_add_residual(x, residual, weight, 1e-6, out)
        return out

    peers = {"F.rms_norm": (partial(plain, x), 1)}
    contest("rms_norm, 16384 × 4096", plain(x.double()), ours, peers)
    exact = plain(start.double() + x)
    peers = {"add_ and F.rms_norm": (lambda: plain(start.add_(x)), 1)}
    contest("rms_norm_add_residual", exact, ours_adding, peers)
    copy = kernel_ms(lambda: out.copy_(x))
    for name, job, copies in (("rms_norm", ours, 1), ("rms_norm_add_residual", ours_adding, 2)):
        own = kernel_ms(job)
        print_row(
            [
                name,
                own,
                "a copy of as many bytes",
                copies * copy,
                verdict(copies * copy / own, 0.85),
            ]
        )


def gemm_shapes() -> None:
    """Whether a bf16 product has the same bits when fewer outputs, or fewer rows, are asked for."""
    print_head(
        "bf16 rows × in × out", "call", "ms", "differ, a quarter of the outputs", "of the rows"
    )
    for rows, size, outputs in ((128, 12288, 4096), (4096, 3070, 4096)):
        x = torch.randn(rows, size, device="cuda", dtype=torch.bfloat16)
        weight = torch.randn(outputs, size, device="cuda", dtype=torch.bfloat16)
        shaped = partial(kernels.compatible_linear, output_chunk_size=1024, input_alignment=64)
        for name, linear in (("F.linear", functional.linear), ("compatible_linear", shaped)):
            whole = linear(x, weight)
            parts = (
                linear(x, weight[:1024]) != whole[:, :1024],
                linear(x[: rows // 4], weight) != whole[: rows // 4],
            )
            shares = [f"{part.float().mean():.2%}" for part in parts]
            print_row(
                [
                    f"{rows} × {size} × {outputs}",
                    name,
                    kernel_ms(partial(linear, x, weight)),
                    *shares,
                ]
            )


def main() -> None:
    torch.manual_seed(0)
    print(machine())
    print_head("kernel", "ours, ms", "peer", "ms", "ratio")
    sinkhorn()
    rms_norm()
    gemm_shapes()


if __name__ == "__main__":
    main()
