"""What cuts and merges do to the pictures of google/ddpm-cifar10-32, on seeds not seen before.

Every picture, calibration and refit is kept in --cache, so a run that is stopped goes on where it
was. Empty that folder after a change to the code.
"""

import argparse
import os
import time
from collections.abc import Callable
from functools import cache
from itertools import product
from pathlib import Path
from statistics import fmean, geometric_mean
from unittest.mock import patch

import cifar
import numpy as np
import torch
from picture_trials import WATCHED, Trials, word_of
from result_tables import print_head, print_row
from scipy.stats import spearmanr

import lora_spectra as ls
from lora_spectra.lora.spectral import effect

CUT = "poster", "frame", "flower-on-trigger"
CONCEPTS = "flower-on-trigger", "frame-on-trigger", "sketch-on-trigger"
RANKS = 1, 2, 4
SIZES = 0.25, 0.5, 1, 2, 4, 8  # as the uniform ranks that take the same bytes
UNIFORM_RANKS = 1, 2, 4, 6, 8, 10, 12, 14, 15, 16
WANTED_ERROR = 0.1


def target(what: str, figure: float, limit: float, *, most: bool = True) -> None:
    met = figure <= limit if most else figure >= limit
    bound = f"at {'most' if most else 'least'} {limit:.3g}"
    print(f"\n{what}: {figure:.3f} ({bound}: {'met' if met else 'MISSED'})", flush=True)


def cut(trials: Trials, name: str, method: str, size: float) -> ls.Lora:
    lora, size_mb = trials.lora(name), trials.bytes_at(name, size) / 1e6
    if method == "uniform":
        return ls.resize(lora, rank=size)[0]
    if method == "weights":
        return ls.resize(lora, size_mb=size_mb)[0]
    seen = trials.seen(name)
    small = ls.resize(seen, size_mb=size_mb)[0]
    if method == "thorough":  # dropped layers save their header, so it gets as many values as ours
        return trials.thorough_cut(name, sum(x.rank * sum(x.shape) for x in small.layers.values()))
    return ls.refit(trials.model, small, to=[seen])[0] if method == "refit" else small


def cut_error(trials: Trials, name: str, method: str, size: float, word: str | None = "") -> float:
    label = f"{name} {method} {size}"
    label += f" share {effect.PLAIN_SHARE}" if method in ("calibrated", "refit") else ""
    word = word_of(name) if word == "" else word
    return trials.error(label, lambda: cut(trials, name, method, size), name, word)


def share(trials: Trials) -> None:
    """The share of the weights' own metric, on the trigger that was seen and on another."""
    cases = [(name, word) for name in (CUT[0], CUT[2]) for word in (word_of(name), "sketch")]
    print_head("plain share", *(f"{name} on {word}" for name, word in cases), "geometric mean")
    for value in (0.0, 0.001, 0.01, 0.1):
        with patch.object(effect, "PLAIN_SHARE", value):
            errors = [cut_error(trials, name, "calibrated", 1, word) for name, word in cases]
        print_row([value, *errors, geometric_mean(errors)])
    errors = [cut_error(trials, name, "weights", 1, word) for name, word in cases]
    print_row([1, *errors, geometric_mean(errors)])


def cuts(trials: Trials) -> None:
    """At the bytes of uniform ranks."""
    methods, errors = ("uniform", "weights", "thorough", "calibrated"), []
    print_head("LoRA", "bytes of rank", *methods)
    for name in CUT:
        for rank in RANKS:
            errors.append([cut_error(trials, name, method, rank) for method in methods])
            print_row([name, rank, *errors[-1]])
    _, weights, thorough, ours = np.transpose(errors)
    target("calibrated over thorough, geometric mean", geometric_mean(ours / thorough), 1.1)
    target("calibrated over weights, worst case", max(ours / weights), 1)


