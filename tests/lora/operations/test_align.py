from dataclasses import replace

import dense_merges
import planted
import pytest
import torch
from planted import gap, name, of, on

from lora_spectra.lora.core.errors import LoraError
from lora_spectra.lora.core.layers import LowRank
from lora_spectra.lora.operations.align import align


def stacked(layer):
    assert layer.scale == 1
    return torch.cat([layer.up, layer.down.T]).cpu().double()


def assert_same_factors(a, b):
    for key, layer in a.layers.items():
        torch.testing.assert_close(stacked(layer), stacked(b.layers[key]), atol=1e-4, rtol=0)


@pytest.fixture
def pair(device):
    return on(device, planted.lora(1, (6, 4, 9, 1))), on(device, planted.lora(2, (6, 7, 3, 5)))


def test_no_delta_changes_and_no_rotation_does_better(pair):
    aligned, reference, report = align(*pair)
    assert gap(aligned, pair[0]) < 3e-6
    assert gap(reference, pair[1]) < 3e-6
    assert [x["rank"] for x in report["layers"]] == [6, 7, 9, 5]
    for entry in report["layers"]:
        x, y = (stacked(lora.layers[entry["name"]]) for lora in (aligned, reference))
        best = dense_merges.agreement(*(planted.dense(p.layers[entry["name"]]) for p in pair))
        assert float((x * y).sum() / (x.norm() * y.norm())) == pytest.approx(best, abs=1e-5)
        assert entry["agreement_after"] == pytest.approx(best, abs=1e-5)
        assert entry["agreement_before"] < entry["agreement_after"]
        layer = aligned.layers[entry["name"]]
        torch.testing.assert_close(layer.up.T @ layer.up, layer.down @ layer.down.T)


def test_two_factorings_of_one_lora_come_out_the_same(pair):
    aligned, reference, report = align(planted.refactored(pair[0]), pair[0])
    assert_same_factors(aligned, reference)
    assert report["agreement_before"] < 0.6
    assert report["agreement_after"] == pytest.approx(1, abs=1e-5)


def test_the_result_depends_on_the_deltas_alone_at_unequal_ranks(pair):
    first = align(*pair)
    second = align(planted.refactored(pair[0], 3), planted.refactored(pair[1], 5))
    assert_same_factors(first[0], second[0])
    assert_same_factors(first[1], second[1])


def test_what_is_aligned_agrees_from_the_start(pair):
    aligned, reference, first = align(*pair)
    second = align(aligned, reference)[2]
    assert second["agreement_before"] == pytest.approx(first["agreement_after"], abs=1e-5)


def test_layers_that_share_nothing_keep_their_deltas(device):
    eye = torch.eye(40)
    zero = LowRank(torch.zeros(96, 8), torch.zeros(8, 64))
    a = of(LowRank(eye[:, :3], eye[:3]), planted.layer(1), zero, planted.layer(2))
    b = of(LowRank(eye[:, 3:8], eye[3:8]), zero, planted.layer(3))
    aligned, reference, report = align(on(device, a), on(device, b))
    assert gap(aligned, a) < 3e-6
    assert gap(reference, b) < 3e-6
    assert (aligned.layers.keys(), reference.layers.keys()) == (a.layers.keys(), b.layers.keys())
    assert [x["agreement_after"] for x in report["layers"]] == [
        pytest.approx(0, abs=1e-6),
        None,
        None,
        None,
    ]


def test_every_kind_and_dora_magnitudes_go_through(device):
    (a, whole), (b, _) = planted.every_kind(1), planted.every_kind(2)
    magnitude = torch.ones(24, 1)
    a = replace(a, layers={**a.layers, name(0): replace(a.layers[name(0)], magnitude=magnitude)})
    aligned, reference, _ = align(on(device, a), on(device, b))
    assert gap(aligned, whole) < 3e-6
    assert aligned.layers[name(0)].magnitude is magnitude
    assert aligned.layers[name(0)].kernel == (3, 3)
    assert reference.layers[name(0)].magnitude is None


def test_no_layer_in_common_is_an_error():
    a, b = (replace(of(), layers={name(i): planted.layer(i)}) for i in (0, 2))
    with pytest.raises(LoraError, match="no layer in common"):
        align(a, b)
