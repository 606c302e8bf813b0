"""What a user gets with nothing set: LoRAs loaded from files, in a process that has started CUDA.

    python benchmarks/defaults.py [--ranks R...]

Each default result is checked against that of the same job on tensors that are on the GPU.
"""

import argparse
import math
import tempfile
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path

import torch
from gpu_timing import machine, wall_ms
from result_tables import print_head, print_row
from shaped_loras import excess, pairs, random_lora

from lora_spectra import Lora, align, compare, inspect, load, merge, resize, save

# Each gives one figure of its report.
Verb = Callable[..., float]


def verbs(rank: int) -> dict[str, Verb]:
    return {
        "inspect": lambda x, **how: inspect(x[0], **how)["norm"],
        "resize, rank": lambda x, **how: resize(x[0], rank=rank // 4, **how)[1]["error"],
        "resize, budget": lambda x, **how: resize(x[0], max_error=0.1, **how)[1]["error"],
        "merge": lambda x, **how: merge(x, rank=rank, **how)[1]["error"],
        "tsv": lambda x, **how: merge(x, method="tsv", rank=rank, **how)[1]["error"],
        "align": lambda x, **how: align(*x, **how)[2]["agreement_after"],
        "compare": lambda x, **how: compare(x, **how)["cosine"][0][1],
    }


def saved(folder: Path, rank: int) -> list[Path]:
    paths = [folder / f"{name}-{rank}.safetensors" for name in "ab"]
    for path in paths:
        save(random_lora("SDXL", rank, "cuda"), path)
    return paths


def file_to_file(path: Path, rank: int) -> float:
    out = path.with_name("out.safetensors")

    def job() -> None:
        save(resize(load(path), rank=rank // 4, dtype=torch.float16)[0], out, force=True)

    resize(load(path), rank=rank // 4, dtype=torch.float16, device="cuda")  # builds the kernels
    ms = wall_ms(job, 5)
    assert abs(excess([pairs(load(path, device="cuda"))], pairs(load(out)), rank // 4) - 1) < 1e-3
    return ms


def verbs_table(paths: list[Path], rank: int) -> None:
    loras, resident = ([load(path, device=place) for path in paths] for place in (None, "cuda"))
    rows: dict[str, list[float]] = {"default arguments": [], "tensors on the GPU": []}
    for verb in verbs(rank).values():
        verb(loras, device="cuda")  # builds the kernels
        assert math.isclose(verb(loras), verb(resident), rel_tol=1e-4, abs_tol=1e-7)
        for row, inputs in zip(rows.values(), (loras, resident), strict=True):
            row.append(wall_ms(partial(verb, inputs), 5))
    print_head(f"SDXL at rank {rank}, ms", *verbs(rank), "resize, file to file")
    rows["default arguments"].append(file_to_file(paths[0], rank))
    for name, row in rows.items():
        print_row([name, *row])


def sizes_table(lora: Lora) -> None:
    print_head("resize of this many layers, ms", "cpu", "cuda", "auto", "over the best")
    for count in (1, 2, 4, 8, 32, 128):
        part = replace(lora, layers=dict(islice(lora.layers.items(), count)))
        jobs = [partial(resize, part, rank=8, device=x) for x in ("cpu", "cuda", "auto")]
        turns = [[wall_ms(job, 3) for job in jobs] for _ in range(4)]  # so that noise is shared
        cpu, cuda, auto = map(min, zip(*turns, strict=True))
        print_row([count, cpu, cuda, auto, auto / min(cpu, cuda)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[32, 128])
    torch.manual_seed(0)
    print(machine())
    for rank in parser.parse_args().ranks:
        with tempfile.TemporaryDirectory() as folder:
            paths = saved(Path(folder), rank)
            verbs_table(paths, rank)
            if rank == 32:
                sizes_table(load(paths[0]))


if __name__ == "__main__":
    main()
