"""LoRA Stack in a real ComfyUI, beside ComfyUI's own loaders: the wait after a change, and a step.

COMFYUI_DIR=... COMFYUI_PYTHON=... [COMFYUI_GGUF_DIR=...] python benchmarks/stack.py

The models have random weights and the shapes of Flux and Wan. Their files take 37 GB of disk.
"""

import json
import math
import os
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import count, pairwise
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from result_tables import print_head, print_row

ROOT = Path(__file__).resolve().parents[1]
sys.path.append(str(ROOT / "tests" / "support"))

import host  # noqa: E402
from graphs import node  # noqa: E402

Graph = dict[str, Any]

RANKS = 7, 16, 32, 32, 64
FLUX = {"in_channels": 16, "out_channels": 16, "vec_in_dim": 768, "context_in_dim": 4096}
FLUX |= {"hidden_size": 3072, "num_heads": 24, "depth": 19, "depth_single_blocks": 38}
FLUX |= {"mlp_ratio": 4.0, "axes_dim": [16, 56, 56], "theta": 10000, "patch_size": 2}
FLUX |= {"qkv_bias": True, "guidance_embed": True, "txt_ids_dims": []}
WAN = {"dim": 5120, "ffn_dim": 13824, "num_heads": 40, "num_layers": 6}  # 6 of the 14B's 40 blocks
SIZES = {"flux": FLUX, "wan": WAN}
LATENTS = {"flux": [1, 16, 128, 128], "wan": [1, 16, 21, 60, 104]}  # 4,096 and 32,760 tokens
STEPS = {"flux": 5, "wan": 3}
MODELS = {
    "Flux, bf16": ("flux", "flux.safetensors", "default"),
    "Flux, fp8": ("flux", "flux.safetensors", "fp8_e4m3fn"),
    "Flux, GGUF Q4_0": ("flux", "flux.gguf", None),
    "Wan, bf16": ("wan", "wan.safetensors", "default"),
}
MEMORY_MODES = {"dynamic VRAM": [], "static": ["--disable-dynamic-vram"]}
_nonces = count()
# For each model, what ComfyUI's loaders predict with dynamic VRAM. With static VRAM they round the
# LoRAs into fp8 weights, and that noise is half the size of the change.
_references: dict[str, list[float]] = {}


class Run(NamedTuple):
    first: float  # seconds from the start of the prompt to the end of the first step
    steps: list[float]  # the seconds of each later step
    memory: int
    prediction: list[float]


def answer(server: host.Server, probe: str, **inputs: Any) -> Any:
    return server.run({"probe": node(f"probe_{probe}", **inputs)})["outputs"]["probe"]["answer"][0]


def write_loras(server: host.Server, family: str) -> int:
    """Writes five LoRAs, and three more of rank 32. Gives the bytes of the five."""
    sizes, ranks = json.dumps(SIZES[family]), (*RANKS, 32, 32, 32)
    written = [
        answer(server, "write_lora", sizes=sizes, name=f"{family}{i}.safetensors", rank=rank)
        for i, rank in enumerate(ranks)
    ]
    return sum(written[: len(RANKS)])


def rows(family: str, strength: float, third: int = 2) -> list[dict[str, Any]]:
    """The five LoRAs, with a strength for the last one and a file for the third."""
    files, strengths = [0, 1, third, 3, 4], [1.0, 0.8, 0.6, 0.7, strength]
    pairs = zip(files, strengths, strict=True)
    return [{"file": f"{family}{i}.safetensors", "strength": x} for i, x in pairs]


def stack(listed: list[dict[str, Any]]) -> Graph:
    return {"model": node("Stack", model=["base", 0], rows=json.dumps(listed))}


def loaders(listed: list[dict[str, Any]]) -> Graph:
    names = ["base", *(f"loader {i}" for i in range(len(listed) - 1)), "model"]
    return {
        name: node(
            "LoraLoaderModelOnly",
            model=[before, 0],
            lora_name=row["file"],
            strength_model=row["strength"],
        )
        for (before, name), row in zip(pairwise(names), listed, strict=True)
    }


