"""Resizing and merging whole LoRAs on a GPU: from factors, from file to file, in little memory.

    python benchmarks/whole_files.py factors|ranks|files|memory|large

Each time is followed by the result's error over the least possible, from float64 dense algebra.
"""

import argparse
import contextlib
import io
import math
import tempfile
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from gpu_timing import all_fp32, machine, wall_ms
from lora_peers import Inputs, dense_lowrank, grouped, peft_merge, plain_qr
from result_tables import print_head, print_row, verdict
from safetensors.torch import load_file, save_file
from shaped_loras import Pair, excess, pairs, random_lora

from lora_spectra import Lora, load, merge, resize, save
from lora_spectra.cli import main as command_line
from lora_spectra.lora.core.layers import map_factors

# (model, rank, the rank to cut to, the least ratio to plain QR)
FILES = [
    ("SDXL", 32, 8, 50),
    ("SDXL", 128, 32, 100),
    ("Flux", 32, 8, 50),
    ("Flux", 128, 32, 100),
    ("SDXL", None, 16, 50),
]


def title(model: str, rank: int | None, cut: int) -> str:
    return f"{model}, {rank or '4…128'} → {cut}"


class Entry(NamedTuple):
    ms: float | None  # None for a contestant that raised
    cell: str

    def against(self, ours: "Entry", target: float) -> list[str]:
        return [self.cell, verdict(self.ms / ours.ms, target) if self.ms and ours.ms else ""]


def median_ms(job: Callable[[], object]) -> float:
    """Of 3 to 21 calls of a warm job, in about a third of a second. One call, if it is longer."""
    once = wall_ms(job, 1)
    return once if once > 300 else wall_ms(job, min(21, max(3, int(300 / once))))


def ours(loras: list[Lora], cut: int, backend: str = "triton") -> Entry:
    verb, given = (resize, loras[0]) if len(loras) == 1 else (merge, loras)
    job = partial(verb, given, backend="auto" if backend == "triton" else backend)
    result, report = job(rank=cut)
    assert report["backend"] == backend
    error = excess(list(map(pairs, loras)), pairs(result), cut)
    ms = median_ms(partial(job, rank=cut))
    return Entry(ms, f"{ms:.1f} ({error:.4f})")


def whole(peer: Callable[[], list[Pair]], inputs: Inputs, cut: int) -> Entry:
    error, ms = excess(inputs, peer(), cut), median_ms(peer)
    return Entry(ms, f"{ms:.1f} ({error:.4f})")


def sampled(
    prepare: Callable[[Inputs], Callable[[], list[Pair]]], inputs: Inputs, cut: int, every: int
) -> Entry:
    """A peer that goes layer by layer, timed on one in `every` of each shape and scaled to all."""
    shapes, ms, taken, results = defaultdict(list), 0.0, [], []
    for i, (up, down) in enumerate(inputs[0]):
        shapes[len(up), down.shape[1]].append(i)
    prepare([x[:1] for x in inputs])()  # loads its libraries
    for rows in shapes.values():
        some = rows[::every]
        job = prepare([[x[i] for i in some] for x in inputs])
        ms += wall_ms(lambda job=job: results.extend(job()), 1) * len(rows) / len(some)
        taken += some
    error = excess([[x[i] for i in taken] for x in inputs], results, cut)
    return Entry(ms, f"{ms:.0f} ({error:.4f})")


def unless_it_raises(measure: Callable[..., Entry], *arguments: object) -> Entry:
    try:
        return measure(*arguments)
    except (RuntimeError, ImportError) as error:
        return Entry(None, f"raises {type(error).__name__}: {str(error).splitlines()[0][:60]}")


def best_driver(inputs: Inputs, cut: int) -> str:
    sample = [x[:: math.ceil(len(x) / 3)] for x in inputs]

    def ms(driver: str) -> float:
        with contextlib.suppress(torch.linalg.LinAlgError):
            return min(wall_ms(partial(plain_qr, sample, cut, driver), 1) for _ in range(2))
        return math.inf

    return min(("gesvd", "gesvdj", "gesvda"), key=ms)