def estimates(trials: Trials) -> None:
    """How well each kind of error foretells the pictures."""
    found = []
    for name in CUT:
        seen = trials.seen(name)
        for size in SIZES[1:5]:
            report = ls.resize(seen, size_mb=trials.bytes_at(name, size) / 1e6)[1]
            error = cut_error(trials, name, "calibrated", size)
            found.append([error, report["effect_error"], report["error"]])
        for method, rank in product(("uniform", "weights"), RANKS):
            lost = ls.merge([trials.lora(name), cut(trials, name, method, rank)], [1, -1])[0]
            by_effect = _effect(lost, seen) / _effect(seen, seen)
            by_weight = ls.inspect(lost, channels=False)["norm"] / trials.analysis(name)["norm"]
            found.append([cut_error(trials, name, method, rank), by_effect, by_weight])
    measured, by_effect, by_weight = np.transpose(found)
    print(
        f"\n{len(found)} cuts. picture_error / effect_error, quartiles:",
        np.quantile(measured / by_effect, [0, 0.25, 0.5, 0.75, 1]).round(2),
    )
    print(f"rank correlation of the weights' error: {spearmanr(measured, by_weight)[0]:.3f}")
    target("rank correlation of effect_error", spearmanr(measured, by_effect)[0], 0.9, most=False)


def _effect(lora: ls.Lora, calibrated: ls.Lora) -> float:
    """Its norm under a calibration's metric, by dense algebra. This judges any cut."""
    total = 0.0
    for name, [seen] in effect.Metric.of(calibrated.calibration, lora.layers).seen.items():
        layer = lora.layers[name].low_rank()
        up, down = layer.scale * layer.up.float(), layer.down.float()
        total += (
            (1 - effect.PLAIN_SHARE)
            * seen.sensitivity
            * (seen.rows.float() @ down.T @ up.T).square().sum()
        )
        total += effect.PLAIN_SHARE * (up @ down).square().sum()
    return float(total) ** 0.5


def crossing(
    error: Callable[[float], float], sizes: tuple[float, ...], start: int
) -> tuple[int, float]:
    """The last size whose error is over the wanted one, and how far on to the next that is met."""
    at = start
    while at and error(sizes[at]) <= WANTED_ERROR:
        at -= 1
    while error(sizes[at + 1]) > WANTED_ERROR:
        at += 1
    over, under = (np.log(error(size)) for size in sizes[at : at + 2])
    return at, max(0, (over - np.log(WANTED_ERROR)) / (over - under))


def sizes(trials: Trials) -> None:
    """The bytes that a picture error of 0.1 takes, between two measured sizes on log scales."""
    print_head("LoRA", "uniform rank, MB", "calibrated, MB", "refitted, MB")
    found = []
    for name in CUT:
        row, at = [], 2
        for method, ladder in (("uniform", UNIFORM_RANKS), ("calibrated", SIZES), ("refit", SIZES)):
            error = cache(
                lambda size, name=name, method=method: cut_error(trials, name, method, size)
            )
            at, part = crossing(error, ladder, at if method == "refit" else 2)
            low, high = (trials.bytes_at(name, size) / 1e6 for size in ladder[at : at + 2])
            row.append(low * (high / low) ** part)
        print_row([name, *row])
        found.append(row)
    uniform, calibrated, refitted = np.transpose(found)
    target("calibrated over uniform, geometric mean", geometric_mean(calibrated / uniform), 1 / 3)
    target("refitted over uniform, geometric mean", geometric_mean(refitted / uniform), 1 / 5)


def merged(trials: Trials, names: tuple[str, ...], method: str) -> Callable[[], ls.Lora]:
    @cache
    def make() -> ls.Lora:
        seen = [trials.seen(name) for name in names]
        lora = ls.merge(seen, method="sum" if method == "sum" else "fit")[0]
        return ls.refit(trials.model, lora, to=seen)[0] if method == "refit" else lora

    return make


