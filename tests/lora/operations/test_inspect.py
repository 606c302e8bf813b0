import json
import math
from dataclasses import replace

import planted
import pytest
import torch
from planted import deltas, of, on

from lora_spectra.lora.core.layers import Dense, Kronecker, LowRank
from lora_spectra.lora.core.value import Lora
from lora_spectra.lora.operations.inspect import inspect
from lora_spectra.lora.operations.resize import resize


def assert_spectra(report, matrices):
    for entry in report["layers"]:
        want = torch.linalg.svdvals(matrices[entry["name"]])[: entry["rank"]]
        got = torch.tensor(entry["singular_values"], dtype=torch.float64)
        torch.testing.assert_close(got, want, atol=3e-6 * float(want[0]), rtol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_singular_values_are_those_of_the_dense_delta(device, dtype):
    lora = on(device, planted.lora(1, (6, 1, 40, 17)), dtype)
    assert_spectra(inspect(lora), deltas(lora))


def test_singular_values_of_every_kind(device):
    lora, matrices = planted.every_kind()
    assert_spectra(inspect(on(device, lora)), matrices)


def test_figures_by_layer_block_and_file(device):
    spectra = [[3.0, 1.0, 0.5, 0.1], [2.0, 2.0], [1.0]]
    zero = LowRank(torch.zeros(96, 4), torch.ones(4, 64))
    lora = of(*(planted.with_spectrum(i, s) for i, s in enumerate(spectra)), zero)
    report = inspect(on(device, lora))
    json.dumps(report, allow_nan=False)
    first, flat, _, nothing = report["layers"]
    effective = math.exp(-sum(s / 4.6 * math.log(s / 4.6) for s in spectra[0]))
    fields = ("norm", "stable_rank", "effective_rank", "rank_90", "rank_95", "rank_99")
    for entry, want in [
        (first, [math.sqrt(10.26), 10.26 / 9, effective, 2, 2, 3]),
        (flat, [math.sqrt(8), 2, 2, 2, 2, 2]),
        (nothing, [0] * 6),
        (report["blocks"][1], [1] * 6),
        (report, [math.sqrt(19.26), (10.26 / 9 + 3) / 3, (effective + 3) / 3, 5 / 3, 5 / 3, 2]),
    ]:
        assert [entry[field] for field in fields] == pytest.approx(want, rel=1e-5)
    assert [(x["name"], x["layer_count"]) for x in report["blocks"]] == [
        ("blocks.0", 2),
        ("blocks.1", 2),
    ]
    assert report["blocks"][0]["share"] == pytest.approx(18.26 / 19.26)


def test_the_curves_foretell_a_resize(device):
    lora = on(device, planted.lora(1, (12, 6, 3, 9) * 3))
    report = inspect(lora)
    errors = [point["error"] for point in report["size_curve"]]
    assert errors == sorted(errors, reverse=True)
    assert errors[-1] == 0
    for point in [*report["size_curve"][::7], report["suggestion"]]:
        cut = resize(lora, size_mb=point["bytes"] / 1e6)[1]
        assert (cut["bytes"], cut["error"]) == (
            point["bytes"],
            pytest.approx(point["error"], abs=1e-6),
        )
    for point in report["rank_curve"][::4]:
        assert resize(lora, rank=point["rank"])[1]["error"] == pytest.approx(
            point["error"], abs=1e-6
        )


def test_a_lora_with_nothing_to_measure():
    zero = of(LowRank(torch.zeros(8, 2), torch.zeros(2, 8)))
    for lora in (zero, Lora({}, vectors={"norm.weight": torch.ones(4)})):
        report = inspect(lora)
        json.dumps(report, allow_nan=False)
        assert (report["norm"], report["suggestion"]) == (0, None)


def boosted(layer, outputs=(), inputs=()):
    up, down = layer.up.clone(), layer.down.clone()
    for index, gain in outputs:
        up[index] *= gain
    for index, gain in inputs:
        down[:, index] *= gain
    return replace(layer, up=up, down=down)


def channels(device, *layers, mix=planted.refactored):
    report = inspect(on(device, mix(of(*layers))))
    return [{(c["side"], c["index"]) for c in x["dominant_channels"]} for x in report["layers"]]


@pytest.mark.parametrize("rank", [4, 16, 64])
def test_a_planted_channel_is_named_and_random_layers_name_none(device, rank):
    a, b, c, *plain = (planted.layer(seed, (640, 320), rank, 0.9) for seed in range(12))
    loud = boosted(a, [(7, 50)]), boosted(b, [], [(300, 50)]), boosted(c, [(0, 50)], [(3, 50)])
    found = channels(device, *loud, *plain, planted.layer(20, (3072, 3072), 1))
    assert found[:3] == [{("output", 7)}, {("input", 300)}, {("output", 0), ("input", 3)}]
    assert not any(found[3:])


def test_a_strong_input_does_not_hide_a_strong_output(device):
    layer = planted.layer(0, (640, 320), 32, 0.95)
    row = int(planted.dense(layer)[:, 3].abs().argmin())
    layer = boosted(layer, [(row, 20)], [(3, 200)])
    norms = planted.dense(layer).norm(dim=1)
    assert norms[row] < 5 * norms.median()
    assert channels(device, layer) == [{("output", row), ("input", 3)}]


def test_channels_of_convolutions_lokr_and_fused_layers(device):
    window = [(i, 50) for i in range(5 * 9, 6 * 9)]
    conv = boosted(replace(planted.layer(0, (64, 288), 8), kernel=(3, 3)), [], window)
    inner = replace(boosted(planted.layer(1, (80, 80), 8), [(7, 50)]), scale=1.0)
    lokr = Kronecker(Dense(torch.tensor([[1.0, 0.5], [-0.5, 1.0]])), inner)
    fused = boosted(planted.layer(2, (300, 100), 8), [(slice(0, 100), 30)])
    partly_zero = boosted(planted.layer(3, (300, 100), 8), [(slice(0, 200), 0)])
    found = channels(device, conv, lokr, fused, partly_zero, mix=lambda x: x)
    assert found == [{("input", 5)}, {("output", 7), ("output", 87)}, set(), set()]


@pytest.mark.parametrize("rank", [8, 48])
def test_a_channel_just_past_the_bound_is_named_however_the_layer_is_factored(device, rank):
    """Each lies along one weak component, which a few random probes estimate the worst."""
    layers = []
    for seed in range(30):
        layer = planted.layer(seed, (300, 200), rank, 0.97)
        typical = planted.dense(layer).norm(dim=1).median()
        layer.up[seed] = torch.eye(rank)[-1]
        layer.up[seed] *= 8 * typical / planted.dense(layer)[seed].norm()
        layers.append(layer)
    layers = [boosted(x, [(seed, 1.5 if seed % 2 else 1)]) for seed, x in enumerate(layers)]
    want = [{("output", seed)} if seed % 2 else set() for seed in range(30)]
    assert channels(device, *layers) == channels(device, *layers, mix=lambda x: x) == want
    with torch.autocast(device.type):
        assert channels(device, *layers[:2], mix=lambda x: x) == want[:2]
