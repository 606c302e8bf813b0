"""What the pack costs a real ComfyUI: time at its start, and memory over a hundred runs.

COMFYUI_DIR=... COMFYUI_PYTHON=... python benchmarks/comfyui.py
"""

import asyncio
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
    (base / "custom_nodes").mkdir()
    (base / "custom_nodes" / "lora-spectra").symlink_to(ROOT)
    (base / "custom_nodes" / "probe.py").symlink_to(ROOT / "tests" / "support" / "probe_nodes.py")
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
    for measure in (start_up, many_runs):
        with tempfile.TemporaryDirectory() as scratch:
            measure(Path(scratch))
