"""What a new process pays on a GPU: for compiling, and for loading kernels that are compiled.

    python benchmarks/start_up.py

A resize runs in a new process with an empty Triton cache, then in another with that cache. Each
repeats it, and the difference between the first run and the second is the price of starting.
"""

import os
import subprocess
import sys
import tempfile
import time

import torch
from shaped_loras import random_lora

from lora_spectra.lora.operations.resize import resize


def first_run_seconds(rank: int) -> float:
    lora, times = random_lora("SDXL", rank, "cuda", every=10), []
    for _ in range(2):
        torch.cuda.synchronize()
        start = time.perf_counter()
        _, report = resize(lora, rank=rank // 4, dtype=torch.float16)
        times.append(time.perf_counter() - start)
        assert report["backend"] == "triton"
    return times[0] - times[1]


def main() -> None:
    from gpu_timing import machine  # imports Triton, which is part of the price
    from result_tables import print_head, print_row

    print(machine())
    print_head("resize from rank", "empty cache, s (at most 15)", "warm cache, s (at most 2)")
    for rank in (32, 128):
        with tempfile.TemporaryDirectory() as cache:
            command = [sys.executable, __file__, str(rank)]
            environment = {**os.environ, "TRITON_CACHE_DIR": cache}
            runs = [float(subprocess.check_output(command, env=environment)) for _ in range(2)]
        print_row([rank, *runs])


if __name__ == "__main__":
    if len(sys.argv) > 1:
        print(first_run_seconds(int(sys.argv[1])))
    else:
        main()
