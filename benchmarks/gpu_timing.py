"""Timing on a GPU, for the benchmarks beside this file."""

import statistics
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from unittest.mock import patch

import torch
import triton
from triton.testing import do_bench

from lora_spectra.kernels.runtime import cards


def machine() -> str:
    return f"{torch.cuda.get_device_name()}, torch {torch.__version__}, Triton {triton.__version__}"


def all_fp32() -> AbstractContextManager[object]:
    """Within this, the kernels are those of a GeForce RTX 40."""
    processors = cards.card_of(torch.device("cuda")).processors
    return patch.object(cards, "override", cards.PROFILES[8, 9]._replace(processors=processors))


def kernel_ms(job: Callable[[], object]) -> float:
    """The median time between device events, with the L2 cache flushed before each call."""
    job()
    if (once := wall_ms(job, 1)) > 20:  # long enough that launches and the cache do not matter
        return min(once, wall_ms(job, 1))
    return do_bench(job, warmup=2, rep=max(12, 3 * once), return_mode="median")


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