def merges(trials: Trials) -> None:
    """Each concept on its own trigger."""
    for names in (CONCEPTS[:2], CONCEPTS):
        print_head("method", *map(word_of, names), "mean")
        means = {}
        for method in ("sum", "fit", "refit"):
            label, make = f"{method} of {len(names)}", merged(trials, names, method)
            errors = [trials.error(label, make, name, word_of(name)) for name in names]
            means[method] = fmean(errors)
            print_row([method, *errors, means[method]])
        target("fit over sum", means["fit"] / means["sum"], 1 / 2)
        target("refit over sum", means["refit"] / means["sum"], 1 / 4)


def cost(trials: Trials) -> None:
    """The time of `calibrate`, in pictures of 20 steps that are made as its run makes them."""
    clock = time.perf_counter if torch.cuda.is_available() else time.process_time

    def seconds(work: Callable[[], object]) -> float:
        start = clock()
        work()
        return clock() - start

    print_head(
        "pictures in the run", "one with the LoRA, s", "calibrate, s", "in pictures (at most 10)"
    )
    for count in (1, WATCHED["count"]):

        def run(count: int = count, steps: int = 20) -> torch.Tensor:
            return cifar.draw(trials.model, None, count, 0, steps).cpu()

        with trials.on(trials.lora("poster")):
            run(steps=1)
            picture = seconds(run) / count
        whole = seconds(lambda run=run: ls.calibrate(trials.model, trials.lora("poster"), run))
        print_row([count, picture, whole, whole / picture])


def sheet(trials: Trials) -> None:
    """Writes pictures.png into the cache: the README's sheet."""
    from PIL import Image, ImageDraw, ImageFont

    name, size_mb = CUT[0], trials.bytes_at(CUT[0], 1) / 1e6
    bare, whole = trials.ends(name, None)
    left = {"no LoRA": bare, f"the LoRA, {trials.analysis(name)['bytes'] / 1e6:.1f} MB": whole}
    for method, title in (
        ("uniform", "rank 1"),
        ("weights", "by weights"),
        ("calibrated", "calibrated"),
    ):
        label = f"{name} {method} 1" + f" share {effect.PLAIN_SHARE}" * (method == "calibrated")
        drawn = trials.pictures(label, lambda method=method: cut(trials, name, method, 1), None)
        left[f"{title}, {size_mb:.1f} MB"] = drawn
    ends = [trials.ends(x, word_of(x)) for x in CONCEPTS]
    rows = {"no LoRA": [x[0] for x in ends], "three LoRAs, each alone": [x[1] for x in ends]}
    for method, title in (("sum", "their sum"), ("fit", "fit"), ("refit", "fit and refit")):
        make = merged(trials, CONCEPTS, method)
        rows[title] = [trials.pictures(f"{method} of 3", make, word_of(x)) for x in CONCEPTS]
    right = {title: torch.cat([x[:2] for x in row]) for title, row in rows.items()}

    page = Image.new("RGB", (1140, 340), "white")
    pen, font = ImageDraw.Draw(page), ImageFont.load_default(14)
    for start, half in ((160, left), (738, right)):
        for row, (title, drawn) in enumerate(half.items()):
            pen.text((start - 8, 38 + 66 * row), title, "black", font, anchor="rm")
            for column, x in enumerate(drawn[:6]):
                pixels = (127.5 * (x + 1)).clamp(0, 255).byte().permute(1, 2, 0).numpy()
                tile = Image.fromarray(pixels).resize((64, 64), Image.Resampling.NEAREST)
                page.paste(tile, (start + 66 * column, 6 + 66 * row))
    page.save(trials.folder / "pictures.png", optimize=True)


PARTS = {part.__name__: part for part in (share, cuts, estimates, merges, sizes, cost, sheet)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}; default: all"
    )
    parser.add_argument("--cache", type=Path, required=True)
    parser.add_argument("--dtype", choices=["bfloat16", "float16", "float32"], default="bfloat16")
    args = parser.parse_args()
    data = Path(os.environ.get("LORA_SPECTRA_DATA", "../shared/data"))
    trials = Trials(data, args.cache, getattr(torch, args.dtype))
    for name in args.parts or PARTS:
        print(f"\n## {name}: {PARTS[name].__doc__}")
        PARTS[name](trials)


if __name__ == "__main__":
    main()
