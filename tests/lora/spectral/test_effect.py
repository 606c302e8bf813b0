"""Calibrated cuts against the SVD of ΔW · C^½ in float64."""

from dataclasses import replace

import planted
import pytest
import torch
from planted import calibrated, deltas, gap, name

import lora_spectra as ls
from lora_spectra.lora.files.loading import from_state_dict
from lora_spectra.lora.spectral.effect import PLAIN_SHARE


def roots(lora):
    """By layer, R with R·Rᵀ its metric."""
    found = {}
    for key, layer in lora.layers.items():
        seen = [run.layers[key] for run in lora.calibration if key in run.layers]
        metric = torch.eye(layer.shape[1], dtype=torch.float64)
        if seen:
            covariance = sum(x.sensitivity * x.rows.double().T @ x.rows.double() for x in seen)
            metric = PLAIN_SHARE * metric + (1 - PLAIN_SHARE) * covariance / len(seen) / 30
        found[key] = torch.linalg.cholesky(metric)
    return found


def effect_gap(got, whole, root):
    return gap(*({k: x @ root[k] for k, x in side.items()} for side in (deltas(got), whole)))


def best(whole, root, rank):
    bases = {key: planted.svd(x @ root[key])[0][:, :rank] for key, x in whole.items()}
    return {key: bases[key] @ bases[key].T @ x for key, x in whole.items()}


@pytest.fixture(scope="module")
def lora():
    once = calibrated(planted.lora(1), samples=150, unseen=[name(3)])
    return calibrated(once, seed=1, unseen=[name(0), name(3)])


@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_a_resize_is_the_best_under_the_metric_and_reports_both_errors(lora, device, backend):
    if backend == "triton":
        pytest.importorskip("triton", minversion="3.6")
    lora = planted.on(device, lora, torch.float16)
    small, report = ls.resize(lora, rank=2, backend=backend)
    whole, root = deltas(lora), roots(lora)
    assert report["backend"] == backend
    assert gap(small, best(whole, root, 2)) < 1e-4
    assert report["error"] == pytest.approx(gap(small, whole), abs=1e-5)
    assert report["effect_error"] == pytest.approx(effect_gap(small, whole, root), abs=1e-5)
    assert small.calibration is lora.calibration and name(3) in report["notes"][0]
    for layer in small.layers.values():  # balanced, so that it rounds and trains well
        torch.testing.assert_close(layer.up.norm(dim=0), layer.down.norm(dim=1), rtol=1e-3, atol=0)


def test_every_kind_and_any_factoring_give_the_same_resize(lora):
    kinds, whole = planted.every_kind()
    kinds = calibrated(kinds)
    small = ls.resize(kinds, rank=1)[0]
    lokr = planted.name(4)  # It is smaller than factors of rank 1, and so stays as it is.
    assert gap(small, best(whole, roots(kinds), 1) | {lokr: whole[lokr]}) < 1e-4
    assert gap(*(ls.resize(x, rank=2)[0] for x in (lora, planted.refactored(lora)))) < 1e-4


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("limit", ["max_effect_error", "max_error", "size_mb"])
def test_limits_hold_for_the_saved_file(lora, limit, dtype, tmp_path):
    value = {"size_mb": 0.002 * dtype.itemsize}.get(limit, 0.2)
    small, report = ls.resize(lora, **{limit: value}, dtype=dtype)
    size = ls.save(small, tmp_path / "small.safetensors")["bytes"]
    whole = deltas(lora)
    true = {"error": gap(small, whole), "effect_error": effect_gap(small, whole, roots(lora))}
    assert {key: report[key] for key in true} == pytest.approx(true, abs=5e-4)
    assert size <= report["bytes"] and report["uniform"]["effect_error"] > 0
    assert 0.7 * value < (true | {"size_mb": size / 1e6})[limit.removeprefix("max_")] <= value
    if limit == "size_mb":
        plain = ls.resize(replace(lora, calibration=()), size_mb=value, dtype=dtype)[0]
        assert true["effect_error"] < 0.9 * effect_gap(plain, whole, roots(lora))


def test_the_analysis_has_the_curve_that_resize_follows(lora):
    report, plain = ls.inspect(lora), ls.inspect(replace(lora, calibration=()))
    energies = [(x @ roots(lora)[key]).square().sum().item() for key, x in deltas(lora).items()]
    shares = [layer.pop("effect_share") for layer in report["layers"]]
    assert shares == pytest.approx([x / sum(energies) for x in energies], abs=1e-5)
    assert report["layers"] == plain["layers"] and "effect_error" not in plain["size_curve"][0]
    assert report["suggestion"] is None or report["suggestion"]["effect_error"] <= 0.05
    for point in report["size_curve"][::4]:
        cut = ls.resize(lora, size_mb=point["bytes"] / 1e6)[1]
        assert {key: cut[key] for key in point} == pytest.approx(point, abs=1e-6)


def test_a_sum_of_calibrated_loras_is_resized_by_both_calibrations(device):
    pytest.importorskip("triton", minversion="3.6")
    a, b = (calibrated(planted.on(device, planted.lora(i, ranks=(16,))), i) for i in (1, 2))
    merged, report = ls.merge([a, b], [1, -2], rank=3, backend="triton")
    whole = planted.weighted_sum([a, b], [1, -2])
    assert merged.calibration == (*a.calibration, *b.calibration)
    assert gap(merged, best(whole, roots(merged), 3)) < 1e-4
    assert report["effect_error"] == pytest.approx(
        effect_gap(merged, whole, roots(merged)), abs=1e-5
    )
    merged, report = ls.merge([a, replace(b, calibration=())], backend="torch")
    assert not merged.calibration and "Only some" in report["notes"][0]


def test_conversion_keeps_it_where_layers_are_split():
    stem, pair = "lora_unet_double_blocks_0_img_attn_qkv", planted.layer(0, (9216, 3072), 4)
    fused = calibrated(
        from_state_dict({f"{stem}.lora_up.weight": pair.up, f"{stem}.lora_down.weight": pair.down})
    )
    apart = ls.convert(fused, "diffusers")
    cuts = [ls.resize(x, rank=2)[1] for x in (fused, apart)]
    assert len(apart.layers) == 3 and not cuts[1]["notes"]
    assert cuts[1]["effect_error"] == pytest.approx(cuts[0]["effect_error"], rel=0.02)
    assert cuts[1]["effect_error"] != pytest.approx(cuts[1]["error"], rel=0.02)


def test_an_effect_limit_needs_a_calibration_and_stands_alone(lora):
    with pytest.raises(ls.LoraError, match=r"lora1.*needs a calibration.*Call calibrate"):
        ls.resize(planted.lora(1), max_effect_error=0.1)
    for limits in ({"max_effect_error": 1}, {"max_effect_error": 0.1, "size_mb": 1}):
        with pytest.raises(ls.LoraError, match="max_effect_error"):
            ls.resize(lora, **limits)
