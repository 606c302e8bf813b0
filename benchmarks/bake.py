"""Baking a LoRA of rank 32 into a checkpoint of Flux's shapes: the time against a copy, and memory.

Each format is baked into itself, and bf16 into each format that a whole model can get. The default
number of blocks is as large as Flux. Each case first runs on one layer, which loads and compiles
its kernels. For the memory, run a single case whose `--inputs` are written already.
It needs Linux and the gguf package.
"""

import argparse
import math
import os
import resource
import shutil
import tempfile
import time
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from extract import FLUX, Shapes, blocks_of
from result_tables import print_head, print_row
from safetensors.torch import save_file
from torch import Tensor

import lora_spectra as ls
from lora_spectra.lora.files.checkpoints import Weights
from lora_spectra.lora.files.checkpoints.formats import KNOWN, TARGETS
from lora_spectra.lora.files.checkpoints.formats.format import WeightHeader, settings_tensor
from lora_spectra.lora.files.checkpoints.formats.gguf_blocks import BlockFormat
from lora_spectra.lora.files.checkpoints.gguf_container import new_gguf
from lora_spectra.lora.files.header import encode_header, lay_out
from lora_spectra.lora.files.safetensors import CODES
from lora_spectra.lora.runtime.dtypes import DTYPES
from lora_spectra.lora.spectral.quantising import Seed, in_format

RANK, CHANGE, WEIGHT = 32, 5e-4, 0.02  # the typical entry of the change, and of a weight
CHECKED = "double_blocks.0.img_attn.proj"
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
        kind = FORMATS[name].recognise(WeightHeader(outline, settings))
    else:
        kind = FORMATS[name].for_shape(weight.shape)
        settings = kind.settings()
    parts = dict(in_format(0 * weight, weight, kind, Seed(0, ""), old, torch.float32)[0])
    if name not in STATED:
        shapes = kind.outline(weight.shape) if settings else {}
        parts |= {key: parts[key].view(x).view(shape) for key, (x, shape) in shapes.items()}
    return parts | ({"comfy_quant": settings_tensor(settings)} if settings else {})


def write_lora(path: Path, shapes: Shapes) -> None:
    torch.manual_seed(0)
    factors = {}
    for key, (out, size) in shapes.items():
        stem = "diffusion_model." + key.removesuffix(".weight")
        factors[f"{stem}.lora_up.weight"] = (torch.randn(out, RANK) * CHANGE).bfloat16()
        factors[f"{stem}.lora_down.weight"] = (torch.randn(RANK, size) / RANK**0.5).bfloat16()
    save_file(factors, path)


def write_checkpoint(path: Path, shapes: Shapes, name: str, device: str) -> None:
    torch.manual_seed(1)

    @cache
    def parts(shape: tuple[int, int]) -> dict[str, Tensor]:
        weight = WEIGHT * torch.randn(shape, device=device)
        return {part: x.cpu() for part, x in stored(weight, name).items()}

    tensors = {
        key.removesuffix("weight") + part: x
        for key, shape in shapes.items()
        for part, x in parts(shape).items()
    }
    if path.suffix == ".gguf":
        outline = {key: (name.upper(), shape) for key, shape in shapes.items()}
        header, places, _ = new_gguf(outline, {key: key for key in shapes}, {}, "Q8_0")
    else:
        places = lay_out({key: (CODES[x.dtype], tuple(x.shape)) for key, x in tensors.items()})
        header = encode_header(places, {})
    with path.open("wb") as file:
        file.write(header)
        for key in sorted(places, key=lambda key: places[key].start):
            file.write(tensors[key].flatten().view(torch.uint8).numpy())
        os.fsync(file.fileno())


def inputs(folder: Path, shapes: Shapes, name: str, device: str) -> tuple[Path, Path]:
    """The checkpoint in this type and the LoRA. They are written unless the folder has them."""
    size = sum(map(math.prod, shapes.values()))
    base, lora = file_of(folder, f"{name}-{size}", name), folder / f"lora-{size}.safetensors"
    if not base.exists():
        write_checkpoint(base, shapes, name, device)
    if not lora.exists():
        write_lora(lora, shapes)
    return base, lora


