import re
from dataclasses import replace

import layouts
import numpy as np
import planted
import pytest
import torch
from planted import deltas, gap, name, of, on

from lora_spectra import load, merge, resize, save
from lora_spectra.lora.core.errors import LoraError
from lora_spectra.lora.core.layers import Kronecker
from lora_spectra.lora.core.limits import Limits
from lora_spectra.lora.files.loading import from_state_dict
from lora_spectra.lora.files.sizes import size_model
from lora_spectra.lora.spectral.budget import Budget
from lora_spectra.lora.spectral.rank_allocation import allocate

SHAPES = ((320, 320), (320, 768), (1280, 320), (640, 640))


def trained(seed=0, dtype=torch.float16, count=16):
    """Layers that differ in size, strength and decay, as if from a file."""
    random, tensors = np.random.default_rng(seed), {}
    for i in range(count):
        x = planted.layer(100 * seed + i, SHAPES[i % 4], 16, random.uniform(0.5, 0.95))
        stem = f"diffusion_model.{name(i)}"
        tensors[f"{stem}.lora_up.weight"] = (x.up * random.lognormal()).to(dtype)
        tensors[f"{stem}.lora_down.weight"] = x.down.to(dtype)
    return from_state_dict(tensors, name=f"träined {seed}.safetensors", metadata={"k": "v" * 500})


def written(lora, folder):
    saved = save(lora, folder / "out.safetensors", force=True)
    return (folder / "out.safetensors").stat().st_size, load(saved["output"])


def least_error(lora, size):
    """A lower bound: components by energy per byte, the last one in part, with no header at all."""
    items = [
        (float(s) ** 2, sum(x.shape) * lora.dtype.itemsize)
        for x in deltas(lora).values()
        for s in planted.svd(x)[1]
    ]
    energy, cost = np.array(sorted(items, key=lambda item: -item[0] / item[1])).T.cumsum(1)
    return np.sqrt(1 - np.interp(size, cost, energy) / energy[-1])


