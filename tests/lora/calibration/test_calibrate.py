import pickle
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from planted import layer, randn
from torch import nn
from toy_models import Denoiser, baked, lora_for, sampler, state_of

import lora_spectra as ls
from lora_spectra.lora.calibration import inputs


@pytest.fixture(scope="module")
def model():
    return Denoiser()


@pytest.fixture(scope="module")
def lora(model):
    return lora_for(model)


@pytest.fixture(scope="module")
def calibrated(model, lora):
    return ls.calibrate(model, lora, sampler(model))


def test_the_run_generates_the_loras_images_and_the_model_stays_as_it_was(model, lora):
    before, pictures, seed = state_of(model), [], torch.get_rng_state()
    seen, report = ls.calibrate(model, lora, lambda: pictures.append(sampler(model)()))
    assert state_of(model) == before and torch.equal(torch.get_rng_state(), seed)
    torch.testing.assert_close(pictures, [sampler(baked(model, lora))()])
    assert seen.layers is lora.layers and not lora.calibration
    assert (report["calls"], report["runs"], report["unseen"], report["warnings"]) == (
        10,
        1,
        [],
        [],
    )


@pytest.mark.parametrize("after", [0, 12, 30])
def test_it_can_be_cancelled_in_the_run_and_after_it(model, lora, after):
    before, ticks = state_of(model), iter(range(after))
    with pytest.raises(StopIteration):
        ls.calibrate(model, lora, sampler(model), progress=lambda *_: next(ticks))
    assert state_of(model) == before


@pytest.mark.parametrize("count", [1, 4])
def test_it_takes_under_ten_images_of_forward_passes_however_many_blocks(count):
    model, passes = Denoiser([0.1] * 60), []
    model.register_forward_hook(lambda _, args, y: passes.append((len(y), y.requires_grad)))
    ls.calibrate(model, lora_for(model, rank=1), sampler(model, count=count, steps=20, tokens=2))
    assert 100 < sum(size for size, _ in passes) < 190
    assert not any(needs_gradient for _, needs_gradient in passes)


def test_the_shares_are_those_of_switching_each_block_off(model, lora, calibrated):
    x, time = randn(5, 8, 24, 32), torch.full((8,), 0.5)
    full, moved = baked(model, lora)(x, time), []
    for block in range(3):
        without = baked(model, ls.reweight(lora, blocks={f"blocks.{block}": 0}))
        moved.append((without(x, time) - full).square().sum().item())
    shares = [block["effect_share"] for block in calibrated[1]["blocks"]]
    assert shares == pytest.approx([each / sum(moved) for each in moved], rel=0.4)


