"""Baking a LoRA of rank 32 into a checkpoint of Flux's shapes: the time against a copy, and memory.

Each format is baked into itself, and bf16 into each format that a whole model can get. The default
number of blocks is as large as Flux. It needs Linux, Python 3.11 and the gguf package.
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
from safetensors.torch import load_file, save_file
from torch import Tensor

import lora_spectra as ls
from lora_spectra.lora.files.checkpoints import Weights
from lora_spectra.lora.files.checkpoints.formats import KNOWN, TARGETS
from lora_spectra.lora.files.checkpoints.formats.format import Found, settings_tensor
from lora_spectra.lora.files.checkpoints.formats.gguf_blocks import BlockFormat
from lora_spectra.lora.files.checkpoints.gguf_container import new_gguf
from lora_spectra.lora.files.header import encode_header, lay_out
from lora_spectra.lora.files.safetensors import CODES
from lora_spectra.lora.runtime.dtypes import DTYPES
from lora_spectra.lora.spectral.quantising import Seed, in_format

RANK, CHANGE, WEIGHT = 32, 5e-4, 0.02  # the typical entry of the change, and of a weight
CHECKED, LORA = "double_blocks.0.img_attn.proj", "lora.safetensors"
FORMATS = {x.name.lower(): x for x in KNOWN if x.name and "e5m2" not in x.name}
# A case is the stored type, and then any dtype after a colon.
CASES = ["bf16", "fp8", *FORMATS, *(f"bf16:{name}" for name in TARGETS)]
# These can only be kept, so their weights are made as a change to zeros.
STATED = {"w4a4": "convrot_w4a4", "w4a8": "asym_w4a8_int8"}
ALLOWED_ON_A_CPU, ALLOWED_ON_A_GPU = {"bf16": 4, "fp8": 8}, 1.5  # times a copy


def file_of(folder: Path, name: str, kind: str) -> Path:
    is_gguf = isinstance(FORMATS.get(kind), BlockFormat)
    return folder / f"{name}.{'gguf' if is_gguf else 'safetensors'}"


def stored(weight: Tensor, name: str) -> dict[str, Tensor]:
    """The tensors that hold a weight in this type, by the last words of their keys."""
    if name in DTYPES:
        return {"weight": weight.to(DTYPES[name])}
    (height, width), zeros, old = weight.shape, weight.new_zeros, None
    if name in STATED:
        settings, old = {"format": STATED[name]}, {"weight": zeros(height, width // 2).char()}
        if name == "w4a4":
            old["weight_scale"] = zeros(height)
        else:
            old["weight_s_rel"] = zeros(height, width // 16).to(torch.float8_e4m3fn)
            old["weight_s_channel"] = zeros(height)
        outline = {key: (x.dtype, x.shape) for key, x in old.items()}
        kind = FORMATS[name].recognise(Found(outline, settings))
    else:
        kind = FORMATS[name].for_shape(weight.shape)
        settings = kind.settings()
    parts = dict(in_format(0 * weight, weight, kind, Seed(0, ""), old, torch.float32)[0])
    if name not in STATED:
        shapes = kind.outline(weight.shape) if settings else {}
        parts |= {key: parts[key].view(x).view(shape) for key, (x, shape) in shapes.items()}
    return parts | ({"comfy_quant": settings_tensor(settings)} if settings else {})


def write_inputs(folder: Path, shapes: Shapes, name: str, device: str) -> None:
    torch.manual_seed(0)
    factors, tensors = {}, {}
    parts = cache(lambda shape: stored(WEIGHT * torch.randn(shape, device=device), name))
    for key, (out, size) in shapes.items():
        stem = key.removesuffix(".weight")
        up, down = torch.randn(out, RANK) * CHANGE, torch.randn(RANK, size) / RANK**0.5
        factors[f"diffusion_model.{stem}.lora_up.weight"] = up.bfloat16()
        factors[f"diffusion_model.{stem}.lora_down.weight"] = down.bfloat16()
        tensors |= {f"{stem}.{part}": x for part, x in parts((out, size)).items()}
    save_file(factors, folder / LORA)
    if (path := file_of(folder, "base", name)).suffix == ".gguf":
        outline = {key: (name.upper(), shape) for key, shape in shapes.items()}
        header, places, _ = new_gguf(outline, {key: key for key in shapes}, {}, "Q8_0")
    else:
        places = lay_out({key: (CODES[x.dtype], tuple(x.shape)) for key, x in tensors.items()})
        header = encode_header(places, {})
    with path.open("wb") as file:
        file.write(header)
        for key in sorted(places, key=lambda key: places[key].start):
            file.write(tensors[key].cpu().flatten().view(torch.uint8).numpy())
        os.fsync(file.fileno())


def timed(work: Callable[[], Any], written: Path) -> tuple[float, float, Any]:
    """Seconds until the file is on the disk, CPU seconds of all threads, and the work's result."""
    written.unlink(missing_ok=True)
    start, used, result = time.perf_counter(), time.process_time(), work()
    with written.open("rb") as file:
        os.fsync(file.fileno())
    return time.perf_counter() - start, time.process_time() - used, result


