from dataclasses import replace

import planted
import pytest
import torch
from planted import gap, of, on, randn, weighted_sum

import lora_spectra as ls
from lora_spectra.lora.core.layers import Dense, Hadamard, Kronecker, LowRank, map_factors


def pair(seed, rows, columns, rank, kernel=()):
    return LowRank(randn(seed, rows, rank), randn(seed + 1, rank, columns), kernel=kernel)


KINDS = {
    "lokr": Kronecker(Dense(randn(1, 8, 8)), Dense(randn(2, 24, 20)), 0.5),
    "lokr of factors": Kronecker(pair(1, 8, 8, 2), pair(3, 24, 36, 4, (3, 3)), -2.0),
    "loha": Hadamard(pair(1, 192, 180, 4, (3, 3)), pair(3, 192, 180, 4, (3, 3)), 0.25),
}


def checkpoints(layer, drift, count=3):
    def moved(seed):
        return map_factors(layer, lambda x: x + drift * randn(seed + x.numel(), *x.shape))

    return [of(moved(1000 * n)) for n in range(count)]


def test_the_mean_is_exact_and_counts_a_missing_layer_as_zero(device):
    loras = [planted.lora(1), planted.lora(2, ranks=(4, 5)), planted.lora(3)]
    loras[0] = replace(loras[0], vectors={"x.bias": torch.ones(3)})
    mean, report = ls.merge([on(device, x) for x in loras], [1, 2, 5], method="mean")
    assert gap(mean, weighted_sum(loras, [1 / 8, 2 / 8, 5 / 8])) < 2e-6 and report["error"] == 0
    assert mean.vectors["x.bias"].tolist() == [1 / 8] * 3


def test_ema_counts_each_checkpoint_less_than_the_next():
    loras = [planted.lora(seed) for seed in range(3)]
    mean, report = ls.merge(loras, [1, 1, 2], method="mean", ema=0.5)
    assert report["weights"] == mean.recipe[-1]["weights"] == [0.25, 0.5, 2]
    assert gap(mean, weighted_sum(loras, [1 / 11, 2 / 11, 8 / 11])) < 2e-6


@pytest.mark.parametrize(
    "wrong", [{"weights": [1, -1]}, {"ema": 0}, {"ema": 1.5}, {"ema": 0.5, "method": "sum"}]
)
def test_what_is_no_mean_is_refused(wrong):
    with pytest.raises(ls.LoraError, match="mean"):
        ls.merge([planted.lora(1), planted.lora(2)], **{"method": "mean"} | wrong)


@pytest.mark.parametrize(("drift", "most"), [(0, 1e-3), (0.05, 0.01), (0.2, 0.1), (5, 1)])
@pytest.mark.parametrize("kind", KINDS)
def test_a_lokr_or_loha_mean_keeps_its_size_and_tells_its_error(
    device, tmp_path, kind, drift, most
):
    loras, shares = checkpoints(KINDS[kind], drift), [1 / 6, 2 / 6, 3 / 6]
    mean, report = ls.merge([on(device, x) for x in loras], [1, 2, 3], method="mean")
    sizes = [ls.save(x, tmp_path / "x.safetensors", force=True)["bytes"] for x in (loras[0], mean)]
    saved = ls.load(tmp_path / "x.safetensors")
    error = gap(saved, weighted_sum(loras, shares))
    assert sizes[1] < sizes[0] + 500 and error < most
    assert mean.layers[planted.name(0)].kernel == KINDS[kind].kernel
    assert report["error"] == pytest.approx(error, rel=0.01, abs=5e-4)
    assert bool(report["warnings"]) == (drift == 5)


def test_the_kronecker_product_is_the_nearest():
    loras = checkpoints(KINDS["lokr"], 1)
    (exact,) = weighted_sum(loras, [1 / 3] * 3).values()
    values = torch.linalg.svdvals(exact.view(8, 24, 8, 20).transpose(1, 2).reshape(64, -1))
    least = float(values[1:].norm() / values.norm())
    assert ls.merge(loras, method="mean")[1]["error"] == pytest.approx(least, rel=1e-4)


def test_unrelated_lohas_lose_no_more_than_plain_factors_of_their_size():
    loras = checkpoints(KINDS["loha"], 5)
    plain = ls.merge(loras, method="mean", rank=8)[1]["error"]
    assert ls.merge(loras, method="mean")[1]["error"] <= plain + 1e-4


@pytest.mark.parametrize("kind", KINDS)
def test_a_limit_truncates_the_exact_mean_and_zeros_do_no_harm(kind):
    loras = checkpoints(KINDS[kind], 5, count=2)
    mean, _ = ls.merge(loras, method="mean", max_error=0.05)
    assert gap(mean, weighted_sum(loras, [0.5, 0.5])) <= 0.05
    zero = of(map_factors(KINDS[kind], torch.zeros_like))
    assert ls.merge([zero, zero], method="mean")[1]["error"] == 0
    assert gap(ls.merge([zero, loras[0]], method="mean")[0], weighted_sum(loras[:1], [0.5])) < 1e-4


@pytest.mark.parametrize("method", ["sum", "mean"])
def test_matching_gives_the_inputs_their_mean_norm(method):
    loras = [planted.lora(1), ls.reweight(planted.lora(2), strength_model=9), planted.lora(3)]
    norms = [sum(x.square().sum() for x in planted.deltas(y).values()).sqrt() for y in loras[:2]]
    weights = [w * float(sum(norms) / 2 / x) for w, x in zip((0.25, 0.75), norms, strict=True)]
    merged, _ = ls.merge(loras, [0.25, 0.75, 0], method=method, match_strengths=True)
    assert gap(merged, weighted_sum(loras[:2], weights)) < 1e-5
