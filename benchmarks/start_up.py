"""What a new process on four cores pays on a GPU, for SDXL LoRAs of rank 32. It needs Linux.

    python benchmarks/start_up.py

With `device="cuda"`, each job runs twice, and the difference is the price of starting: once with an
empty Triton cache, and once with the cache that this leaves. With default arguments and an empty
cache, a first job should not wait for the compiler, and a later one should find its kernels ready.
"""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from shaped_loras import random_lora

from lora_spectra import inspect, merge, resize

CORES = 4
Job = Callable[..., Any]  # gives a report
NAMES = "inspect", "resize", "merge", "tsv"


def jobs() -> list[Job]:
    torch.zeros(1, device="cuda")  # as in ComfyUI
    loras = [random_lora("SDXL", 32, "cpu") for _ in range(2)]
    return [
        partial(inspect, loras[0]),
        lambda **how: resize(loras[0], rank=8, dtype=torch.float16, **how)[1],
        lambda **how: merge(loras, rank=32, **how)[1],
        lambda **how: merge(loras, method="tsv", rank=32, **how)[1],
    ]


def timed(job: Job, **how: str) -> tuple[float, Any]:
    start, report = time.perf_counter(), job(**how)
    return time.perf_counter() - start, report


def named() -> list[float]:
    prices = []
    for job in jobs():
        (first, report), (second, _) = (timed(job, device="cuda") for _ in range(2))
        assert report["backend"] == "triton"
        prices.append(first - second)
    return prices


def by_default() -> list[float]:
    """Each job's seconds on the CPU; of its first run; and from then until the GPU has it."""
    figures = []
    for job in jobs():
        (on_cpu, wanted), (first, report) = timed(job, device="cpu"), timed(job)
        start = time.perf_counter()
        while report["backend"] != "triton":
            time.sleep(2)
            report = job()
        field = "error" if "error" in wanted else "norm"
        assert abs(report[field] / wanted[field] - 1) < 1e-4
        figures += on_cpu, first, time.perf_counter() - start
    return figures


def in_new_process(measure: Callable[[], list[float]], cache: str) -> list[float]:
    environment = {"TRITON_CACHE_DIR": cache, "OMP_NUM_THREADS": str(CORES)}
    command = [sys.executable, __file__, measure.__name__]
    return list(map(float, subprocess.check_output(command, env=os.environ | environment).split()))


def main() -> None:
    from gpu_timing import machine  # imports Triton, which is part of the price
    from result_tables import print_head, print_row

    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:CORES])
    print(machine())
    print_head("seconds", *NAMES)
    with tempfile.TemporaryDirectory() as cache:
        for name in ("cuda, empty cache", "cuda, full cache"):
            print_row([name, *in_new_process(named, cache)])
    with tempfile.TemporaryDirectory() as cache:
        figures = in_new_process(by_default, cache)
    for i, name in enumerate(("on the CPU", "by default, empty cache", "then on the GPU after")):
        print_row([name, *figures[i::3]])


if __name__ == "__main__":
    if len(sys.argv) == 1:
        main()
    else:
        print(*{"named": named, "by_default": by_default}[sys.argv[1]]())
