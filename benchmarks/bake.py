"""Baking a LoRA of rank 32 into a checkpoint of Flux's shapes: the time against a copy, and memory.

The default number of blocks is as large as Flux. It needs Linux, and Python 3.11.
"""

import argparse
import math
import os
import re
import shutil
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import torch
from extract import FLUX, Shapes, blocks_of
from result_tables import print_head, print_row
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import lora_spectra as ls
from lora_spectra.lora.files.header import TensorEntry, encode_header
from lora_spectra.lora.files.safetensors import CODES
from lora_spectra.lora.runtime.dtypes import DTYPES

RANK, CHANGE, WEIGHT = 32, 5e-4, 0.02  # the typical entry of the change, and of a weight
CHECKED = "double_blocks.0.img_attn.proj"
BASE, LORA, OUT = (f"{name}.safetensors" for name in ("base", "lora", "out"))


def write_inputs(folder: Path, shapes: Shapes, dtype: torch.dtype) -> None:
    torch.manual_seed(0)
    entries, factors, end = {}, {}, 0
    for key, (out, size) in shapes.items():
        entries[key] = TensorEntry(
            end, end := end + dtype.itemsize * out * size, CODES[dtype], (out, size)
        )
        stem = f"diffusion_model.{key.removesuffix('.weight')}"
        factors[f"{stem}.lora_up.weight"] = (torch.randn(out, RANK) * CHANGE).bfloat16()
        factors[f"{stem}.lora_down.weight"] = (torch.randn(RANK, size) / RANK**0.5).bfloat16()
    save_file(factors, folder / LORA)
    weight = cache(lambda shape: (WEIGHT * torch.randn(shape)).to(dtype).view(torch.uint8).numpy())
    with (folder / BASE).open("wb") as file:
        file.write(encode_header(entries, {}))
        file.writelines(map(weight, shapes.values()))


def timed(work: Callable[[], Any], written: Path) -> tuple[float, Any]:
    """Until the file is on the disk."""
    written.unlink(missing_ok=True)
    start, result = time.perf_counter(), work()
    with written.open("rb") as file:
        os.fsync(file.fileno())
    return time.perf_counter() - start, result


def measure(folder: Path, device: str, runs: int) -> list[float]:
    """In a process of its own: seconds to copy and to bake, peak GB, and what survived."""
    base, out = folder / BASE, folder / OUT

    def bake() -> Any:
        return ls.bake(base, [ls.load(folder / LORA)], out, device=device)

    copying = min(timed(lambda: shutil.copyfile(base, out), out)[0] for _ in range(runs))
    baking, report = min((timed(bake, out) for _ in range(runs)), key=lambda run: run[0])
    peak = 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])

    factors = load_file(folder / LORA)
    up, down = (factors[f"diffusion_model.{CHECKED}.lora_{x}.weight"] for x in ("up", "down"))
    change, key = up.double() @ down.double(), f"{CHECKED}.weight"
    before, after = (safe_open(x, "pt").get_tensor(key) for x in (base, out))
    error = (after.double() - before.double() - change).norm() / change.norm()
    stated = next(x["error"] for x in report["layers"] if x["name"] == key)
    assert math.isclose(error, stated, rel_tol=1e-2), (error, stated)
    nearest = (before.double() + change).to(before.dtype).double() - before.double()
    by_nearest = float((nearest * change).sum() / change.square().sum())
    return [copying, baking, peak / 1e9, report["survived"], report["noise"], by_nearest]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--blocks", type=int, default=26)
    parser.add_argument("--runs", type=int, default=2, help="the first on a GPU compiles")
    parser.add_argument("--folder")
    args = parser.parse_args()
    shapes = blocks_of(FLUX, args.blocks)
    figures = "copy, s", "bake, s", "peak GB", "survived", "noise", "survives nearest"
    print_head("stored as", "GB", *figures, "bake over copy", "GB allowed")
    for name in ("bf16", "fp8"):
        with (
            tempfile.TemporaryDirectory(dir=args.folder) as root,
            ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as child,
        ):
            child.submit(write_inputs, folder := Path(root), shapes, DTYPES[name]).result()
            found = child.submit(measure, folder, args.device, args.runs).result()
            size, lora = ((folder / x).stat().st_size / 1e9 for x in (BASE, LORA))
            allowed = 0.5 + lora + 4 * 4 * max(map(math.prod, shapes.values())) / 1e9
            print_row([name, size, *found, found[1] / found[0], allowed])


if __name__ == "__main__":
    main()
