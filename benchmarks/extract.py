"""Extraction: its speed against torch.svd_lowrank at equal error, and its memory on two 8 GB files.

python benchmarks/extract.py speed [--device cuda] [--blocks 4] [--rank 64]
python benchmarks/extract.py memory [--gigabytes 8] [--folder DIR]
"""

import argparse
import json
import math
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lora_spectra.lora.files.header import TensorEntry, encode_header
from lora_spectra.lora.files.loading import load
from lora_spectra.lora.operations.extract import extract

Shapes = dict[str, tuple[int, int]]
Factors = dict[str, tuple[Tensor, Tensor]]

H = 3072
_STREAM = {"attn.qkv": (3 * H, H), "attn.proj": (H, H), "mlp.0": (4 * H, H), "mlp.2": (H, 4 * H)}
FLUX = {
    **{f"double_blocks.{{}}.{x}_{k}": v for x in ("img", "txt") for k, v in _STREAM.items()},
    "single_blocks.{}.linear1": (7 * H, H),
    "single_blocks.{}.linear2": (H, 5 * H),
}
SDXL = {
    f"middle_block.{{}}.{kind}": shape
    for n in range(6)
    for kind, shape in {
        **{f"{n}.attn1.to_{x}": (1280, 1280) for x in ("q", "k", "v", "out")},
        **{f"{n}.attn2.to_{x}": (1280, 1280) for x in ("q", "out")},
        **{f"{n}.attn2.to_{x}": (1280, 2048) for x in "kv"},
        f"{n}.ff.net.0.proj": (10240, 1280),
        f"{n}.ff.net.2": (1280, 5120),
    }.items()
}
# svd_lowrank may use any of these: spare directions, and power steps.
PEER_SETTINGS = [(spare, steps) for steps in (1, 2, 3, 4, 6) for spare in (8, 32, 64)]
EQUAL = 1.001  # its error may be this much above ours


def blocks_of(model: Shapes, count: int) -> Shapes:
    return {f"{k.format(n)}.weight": shape for n in range(count) for k, shape in model.items()}


def weights(shape: tuple[int, int], seed: int, device: str) -> tuple[Tensor, Tensor]:
    """A bf16 weight, and the same after a fine-tune whose singular values fall as 1/√k."""
    randn = partial(torch.randn, generator=torch.Generator(device).manual_seed(seed), device=device)
    base = 0.02 * randn(shape)
    up = 1e-3 * randn(shape[0], 512) * torch.arange(1, 513, device=device) ** -0.5
    return base.bfloat16(), base.addmm_(up, randn(512, shape[1])).bfloat16()


def best_time(work: Callable[[], Any], device: str, runs: int) -> float:
    seconds = []
    for _ in range(runs):
        start = time.perf_counter()
        work()
        if device != "cpu":
            torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
    return min(seconds)


def race(title: str, shapes: Shapes, rank: int, device: str) -> None:
    base, tuned = {}, {}
    for seed, (key, shape) in enumerate(shapes.items()):
        base[key], tuned[key] = weights(shape, seed, device)

    def changes() -> Iterator[tuple[str, Tensor]]:
        return ((key, tuned[key].float() - base[key]) for key in shapes)

    def error(factors: Factors) -> float:
        lost = total = 0.0
        for key, change in changes():
            up, down = (x.to(device).double() for x in factors[key])
            lost += float((change - up @ down).square().sum())
            total += float(change.double().square().sum())
        return math.sqrt(lost / total)

    def peer(spare: int, steps: int) -> Factors:
        factors = {}
        for key, change in changes():
            u, s, v = torch.svd_lowrank(change, rank + spare, steps)
            factors[key] = (u[:, :rank] * s[:rank]).cpu(), v[:, :rank].T.cpu()
        return factors

    ours = partial(extract, base, tuned, rank=rank, device=device)
    lora, report = ours()
    our_error = error({f"{name}.weight": (x.up, x.down) for name, x in lora.layers.items()})
    assert math.isclose(our_error, report["error"], rel_tol=1e-3), (our_error, report["error"])
    our_time = best_time(ours, device, 3)
    print(f"{title}: {len(shapes)} layers, rank {rank}")
    print(f"  ours ({report['backend']}): {our_time:.3f} s, error {our_error:.5f}")

    equal = []
    for spare, steps in PEER_SETTINGS:
        # More of both than a setting that is good enough can only be slower.
        if not any(a <= spare and b <= steps for _, a, b, _ in equal):
            torch.manual_seed(0)
            if (found := error(peer(spare, steps))) <= EQUAL * our_error:
                seconds = best_time(partial(peer, spare, steps), device, 2)
                equal.append((seconds, spare, steps, found))
    seconds, spare, steps, found = min(equal)
    print(f"  svd_lowrank(q={rank + spare}, niter={steps}): {seconds:.3f} s, error {found:.5f}")
    print(f"  ours is {seconds / our_time:.2f}× as fast")