def from_factors(loras: list[Lora], cut: int, target: int, every: int, peft: bool) -> list[str]:
    inputs, own = list(map(pairs, loras)), ours(loras, cut)
    with all_fp32():
        single = ours(loras, cut)
    bare, driver = ours(loras, cut, "torch"), best_driver(inputs, cut)
    plain = unless_it_raises(
        sampled, lambda x: partial(plain_qr, x, cut, driver), inputs, cut, every
    )
    group = unless_it_raises(whole, partial(grouped, inputs, cut), inputs, cut)
    today = ""
    if len(loras) == 1:
        dense = unless_it_raises(
            sampled, lambda x: partial(dense_lowrank, x, cut), inputs, cut, every
        )
        today = f"svd_lowrank {dense.cell}"
    elif peft:  # a layer takes it up to seconds, so one of each shape
        prepare = partial(peft_merge, rank=cut)
        today = f"PEFT {unless_it_raises(sampled, prepare, inputs, cut, len(inputs[0])).cell}"
    slower = f"{single.ms / own.ms:.2f}× (at most 1.5)" if single.ms and own.ms else ""
    peers = *plain.against(own, target), *group.against(own, 2), today
    return [own.cell, *peers, single.cell, slower, bare.cell, plain.against(bare, 10)[1]]


def factors_table(every: int, only: str) -> None:
    peers = "plain QR", "ratio", "grouped", "ratio", "today's tools"
    variants = "all fp32", "over ours", "without Triton", "plain QR over that"
    print_head("factors on the GPU, ms", "ours", *peers, *variants)
    for model, rank, cut, target in FILES:
        for verb, count in (("resize", 1), ("merge three", 3)):
            if only in (name := f"{verb} {title(model, rank, cut)}"):
                loras = [random_lora(model, rank, "cuda") for _ in range(count)]
                # PEFT's time does not depend on the rank.
                print_row([name, *from_factors(loras, cut, target, every, peft=rank == 32)])


def ranks_table() -> None:
    """At rank 1,024 it takes one layer in four."""
    print_head("Flux to an error of 0.1, ms: rank", "layers", "ours", "all fp32", "over ours")
    for rank in (16, 32, 64, 128, 256, 384, 512, 1024):
        lora, entries = random_lora("Flux", rank, "cuda", 4 if rank > 512 else 1), []
        for variant in (contextlib.nullcontext, all_fp32):
            with variant():
                job = partial(resize, lora, max_error=0.1)
                error = excess_at_own_ranks(pairs(lora), pairs(job()[0]))
                entries.append((median_ms(job), error))
        cells = [f"{ms:.1f} ({error:.4f})" for ms, error in entries]
        print_row([rank, len(lora.layers), *cells, f"{entries[1][0] / entries[0][0]:.2f}×"])


def excess_at_own_ranks(given: list[Pair], result: list[Pair]) -> float:
    """The worse of the first and the last layer."""
    return max(
        excess([[(given[i][0].cuda(), given[i][1].cuda())]], [result[i]], len(result[i][1]))
        for i in (0, -1)
    )


def file_to_file(name: str, lora: Lora, cut: int, folder: Path) -> list[object]:
    source, out, copy = (folder / f"{stem}.safetensors" for stem in ("in", "out", "copy"))
    save(lora, source, force=True)

    options = ("--force", "--device", "cuda")

    def command() -> None:
        with contextlib.redirect_stdout(io.StringIO()):
            command_line(["resize", str(source), "-o", str(out), "--rank", str(cut), *options])

    command()
    error = excess([pairs(load(source, device="cuda"))], pairs(load(out)), cut)
    written = load_file(out, "cuda")

    def only_bytes() -> None:
        load_file(source, "cuda")
        save_file({key: tensor.cpu() for key, tensor in written.items()}, copy)

    own, bare = wall_ms(command, 3), wall_ms(only_bytes, 3)
    sizes = f"{source.stat().st_size / 1e6:.0f} → {out.stat().st_size / 1e6:.0f}"
    return [name, sizes, f"{own:.0f} ({error:.4f})", f"{bare:.0f}", verdict(bare / own, 1)]


