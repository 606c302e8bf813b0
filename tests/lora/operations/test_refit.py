from dataclasses import replace

import planted
import pytest
import torch
from toy_models import Block, Denoiser, baked, lora_for, sampler, state_of

import lora_spectra as ls
from lora_spectra.lora.calibration import gradients
from lora_spectra.lora.core.layers import Dense, Kronecker
from lora_spectra.lora.operations import refit as module


@pytest.fixture(scope="module")
def model():
    return Denoiser()


@pytest.fixture(scope="module")
def seen(model):
    return ls.calibrate(model, lora_for(model), sampler(model))[0]


@pytest.fixture(scope="module")
def small(seen):
    return ls.resize(replace(seen, calibration=()), rank=2)[0]


def test_it_generates_closer_on_other_seeds_at_the_same_ranks(model, seen, small):
    state, kept = state_of(model), planted.deltas(small)
    better, report = ls.refit(model, small, to=[seen], steps=40)
    assert state_of(model) == state and planted.gap(small, kept) == 0
    assert [x.rank for x in better.layers.values()] == [2] * 6 and better.recipe[-1]["steps"] == 40
    assert report["improved"] and report["prediction_error"] < report["prediction_error_before"]
    run = sampler(model, seed=1)
    before, after = (
        ls.measure(model, x, reference=seen, run=run)["picture_error"] for x in (small, better)
    )
    assert after < 0.75 * before


def test_it_tunes_toward_the_loras_as_they_were_weighted(model, seen):
    def refitted(start, *to):
        return ls.refit(model, start, to=to, steps=10)

    weighted = ls.reweight(seen, strength_model=0.5, blocks={"blocks.2": 0})
    start = ls.resize(weighted, rank=2)[0]
    assert planted.gap(refitted(start, seen)[0], refitted(start, weighted)[0]) == 0
    assert refitted(weighted, seen)[1]["prediction_error_before"] == 0

    other = ls.calibrate(model, lora_for(model, 1), sampler(model, prompt=9, seed=1))[0]
    pack, weak = (
        ls.merge([seen, other], [1, 0.3], method="fit")[0],
        ls.reweight(other, strength_model=0.3),
    )
    wanted = refitted(replace(pack, recipe=()), seen, weak)[0]
    assert planted.gap(refitted(pack, seen, other)[0], wanted) == 0
    assert planted.gap(refitted(replace(pack, recipe=()), seen, other)[0], wanted) > 0.01
    with pytest.raises(ls.LoraError, match=r"merged from toy1\.safetensors too"):
        refitted(ls.resize(pack, rank=4)[0], seen)


def test_it_keeps_its_start_if_the_steps_do_harm(model, seen, small, monkeypatch):
    monkeypatch.setattr(module, "RATE", 50.0)
    result, report = ls.refit(model, small, to=[seen], steps=3)
    assert result is small and not report["improved"]
    assert report["prediction_error"] == report["prediction_error_before"]


def test_a_model_from_inference_mode_learns_the_same_and_so_does_one_short_of_memory(
    model, seen, small, monkeypatch
):
    wanted = ls.refit(model, small, to=[seen], steps=3)[0]
    monkeypatch.setattr(Block, "in_place", True)  # as ComfyUI's Flux is
    with torch.inference_mode():
        loaded = Denoiser()
        inside = ls.calibrate(loaded, lora_for(loaded), sampler(loaded))[0]
        got = ls.refit(loaded, planted.on("cpu", small), to=[inside], steps=3)[0]
    assert planted.gap(got, wanted) < 1e-6 < planted.gap(small, wanted)

    deep = Denoiser([0.1] * 12)
    full = ls.calibrate(deep, lora_for(deep), sampler(deep, steps=3))[0]
    start, state = ls.resize(full, rank=1)[0], state_of(deep)
    wanted = ls.refit(deep, start, to=[full], steps=3)[0]  # which is right, as was just shown
    monkeypatch.setattr(gradients, "free_bytes", lambda device: 4e5)
    got, report = ls.refit(deep, start, to=[full], steps=3)
    assert "Memory was short" in report["notes"][0] and state_of(deep) == state
    assert planted.gap(got, wanted) < 1e-6 < planted.gap(start, wanted)


