"""Timing on a GPU, and tables of the results, for the benchmarks beside this file."""

import statistics
import time
from collections.abc import Callable, Sequence

import torch
import triton
from triton.testing import do_bench


def machine() -> str:
    return f"{torch.cuda.get_device_name()}, torch {torch.__version__}, Triton {triton.__version__}"


def kernel_ms(job: Callable[[], object]) -> float:
    """The median time between device events, with the L2 cache flushed before each call."""
    job()
    if (once := wall_ms(job, 1)) > 20:  # long enough that launches and the cache do not matter
        return min(once, wall_ms(job, 1))
    return do_bench(job, warmup=5, rep=40, return_mode="median")


def wall_ms(job: Callable[[], object], repeats: int = 7) -> float:
    """The median time of a whole call, Python included, from an idle device to an idle device."""
    times = []
    for _ in range(repeats):
        torch.cuda.synchronize()
        start = time.perf_counter()
        job()
        torch.cuda.synchronize()
        times.append(1e3 * (time.perf_counter() - start))
    return statistics.median(times)


def print_row(cells: Sequence[object]) -> None:
    print(
        "| " + " | ".join(f"{c:.3g}" if isinstance(c, float) else str(c) for c in cells) + " |",
        flush=True,
    )


def print_head(*names: str) -> None:
    print()
    print_row(names)
    print("|" + "---|" * len(names))


def verdict(ratio: float, target: float | None) -> str:
    figure = f"{ratio:.{2 if ratio < 2 else 1 if ratio < 100 else 0}f}×"
    if target is None:
        return figure
    return f"{figure} ({'≥' if ratio >= target else 'MISSED'} {target:g})"