def speed(args: argparse.Namespace) -> None:
    """Both start from bf16 weights on the device, and end with factors on the CPU."""
    print(torch.cuda.get_device_name() if args.device != "cpu" else "CPU", torch.__version__)
    for title, model in (("SDXL shapes", SDXL), ("Flux shapes", FLUX)):
        race(title, blocks_of(model, args.blocks), args.rank, args.device)


def write_checkpoints(paths: list[Path], shapes: Shapes) -> None:
    entries, end = {}, 0
    for key, shape in shapes.items():
        entries[key] = TensorEntry(end, end := end + 2 * math.prod(shape), "BF16", shape)
    made = cache(partial(weights, seed=0, device="cpu"))
    for side, path in enumerate(paths):
        with path.open("wb") as file:
            file.write(encode_header(entries, {}))
            for shape in shapes.values():
                file.write(made(shape)[side].view(torch.uint8).numpy())


def memory(args: argparse.Namespace) -> None:
    """The peak of the whole command line process, on the CPU."""
    block = 2 * sum(map(math.prod, FLUX.values()))
    shapes = blocks_of(FLUX, math.ceil(args.gigabytes * 1e9 / block))
    with tempfile.TemporaryDirectory(dir=args.folder) as folder:
        base, tuned, out = (Path(folder, f"{x}.safetensors") for x in ("base", "tuned", "out"))
        # Not here: a child's peak starts from its parent's.
        writer = torch.multiprocessing.get_context("spawn").Process(
            target=write_checkpoints, args=([base, tuned], shapes)
        )
        writer.start()
        writer.join()
        assert writer.exitcode == 0
        command = "import lora_spectra.cli as cli, resource, sys; status = cli.main(); "
        command += "print(resource.getrusage(0).ru_maxrss, file=sys.stderr); sys.exit(status)"
        options = ["-o", str(out), "--rank", str(args.rank), "--device", "cpu", "--json"]
        start = time.perf_counter()
        done = subprocess.run(
            [sys.executable, "-c", command, "extract", str(base), str(tuned), *options],
            cwd=folder,
            capture_output=True,
            check=True,
        )
        seconds, report = time.perf_counter() - start, json.loads(done.stdout)
        peak = int(done.stderr.split()[-1]) * (1 if sys.platform == "darwin" else 1024)

        name = "double_blocks.0.img_attn.proj"
        old, new = weights(shapes[f"{name}.weight"], 0, "cpu")
        change = new.double() - old.double()
        found = float((load(out).layers[name].dense() - change).norm() / change.norm())
        stated = next(layer["error"] for layer in report["layers"] if layer["name"] == name)
        assert len(report["layers"]) == len(shapes) and math.isclose(found, stated, rel_tol=1e-3)
        print(f"two checkpoints of {base.stat().st_size / 1e9:.2f} GB, {len(shapes)} layers")
        print(f"rank {args.rank}: peak memory {peak / 1e9:.2f} GB, {seconds:.0f} s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["speed", "memory"])
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--blocks", type=int, default=4)
    parser.add_argument("--rank", type=int, default=64)
    parser.add_argument("--gigabytes", type=float, default=8)
    parser.add_argument("--folder")
    arguments = parser.parse_args()
    {"speed": speed, "memory": memory}[arguments.what](arguments)