def test_it_says_what_is_wrong_before_the_first_step(model, seen, small, monkeypatch):
    def refused(message, model=model, to=(seen,), steps=5):
        state = state_of(model)
        with pytest.raises(ls.LoraError, match=message):
            ls.refit(model, small, to=to, steps=steps, progress=lambda *_: pytest.fail("it began"))
        assert state_of(model) == state

    sealed = Denoiser()
    sealed.register_forward_hook(lambda _, args, y: y.detach())
    refused("cannot be differentiated", sealed)
    refused(r"toy0.*needs a calibration.*Call calibrate", to=[replace(seen, calibration=())])
    refused("nothing to refit to", to=[])
    refused(r"to must be a list, such as \[a, b\], not a Lora", to=seen)
    refused("to must be a list.*not a generator", to=(x for x in [seen]))
    refused("toy0.*does not take the calls.*same dtype.*Calibrate it", Denoiser().half())
    refused("steps must be", steps=0)
    refused("steps must be.*not '5'", steps="5")
    monkeypatch.setattr(gradients, "free_bytes", lambda device: 1000)
    refused(r"needs about .* GB on cpu")


def test_it_can_be_cancelled(model, seen, small):
    state = state_of(model)
    with pytest.raises(ZeroDivisionError):
        ls.refit(model, small, to=[seen], progress=lambda done, _: 1 / (done - 2))
    assert state_of(model) == state


def test_measure_is_the_distance_of_the_images_of_baked_models(model, seen, small):
    bare, wanted, got = (
        sampler(x)().flatten(1) for x in (model, baked(model, seen), baked(model, small))
    )
    errors = (got - wanted).norm(dim=1) / (bare - wanted).norm(dim=1).mean()
    state, report = state_of(model), ls.measure(model, small, reference=seen, run=sampler(model))
    assert report["picture_errors"] == pytest.approx(errors.tolist(), rel=1e-3)
    assert report["picture_error"] == pytest.approx(errors.mean().item(), rel=1e-3)
    assert state_of(model) == state


@torch.no_grad()
def test_measure_gives_a_run_without_a_seed_the_same_noise_each_time(model, seen):
    def run():
        return model(torch.randn(2, 4, 32), torch.zeros(2))

    errors = [ls.measure(model, x, reference=seen, run=run) for x in (seen, ls.Lora({}))]
    assert [x["picture_error"] for x in errors] == pytest.approx([0, 1])
    with pytest.raises(ls.LoraError, match="does not change the images"):
        ls.measure(model, seen, reference=ls.Lora({}), run=run)
    with pytest.raises(ls.LoraError, match="must return images"):
        ls.measure(model, seen, reference=seen, run=lambda: None)


def test_no_verb_moves_the_statistics_of_a_batch_norm_in_training_mode():
    model = Denoiser()
    model.blocks.append(torch.nn.BatchNorm1d(24))
    state, run = state_of(model), sampler(model, steps=3)
    seen = ls.calibrate(model, lora_for(model), run)[0]
    better = ls.refit(model, ls.resize(seen, rank=1)[0], to=[seen], steps=2)[0]
    ls.measure(model, better, reference=seen, run=run)
    assert state_of(model) == state


def test_measure_refuses_a_run_whose_own_generator_moves_on(model, seen):
    generator, state = torch.Generator().manual_seed(0), state_of(model)

    def run():
        return model(torch.randn(2, 4, 32, generator=generator), torch.zeros(2))

    with pytest.raises(ls.LoraError, match="same noise each time"):
        ls.measure(model, seen, reference=seen, run=run)
    with pytest.raises(ls.LoraError, match="run must be a function"):
        ls.measure(model, seen, reference=seen, run=run())
    assert state_of(model) == state


def test_measure_takes_a_run_that_reuses_its_tensor_and_ends_its_progress(model, seen, small):
    run, kept, ticks = sampler(model), torch.empty(3, 24, 32), []
    reusing = {"run": lambda: kept.copy_(run()), "progress": lambda *x: ticks.append(x)}
    wanted = ls.measure(model, small, reference=seen, run=run)
    assert ls.measure(model, small, reference=seen, **reusing) == wanted
    assert ticks == [(done, 3) for done in range(4)]


def test_it_names_the_layers_that_it_cannot_tune_or_apply(model, seen, small):
    name = "blocks.2.first"
    lokr = {name: Kronecker(Dense(planted.randn(0, 6, 4)), Dense(planted.randn(1, 8, 8)), 0.01)}
    with pytest.raises(ls.LoraError, match=r"no plain low-rank layer.*resize it first"):
        ls.refit(model, replace(small, layers=lokr), to=[seen])
    full = replace(seen, layers=seen.layers | {"blocks.9.first": planted.layer(0, (48, 32))})
    better, report = ls.refit(model, replace(small, layers=small.layers | lokr), to=[full], steps=5)
    assert report["improved"] and better.layers[name] is lokr[name]
    assert name in report["notes"][0] and "blocks.9.first" in report["warnings"][0]
