"""Resizing and analysing LoRAs on the CPU, against plain QR on the same threads.

    [OMP_NUM_THREADS=1] python benchmarks/cpu.py [--repeats N] [FILE...]

Times are for a sample of each model's layers. Any files that are given are
resized too. Every result is checked against float64 algebra.
"""

import argparse
import compileall
import gc
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from lora_peers import plain_qr
from result_tables import print_head, print_row, verdict
from shaped_loras import Pair, excess, pairs, random_lora
from torch import Tensor

import lora_spectra
from lora_spectra import inspect, load, resize, save
from lora_spectra.lora.core.layers import Hadamard, LowRank
from lora_spectra.lora.core.value import Lora

# (model, rank, the rank to cut to, every n-th layer)
FILES = [
    ("SDXL", 32, 8, 3),
    ("SDXL", 128, 32, 11),
    ("Flux", 32, 8, 7),
    ("Flux", 128, 32, 19),
    ("SDXL", None, 16, 1),  # whole: a sample would leave one layer of each rank
]
TARGET = 1.5

# Each runs in a new process, on the files IN and OUT, and prints its CPU time less that of torch.
FRESH = """
import sys, time, numpy, torch
IN, OUT, TOUCHED = sys.argv[1:]
numpy.ones(int(TOUCHED), "u1")
start = time.process_time()
{}
print(time.process_time() - start)
"""
# Some virtual machines give free memory back to their host within seconds, and are then twenty
# times slower to fill it. Using this many bytes just before a run takes that out of its time.
TOUCHED = {"": 0, ", in memory that was just used": 2**30}
COMMAND = """
from lora_spectra.cli import main
assert main(["resize", IN, "-o", OUT, "--rank", "16", "--force", "--device", "cpu"]) == 0
"""
# This measures no error, and does not wait for the disk.
SCRIPT = """
from safetensors.torch import load_file, save_file
tensors, made = load_file(IN), {}
for up, down in [(key, key.replace("lora_B", "lora_A")) for key in tensors if "lora_B" in key]:
    left, right = torch.linalg.qr(tensors[up].float()), torch.linalg.qr(tensors[down].float().T)
    p, s, qh = torch.linalg.svd(left.R @ right.R.T)
    made[up], made[down] = (left.Q @ (p[:, :16] * s[:16])).half(), (qh[:16] @ right.Q.T).half()
save_file(made, OUT)
"""


def qr_values(layers: list[Pair], mode: str, dtype: torch.dtype = torch.float32) -> list[Tensor]:
    """Singular values by QR: the whole plain method, or with mode "r" no vectors at all."""
    spectra = []
    for up, down in layers:
        left, right = (torch.linalg.qr(x.to(dtype), mode).R for x in (up, down.T))
        core = left @ right.T
        spectra.append(torch.linalg.svdvals(core) if mode == "r" else torch.linalg.svd(core).S)
    return spectra


def inspected(lora: Lora, channels: bool) -> list[list[float]]:
    layers = inspect(lora, channels=channels, device="cpu")["layers"]
    return [x["singular_values"] for x in sorted(layers, key=lambda x: x["name"])]


def best_ms(jobs: list[Callable], check: Callable, repeats: int) -> list[float]:
    """The jobs take turns, so that a busy spell of the machine slows them alike."""
    times = [[] for _ in jobs]
    for turn in range(repeats):
        for job, own in zip(jobs, times, strict=True):
            start = time.perf_counter()
            result = job()
            own.append(1e3 * (time.perf_counter() - start))
            if turn == 0:
                check(result)
    return list(map(min, times))


def resizing(lora: Lora, cut: int, repeats: int) -> list[float]:
    inputs = [pairs(lora)]

    def check(result: list[Pair]) -> None:
        assert abs(excess(inputs, result, cut) - 1) < 1e-4

    def ours() -> list[Pair]:
        return pairs(resize(lora, rank=cut, device="cpu")[0])

    return best_ms([ours, partial(plain_qr, inputs, cut)], check, repeats)


