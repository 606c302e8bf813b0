"""Whether Sinkhorn scaling finds planted channels and components better than the simple way.

python benchmarks/findings.py
"""

from collections import Counter

import torch
from torch import Tensor

from lora_spectra.kernels import mhc_sinkhorn
from lora_spectra.lora.core.layers import LowRank
from lora_spectra.lora.core.value import Lora
from lora_spectra.lora.operations.compare import matching_components
from lora_spectra.lora.operations.inspect import inspect

OUT, IN, TRIALS = 640, 320, 100
DOMINANT, SHARED = 10, 0.3


def channels(rank: int, output_gain: float, input_gain: float) -> Counter[tuple[str, bool]]:
    """Counts of (way, whether the channel that it named was planted)."""
    planted = {
        (side, 0) for side, gain in (("output", output_gain), ("input", input_gain)) if gain > 1
    }
    counts: Counter[tuple[str, bool]] = Counter()
    for _ in range(TRIALS):
        up, down = torch.randn(OUT, rank) * torch.logspace(0, -1, rank), torch.randn(rank, IN)
        up[0] *= output_gain
        down[:, 0] *= input_gain
        named = inspect(Lora({"layer": LowRank(up, down)}))["layers"][0]["dominant_channels"]
        counts.update(("sinkhorn", (x["side"], x["index"]) in planted) for x in named)
        for side, axis in (("output", 1), ("input", 0)):
            norms = (up @ down).norm(dim=axis)
            strong = (norms > DOMINANT * norms.median()).nonzero().flatten().tolist()
            counts.update(("simple", (side, index) in planted) for index in strong)
    return counts


def components(rank: int, decay: float, noise: float) -> Counter[tuple[str, bool]]:
    """The same for pairs of components. Half of each LoRA's are in the other too, with noise."""
    counts: Counter[tuple[str, bool]] = Counter()
    for _ in range(TRIALS):
        first, second = ([torch.randn(n, rank) / n**0.5 for n in (OUT, IN)] for _ in range(2))
        places = [torch.randperm(rank)[: rank // 2] for _ in range(2)]
        for mine, theirs in zip(first, second, strict=True):
            mixed = mine[:, places[0]] + noise * theirs[:, places[1]]
            theirs[:, places[1]] = mixed / (1 + noise**2) ** 0.5
        bases = [singular_vectors(*x, decay) for x in (first, second)]
        truth = torch.zeros(rank, rank, dtype=torch.bool)
        rows, columns = (
            similarity(x, basis)[place].abs().argmax(1)
            for x, basis, place in zip((first, second), bases, places, strict=True)
        )
        truth[rows, columns] = True
        alike = similarity(*bases)
        for way, pairs in {
            "simple": matching_components(alike[None], torch.tensor([SHARED]))[0],
            "sinkhorn": (mhc_sinkhorn(alike.abs() / 0.05, 50) > 0.5) & (alike.abs() >= SHARED),
        }.items():
            counts.update((way, right) for right in truth[pairs].tolist())
    return counts


def singular_vectors(u: Tensor, v: Tensor, decay: float) -> list[Tensor]:
    (qu, ru), (qv, rv) = torch.linalg.qr(u * decay ** torch.arange(u.shape[1])), torch.linalg.qr(v)
    p, _, qh = torch.linalg.svd(ru @ rv.T)
    return [qu @ p, qv @ qh.T]


def similarity(a: list[Tensor], b: list[Tensor]) -> Tensor:
    return (a[0].T @ b[0]) * (a[1].T @ b[1])


def show(case: str, planted: int, counts: Counter[tuple[str, bool]]) -> None:
    cells = [f"{counts[way, True]} ({counts[way, False]})" for way in ("simple", "sinkhorn")]
    print(f"| {case} | {planted * TRIALS} | {' | '.join(cells)} |")


def main() -> None:
    torch.manual_seed(0)
    print("| case | planted | simple: found (false) | Sinkhorn: found (false) |\n|---|---|---|---|")
    for rank, gains in [(32, (1, 1)), (32, (50, 1)), (32, (15, 100)), (4, (15, 100))]:
        case = f"channels, rank {rank}, output {gains[0]}x, input {gains[1]}x"
        show(case, sum(gain > 1 for gain in gains), channels(rank, *gains))
    for rank, decay, noise in [(8, 0.7, 0.5), (32, 0.9, 0), (32, 0.9, 0.5), (32, 0.98, 0)]:
        case = f"components, rank {rank}, decay {decay}, noise {noise}"
        show(case, rank // 2, components(rank, decay, noise))


if __name__ == "__main__":
    main()
