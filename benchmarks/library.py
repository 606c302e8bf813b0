"""A library on the CPU: the first scan's memory, then scan, similar and a dry run from the index.

Run it as `python benchmarks/library.py [FILES ...]`; by default with 100 and 1,000 files. It needs
Linux for the memory and the bytes read.
"""

import contextlib
import io
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from result_tables import print_head, print_row
from safetensors.torch import save_file

from lora_spectra.cli import main as command_line

LAYERS, WIDTH, RANK = 8, 128, 8
# Every tenth file has a partner at one of these cosines; the last two are no duplicates.
COSINES = (0.999, 0.97, 0.952, 0.948, 0.9)
DEEP = {"layers": 722, "width": 128, "rank": 32}  # as many spectra as an SDXL LoRA has
LARGE = {"layers": 64, "width": 3072, "rank": 128}  # 101 MB in fp16

_MEASURED = """
import re, sys, time
from lora_spectra import scan
def figure(file, field):
    return int(re.search(field + r":\\s*(\\d+)", open("/proc/self/" + file).read())[1])
start, read = time.process_time(), figure("io", "rchar")
scan(sys.argv[1], index=sys.argv[2], device="cpu")
print(time.process_time() - start, 1024 * figure("status", "VmHWM"), figure("io", "rchar") - read)
"""


def factors(layers: int = LAYERS, width: int = WIDTH, rank: int = RANK) -> list[torch.Tensor]:
    """All layers' up and down factors, with a spectrum that falls at a pace of its own."""
    decay = (0.5 + 0.45 * torch.rand(())) ** (torch.arange(rank) * RANK / rank)
    return [0.1 * torch.randn(layers, width, rank) * decay, 0.1 * torch.randn(layers, rank, width)]


def partner(up: torch.Tensor, down: torch.Tensor, cosine: float) -> list[torch.Tensor]:
    """Factors whose change has exactly this cosine with theirs, at a third of the strength."""
    noise, change = torch.randn_like(up), up @ down
    noise -= up * ((noise @ down) * change).sum() / change.square().sum()
    noise *= change.norm() / (noise @ down).norm()
    return [(cosine * up + (1 - cosine**2) ** 0.5 * noise) / 3, down]


def write(path: Path, sides: list[torch.Tensor]) -> None:
    tensors = {
        f"diffusion_model.blocks.{n}.proj.lora_{name}.weight": factor.half()
        for name, side in zip(("up", "down"), sides, strict=True)
        for n, factor in enumerate(side)
    }
    save_file(tensors, path)


def plant(folder: Path, files: int, **shape: int) -> set[tuple[str, ...]]:
    """Writes the library, and returns the pairs that are duplicates."""
    pairs, sides = set(), factors(**shape)
    for n in range(files):
        cosine = COSINES[n // 10 % len(COSINES)]
        sides = partner(*sides, cosine) if n % 10 == 1 else factors(**shape)
        write(folder / f"{n:05}.safetensors", sides)
        if n % 10 == 1 and cosine >= 0.95:
            pairs.add((f"{n - 1:05}.safetensors", f"{n:05}.safetensors"))
    return pairs


def first_scan(folder: Path, index: Path) -> list[float]:
    """In a process of its own: CPU seconds, peak MB, and bytes read over the library's size."""
    printed = subprocess.check_output([sys.executable, "-c", _MEASURED, folder, index], text=True)
    seconds, peak, read = map(float, printed.split())
    return [seconds, peak / 1e6, read / sum(path.stat().st_size for path in folder.iterdir())]


def timed(*words: object) -> tuple[float, Any]:
    """The CPU seconds of one command in this process, and its report."""
    start = time.process_time()
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        assert command_line([*map(str, words), "--device", "cpu", "--json"]) == 0
    return time.process_time() - start, json.loads(printed.getvalue())


def measure(root: Path, files: int, **shape: int) -> list[object]:
    folder, index = root / "library", root / "index.sqlite"
    folder.mkdir()
    planted, first = plant(folder, files, **shape), first_scan(folder, index)
    scan, report = timed("scan", folder, "--index", index)
    found = {tuple(group) for group in report["duplicates"]}
    similar, _ = timed("similar", folder / "00010.safetensors", "--in", folder, "--index", index)
    dry_run = "resize", folder, "-o", root / "out", "--dry-run", "--index", index
    half = sum(file["bytes"] for file in report["files"]) / 2e6
    limits = ("--rank", 4), ("--max-error", 0.1), ("--total-mb", half)
    dry_runs = [timed(*dry_run, *limit)[0] for limit in limits]
    duplicates = f"{len(found & planted)} of {len(planted)}", len(found - planted)
    return [files, shape.get("layers", LAYERS), *first, scan, similar, *dry_runs, *duplicates]


def main() -> None:
    torch.manual_seed(0)
    first = "first scan, s", "peak MB", "bytes read / size"
    with tempfile.TemporaryDirectory() as root:
        measure(Path(root), 20)  # imports all that the timed commands need
    dry_runs = "dry run: rank, s", "max error, s", "total, s"
    later = "again, s", "similar, s", *dry_runs, "duplicates", "false"
    print_head("files", "layers", *first, *later)
    for files in map(int, sys.argv[1:] or (100, 1000)):
        with tempfile.TemporaryDirectory() as root:
            print_row(measure(Path(root), files))
    with tempfile.TemporaryDirectory() as root:
        print_row(measure(Path(root), 60, **DEEP))

    print_head("files of 101 MB", *first)
    with tempfile.TemporaryDirectory() as root:
        folder = Path(root, "library")
        folder.mkdir()
        for n in range(8):
            write(folder / f"{n}.safetensors", factors(**LARGE))
            if n in (1, 7):
                print_row([n + 1, *first_scan(folder, Path(root, f"{n}.sqlite"))])


if __name__ == "__main__":
    main()
