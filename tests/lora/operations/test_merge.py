import json
import math
from dataclasses import replace
from itertools import permutations

import dense_merges
import planted
import pytest
import torch
from layouts import error, pair
from planted import deltas, gap, name, of, on, weighted_sum

from lora_spectra import load, save, to_state_dict
from lora_spectra.cli import main
from lora_spectra.lora.core.errors import LoraError
from lora_spectra.lora.core.layers import Kronecker, LowRank
from lora_spectra.lora.operations.merge.merging import merge
from lora_spectra.lora.operations.merge.methods import METHODS

every_method = pytest.mark.parametrize(
    "method", [x for x in METHODS if x != "fit"]
)  # see test_fit.py
WEIGHTS = [1.0, 0.6, 1.3]


@pytest.fixture
def three(device):
    ranks = [(8, 7, 5, 9), (4, 6, 3, 2), (6, 2, 4, 8)]
    return [on(device, planted.lora(i + 1, r)) for i, r in enumerate(ranks)]


def by_layer(merge_one, loras, weights):
    matrices = [deltas(x) for x in loras]
    return {
        key: merge_one([w * x[key] for w, x in zip(weights, matrices, strict=True)])
        for key in matrices[0]
    }


def noisy(lora, amount, seed=0):
    def shake(t):
        return t + amount * t.std() * planted.randn(seed + t.numel(), *t.shape).to(t.device)

    return planted.changed(lora, lambda x: replace(x, up=shake(x.up), down=shake(x.down)))


@pytest.mark.parametrize("weights", [None, [0.7, -1.5, 2.0], [1.0, 0.0, 1e-3]])
def test_the_sum_is_exact(three, weights):
    merged, report = merge(three, weights)
    assert gap(merged, weighted_sum(three, weights or [1, 1, 1])) < 2e-6
    assert all(x.rank <= sum(y.layers[key].rank for y in three) for key, x in merged.layers.items())
    assert report["error"] == 0
    assert report["inputs"] == merged.recipe[-1]["inputs"] == [x.name for x in three]


def test_a_limit_truncates_the_sum_at_the_least_error(three):
    merged, report = merge(three, WEIGHTS, rank=5)
    whole = weighted_sum(three, WEIGHTS)
    assert gap(merged, {key: planted.truncated(x, 5) for key, x in whole.items()}) < 1e-4
    assert report["error"] == pytest.approx(gap(merged, whole), abs=1e-6)


def test_negated_factors_add_up_and_a_negative_weight_cancels(three):
    lora = three[0]
    negated = planted.changed(lora, lambda x: replace(x, up=-x.up, down=-x.down))
    twice, _ = merge([lora, negated])
    assert gap(twice, weighted_sum([lora], [2])) < 2e-6
    assert [x.rank for x in twice.layers.values()] == [x.rank for x in lora.layers.values()]
    nothing, report = merge([lora, negated], [1, -1])
    assert not any(x.any() for x in deltas(nothing).values())
    json.dumps(report, allow_nan=False)


def test_inputs_of_several_dtypes_and_kinds_add_up(device):
    (a, first), (b, second) = planted.every_kind(1), planted.every_kind(2)
    plain = of(*(planted.layer(i, x.shape) for i, x in enumerate(first.values())))
    plain = on(device, plain, torch.bfloat16)
    merged, _ = merge([on(device, a), plain, on(device, b)], [1, 2, -0.5])
    want = {key: first[key] + 2 * x - 0.5 * second[key] for key, x in deltas(plain).items()}
    assert gap(merged, want) < 3e-6


def test_a_lokr_that_one_input_has_stays_one(device):
    lora, whole = planted.every_kind()
    other = of(planted.layer(0, (24, 36)))
    merged, _ = merge([on(device, other), on(device, lora)], [1, -0.5])
    assert isinstance(merged.layers[name(5)], Kronecker)
    torch.testing.assert_close(planted.dense(merged.layers[name(5)]), -0.5 * whole[name(5)])


def test_tsv_matches_its_dense_form(three):
    merged, _ = merge(three, WEIGHTS, method="tsv")
    assert gap(merged, by_layer(dense_merges.tsv, three, WEIGHTS)) < 1e-5
    assert gap(merged, weighted_sum(three, WEIGHTS)) > 0.05