def measure(server: host.Server, model: str, factor_bytes: int) -> list[object]:
    family, file, dtype = MODELS[model]
    base = node("UNETLoader", unet_name=file, weight_dtype=dtype)
    base = base if dtype else node("UnetLoaderGGUF", unet_name=file)

    def run(graph: Graph, steps: int = STEPS[family], triton: bool = True) -> Run:
        inputs = {"model": ["model" if graph else "base", 0], "steps": steps, "triton": triton}
        inputs |= {"shape": json.dumps(LATENTS[family]), "nonce": str(next(_nonces))}
        entry = server.run({"base": base, **graph, "probe": node("probe_timed", **inputs)})
        [seen] = entry["outputs"]["probe"]["answer"]
        first = seen["ends"][0] - entry["events"]["execution_start"]["timestamp"] / 1e3
        later = [end - start for start, end in pairwise(seen["ends"])]
        return Run(first, later, seen["memory"], seen["prediction"])

    bare_memory = run({}, 1).memory  # Later, the stack's factors stay on the GPU.
    run(stack(rows(family, 1.0)), 1)
    # Every wait is counted from here, so it includes what the LoRAs add to the first step.
    unchanged = median(run({}, 1).first for _ in range(3))
    run(stack(rows(family, 1.0)), 1)
    new_strength = median(run(stack(rows(family, x)), 1).first for x in (0.2, 0.3, 0.4))
    new_file = median(run(stack(rows(family, 0.4, i)), 1).first for i in (5, 6, 7))
    ours = stack(rows(family, 0.5))
    # They take turns, because a GPU's speed changes with its temperature.
    rounds = [(run({}), run(ours, triton=False), run(ours)) for _ in range(2)]
    bare_step, without, with_triton = (
        median(a.steps + b.steps) for a, b in zip(*rounds, strict=True)
    )
    memory = rounds[-1][-1].memory - bare_memory - factor_bytes
    run(loaders(rows(family, 0.9)), 1)
    theirs = run(loaders(rows(family, 0.5)), 3)
    bare, _, stacked = (x.prediction for x in rounds[-1])
    reference = _references.setdefault(model, theirs.prediction)
    distance = math.dist(stacked, reference) / math.dist(bare, reference)  # No LoRA would give 1.
    server.request("/free", {"unload_models": True, "free_memory": True})
    return [
        f"{1e3 * bare_step:.0f} ms",
        *(f"{x - unchanged:+.2f} s" for x in (theirs.first, new_strength, new_file)),
        *(f"{x / bare_step:.3f}×" for x in (median(theirs.steps), with_triton, without)),
        f"{memory / 1e6:+.0f} MB",
        f"{distance:.2f}" + " WRONG" * (not distance < 0.5),
    ]


def main(base: Path) -> None:
    packs = {"lora-spectra": ROOT, "bench.py": ROOT / "benchmarks" / "stack_nodes.py"}
    if gguf_nodes := os.environ.get("COMFYUI_GGUF_DIR"):
        packs["gguf_nodes"] = Path(gguf_nodes)
    models = {name: x for name, x in MODELS.items() if gguf_nodes or x[2]}
    with ExitStack() as running, ThreadPoolExecutor() as pool:

        def start(mode: str) -> host.Server:
            (base / mode / "custom_nodes").mkdir(parents=True)
            (base / mode / "models").symlink_to(base / "models")
            for name, target in packs.items():
                (base / mode / "custom_nodes" / name).symlink_to(target)
            return running.enter_context(host.serve(base / mode, *MEMORY_MODES[mode], precision=""))

        def write(file: str, server: host.Server) -> None:
            answer(server, "write_model", sizes=json.dumps(SIZES[Path(file).stem]), name=file)

        (base / "models").mkdir()
        first, second = servers = list(pool.map(start, MEMORY_MODES))
        largest, *others = dict.fromkeys(file for _, file, _ in models.values())
        writing = pool.submit(write, largest, first)
        factor_bytes = {family: write_loras(second, family) for family in SIZES}
        for file in others:
            write(file, second)
        writing.result()
        print(first.get("/system_stats")["devices"][0]["name"])
        print_head(
            *("model", "memory", "a bare step", "loaders: a new strength", "stack: a new strength"),
            *("stack: a new file", "loaders: a step", "stack: a step", "without Triton"),
            *("memory beyond the factors", "distance from the loaders"),
        )
        for model, (family, *_) in models.items():
            for mode, server in zip(MEMORY_MODES, servers, strict=True):
                print_row([model, mode, *measure(server, model, factor_bytes[family])])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
