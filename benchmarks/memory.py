"""Peak memory and time of a resize on the CPU, file to file, at one and ten times the layers.

python benchmarks/memory.py    (Linux; writes up to 2.5 GB to a temporary folder)
"""

import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from safetensors.torch import save_file

RANK, LAYERS = 128, 32
SHAPES = ((9216, 3072), (3072, 3072), (12288, 3072), (3072, 12288))  # of a Flux block
LIMITS = (("--rank", "32"), ("--rank", "112"), ("--max-error", "0.1"))

# ru_maxrss would count the parent's memory too.
_MEASURED = """
import re, sys, time
import lora_spectra.cli.verbs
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


def main() -> None:
    print("| layers | limit | input, MB | output, MB | peak beyond both, MB | CPU seconds |")
    print("|---|---|---|---|---|---|")
    with TemporaryDirectory() as folder:
        source, out = Path(folder, "in.safetensors"), Path(folder, "out.safetensors")
        for layers in (LAYERS, 10 * LAYERS):
            write(source, layers)
            for limit in LIMITS:
                command = ["resize", source, "-o", out, "--force", "--device", "cpu", *limit]
                text = subprocess.check_output([sys.executable, "-c", _MEASURED, *command])
                peak, seconds = map(float, text.split()[-2:])
                sizes = [path.stat().st_size for path in (source, out)]
                figures = " | ".join(f"{size / 1e6:.0f}" for size in (*sizes, peak - sum(sizes)))
                print(f"| {layers} | `{' '.join(limit)}` | {figures} | {seconds:.1f} |", flush=True)


if __name__ == "__main__":
    main()