def timed(work: Callable[[], Any], written: Path) -> tuple[float, float, Any]:
    """Seconds until the file is on the disk, CPU seconds of all threads, and the work's result."""
    written.unlink(missing_ok=True)
    start, used, result = time.perf_counter(), time.process_time(), work()
    with written.open("rb") as file:
        os.fsync(file.fileno())
    return time.perf_counter() - start, time.process_time() - used, result


def bake(base: Path, lora: Path, out: Path, dtype: str, device: str) -> Any:
    architecture = "flux" if out.suffix != base.suffix else None
    loras = [ls.load(lora)]
    return ls.bake(base, loras, out, dtype=dtype or None, architecture=architecture, device=device)


def check(base: Path, lora: Path, out: Path, report: Any, device: str) -> None:
    """One layer against float64. The tests hold our reader to ComfyUI's and the gguf package's."""
    key, layer = f"{CHECKED}.weight", ls.load(lora).layers[CHECKED]
    change = layer.up.to(device).double() @ layer.down.to(device).double()
    before, after = (Weights.open(x, "").read(key, change.device).double() for x in (base, out))
    error = (after - before - change).norm() / change.norm()
    stated = next(x["error"] for x in report["layers"] if x["name"] == key)
    assert math.isclose(error, stated, rel_tol=1e-2), (error, stated)
    assert report["device"].startswith(device) and abs(report["survived"] - 1) < 0.03, report


def measure(args: argparse.Namespace, folder: Path, shapes: Shapes, name: str) -> None:
    """Prints a row for each case that starts from this type."""
    kept, one_layer = args.inputs or folder, {f"{CHECKED}.weight": shapes[f"{CHECKED}.weight"]}
    small, (base, lora) = (inputs(kept, x, name, args.device) for x in (one_layer, shapes))
    if args.runs == 0:
        return
    copy = partial(shutil.copyfile, base, out := file_of(folder, "out", name))
    copying = min(timed(copy, out)[:2] for _ in range(args.runs))
    for case in (x for x in args.cases if x.partition(":")[0] == name):
        out.unlink()
        out = file_of(folder, "out", (dtype := case.partition(":")[2]) or name)
        bake(*small, out, dtype, args.device)
        work = partial(bake, base, lora, out, dtype, args.device)
        *baking, report = min((timed(work, out) for _ in range(args.runs)), key=lambda x: x[0])
        check(base, lora, out, report, args.device)

        most = ALLOWED_ON_A_CPU.get(case) if args.device == "cpu" else ALLOWED_ON_A_GPU
        ratio, size = baking[0] / copying[0], base.stat().st_size / 1e9
        verdict = f"{ratio:.2f}×" + (
            f" ({'≤' if ratio <= most else 'MISSED'} {most})" if most else ""
        )
        rounding = report["survived"], report["noise_over_format"]
        print_row([case, size, *copying, *baking, verdict, *rounding])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--blocks", type=int, default=26, help="each has 0.68 GB in bf16")
    parser.add_argument(
        "--shrink", type=int, choices=(1, 2, 4), default=1, help="divides each side"
    )
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    parser.add_argument("--runs", type=int, default=2, help="0 only writes the inputs")
    parser.add_argument("--folder", help="on the disk to write to")
    parser.add_argument("--inputs", type=Path, help="a folder that keeps them for the next time")
    args = parser.parse_args()
    model = {key: (m // args.shrink, n // args.shrink) for key, (m, n) in FLUX.items()}
    shapes = blocks_of(model, args.blocks)
    times = "copy, s", "its CPU s", "bake, s", "its CPU s", "bake over copy"
    print_head("case", "GB", *times, "survived", "noise over format")
    for name in dict.fromkeys(case.partition(":")[0] for case in args.cases):
        with tempfile.TemporaryDirectory(dir=args.folder) as folder:
            measure(args, Path(folder), shapes, name)
    if len(args.cases) == 1:  # Each further case would add the kernels that it loads.
        peak = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        lora = 2 * RANK * sum(map(sum, shapes.values()))
        allowed = 5e8 + lora + 4 * 4 * max(map(math.prod, shapes.values()))
        print(f"\nPeak RAM: {peak / 1e9:.2f} GB, of {allowed / 1e9:.2f} allowed.")


if __name__ == "__main__":
    main()
