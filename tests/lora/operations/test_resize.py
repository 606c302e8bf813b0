import math
from dataclasses import replace
from functools import partial

import numpy as np
import planted
import pytest
import torch
from planted import deltas, gap, name, of, on

from lora_spectra.lora.core.errors import LoraError
from lora_spectra.lora.core.layers import Dense, Hadamard, Kronecker, LowRank, factors
from lora_spectra.lora.operations.resize import resize
from lora_spectra.lora.spectral.forms import Factors


def ranks(lora):
    return [layer.rank for layer in lora.layers.values()]


@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.float16, torch.bfloat16, torch.float8_e4m3fn]
)
@pytest.mark.parametrize("rank", [1, 4])
def test_is_the_best_approximation_and_reports_its_error(device, dtype, rank):
    lora = on(device, planted.lora(1), dtype)
    small, report = resize(lora, rank=rank)
    whole = deltas(lora)
    assert gap(small, {key: planted.truncated(x, rank) for key, x in whole.items()}) < 2e-5
    assert report["error"] == pytest.approx(gap(small, whole), abs=1e-6)
    for entry, (key, layer) in zip(report["layers"], small.layers.items(), strict=True):
        assert (entry["name"], entry["rank"]) == (key, min(rank, lora.layers[key].rank))
        assert entry["shape"] == list(whole[key].shape)
        assert entry["error"] == pytest.approx(
            gap({0: planted.dense(layer)}, {0: whole[key]}), abs=2e-6
        )
        assert layer.up.device.type == device.type
    first = {key: whole[key] for key in (name(0), name(1))}
    kept = {key: planted.dense(small.layers[key]) for key in first}
    assert report["blocks"][0]["error"] == pytest.approx(gap(kept, first), abs=1e-6)


@pytest.mark.parametrize(("energy", "kept"), [(0.8, 1), (0.9, 1), (0.94, 2), (0.96, 3), (1, 3)])
def test_energy_keeps_the_fewest_components(device, energy, kept):
    lora = on(device, of(planted.with_spectrum(0, [math.sqrt(x) for x in (0.9, 0.05, 0.05)])))
    assert ranks(resize(lora, energy=energy)[0]) == [kept]
    assert ranks(resize(lora, energy=energy, rank=2)[0]) == [min(kept, 2)]


def test_the_rank_never_grows_nor_passes_the_width(device):
    twice = planted.layer(2, rank=3)
    twice = LowRank(twice.up.repeat(1, 2), twice.down.repeat(2, 1))
    lora = on(device, of(planted.layer(0, rank=4), planted.layer(1, (5, 40), 12, decay=1), twice))
    same, report = resize(lora, rank=1000)
    assert ranks(same) == [4, 5, 3]
    assert gap(same, lora) < 2e-6
    assert report["error"] == 0


@pytest.mark.parametrize("seed", range(6))
def test_any_shapes_ranks_scales_and_conditions(device, seed):
    random, layers = np.random.default_rng(seed), []
    for i in range(12):
        out, size, rank = random.integers(1, [150, 150, 40]).tolist()
        decay = 10 ** (-random.uniform(0, 6) / rank)
        layers.append(planted.layer(i, (out, size), rank, decay, 10 ** random.uniform(-8, 8)))
    lora, rank = on(device, of(*layers)), int(random.integers(1, 20))
    small, report = resize(lora, rank=rank)
    for entry, whole in zip(report["layers"], deltas(lora).values(), strict=True):
        least = float(torch.linalg.svdvals(whole)[rank:].norm() / whole.norm())
        error = gap({0: planted.dense(small.layers[entry["name"]])}, {0: whole})
        assert [error, entry["error"]] == pytest.approx([least] * 2, rel=1e-3, abs=3e-6)


def test_a_zero_layer_stays_at_rank_one(device):
    zero = LowRank(torch.zeros(96, 4), planted.randn(0, 4, 64))
    small, report = resize(on(device, of(zero, planted.layer(1))), energy=0.9, dtype=torch.float16)
    assert small.layers[name(0)].rank == 1
    assert not planted.dense(small.layers[name(0)]).any()
    assert report["layers"][0]["error"] == 0


