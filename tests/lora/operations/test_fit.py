"""The merge method `fit`, against least squares in float64 and by a small model's pictures."""

from dataclasses import replace

import planted
import pytest
import torch
from planted import calibrated, deltas, gap, name
from toy_models import Denoiser, lora_for, sampler

import lora_spectra as ls
from lora_spectra.lora.operations.merge.fit import RIDGE


def covariance(lora, key):
    rows = [run.layers[key].rows.double() for run in lora.calibration]
    mean = sum(x.T @ x for x in rows) / len(rows)
    return mean + RIDGE * mean.diagonal().mean() * torch.eye(len(mean))


@pytest.mark.parametrize("samples", [8, 150])  # fewer than a layer has inputs, and more
def test_it_is_the_least_squares_change_and_the_sum_where_a_layer_was_not_seen(samples):
    a = calibrated(calibrated(planted.lora(1), 1, samples), 3, samples)
    b = calibrated(planted.lora(2), 2, samples, unseen=[name(3)])
    weights, wanted = [1.0, 0.5], planted.weighted_sum([a, b], [1.0, 0.5])
    for key in wanted.keys() - {name(3)}:
        terms = [
            w * deltas(x)[key] @ covariance(x, key) for x, w in zip((a, b), weights, strict=True)
        ]
        wanted[key] = sum(terms) @ (covariance(a, key) + covariance(b, key)).inverse()
    merged, report = ls.merge([a, b], weights, method="fit")
    assert gap(merged, wanted) < 1e-5
    [note] = report["notes"]
    assert name(3) in note and "added up" in note


@pytest.mark.parametrize(("seed", "warnings"), [(0, 1), (1, 0)])
def test_calibrations_from_one_seed_get_a_warning(seed, warnings):
    model = Denoiser()
    a, _ = ls.calibrate(model, lora_for(model, 0), sampler(model, 0, seed=0))
    b, _ = ls.calibrate(model, lora_for(model, 16), sampler(model, 16, seed=seed, steps=4))
    found = ls.merge([a, b], method="fit")[1]["warnings"]
    assert sum("a seed of its own" in x for x in found) == warnings


def test_each_concept_keeps_its_own_images_and_compare_advises_it():
    model, prompts = Denoiser(), (0, 16)
    loras = [ls.calibrate(model, lora_for(model, x), sampler(model, x, seed=x))[0] for x in prompts]
    fit, plain = (ls.merge(loras, method=method)[0] for method in ("fit", "sum"))
    for lora, prompt in zip(loras, prompts, strict=True):
        same = {"reference": lora, "run": sampler(model, prompt, seed=1)}
        errors = [ls.measure(model, x, **same)["picture_error"] for x in (fit, plain)]
        assert errors[0] < errors[1] / 2

    mixed = [loras[0], replace(loras[1], calibration=())]
    assert ["with fit" in ls.compare(x)["advice"][0] for x in (loras, mixed)] == [True, False]
    with pytest.raises(ls.LoraError, match=r"toy16.*fit needs a calibration.*Call calibrate"):
        ls.merge(mixed, method="fit")