@pytest.mark.parametrize(
    "options", [{"stride": 2, "padding": 1}, {"padding": "same", "dilation": 2}]
)
def test_a_small_sample_has_the_exact_covariance_of_what_the_layer_reads(options, monkeypatch):
    monkeypatch.setattr(inputs, "_MOST_ROWS", 64)
    model, pair = nn.Sequential(nn.Conv2d(4, 6, 3, **options)), layer(0, (6, 36), 5)
    shown = [randn(i, 2, 4, 12, 12) * 2.0 ** torch.arange(4)[:, None, None] + i for i in range(3)]
    seen, _ = ls.calibrate(model, ls.Lora({"0": pair}), lambda: [*map(model, shown)])
    options = options | {"padding": options.get("dilation", 1)}
    patches = nn.functional.unfold(torch.cat(shown), 3, **options).mT.flatten(0, 1).double()
    rows, down = seen.calibration[0].layers["0"].rows.double(), pair.down.double()
    got, wanted = rows.T @ rows, patches.T @ patches / len(patches)
    assert len(rows) == 64
    assert (down @ (got - wanted) @ down.T).norm() < 3e-3 * (down @ wanted @ down.T).norm()
    unread = torch.eye(36) - down.pinverse() @ down  # there, each row is one of the patches
    nearest = torch.cdist(8 * rows @ unread, patches @ unread).min(1)
    assert (nearest.values < 0.01 * 8 * rows.norm(dim=1)).all() and len(
        {*nearest.indices.tolist()}
    ) == 64
    assert len({*(3 * nearest.indices // len(patches)).tolist()}) == 3  # from every call


def test_one_huge_channel_does_not_make_its_layer_look_worthless():
    def sensitivity(bias):
        model = Denoiser(gains=(1.0, 1.0, 1.0))
        model.blocks[1].first.bias.data[0] = bias  # its tanh is 1 either way
        seen, _ = ls.calibrate(model, lora_for(model), sampler(model))
        return seen.calibration[0].layers["blocks.1.first"].sensitivity

    assert sensitivity(1000.0) == pytest.approx(sensitivity(10.0), rel=0.05)


def test_layers_that_are_never_called_are_reported_and_kept():
    model = Denoiser()
    model.expert = nn.Linear(32, 32)
    lora = lora_for(model)
    encoder = "text_encoders.clip_l.transformer.text_model.encoder.layers.0.mlp.fc1"
    lora = replace(lora, layers=lora.layers | {encoder: layer(7, (48, 32), scale=2.0)})
    seen, report = ls.calibrate(model, lora, sampler(model))
    assert report["unseen"] == ["expert", encoder] and encoder in report["warnings"][0]
    _, cut = ls.resize(seen, max_effect_error=0.2)
    assert "expert" in cut["notes"][-1]
    assert "blocks.1.first" in cut["dropped"] and not {"expert", encoder} & {*cut["dropped"]}
    for entry in cut["layers"][-2:]:
        assert entry["effect_error"] == pytest.approx(entry["error"], abs=1e-5)


def test_a_compiled_model_still_generates_with_the_lora_and_is_resized_by_its_weights(lora):
    model, pictures = Denoiser(), []
    for block in model.blocks:  # as compiled code does, this skips the layers' hooks
        block.forward = lambda x, b=block: x + b.gain * b.second.forward(b.first.forward(x).tanh())
    seen, report = ls.calibrate(model, lora, lambda: pictures.append(sampler(model)()))
    torch.testing.assert_close(pictures, [sampler(baked(Denoiser(), lora))()])
    assert report["unseen"] == sorted(lora.layers) and "compiled" in report["warnings"][0]
    ranks = [[x["rank"] for x in ls.resize(y, size_mb=0.008)[1]["layers"]] for y in (seen, lora)]
    assert ranks[0] == ranks[1]


def test_a_model_that_does_not_repeat_itself_gets_a_warning(lora):
    model = Denoiser()
    model.register_forward_hook(lambda _, args, y: y + torch.randn_like(y))
    seen, report = ls.calibrate(model, lora, sampler(model))
    assert "could not be repeated" in report["warnings"][0] and not report["probes"]
    assert 0 < ls.resize(seen, rank=2)[1]["effect_error"] < 1


def test_a_second_prompt_adds_to_the_first(model, lora, calibrated):
    both, report = ls.calibrate(model, calibrated[0], sampler(model, prompt=16))
    assert report["runs"] == 2

    def error(x, prompt):
        small, run = ls.resize(x, rank=3)[0], sampler(model, prompt, seed=1)
        return ls.measure(model, small, reference=lora, run=run)["picture_error"]

    assert error(both, 16) < 0.8 * error(calibrated[0], 16)
    assert error(both, 0) < error(lora, 0)


def test_block_weights_and_pickling_keep_it_and_a_file_does_not(calibrated, lora, tmp_path):
    seen = pickle.loads(pickle.dumps(calibrated[0]))
    before, after = (
        [block["effect_share"] for block in ls.inspect(x)["blocks"]]
        for x in (seen, ls.reweight(seen, blocks={"blocks.2": 3}))
    )
    assert after[2] / after[0] == pytest.approx(9 * before[2] / before[0], rel=1e-4)
    for name, x in (("seen", seen), ("plain", lora)):
        ls.save(x, tmp_path / f"{name}.safetensors")
    assert len({path.read_bytes() for path in tmp_path.iterdir()}) == 1


def test_bad_input_is_refused(model, lora):
    name, first = next(iter(lora.layers.items()))
    dora = replace(lora, layers={name: replace(first, magnitude=torch.ones(48, 1))})
    broken = replace(lora, layers={name: replace(first, up=first.up * torch.nan)})
    for arguments, message in [
        ((model, lora, lambda: None), "did not call the model"),
        (("model.safetensors", lora, sampler(model)), "must be a torch.nn.Module"),
        ((SimpleNamespace(unet=model), lora, sampler(model)), r"pass its \.unet"),
        ((model, lora, sampler(model)()), "run must be a function.*not a Tensor"),
        ((model, lora, sampler), "run must be a function without arguments.*'model'"),
        ((model, dora, sampler(model)), "a DoRA cannot be calibrated"),
        ((model, broken, sampler(model)), f"toy0.*{name}.*NaN"),
    ]:
        with pytest.raises(ls.LoraError, match=message):
            ls.calibrate(*arguments)