@pytest.mark.parametrize("density", [0.2, 0.7, 1.0])
def test_ties_matches_its_dense_form(three, density):
    merged, _ = merge(three, WEIGHTS, method="ties", density=density)
    assert gap(merged, by_layer(lambda x: dense_merges.ties(x, density), three, WEIGHTS)) < 2e-5


@pytest.mark.parametrize("count", [2, 3])
def test_procrustes_matches_its_dense_form_and_keeps_the_rank(three, count):
    loras, weights = three[:count], WEIGHTS[:count]
    merged, report = merge(loras, weights, method="procrustes")
    want = by_layer(lambda x: dense_merges.aligned_mean(x, weights), loras, [1] * count)
    assert gap(merged, want) < 2e-5
    assert [x.rank for x in merged.layers.values()] == [8, 7, 5, 9]
    mean = weighted_sum(loras, [w / sum(weights) for w in weights])
    assert report["distance"] == pytest.approx(gap(merged, mean), rel=1e-4)
    assert "unrelated" in report["warnings"][0]


def test_procrustes_of_runs_of_one_concept_is_near_their_mean(three):
    runs = [planted.refactored(noisy(three[0], 0.1, seed), seed) for seed in range(3)]
    merged, report = merge(runs, method="procrustes")
    assert report["distance"] == pytest.approx(
        gap(merged, weighted_sum(runs, [1 / 3] * 3)), rel=1e-3
    )
    assert report["distance"] < 0.05
    assert not report["warnings"]


@every_method
def test_neither_order_nor_factoring_matters(device, method):
    # With these seeds, no entry lies within rounding of the threshold at which ties trims.
    loras = [on(device, planted.lora(seed)) for seed in (4, 5, 6)]
    merged, _ = merge(loras, WEIGHTS, method=method)
    for order in list(permutations(range(3)))[1::2]:
        others = [planted.refactored(loras[i], i) for i in order]
        assert gap(merge(others, [WEIGHTS[i] for i in order], method=method)[0], merged) < 3e-5


@every_method
def test_a_layer_that_one_input_changes_passes_through(device, method):
    a, b = planted.lora(1), planted.lora(2)
    zero = LowRank(torch.zeros(48, 4), planted.randn(0, 4, 160))
    a = replace(a, layers={key: a.layers[key] for key in map(name, (0, 1, 2))})
    b = replace(b, layers={name(0): b.layers[name(0)], name(1): zero, name(3): b.layers[name(3)]})
    merged, _ = merge([on(device, a), on(device, b)], [0.5, 2.0], method=method)
    for i, source, weight in ((1, a, 0.5), (2, a, 0.5), (3, b, 2.0)):
        want = planted.dense(source.layers[name(i)]) * (1 if method == "procrustes" else weight)
        want /= 2.5 if method == "mean" else 1
        assert gap({0: planted.dense(merged.layers[name(i)])}, {0: want}) < 1e-5


@every_method
def test_ranks_may_add_up_past_the_width(device, method):
    loras = [on(device, of(planted.layer(seed, (12, 10), 8))) for seed in range(3)]
    merged, _ = merge(loras, method=method)
    again, _ = merge([planted.refactored(x) for x in loras], method=method)
    assert merged.layers[name(0)].rank <= 10
    assert gap(again, merged) < 1e-4


@every_method
def test_zero_layers_and_a_single_input_work(three, device, method):
    zero = planted.changed(three[0], lambda x: replace(x, up=0 * x.up))
    merged, report = merge([zero, zero], method=method)
    assert not any(x.any() for x in deltas(merged).values())
    json.dumps(report, allow_nan=False)
    assert gap(merge(three[:1], method=method)[0], three[0]) < 2e-6


def test_tsv_does_not_amplify_the_noise_between_near_copies(three):
    assert gap(merge([three[0], three[0]], method="tsv")[0], three[0]) < 1e-5
    assert gap(merge([three[0], noisy(three[0], 0.01)], method="tsv")[0], three[0]) < 0.02


def test_a_tiny_weight_has_a_tiny_effect_under_tsv(three):
    assert gap(merge(three[:2], [1, 1e-6], method="tsv")[0], three[0]) < 2e-3


