"""Our reader and writer of safetensors files against the safetensors package.

    python benchmarks/file_io.py [--device cuda]

Every contestant's tensors are compared with the originals. A reader's tensors must be in memory
when it returns: on the CPU, safetensors maps the file instead, so its tensors are copied.
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
from result_tables import print_head, print_row, verdict
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from shaped_loras import random_lora
from torch import Tensor

from lora_spectra.lora.files.checkpoints import Weights
from lora_spectra.lora.files.header import read_header
from lora_spectra.lora.files.safetensors import read_tensors, write_safetensors
from lora_spectra.lora.operations.save import to_state_dict

Tensors = dict[str, Tensor]


def median_ms(job: Callable[[], object], device: torch.device) -> float:
    times = []
    for _ in range(5):
        start = time.perf_counter()
        job()
        torch.zeros(1, device=device).item()  # waits for a GPU
        times.append(1e3 * (time.perf_counter() - start))
    return statistics.median(times)


def contests(tensors: Tensors, path: Path, device: torch.device, whole: bool) -> dict[str, list]:
    """For each task, our way and safetensors' way. One that gives nothing has written the file."""

    def kept(tensor: Tensor) -> Tensor:
        return tensor.clone() if tensor.is_cpu else tensor

    def write() -> None:
        with path.open("w+b") as file:
            write_safetensors(file, tensors, {})

    def read() -> Tensors:
        header = read_header(path)
        assert header
        return read_tensors(header, device)[0]

    def each() -> Tensors:
        weights = Weights.open(path, "")
        return {key: weights.read(key, device) for key in weights.keys}

    def their_read() -> Tensors:
        return {key: kept(x) for key, x in load_file(path, str(device)).items()}

    def their_each() -> Tensors:
        with safe_open(path, "pt", str(device)) as file:
            return {key: kept(file.get_tensor(key)) for key in tensors}

    if not whole:
        return {"read one at a time": [each, their_each]}
    return {"write": [write, lambda: save_file(tensors, path)], "read": [read, their_read]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    device = torch.empty(0, device=parser.parse_args().device).device
    files = {
        f"{model} LoRA, rank 32": to_state_dict(random_lora(model, 32, str(device)))
        for model in ("SDXL", "Flux")
    }
    weights = (torch.randn(9216, 3072, device=device).half() for _ in range(12))
    files["checkpoint"] = {f"blocks.{i}.qkv.weight": x for i, x in enumerate(weights)}
    print_head(f"on {device}", "MB", "ours, ms", "safetensors", "ratio")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "file.safetensors")
        for name, tensors in files.items():
            tensors = {key: x.clone() for key, x in tensors.items()}  # safetensors refuses views
            save_file(tensors, path)
            for task, jobs in contests(tensors, path, device, "LoRA" in name).items():
                for job in jobs:
                    got = job() or load_file(path, str(device))
                    assert all(torch.equal(got[key], x) for key, x in tensors.items())
                    del got
                ours, theirs = (median_ms(job, device) for job in jobs)
                size = path.stat().st_size / 1e6
                print_row([f"{name}: {task}", size, ours, theirs, verdict(theirs / ours, None)])


if __name__ == "__main__":
    main()
