"""How much of four LoRAs' accuracy a merge keeps: our methods beside PEFT's.

    pip install peft transformers scikit-learn vaderSentiment pyspellchecker
    apt-get install wordnet-base
    python benchmarks/merge_quality.py

A score is test accuracy as a percentage of each task's own LoRA alone. For "tuned", every method's
strength, and density if it has one, is chosen on validation items. PEFT's SVD methods get the rank
of ours. A seed takes about five minutes of one core; the trained LoRAs are cached.
"""

import argparse
import math
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from four_tasks import RANK, Tasks

from lora_spectra.lora.core.value import Lora
from lora_spectra.lora.operations.compare import compare
from lora_spectra.lora.operations.merge.merging import merge

PEFT_PLAIN = ("cat", "svd", "linear")
PEFT_PRUNING = ("ties", "dare_ties", "dare_linear", "magnitude_prune")
PEFT_DENSITIES = (0.5, 0.2, 0.8)  # the first stands for a default, which PEFT lacks
STEP = 1.3

Score = Callable[[Lora, float, str], float]


def contestants(tasks: Tasks, peft: Any) -> Iterator[tuple[str, list[Lora]]]:
    """Each method's results: at its defaults, and then at other densities."""
    loras = [tasks.adapter(peft, name) for name in tasks.names]

    def by_peft(kind: str, density: float | None = None) -> Lora:
        torch.manual_seed(0)
        options = {"density": density, "svd_rank": RANK * len(loras), "svd_full_matrices": False}
        peft.add_weighted_adapter(tasks.names, [1.0] * len(loras), "merged", kind, **options)
        merged = tasks.adapter(peft, "merged")
        peft.delete_adapter("merged")
        return merged

    exact, stacked = merge(loras)[0], by_peft("cat")
    for name, layer in exact.layers.items():
        torch.testing.assert_close(layer.dense(), stacked.layers[name].dense())
    yield "sum", [exact]
    yield "tsv", [merge(loras, method="tsv")[0]]
    yield f"tsv, cut to rank {RANK}", [merge(loras, method="tsv", rank=RANK)[0]]
    yield "ties", [merge(loras, method="ties", density=d)[0] for d in (0.2, 0.5, 0.8)]
    yield "procrustes", [merge(loras, method="procrustes")[0]]
    for kind in PEFT_PLAIN:
        yield f"PEFT {kind}", [by_peft(kind)]
    for kind in (*PEFT_PRUNING, *(f"{kind}_svd" for kind in PEFT_PRUNING)):
        yield f"PEFT {kind}", [by_peft(kind, density) for density in PEFT_DENSITIES]


def norm(lora: Lora) -> float:
    return math.hypot(*(float(layer.dense().norm()) for layer in lora.layers.values()))


def climb(score: Score, lora: Lora, start: float) -> tuple[float, float]:
    """The validation score and the strength at the nearest peak."""
    seen: dict[int, float] = {}
    at, best = None, 0
    while at != best:
        at = best
        for i in sorted({at - 1, at, at + 1} - seen.keys()):
            seen[i] = score(lora, start * STEP**i, "validation")
        best = max(seen, key=seen.__getitem__)
    return seen[best], start * STEP**best


def scorer(tasks: Tasks, loras: list[Lora]) -> Score:
    alone = {
        split: torch.cat([tasks.accuracies(x, 1, split, [x.name]) for x in loras])
        for split in ("validation", "test")
    }
    return lambda x, scale, split: (
        100 * float((tasks.accuracies(x, scale, split) / alone[split]).mean())
    )


def unrelated(tasks: Tasks, peft: Any) -> Iterator[tuple[str, list[float]]]:
    loras = [tasks.adapter(peft, name) for name in tasks.names]
    score, size = scorer(tasks, loras), norm(merge(loras)[0])
    for method, results in contestants(tasks, peft):
        peaks = [(*climb(score, x, size / norm(x) / STEP), x) for x in results]
        _, strength, best = max(peaks, key=lambda peak: peak[0])
        yield method, [score(results[0], 1, "test"), score(best, strength, "test"), strength]


def one_concept(tasks: Tasks, pefts: list[Any]) -> None:
    scores, cosines = defaultdict(list), []
    for task in tasks.names:
        runs = [tasks.adapter(peft, task) for peft in pefts]
        accuracy = partial(tasks.accuracies, scale=1, split="test", names=[task])
        alone, mean = np.mean([accuracy(run) for run in runs]), [1 / len(runs)] * len(runs)
        for method, merged in {
            "procrustes": merge(runs, method="procrustes"),
            f"sum at weights of 1/{len(runs)}, cut to rank {RANK}": merge(runs, mean, rank=RANK),
            "tsv": merge(runs, method="tsv"),
            "sum": merge(runs),
        }.items():
            scores[method].append(100 * float(accuracy(merged[0])) / alone)
        cosines += np.array(compare(runs)["cosine"])[np.triu_indices(len(runs), 1)].tolist()
    print(f"\n| runs of one task (cosines {min(cosines):.2f} to {max(cosines):.2f}) | score |")
    print("|---|---|")
    for method, values in scores.items():
        print(f"| {method} | {np.mean(values):.1f} |")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--wordnet", type=Path, default="/usr/share/wordnet")
    parser.add_argument("--cache", type=Path, default=Path.home() / ".cache" / "lora-spectra")
    args = parser.parse_args()
    transformers.logging.set_verbosity_error()
    warnings.filterwarnings("ignore", module="peft")

    tasks, table = Tasks(args.wordnet), defaultdict(list)
    pefts = [tasks.train(seed, args.cache) for seed in args.seeds]
    for peft in pefts:
        for method, row in unrelated(tasks, peft):
            table[method].append(row)
    print("| four tasks | at its defaults | by seed | tuned | strength |\n|---|---|---|---|---|")
    for method, rows in sorted(table.items(), key=lambda item: -np.mean(item[1], 0)[0]):
        default, tuned, strength = np.mean(rows, 0)
        seeds = ", ".join(f"{row[0]:.1f}" for row in rows)
        print(f"| {method} | {default:.1f} | {seeds} | {tuned:.1f} | {strength:.1f} |")
    if len(pefts) > 1:
        one_concept(tasks, pefts)


if __name__ == "__main__":
    main()