@pytest.mark.parametrize("size_mb", [0.08, 0.2, 0.45])
def test_a_size_is_met_and_filled_at_the_least_error(device, tmp_path, size_mb):
    lora = trained()
    small, report = resize(on(device, lora), size_mb=size_mb, dtype=torch.float16)
    size, again = written(small, tmp_path)
    assert 0.98 * size_mb * 1e6 <= size <= report["bytes"] <= size_mb * 1e6
    assert report["error"] == pytest.approx(gap(again, lora), rel=1e-3)
    payload = sum(x.up.nbytes + x.down.nbytes for x in small.layers.values())
    assert report["error"] <= 1.01 * least_error(lora, payload)
    assert report["dropped"] == [key for key in lora.layers if key not in small.layers]
    uniform = report["uniform"]
    assert resize(lora, rank=uniform["rank"])[1]["error"] == pytest.approx(
        uniform["error"], rel=1e-4
    )
    assert uniform["bytes"] <= size_mb * 1e6 and uniform["error"] > report["error"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("max_error", [0.003, 0.05, 0.5])
def test_an_error_is_met_in_the_smallest_file(device, tmp_path, dtype, max_error):
    lora = trained(dtype=dtype, count=8)
    small, report = resize(on(device, lora), max_error=max_error, dtype=dtype)
    assert gap(written(small, tmp_path)[1], lora) <= max_error
    smaller = resize(lora, size_mb=0.99 * report["bytes"] / 1e6, dtype=dtype)[1]
    assert smaller["error"] > max_error


def test_rounding_that_is_worse_than_expected_is_made_up_for(device):
    lora = on(device, planted.changed(trained(count=8), lambda x: replace(x, scale=1e-10)))
    small, report = resize(lora, max_error=0.03, dtype=torch.float16)
    assert resize(lora, rank=16, dtype=torch.float16)[1]["error"] > 0.005
    assert gap(small, lora) <= 0.03
    assert report["error"] > 0.028


@pytest.mark.parametrize("method", ["sum", "tsv", "ties"])
def test_a_merge_takes_a_budget(device, tmp_path, method):
    loras = [on(device, trained(seed, count=8)) for seed in range(3)]
    merged, report = merge(loras, method=method, size_mb=0.4)
    assert 0.98 * 4e5 <= written(merged, tmp_path)[0] <= report["bytes"] <= 4e5
    assert report["error"] == pytest.approx(gap(merged, merge(loras, method=method)[0]), rel=1e-4)


def test_rank_caps_a_budget_and_a_large_budget_loses_nothing(device):
    lora = on(device, trained(count=8))
    assert max(x.rank for x in resize(lora, size_mb=0.2, rank=5)[0].layers.values()) == 5
    assert gap(resize(lora, size_mb=1000)[0], lora) < 2e-6


@pytest.mark.parametrize(
    ("limit", "options"),
    [("size_mb", {}), ("max_error", {"dtype": torch.bfloat16}), ("max_error", {"rank": 3})],
)
def test_a_budget_that_cannot_be_met_gives_the_least_that_can(limit, options):
    lora = replace(trained(count=4), vectors={"norm.weight": torch.ones(5000)})
    with pytest.raises(LoraError, match="the least possible is") as caught:
        resize(lora, **{limit: 1e-3}, **options)
    least = float(re.search(r"least possible is ([\d.]+)", str(caught.value))[1])
    assert resize(lora, **{limit: least}, **options)[0].layers
    with pytest.raises(LoraError):
        resize(lora, **{limit: 0.9 * least}, **options)


def test_a_dora_layer_is_never_dropped(device):
    faint = planted.layer(1, scale=1e-6)
    lora = of(planted.layer(0), faint, replace(faint, magnitude=torch.ones(96, 1)))
    small, report = resize(on(device, lora), max_error=0.1)
    assert report["dropped"] == [name(1)]
    assert small.layers[name(2)].magnitude is not None


def test_a_budget_keeps_a_lokr_that_is_cheaper_than_its_components(device, tmp_path):
    lora, whole = planted.every_kind()
    lora = replace(lora, layers={key: lora.layers[key] for key in map(name, (0, 1, 4, 5))})
    whole = {key: whole[key] for key in lora.layers}
    small, report = resize(on(device, lora), max_error=0.2)
    assert isinstance(small.layers[name(4)], Kronecker)
    assert report["error"] == pytest.approx(gap(small, whole), abs=1e-6)
    assert written(small, tmp_path)[0] <= report["bytes"]


def test_energy_beyond_the_spectrum_counts_as_lost():
    lora = of(planted.layer(0, rank=2), planted.layer(1, rank=2))
    budget = Budget.of(lora, {}, lora.layers, np.array([[3.0, 1], [2, 0]]), np.array([2.0, 0]))
    assert allocate(budget, Limits(energy=0.8)).ranks.tolist() == [2, 1]
    plan = allocate(budget, Limits(max_error=0.44))
    [point] = budget.points(plan.ranks[None])
    assert (plan.ranks.tolist(), point["error"]) == ([1, 1], pytest.approx((3 / 16) ** 0.5))
    model = size_model(lora)
    assert point["bytes"] == model.fixed + sum(model.overhead.values()) + 2 * (96 + 64) * 4
    nearest = allocate(budget, Limits(max_error=0.3))
    assert plan.feasible and not nearest.feasible
    assert budget.points(nearest.ranks[None])[0]["error"] == pytest.approx((2 / 16) ** 0.5)


@pytest.mark.parametrize("layout", layouts.NAMES)
def test_a_size_is_met_in_every_real_layout(data, tmp_path, layout):
    lora = from_state_dict(layouts.thinned(layouts.filled(data, layout)), name=layout)
    size = (written(lora, tmp_path)[0] + resize(lora, max_error=0.9)[1]["bytes"]) // 2
    small, report = resize(lora, size_mb=size / 1e6)
    assert written(small, tmp_path)[0] <= report["bytes"] <= size


def test_a_lora_of_vectors_alone_is_held_to_its_size():
    lora = of(vectors={"norm.weight": torch.ones(5000)})
    assert resize(lora, size_mb=1)[1]["bytes"] > 20_000
    assert resize(lora, max_error=0.1)[1]["error"] == 0
    with pytest.raises(LoraError, match="least possible"):
        resize(lora, size_mb=0.01)