def test_the_factors_depend_on_the_deltas_alone(device):
    lora = on(device, planted.lora(1))
    one, other = (resize(x, rank=4)[0] for x in (lora, planted.refactored(lora)))
    for key, layer in one.layers.items():
        torch.testing.assert_close(layer.up, other.layers[key].up, atol=2e-5, rtol=0)
        torch.testing.assert_close(layer.down, other.layers[key].down, atol=2e-5, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_the_error_includes_rounding(device, dtype):
    lora = on(device, planted.lora(1))
    for rank in (5, 9):
        small, report = resize(lora, rank=rank, dtype=dtype)
        assert {layer.up.dtype for layer in small.layers.values()} == {small.dtype} == {dtype}
        assert report["error"] == pytest.approx(gap(small, lora), rel=0.01)


def test_lopsided_factors_are_balanced_before_rounding(device):
    layer = planted.layer(0)
    lora = on(device, of(replace(layer, up=layer.up * 1e-9, down=layer.down * 1e9)))
    assert gap(resize(lora, rank=6, dtype=torch.float16)[0], lora) < 5e-4


def test_overflow_of_the_dtype_is_an_error(device):
    lora = on(device, of(planted.layer(0), planted.layer(1, scale=1e14)))
    with pytest.raises(LoraError, match=r"blocks\.0\.attn\.k.*overflows fp16"):
        resize(lora, rank=2, dtype=torch.float16)


@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize("side", ["up", "down"])
def test_a_value_that_is_not_finite_names_its_layer(device, value, side):
    lora = planted.lora(1)
    getattr(lora.layers[name(1)], side)[2, 3] = value
    with pytest.raises(LoraError, match=r"lora1\.safetensors: layer blocks\.0\.attn\.k: .*NaN"):
        resize(on(device, lora), rank=2)


@pytest.mark.parametrize("rank", [1, 2, 7])
def test_every_kind_of_layer_is_resized_at_the_least_error(device, rank):
    lora, whole = planted.every_kind()
    small, report = resize(on(device, lora), rank=rank)
    for key, layer in small.layers.items():
        stays = rank * sum(layer.shape) >= sum(x.numel() for x in factors(lora.layers[key]))
        wanted = whole[key] if stays else planted.truncated(whole[key], rank)
        assert gap({0: planted.dense(layer)}, {0: wanted}) < 3e-5
        assert stays or layer.rank <= rank
        assert layer.kernel == lora.layers[key].kernel
    assert report["error"] == pytest.approx(gap(small, whole), abs=1e-6)


def test_a_layer_keeps_its_kind_where_plain_factors_would_be_larger(device):
    lora, whole = planted.every_kind()
    same, report = resize(on(device, lora), energy=1)
    assert gap(same, whole) < 2e-6
    assert report["error"] == 0
    assert isinstance(same.layers[name(5)], Kronecker)
    for key, layer in same.layers.items():
        assert sum(t.numel() for t in factors(layer)) <= sum(
            t.numel() for t in factors(lora.layers[key])
        )


def test_a_large_lokr_is_never_expanded(device, monkeypatch):
    monkeypatch.delattr(Kronecker, "low_rank")
    outer, inner = planted.layer(0, (40, 40), 40, 0.9), planted.layer(1, (60, 60), 60, 0.9)
    outer, inner = replace(outer, scale=1.0), replace(inner, scale=1.0)
    small, report = resize(on(device, of(Kronecker(outer, inner))), rank=2)
    values = torch.outer(*(torch.linalg.svdvals(planted.dense(x)) for x in (outer, inner)))
    values = values.flatten().sort(descending=True).values
    assert small.layers[name(0)].shape == (2400, 2400)
    assert report["error"] == pytest.approx(float(values[2:].norm() / values.norm()), abs=1e-6)


def test_everything_else_goes_through_and_the_input_stays(device):
    magnitude, bias, other = planted.randn(0, 96, 1), planted.randn(1, 96), planted.randn(2, 5)
    layer = replace(planted.layer(0), magnitude=magnitude)
    fields = {"vectors": {"x.bias": bias}, "carried": {"y": other}, "metadata": {"k": "v"}}
    lora = on(device, of(layer, **fields))
    before = deltas(lora)
    small, _ = resize(lora, rank=2)
    assert small.layers[name(0)].magnitude is magnitude
    assert all(getattr(small, field) is value for field, value in fields.items())
    assert small.recipe[-1]["rank"] == 2
    assert gap(lora, before) == 0


@pytest.mark.parametrize(
    "limits",
    [
        {},
        {"rank": 0},
        {"rank": 2.5},
        {"energy": 0},
        {"energy": 90},
        {"energy": math.nan},
        {"max_error": 1},
        {"size_mb": math.inf},
        {"energy": 0.9, "size_mb": 1},
        {"rank": 1, "dtype": torch.int8},
    ],
)
def test_a_wrong_limit_is_refused(limits):
    with pytest.raises(LoraError, match=r"rank|energy|max_error|size_mb|dtype"):
        resize(planted.lora(1), **limits)


@pytest.mark.parametrize("other", [{}, {"energy": 0.99}, {"max_error": 0.3}, {"size_mb": 1}])
def test_a_layer_is_never_made_both_larger_and_worse(device, other):
    """Each of these has fewer values than factors of rank 16, and a higher rank."""
    r = partial(planted.randn, 0)
    pair = LowRank(r(64, 6), r(6, 64))
    kinds = (
        Kronecker(Dense(r(16, 16)), Dense(r(16, 16))),
        Hadamard(pair, LowRank(r(64, 6) + 1, r(6, 64) - 1)),
        Dense(r(20, 24)),
    )
    lora = on(device, of(*kinds))
    small, report = resize(lora, rank=16, **other)
    for key, layer in small.layers.items():
        old = lora.layers[key]
        assert layer is old or sum(x.numel() for x in factors(layer)) < sum(
            x.numel() for x in factors(old)
        )
    assert report["error"] == pytest.approx(gap(small, lora), abs=1e-5)
    if not other:
        assert report["error"] == 0
        assert [(x["code"], x["layers"]) for x in report["messages"]] == [
            ("kept_kind", [*lora.layers])
        ]


@pytest.fixture
def wide_layers(device, monkeypatch):
    """A LoHa and a dense layer that count as wide, and a plain layer. No wide SVD may be taken."""
    for module in ("runtime.batching", "spectral.source"):
        monkeypatch.setattr(f"lora_spectra.lora.{module}.WIDE", 100)
    decompose = Factors.decompose

    def only_narrow(factors, keep=None):
        assert factors.up.width <= 100
        return decompose(factors, keep)

    monkeypatch.setattr(Factors, "decompose", only_narrow)
    parts = [planted.layer(seed, (260, 300), 16, 1.0, 1.0) for seed in (0, 1)]
    loha = Hadamard(*parts, scale=-float(parts[0].dense().norm() / Hadamard(*parts).dense().norm()))
    return on(device, of(loha, Dense(loha.dense().T * 1e-25, 1e25), parts[0]))


@pytest.mark.parametrize("limit", [{}, {"energy": 0.8}, {"max_error": 0.7}, {"size_mb": 0.06}])
def test_a_wide_layer_is_within_a_hundredth_of_its_least_error(wide_layers, limit):
    small, report = resize(wide_layers, rank=20, **limit)
    whole, made = deltas(wide_layers), deltas(small)
    assert report["error"] == pytest.approx(gap(small, whole), abs=1e-5)
    for entry, (key, layer) in zip(report["layers"], small.layers.items(), strict=True):
        assert layer.rank <= 20
        lost, norm = (whole[key] - made[key]).norm(), whole[key].norm()
        least = (whole[key] - planted.truncated(whole[key], layer.rank)).norm()
        assert lost <= 1.01 * least + 1e-5 * norm
        assert entry["error"] == pytest.approx(float(lost / norm), abs=1e-5)


@pytest.mark.parametrize("limit", [{"rank": 32}, {"energy": 0.99999}, {"max_error": 1e-4}])
def test_a_wide_loha_stays_whole_where_factors_would_be_larger(wide_layers, limit):
    lora = of(wide_layers.layers[name(0)])
    small, report = resize(lora, **limit)
    assert small.layers[name(0)] is lora.layers[name(0)]
    assert report["error"] == 0


def test_a_wide_layer_that_is_zero_or_not_finite(wide_layers):
    layer = wide_layers.layers[name(1)]
    small, report = resize(of(replace(layer, delta=0 * layer.delta)), rank=4)
    assert report["error"] == 0
    assert not small.layers[name(0)].dense().any()
    for bad in (math.nan, math.inf):
        layer.delta[3, 5] = bad
        with pytest.raises(LoraError, match="NaN or infinity"):
            resize(of(layer), rank=4)
