"""Merges of more inputs, or more components, than a batch takes."""

import math
from dataclasses import replace

import dense_merges
import planted
import pytest
import torch
from planted import deltas, gap, name, of, on, weighted_sum

from lora_spectra import LoraError, merge
from lora_spectra.kernels.backend import Backend
from lora_spectra.lora.operations.merge.methods import METHODS

DEFINITIONS = {
    "sum": sum,
    "tsv": dense_merges.tsv,
    "ties": lambda matrices: dense_merges.ties(matrices, 0.2),
}
# Inputs, the rank of each, and the layer's shape.
CROWDS = [(3, 8, (12, 10)), (6, 5, (9, 70)), (6, 5, (70, 9)), (18, 2, (48, 64)), (40, 3, (24, 20))]


def crowd(device, count, rank, shape):
    """The first has the highest rank. A second layer has room for all, and is in two inputs."""
    roomy = [[planted.layer(seed, (96, 64), 3 - seed)] if seed < 2 else [] for seed in range(count)]
    layers = [planted.layer(seed + 9, shape, rank + (seed == 0)) for seed in range(count)]
    loras = [
        of(x, *more, name=f"{i}") for i, (x, more) in enumerate(zip(layers, roomy, strict=True))
    ]
    return [on(device, x) for x in loras], [0.5 + i % 3 for i in range(count)]


def by_layer(loras, weights, merge_one):
    found = [(deltas(x), w) for x, w in zip(loras, weights, strict=True)]
    return {
        key: merge_one(*zip(*[(x[key], w) for x, w in found if key in x], strict=True))
        for key in loras[0].layers
    }


@pytest.mark.parametrize("sizes", CROWDS, ids=str)
@pytest.mark.parametrize("method", DEFINITIONS)
def test_it_matches_the_dense_definition(device, method, sizes):
    loras, weights = crowd(device, *sizes)
    merged, report = merge(loras, weights, method=method)

    def dense(matrices, own):
        return DEFINITIONS[method]([w * x for w, x in zip(own, matrices, strict=True)])

    for key, want in by_layer(loras, weights, dense).items():
        assert gap({key: deltas(merged)[key]}, {key: want}) < 2e-5
        assert merged.layers[key].up.device.type == device.type
    assert [x["name"] for x in report["layers"]] == list(merged.layers) == [name(0), name(1)]
    assert report["inputs"] == [x.name for x in loras]


@pytest.mark.parametrize("sizes", CROWDS, ids=str)
def test_procrustes_matches_its_dense_definition_and_warns_briefly(device, sizes):
    loras, weights = crowd(device, *sizes)
    merged, report = merge(loras, weights, method="procrustes")
    assert gap(merged, by_layer(loras, weights, dense_merges.aligned_mean)) < 2e-5
    mean = by_layer(loras, weights, lambda x, w: sum(map(torch.mul, x, w)) / sum(w))
    assert report["distance"] == pytest.approx(gap(merged, mean), rel=1e-4)
    assert 1 <= len(report["warnings"]) <= 4


def test_runs_of_one_concept_get_no_warning(device):
    runs = [planted.refactored(on(device, planted.lora(1)), seed) for seed in range(20)]
    merged, report = merge(runs, method="procrustes")
    assert gap(merged, runs[0]) < 1e-5 and report["distance"] < 1e-5 and not report["warnings"]


def test_tsv_holds_over_any_range_of_strengths(device):
    loras, _ = crowd(device, 6, 5, (20, 16))
    weights = [10.0 ** -(1.5 * i) for i in range(6)]
    want = dense_merges.tsv([w * deltas(x)[name(0)] for x, w in zip(loras, weights, strict=True)])
    assert gap({0: deltas(merge(loras, weights, method="tsv")[0])[name(0)]}, {0: want}) < 2e-5


def test_a_limit_truncates_it_at_the_least_error(device):
    loras, weights = crowd(device, 40, 3, (24, 20))
    merged, report = merge(loras, weights, rank=4)
    whole = weighted_sum(loras, weights)
    assert gap(merged, {key: planted.truncated(x, 4) for key, x in whole.items()}) < 1e-4
    assert report["error"] == pytest.approx(gap(merged, whole), abs=1e-6)


@pytest.mark.parametrize("method", [x for x in METHODS if x != "fit"])
def test_nothing_wider_than_the_layer_is_decomposed(method, monkeypatch):
    widths, product_svd = [], Backend.product_svd

    def noted(self, left, *others):
        widths.append(left.width)
        return product_svd(self, left, *others)

    monkeypatch.setattr(Backend, "product_svd", noted)
    merge(
        [of(planted.layer(seed, (24, 20), 4)) for seed in range(200)], method=method, device="cpu"
    )
    assert len(widths) <= 2 and max(widths) <= 20


@pytest.mark.parametrize("method", [x for x in METHODS if x != "fit"])
def test_bad_values_name_their_file_and_layer_and_zeros_are_no_opinion(device, method):
    loras, _ = crowd(device, 3, 8, (12, 10))
    zeros = [planted.changed(x, lambda y: replace(y, up=0 * y.up)) for x in loras]
    assert not any(x.any() for x in deltas(merge(zeros, method=method)[0]).values())
    alone = planted.weighted_sum(loras[:1], [1 / 4 if method == "mean" else 1])  # zeros count there
    assert gap(merge([loras[0], *zeros], method=method)[0], alone) < 1e-5
    if method not in ("procrustes", "mean"):
        with pytest.raises(LoraError, match="too large"):
            merge(loras, [1e300, 1, 1], method=method)
    loras[1].layers[name(0)].down[0, 0] = math.nan
    with pytest.raises(LoraError, match=r"^1: layer blocks\.0\.attn\.q: .*NaN"):
        merge(loras, method=method)
