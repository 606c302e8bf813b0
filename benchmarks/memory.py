"""Peak memory and time of a resize on the CPU, file to file, at one and ten times the layers.

python benchmarks/memory.py    (Linux; writes up to 2.5 GB to a temporary folder)
"""

import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from result_tables import print_head, print_row
from safetensors.torch import save_file

RANK, LAYERS = 128, 32
RUNS = 3
SHAPES = ((9216, 3072), (3072, 3072), (12288, 3072), (3072, 12288))  # of a Flux block
LIMITS = (("--rank", "32"), ("--rank", "112"), ("--max-error", "0.1"))

# ru_maxrss would count the parent's memory too.
_MEASURED = """
import re, sys, time
import lora_spectra.lora.operations.file_jobs
from lora_spectra.cli import main
peak = lambda: 1024 * int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
bare, start = peak(), time.process_time()
assert main(sys.argv[1:]) == 0
print(peak() - bare, time.process_time() - start)
"""


def write(path: Path, layers: int) -> None:
    tensors = {}
    for i in range(layers):
        out, size = SHAPES[i % len(SHAPES)]
        up = 0.01 * torch.randn(out, RANK) * 0.97 ** torch.arange(RANK)
        tensors[f"diffusion_model.blocks.{i}.lora_up.weight"] = up.half()
        tensors[f"diffusion_model.blocks.{i}.lora_down.weight"] = torch.randn(RANK, size).half()
    save_file(tensors, path)


def measure(source: Path, limit: tuple[str, str]) -> tuple[float, float, float]:
    """The peak in MB, the part beyond input and output, and the least CPU seconds."""
    out = source.with_name("out.safetensors")
    command = [sys.executable, "-c", _MEASURED, "resize", source, "-o", out, "--force", *limit]
    runs = [
        [float(x) for x in subprocess.check_output([*command, "--device", "cpu"]).split()[-2:]]
        for _ in range(RUNS)
    ]
    peak, files = max(peak for peak, _ in runs), source.stat().st_size + out.stat().st_size
    return peak / 1e6, (peak - files) / 1e6, min(seconds for _, seconds in runs)


def main() -> None:
    with TemporaryDirectory() as folder:
        paths = [Path(folder, f"{layers}.safetensors") for layers in (LAYERS, 10 * LAYERS)]
        for path in paths:
            write(path, int(path.stem))
        print(
            *(f"{path.stem} layers: {path.stat().st_size / 1e6:.0f} MB" for path in paths), sep="; "
        )
        figures = "peak, MB", "beyond input and output", "CPU seconds"
        print_head("limit", *figures, "growth of the peak", "of the time")
        for limit in LIMITS:
            few, many = (measure(path, limit) for path in paths)
            cells = [f"{a:.{n}f} → {b:.{n}f}" for a, b, n in zip(few, many, (0, 0, 2), strict=True)]
            growth = (f"{many[i] / few[i]:.1f}×" for i in (0, 2))
            print_row([f"`{' '.join(limit)}`", *cells, *growth])


if __name__ == "__main__":
    main()
