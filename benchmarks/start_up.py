"""What a new process pays on a GPU: for compiling, and for loading kernels that are compiled.

    python benchmarks/start_up.py

A resize runs in a new process with an empty Triton cache, then in another with that cache. Each
repeats it, and the difference between the first run and the second is the price of starting.

A third process has an empty cache too, and a LoRA on the CPU. With default arguments its first
resize should not wait for the compiler, and a later one should find the kernels ready.
"""

import os
import subprocess
import sys
import tempfile
import time
from functools import partial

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


def first_use() -> list[float]:
    """The seconds of the job on the CPU, of its first run by default, and until the GPU has it."""
    torch.zeros(1, device="cuda")
    job = partial(resize, random_lora("SDXL", 32, "cpu"), rank=8, dtype=torch.float16)
    times, errors = [], []
    for device in ("cpu", "auto"):
        start = time.perf_counter()
        errors.append(job(device=device)[1]["error"])
        times.append(time.perf_counter() - start)
    while (report := job()[1])["backend"] != "triton":
        time.sleep(1)
    assert abs(report["error"] / errors[0] - 1) < 1e-4
    return [*times, time.perf_counter() - start]


def in_new_process(argument: str, cache: str) -> list[float]:
    command, environment = [sys.executable, __file__, argument], {"TRITON_CACHE_DIR": cache}
    return list(map(float, subprocess.check_output(command, env=os.environ | environment).split()))


def main() -> None:
    from gpu_timing import machine  # imports Triton, which is part of the price
    from result_tables import print_head, print_row

    print(machine())
    print_head("resize from rank", "empty cache, s (at most 15)", "warm cache, s (at most 2)")
    for rank in (32, 128):
        with tempfile.TemporaryDirectory() as cache:
            print_row([rank, *in_new_process(str(rank), cache), *in_new_process(str(rank), cache)])
    print_head("on the CPU, s", "by default, with an empty cache", "on the GPU after")
    with tempfile.TemporaryDirectory() as cache:
        print_row(in_new_process("default", cache))


if __name__ == "__main__":
    if len(sys.argv) == 1:
        main()
    elif sys.argv[1] == "default":
        print(*first_use())
    else:
        print(first_run_seconds(int(sys.argv[1])))