@pytest.mark.parametrize("method", ["procrustes", "tsv", "ties"])
def test_only_the_sum_subtracts(three, method):
    with pytest.raises(LoraError, match=r"lora2.*negative.*sum"):
        merge(three, [1, -1, 1], method=method)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": [1, math.nan, 1]}, "lora2.*not finite"),
        ({"weights": [math.inf, 1, 1]}, "lora1.*not finite"),
        ({"weights": [1e300, 1, 1]}, "too large"),
        ({"weights": [1, 1]}, "3 LoRAs but 2 weights"),
        ({"weights": [0, 0, 0]}, "nothing to merge"),
        ({"method": "slerp"}, "sum, procrustes"),
        ({"method": "ties", "density": 0}, "density"),
    ],
)
def test_wrong_arguments_are_refused(three, options, message):
    with pytest.raises(LoraError, match=message):
        merge(three, **options)


@every_method
def test_nan_names_its_file_and_layer(three, method):
    three[1].layers[name(2)].down[0, 0] = math.nan
    with pytest.raises(LoraError, match=r"^lora2\.safetensors: layer blocks\.1\.attn\.q: .*NaN"):
        merge(three, method=method)


def test_unequal_shapes_are_named():
    narrow, wide = (of(planted.layer(0, (32, n))) for n in (768, 1024))
    with pytest.raises(LoraError, match=r"blocks\.0\.attn\.q.*768.*1024"):
        merge([narrow, wide])


def test_a_dora_needs_its_base():
    dora = of(replace(planted.layer(0), magnitude=torch.ones(96, 1)), name="dora")
    with pytest.raises(LoraError, match=r"^dora: layer blocks\.0\.attn\.q: .*base"):
        merge([planted.lora(1), dora])


def test_vectors_add_up_and_other_tensors_are_carried():
    x, y = planted.randn(0, 96), planted.randn(1, 96)
    a = planted.lora(1, vectors={"n.bias": x, "m.bias": x}, carried={"c": x, "same": y})
    b = planted.lora(2, vectors={"n.bias": y.half()}, carried={"same": y.clone()})
    merged, report = merge([a, b], [2, 0.5])
    torch.testing.assert_close(merged.vectors["n.bias"], 2 * x + 0.5 * y.half().float())
    torch.testing.assert_close(merged.vectors["m.bias"], 2 * x)
    assert merged.carried == {"c": x, "same": y}
    assert "without a weight" in report["notes"][0]
    mean, _ = merge([a, b], [3, 1], method="procrustes")
    torch.testing.assert_close(mean.vectors["n.bias"], 0.75 * x + 0.25 * y.half().float())
    with pytest.raises(LoraError, match=r"layer c: it is not an additive change"):
        merge([a, replace(b, carried={"c": y})])


def test_a_scalar_without_its_layer_never_scales_the_others():
    a, b = planted.lora(1), planted.lora(2)
    first, *others = a.layers
    a, key = replace(a, layers={x: a.layers[x] for x in others}), f"{first}.scalar"
    with pytest.raises(LoraError, match="would scale the other LoRAs' part"):
        merge([replace(a, carried={key: torch.tensor(0.5)}), b])
    merged, _ = merge([replace(a, carried={key: torch.tensor(1.0)}), b])
    assert gap(merged, merge([a, b])[0]) < 1e-6


@pytest.mark.parametrize("other", [torch.float16, torch.float8_e4m3fn])
def test_a_first_input_in_fp8_does_not_round_a_wider_one(tmp_path, other):
    paths = [tmp_path / f"{x}.safetensors" for x in ("a", "b", "out")]
    save(planted.lora(1), paths[0], dtype=torch.float8_e4m3fn)
    save(planted.lora(2), paths[1], dtype=other)
    assert main(["merge", *map(str, paths[:2]), "-o", str(paths[2])]) == 0
    *inputs, merged = map(load, paths)
    assert merged.dtype == other
    assert (gap(merged, weighted_sum(inputs, [1, 1])) < 1e-3) == (other == torch.float16)


def test_the_sum_of_biases_is_not_rounded_to_fp8():
    bias = torch.linspace(0.1, 1, 12).to(torch.float8_e4m3fn)
    tensors = {key: x.to(bias.dtype) for key, x in pair("a").items()} | {"a.diff_b": bias}
    merged, _ = merge([load(tensors)] * 2, [1, 0.3])
    assert error(to_state_dict(merged)["a.diff_b"], 1.3 * bias.double()) < 1e-3