def fresh_commands(folder: Path, touched: int, repeats: int) -> list[list[float]]:
    """The CPU seconds of each run of the command, and of the script."""
    source, out = folder / "in.safetensors", folder / "out.safetensors"
    save(random_lora("SDXL", 64, "cpu"), source, dialect="diffusers")
    # Installing does this too. Without it, PYTHONDONTWRITEBYTECODE would add 0.3 s to each run.
    compileall.compile_dir(lora_spectra.__path__[0], quiet=2)
    times = [[], []]
    for turn in range(repeats):
        for code, own in zip((COMMAND, SCRIPT), times, strict=True):
            command = [sys.executable, "-c", FRESH.format(code), source, out, str(touched)]
            own.append(float(subprocess.check_output(command).split()[-1]))
            if turn == 0:
                assert abs(excess([pairs(load(source))], pairs(load(out)), 16) - 1) < 1e-4
    return times


def loha_table() -> None:
    """One layer of 3072 × 3072, whose two parts each have a rank of 64."""
    ups = torch.randn(2, 3072, 64) * torch.logspace(-1, -2, 64)
    layer = Hadamard(*map(LowRank, ups.half(), (0.1 * torch.randn(2, 64, 3072)).half()))
    lora, dense = Lora({"layer": layer}, dtype=torch.float16), layer.dense().double()
    squares = torch.linalg.eigvalsh(dense.T @ dense).flip(0)
    print_head("a LoHa layer of 3072 × 3072", "CPU seconds", "rank", "error over the least")
    for limit in ({"rank": 16}, {"rank": 64}, {"max_error": 0.85}):
        start = time.process_time()
        small = resize(lora, **limit, device="cpu")[0].layers["layer"]
        seconds, least = time.process_time() - start, squares[small.rank :].sum().sqrt()
        print_row([limit, seconds, small.rank, f"{(dense - small.dense()).norm() / least:.4f}"])


def analysing(lora: Lora, repeats: int) -> list[float]:
    exact = qr_values(pairs(lora), "r", torch.float64)

    def check(spectra: list) -> None:
        for got, want in zip(spectra, exact, strict=True):
            assert (torch.as_tensor(got) - want).abs().max() < 1e-5 * want[0]

    ours = [partial(inspected, lora, channels) for channels in (True, False)]
    peers = [partial(qr_values, pairs(lora), mode) for mode in ("reduced", "r")]
    return best_ms(ours + peers, check, repeats)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=2)
    parser.add_argument("files", nargs="*", type=Path)
    args = parser.parse_args()
    repeats = args.repeats
    torch.manual_seed(0)
    gc.freeze()  # one full collection of torch's own objects takes as long as a small job
    print(f"{os.cpu_count()} cores, {torch.get_num_threads()} threads, torch {torch.__version__}")
    print_head("resize, ms", "ours", "plain QR", "ratio")
    analysed = []
    for model, rank, cut, every in FILES:
        lora = random_lora(model, rank, "cpu", every)
        name = f"{model}, {len(lora.layers)} layers of rank {rank or '4…128'}"
        own, plain = resizing(lora, cut, repeats)
        print_row([f"{name} → {cut}", own, plain, verdict(plain / own, TARGET)])
        whole, spectra, plain, values = analysing(lora, repeats)
        ratios = verdict(plain / whole, TARGET), verdict(values / spectra, None)
        analysed.append([name, whole, plain, ratios[0], spectra, values, ratios[1]])
    for lora in map(load, args.files):
        rank = max(layer.rank for layer in lora.layers.values())
        own, plain = resizing(lora, rank // 2, 10 * repeats)
        print_row([f"{lora.name}, rank {rank} → {rank // 2}", own, plain, verdict(plain / own, 1)])
    for condition, touched in TOUCHED.items():
        with tempfile.TemporaryDirectory() as folder:
            times = fresh_commands(Path(folder), touched, 3 * repeats)
        for pick in (min, statistics.median):
            own, plain = (1e3 * pick(x) for x in times)
            name = f"SDXL, 64 → 16, as a fresh command{condition}, CPU time, {pick.__name__}"
            print_row([name, own, plain, verdict(plain / own, TARGET)])
    bare = "without channels", "QR that forms no vectors", "ratio"
    print_head("inspect, ms", "ours", "plain QR", "ratio", *bare)
    for row in analysed:
        print_row(row)
    loha_table()


if __name__ == "__main__":
    main()