def measure(folder: Path, case: str, device: str, runs: int) -> list[Any]:
    """In a process of its own: the times to copy and to bake, peak GB, and the report."""
    name, _, dtype = case.partition(":")
    base, out = file_of(folder, "base", name), file_of(folder, "out", dtype or name)
    options = {"dtype": dtype or None, "device": device}
    options |= {"architecture": "flux"} if out.suffix != base.suffix else {}

    def bake() -> Any:
        return ls.bake(base, [ls.load(folder / LORA)], out, **options)

    copying = min(timed(lambda: shutil.copyfile(base, out), out)[:2] for _ in range(runs))
    *baking, report = min((timed(bake, out) for _ in range(runs)), key=lambda run: run[0])
    peak = 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])

    # The tests hold our reader to ComfyUI's and to the gguf package's.
    factors, key, cpu = load_file(folder / LORA), f"{CHECKED}.weight", torch.device("cpu")
    up, down = (factors[f"diffusion_model.{CHECKED}.lora_{x}.weight"] for x in ("up", "down"))
    change = up.double() @ down.double()
    before, after = (Weights.open(x, "").read(key, cpu).double() for x in (base, out))
    error = (after - before - change).norm() / change.norm()
    stated = next(x["error"] for x in report["layers"] if x["name"] == key)
    assert math.isclose(error, stated, rel_tol=1e-2), (error, stated)
    assert report["device"].startswith(device) and abs(report["survived"] - 1) < 0.03, report
    return [copying, baking, peak / 1e9, report]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--blocks", type=int, default=26, help="each has 0.68 GB in bf16")
    parser.add_argument(
        "--shrink", type=int, choices=(1, 2, 4), default=1, help="divides each side"
    )
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    parser.add_argument("--runs", type=int, default=2, help="the first on a GPU compiles")
    parser.add_argument("--folder")
    args = parser.parse_args()
    model = {key: (m // args.shrink, n // args.shrink) for key, (m, n) in FLUX.items()}
    shapes = blocks_of(model, args.blocks)
    times = "copy, s", "its CPU s", "bake, s", "its CPU s", "bake over copy"
    print_head("case", "GB", *times, "peak GB", "GB allowed", "survived", "noise over format")
    for case in args.cases:
        name = case.partition(":")[0]
        with (
            tempfile.TemporaryDirectory(dir=args.folder) as root,
            ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as child,
        ):
            child.submit(write_inputs, folder := Path(root), shapes, name, args.device).result()
            found = child.submit(measure, folder, case, args.device, args.runs)
            copying, baking, peak, report = found.result()
            files = file_of(folder, "base", name), folder / LORA
            size, lora = (x.stat().st_size / 1e9 for x in files)
        most = ALLOWED_ON_A_CPU.get(case) if args.device == "cpu" else ALLOWED_ON_A_GPU
        ratio = baking[0] / copying[0]
        verdict = f" ({'≤' if ratio <= most else 'MISSED'} {most})" if most else ""
        allowed = 0.5 + lora + 4 * 4 * max(map(math.prod, shapes.values())) / 1e9
        rounding = report["survived"], report["noise_over_format"]
        print_row(
            [case, size, *copying, *baking, f"{ratio:.2f}×{verdict}", peak, allowed, *rounding]
        )


if __name__ == "__main__":
    main()
