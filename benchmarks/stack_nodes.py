"""The nodes that `stack.py` needs inside ComfyUI: random models and LoRAs, and a timed sampler."""

import json
import math
import runpy
import sys
import time
from contextlib import nullcontext
from pathlib import Path
from typing import Any
from unittest.mock import patch

import comfy.memory_management
import comfy.ops
import comfy.sample
import folder_paths
import numpy as np
import torch
from safetensors.torch import save_file

_probes = runpy.run_path(str(Path(__file__).resolve().parents[1] / "tests/support/probe_nodes.py"))
node, noise, NODE_CLASS_MAPPINGS = (_probes[x] for x in ("node", "noise", "NODE_CLASS_MAPPINGS"))

Shape = tuple[int, ...]

ON_GPU = torch.cuda.is_available()


def shapes_of(sizes: dict[str, Any]) -> dict[str, Shape]:
    from comfy.ldm.flux.model import Flux
    from comfy.ldm.wan.model import WanModel

    model = Flux if "hidden_size" in sizes else WanModel
    with patch.object(comfy.memory_management, "aimdo_enabled", False):
        built = model(**sizes, operations=comfy.ops.disable_weight_init, device="meta")
    return {key: tuple(x.shape) for key, x in built.state_dict().items()}


def random_weight(key: str, shape: Shape) -> torch.Tensor:
    """At most 251 different rows, which repeat. That is enough, and quick to make."""
    if len(shape) == 1:
        return torch.ones(shape) if key.endswith(("scale", "weight")) else torch.zeros(shape)
    return noise(min(shape[0], 251), *shape[1:], seed=len(key)) * 0.5 / math.prod(shape[1:]) ** 0.5


@node(sizes="STRING", name="STRING")
def write_model(sizes: str, name: str) -> None:
    """In bf16, or as a GGUF file whose large layers are Q4_0. One tensor at a time is in memory."""
    shapes = shapes_of(json.loads(sizes))
    path = Path(folder_paths.models_dir, "diffusion_models", name)
    if path.suffix == ".gguf":
        return write_gguf(shapes, path)
    header, end = {}, 0
    for key, shape in shapes.items():
        start, end = end, end + 2 * math.prod(shape)
        header[key] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for key, shape in shapes.items():
            rows = random_weight(key, shape).bfloat16().view(torch.int16).numpy()
            for start in range(0, shape[0], len(rows)):
                file.write(rows[: shape[0] - start])
    return None


def write_gguf(shapes: dict[str, Shape], path: Path) -> None:
    import gguf

    writer, kinds = gguf.GGUFWriter(path, "flux"), gguf.GGMLQuantizationType
    for key, shape in shapes.items():
        kind = kinds.Q4_0 if "blocks" in key and len(shape) == 2 else kinds.F32
        rows = gguf.quantize(random_weight(key, shape).numpy(), kind)
        writer.add_tensor(key, np.resize(rows, (shape[0], *rows.shape[1:])), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@node(sizes="STRING", name="STRING", rank="INT")
def write_lora(sizes: str, name: str, rank: int) -> int:
    """For every linear layer of every block, in fp16, as ai-toolkit saves it."""
    tensors, device = {}, "cuda" if ON_GPU else "cpu"
    for key, shape in shapes_of(json.loads(sizes)).items():
        if "blocks" in key and len(shape) == 2:
            stem = f"diffusion_model.{key.removesuffix('.weight')}"
            down = torch.randn(rank, shape[1], device=device) / shape[1] ** 0.5
            up = torch.randn(shape[0], rank, device=device) * 0.05 / rank**0.5
            tensors |= {f"{stem}.lora_A.weight": down.half(), f"{stem}.lora_B.weight": up.half()}
    save_file(tensors, Path(folder_paths.models_dir, "loras", name))
    return sum(x.nbytes for x in tensors.values())


@node(model="MODEL", shape="STRING", steps="INT", nonce="STRING", triton="BOOLEAN")
def timed(model: Any, shape: str, steps: int, nonce: str, triton: bool) -> Any:
    """When each step ended, the most memory that torch held, and part of the first prediction."""
    shape, ends, first = json.loads(shape), [], []

    def after_step(step: int, prediction: torch.Tensor, *_: Any) -> None:
        if step == 0:
            first.extend(prediction.flatten()[:: 1 + prediction.numel() // 4096].tolist())
        if ON_GPU:
            torch.cuda.synchronize()
        ends.append(time.time())

    text = [[noise(1, 512, 4096), {"pooled_output": noise(1, 768)}]]
    arguments = noise(*shape), steps, 1.0, "euler", "simple", text, text, torch.zeros(shape)
    if ON_GPU:
        torch.cuda.reset_peak_memory_stats()
    with nullcontext() if triton else without_triton():
        comfy.sample.sample(model, *arguments, callback=after_step, disable_pbar=True, seed=0)
    # A kernel that compiles in the background would slow down the next run.
    pack_module("kernels.runtime.building")._one_at_a_time.submit(int).result()
    memory = torch.cuda.max_memory_allocated() if ON_GPU else 0
    return {"ends": ends, "memory": memory, "prediction": first}


def pack_module(name: str) -> Any:
    """ComfyUI imports the pack under a name of its own."""
    return next(x for key, x in list(sys.modules.items()) if key.endswith(f".{name}"))


def without_triton() -> Any:
    return patch.object(pack_module("kernels.branch"), "uses_triton", lambda _: False)