def files_table() -> None:
    print_head("resize, file to file", "MB", "ours, ms", "safetensors alone", "ratio")
    for model, rank, cut, _ in FILES:
        with tempfile.TemporaryDirectory() as folder:
            lora = random_lora(model, rank, "cuda")
            print_row(file_to_file(title(model, rank, cut), lora, cut, Path(folder)))


def leave_free(room: float) -> torch.Tensor:
    """A tensor that takes all of the GPU's memory but this many bytes."""
    torch.cuda.empty_cache()
    taken = int(max(0, torch.cuda.mem_get_info()[0] - room))
    return torch.empty(taken, dtype=torch.uint8, device="cuda")


def large_file_table() -> None:
    """A file of Flux's layers twice over, at rank 384, goes through a GPU with 6 GB free."""
    lora = random_lora("Flux", 384, "cuda")
    first = {k: map_factors(x, torch.Tensor.cpu) for k, x in lora.layers.items()}
    second = {f"second.{k}": map_factors(x, torch.neg) for k, x in first.items()}
    resize(lora, max_error=0.1)  # builds the kernels
    lora = replace(lora, layers=first | second)
    print_head(
        "file, GB", "GB free", "load and resize, s", "peak on the GPU, GB", "ran on", "error"
    )
    with tempfile.TemporaryDirectory() as folder:
        save(lora, source := Path(folder) / "in.safetensors")
        ballast, runs = leave_free(6e9), []
        free, before = torch.cuda.mem_get_info()[0], torch.cuda.memory_reserved()
        torch.cuda.reset_peak_memory_stats()
        ms = wall_ms(lambda: runs.append(resize(load(source), max_error=0.1, device="cuda")), 1)
        peak, [(result, report)] = torch.cuda.max_memory_reserved() - before, runs
        del ballast
        error = excess_at_own_ranks(pairs(lora), pairs(result))
        sizes = source.stat().st_size / 1e9, free / 1e9, ms / 1e3, peak / 1e9
        print_row([*sizes, report["device"], f"{report['error']:.4f} ({error:.4f})"])


def memory_table() -> None:
    """A LoRA on the CPU goes through a GPU that is empty, and one that has less free than that."""
    lora = random_lora("Flux", 128, "cuda")
    lora = replace(
        lora, layers={k: map_factors(x, torch.Tensor.cpu) for k, x in lora.layers.items()}
    )
    job, runs = partial(resize, lora, rank=32, device="cuda"), []
    wanted = pairs(job()[0])
    size = sum(t.nbytes for pair in pairs(lora) for t in pair) / 1e9
    columns = ("ms", "peak on the GPU, MB", "ran on", "error", "same bits")
    print_head(f"resize of {size:.2f} GB, {title('Flux', 128, 32)}: GB free", *columns)
    for room in (math.inf, 10**9):
        ballast = leave_free(room)
        free, before = torch.cuda.mem_get_info()[0], torch.cuda.memory_reserved()
        torch.cuda.reset_peak_memory_stats()
        ms = wall_ms(lambda: runs.append(job()), 3)
        peak = torch.cuda.max_memory_reserved() - before
        del ballast
        got, places = pairs(runs[0][0]), " ".join({report["device"] for _, report in runs})
        runs.clear()
        same = all(all(map(torch.equal, a, b)) for a, b in zip(got, wanted, strict=True))
        error = excess([[(a.cuda(), b.cuda()) for a, b in pairs(lora)[::76]]], got[::76], 32)
        cells = f"{free / 1e9:.2f}", f"{ms:.0f}", f"{peak / 1e6:.0f}", places, f"{error:.4f}"
        print_row([*cells, "yes" if same else "NO"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=("factors", "ranks", "files", "memory", "large"))
    parser.add_argument("--only", default="", help="factors: the rows whose name has this text")
    every = "factors: time the peers that go layer by layer on one in this many layers"
    parser.add_argument("--every", type=int, default=8, help=every)
    args = parser.parse_args()
    torch.manual_seed(0)
    print(machine())
    factors = partial(factors_table, args.every, args.only)
    tables = {"factors": factors, "ranks": ranks_table, "files": files_table}
    {**tables, "memory": memory_table, "large": large_file_table}[args.table]()


if __name__ == "__main__":
    main()
