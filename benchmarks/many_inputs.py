"""Merges of many inputs, against each method's definition on dense matrices.

    python benchmarks/many_inputs.py [--device cuda]

The dense contestant is float32, and ends with one SVD, as ours does. The gap is between the two
results. It is larger for ties, where rounding decides the entries at the edge of the trim.
"""

import argparse
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from result_tables import print_head, print_row, verdict
from torch import Tensor

from lora_spectra import Lora, merge

sys.path.append(str(Path(__file__).parents[1] / "tests" / "support"))
import dense_merges
import planted

DEFINITIONS: dict[str, Callable[[list[Tensor]], Tensor]] = {
    "sum": sum,
    "procrustes": lambda matrices: dense_merges.aligned_mean(matrices, [1] * len(matrices)),
    "tsv": dense_merges.tsv,
    "ties": lambda matrices: dense_merges.ties(matrices, 0.2),
}
# Inputs, the rank of each, and the shape of their four layers.
ROWS = [(16, 128, (320, 320)), (20, 4, (320, 320)), (200, 4, (320, 320)), (30, 16, (640, 256))]


def dense(method: str, loras: list[Lora]) -> dict[str, Tensor]:
    merged = {
        name: DEFINITIONS[method]([x.layers[name].dense() for x in loras])
        for name in loras[0].layers
    }
    for matrix in merged.values():
        torch.linalg.svd(matrix, full_matrices=False)
    return {name: matrix.cpu().double() for name, matrix in merged.items()}


def timed(job: Callable[[], Any]) -> tuple[float, Any]:
    """The least time of three calls, or of one if that takes long; and the result."""
    times: list[float] = []
    while len(times) < 3 and sum(times) < 5:
        start = time.perf_counter()
        result = job()
        times.append(time.perf_counter() - start)
    return min(times), result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    device = parser.parse_args().device
    # In float32, the noise past a layer's rank is larger than the definitions assume.
    dense_merges.svd = partial(planted.svd, tolerance=1e-5)
    print_head("inputs × rank, layer", "method", "ours, s", "dense, s", "ours / dense", "gap")
    for count, rank, shape in ROWS:
        # The first is the strongest, and so the frame of procrustes, as its definition assumes.
        layers = [
            [
                planted.layer(4 * i + j, shape, rank, 0.05 ** (1 / rank), 1 + (not i))
                for j in range(4)
            ]
            for i in range(count)
        ]
        loras = [planted.on(device, planted.of(*x)) for x in layers]
        for method in DEFINITIONS:
            ours, (result, _) = timed(partial(merge, loras, method=method, device=device))
            theirs, wanted = timed(partial(dense, method, loras))
            name = f"{count} × {rank}, {shape[0]} × {shape[1]}"
            ratio, gap = verdict(ours / theirs, None), planted.gap(result, wanted)
            print_row([name, method, ours, theirs, ratio, f"{gap:.0e}"])


if __name__ == "__main__":
    main()
