"""A limit is kept and a figure is true, also where float32 is not enough."""

import re
from dataclasses import replace

import planted
import pytest
import torch
from planted import deltas, gap, name, of, on, randn, weighted_sum

from lora_spectra import LoraError, extract, inspect, load, merge, resize, save
from lora_spectra.lora.core.layers import Dense, Hadamard, Kronecker, LowRank
from lora_spectra.lora.operations.merge.tsv import _inverse_root_terms

FP8 = torch.float8_e4m3fn
OTHER_KINDS = {
    "loha": Hadamard(*(planted.layer(i, (320, 320), 8, 1.0, 1.0) for i in (0, 1))),
    "lokr": Kronecker(Dense(randn(0, 8, 8)), Dense(randn(1, 12, 12))),
    "dense": Dense(randn(0, 40, 40)),
}


def saved(lora, folder, **how):
    report = save(lora, folder / "out.safetensors", force=True, **how)
    return load(report["output"]), report


def least_possible(job):
    with pytest.raises(LoraError, match="the least possible is") as caught:
        job()
    return float(re.search(r"least possible is ([\d.]+)", str(caught.value))[1])


def cancelling(amount):
    u, d = randn(0, 96, 3), randn(1, 3, 64)
    return of(LowRank(torch.cat([u, -u + amount * randn(2, 96, 3)], 1), torch.cat([d, d])))


@pytest.mark.parametrize("dtype", [FP8, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("kind", OTHER_KINDS)
def test_the_rounding_of_a_layer_that_keeps_its_kind_counts(device, tmp_path, kind, dtype):
    lora = on(device, of(OTHER_KINDS[kind]))
    same, report = resize(lora, energy=1, dtype=dtype)
    assert type(same.layers[name(0)]) is type(OTHER_KINDS[kind])
    assert report["error"] == pytest.approx(gap(saved(same, tmp_path)[0], lora), rel=1e-3)
    least = least_possible(lambda: resize(lora, max_error=1e-5, dtype=dtype))
    assert least <= 1.01 * report["error"]
    for limit in (least, max(least, 0.9 * report["error"]), 1.1 * report["error"]):
        cut, within = resize(lora, max_error=limit, dtype=dtype)
        assert within["error"] == pytest.approx(gap(saved(cut, tmp_path)[0], lora), rel=1e-3)
        assert within["error"] <= limit


def test_the_least_possible_error_can_be_had_and_no_less(data):
    lora = load(data / "real" / "sd15-a.safetensors")
    least = least_possible(lambda: resize(lora, max_error=0.01, dtype=FP8))
    assert least == pytest.approx(resize(lora, rank=4, dtype=FP8)[1]["error"], abs=1e-4)
    assert gap(resize(lora, max_error=least, dtype=FP8)[0], lora) <= least
    assert least_possible(lambda: resize(lora, max_error=least - 2e-4, dtype=FP8)) == least


def test_extraction_refuses_an_error_under_its_rounding_without_a_deeper_look():
    tuned, passes = {"a.weight": randn(0, 400, 400)}, []
    with pytest.raises(LoraError, match=r"rounding alone costs 0\.0\d+ or more"):
        extract(
            {"a.weight": torch.zeros(400, 400)},
            tuned,
            max_error=0.001,
            dtype=FP8,
            progress=lambda done, total: passes.append(done),
        )
    assert passes == [0, 1]


@pytest.mark.parametrize("rank", [6, 40])
@pytest.mark.parametrize("amount", [1e-2, 1e-4, 1e-5, 1e-6])
@pytest.mark.parametrize("limit", [{"max_error": 0.05}, {"rank": 3}, {}])
def test_the_difference_of_near_copies(device, limit, amount, rank):
    def shaken(t):
        return t * (1 + amount * randn(t.numel(), *t.shape))

    a = of(planted.layer(0, rank=rank, scale=1 / 3), planted.layer(1))
    near = replace(x := a.layers[name(0)], up=shaken(x.up), down=shaken(x.down))
    loras = [on(device, a), on(device, of(near))]
    merged, report = merge(loras, [0.7, -0.7], **limit)
    whole = weighted_sum(loras, [0.7, -0.7])
    for entry in report["layers"]:
        key = entry["name"]
        error = gap({key: deltas(merged).get(key, 0)}, {key: whole[key]})
        assert entry["error"] == pytest.approx(error, abs=1e-4)
        assert entry["norm"] == pytest.approx(float(whole[key].norm()), rel=1e-4, abs=0)
    alone = [on(device, of(x)), loras[1]]
    difference = {name(0): whole[name(0)]}
    assert gap(merge(alone, [0.7, -0.7], max_error=0.05)[0], difference) <= 0.05


@pytest.mark.parametrize("amount", [1e-2, 1e-4, 1e-6])
def test_a_layer_whose_components_cancel(device, tmp_path, amount):
    lora = on(device, cancelling(amount))
    again, report = saved(lora, tmp_path, dtype=torch.float16)
    assert report["error"] == pytest.approx(gap(again, lora), rel=1e-2)
    assert report["error"] < 1e-3
    cut, report = resize(lora, rank=2)
    assert report["error"] == pytest.approx(gap(cut, lora), abs=1e-5)
    values = torch.linalg.svdvals(deltas(lora)[name(0)])[:3].tolist()
    assert inspect(lora)["layers"][0]["singular_values"][:3] == pytest.approx(values, rel=1e-4)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(
    "gains", [(1e-24, 1, 1), (1e-12, 1e-12, 1), (1, 1, 1e-24), (1e-24, 1e24, 1)]
)
def test_values_whose_squares_leave_the_range_of_float32(device, tmp_path, gains, dtype):
    x = planted.layer(0)
    lora = on(device, of(LowRank(x.up * gains[0], x.down * gains[1], gains[2])))
    again, report = saved(lora, tmp_path, dtype=dtype)
    assert report["error"] == pytest.approx(gap(again, lora), rel=1e-2)
    cut, report = resize(lora, rank=6, dtype=dtype)
    assert report["error"] == pytest.approx(gap(cut, lora), rel=1e-2)


@pytest.mark.parametrize("kind", ["plain", *OTHER_KINDS])
@pytest.mark.parametrize("scale", [1e20, 1e30])
def test_a_huge_change(device, tmp_path, kind, scale):
    lora = on(device, of(replace(OTHER_KINDS.get(kind, planted.layer(0)), scale=scale)))
    again, report = saved(lora, tmp_path, dtype=torch.bfloat16)
    assert report["error"] == pytest.approx(gap(again, lora), rel=1e-2)
    cut, report = resize(lora, rank=2, dtype=torch.bfloat16)
    assert report["error"] == pytest.approx(gap(cut, lora), rel=1e-3)


@pytest.mark.parametrize("least", [1.0, 0.3, 1e-4, 1e-10, 1e-16])
def test_the_terms_of_an_inverse_root(least):
    x = torch.logspace(0, torch.tensor(least).log10(), 200, dtype=torch.float64)
    root = sum(weight / (x + shift) for shift, weight in _inverse_root_terms(least, 1.0))
    assert (root * x.sqrt() - 1).abs().max() < 1e-6
