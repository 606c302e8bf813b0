"""The pack in a real ComfyUI: time at its start, a whole graph's time, and memory over many runs.

COMFYUI_DIR=... COMFYUI_PYTHON=... python benchmarks/comfyui.py
"""

import asyncio
import json
import os
import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
sys.path.append(str(ROOT / "tests" / "support"))

RUNS, WARM_UP = 100, 10


def load_pack(folder: str) -> dict[str, Any]:
    """Runs inside ComfyUI."""
    import comfy_config.config_parser  # noqa: F401  ComfyUI has it by then, for its own nodes

    import nodes

    before, start = set(sys.modules), time.perf_counter()
    assert asyncio.run(nodes.load_custom_node(folder))
    return {"seconds": time.perf_counter() - start, "imported": [*sys.modules.keys() - before]}


def start_up(folder: Path) -> None:
    import host
    from checkouts import repository

    first, *later = [host.call(__file__, "load_pack", pack) for pack in [repository(folder)] * 4]
    assert not any("triton" in name or ".fused" in name for name in first["imported"])
    seconds = median(start["seconds"] for start in later)
    print(f"loading the pack: {seconds:.3f} s; {first['seconds']:.3f} s with no bytecode yet")


def install(base: Path) -> None:
    (base / "custom_nodes").mkdir()
    (base / "custom_nodes" / "lora-spectra").symlink_to(ROOT)
    (base / "custom_nodes" / "probe.py").symlink_to(ROOT / "tests" / "support" / "probe_nodes.py")


def whole_graph(base: Path) -> None:
    """Load, Analyse, Resize and Save of an SDXL LoRA of rank 32, by the server's own clock."""
    import host
    from graphs import node
    from shaped_loras import excess, pairs, random_lora

    from lora_spectra import load, save

    graph = {
        "load": node("Load", lora_name="sdxl.safetensors"),
        "analyse": node("Analyse", lora=["load", 0]),
        "resize": node("Resize", lora=["load", 0], limit="rank", value=8),
        "save": node("Save", lora=["resize", 0]),
        "report": node("PreviewAny", source=["resize", 1]),
    }
    lora, path = random_lora("SDXL", 32, "cpu"), base / "models" / "loras" / "sdxl.safetensors"

    def run(graph: dict[str, Any]) -> tuple[float, dict[str, Any]]:
        os.utime(path)  # so that no node is cached
        entry = server.run(graph)
        start, end = (entry["events"][f"execution_{x}"]["timestamp"] for x in ("start", "success"))
        return (end - start) / 1e3, entry["outputs"]

    install(base)
    with host.serve(base) as server:
        save(lora, path)
        on_gpu, started = server.get("/system_stats")["devices"][0]["type"] == "cuda", time.time()
        first, outputs = run(graph)
        while on_gpu and json.loads(outputs["report"]["text"][0])["backend"] != "triton":
            time.sleep(1)
            _, outputs = run(graph)
        ready = time.time() - started
        del graph["report"]
        seconds = median(run(graph)[0] for _ in range(7))
        time.sleep(2)
        held = server.get("/system_stats")["devices"][0]["torch_vram_total"] if on_gpu else 0
        saved = max(base.glob("output/**/*.safetensors"))
    assert abs(excess([pairs(lora)], pairs(load(saved)), 8) - 1) < 1e-3
    print(f"the graph: {first:.2f} s at first; after {ready:.0f} s, {seconds:.3f} s")
    print(f"it leaves {held / 1e6:.0f} MB on the GPU")


def many_runs(base: Path) -> None:
    import host
    import tiny_loras
    from graphs import node

    def graph(run: int) -> dict[str, Any]:
        """Each run has a new file, so that nothing is cached."""
        name = tiny_loras.write(base / "models" / "loras" / "new.safetensors", run, layers)
        return {
            "a": node("Load", lora_name=name),
            "b": node("Load", lora_name="old.safetensors"),
            "analyse": node("Analyse", lora=["a", 0]),
            "compare": node("Compare", lora_1=["a", 0], lora_2=["b", 0]),
            "align": node("Align", lora=["a", 0], reference=["b", 0]),
            "merge": node("Merge", lora_1=["align", 0], lora_2=["align", 1], method="tsv"),
            "resize": node("Resize", lora=["merge", 0], limit="max_error", value=0.1),
            "save": node("Save", lora=["resize", 0], dtype="fp16"),
        }

    layers = {f"diffusion_model.blocks.{index}.proj": (2048, 2048) for index in range(32)}
    install(base)
    with host.serve(base) as server:
        tiny_loras.write(base / "models" / "loras" / "old.safetensors", -1, layers)
        print("runs  resident MB  tensors  open files  threads")
        for run in range(-WARM_UP, RUNS + 1):
            entry = server.run(graph(run + WARM_UP))
            assert set(entry["events"]["execution_cached"]["nodes"]) <= {"b"}
            if run >= 0 and run % 25 == 0:
                # ComfyUI itself keeps past results, up to a limit: they are let go first.
                server.request("/history", {"clear": True})
                server.request("/free", {"free_memory": True})
                time.sleep(1)
                probe = server.run({"1": node("probe_process", nonce=run)})
                (now,) = probe["outputs"]["1"]["answer"]
                print(
                    f"{run:4}  {now['resident'] / 1e6:11.0f}  {now['tensors']:7}  "
                    f"{now['files']:10}  {now['threads']:7}"
                )


if __name__ == "__main__":
    for measure in (start_up, whole_graph, many_runs):
        with tempfile.TemporaryDirectory() as scratch:
            measure(Path(scratch))
