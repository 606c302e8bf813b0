"""Extraction does not fit the rounding noise of a checkpoint in fp8."""

import pytest
import torch
from layouts import error, randn

import lora_spectra as ls

WEIGHT = 0.03 * randn(0, 256, 320)
CHANGE = 4e-4 * randn(1, 256, 4) @ randn(2, 4, 320)  # about as large as the noise in all


def in_fp8(weight, kind):
    if kind != "scaled":
        return {"fc.weight": weight.to(kind)}
    scale = weight.abs().max() / 448
    return {"fc.weight": (weight / scale).to(torch.float8_e4m3fn), "fc.weight_scale": scale}


def values(file):
    return file["fc.weight"].double() * file.get("fc.weight_scale", 1)


@pytest.mark.parametrize("kind", [torch.float8_e4m3fn, torch.float8_e5m2, "scaled"])
@pytest.mark.parametrize("limit", [{"max_error": 0.05}, {"rank": 200}, {"size_mb": 1}])
def test_it_stops_at_the_noise_floor(kind, limit):
    plain, tuned = {"fc.weight": WEIGHT}, {"fc.weight": WEIGHT + CHANGE}
    for files in ((in_fp8(WEIGHT, kind), tuned), (plain, in_fp8(WEIGHT + CHANGE, kind))):
        lora, report = ls.extract(*files, **limit)
        (layer,) = lora.layers.values()
        assert layer.rank == 4 and error(layer.dense(), CHANGE.double()) < 0.4
        assert "noise floor" in report["warnings"][0]
        stored = values(files[1]) - values(files[0])
        errors = [x["error"] for x in (report, *report["layers"], *report["blocks"])]
        assert errors == pytest.approx([error(layer.dense(), stored)] * 3, rel=1e-3)
        assert report["noise"] == pytest.approx(error(CHANGE, stored), rel=0.05)


@pytest.mark.parametrize("size", [0.05, 0.3, 1, 10])
@pytest.mark.parametrize("kind", [torch.float8_e4m3fn, "scaled", torch.bfloat16])
def test_the_share_of_rounding_where_both_are_rounded(kind, size):
    change = size * CHANGE / (16 if kind == torch.bfloat16 else 1)
    files = in_fp8(WEIGHT, kind), in_fp8(WEIGHT + change, kind)
    lora, report = ls.extract(*files, rank=4)
    stored = values(files[1]) - values(files[0])
    assert report["error"] == pytest.approx(error(lora.layers["fc"].dense(), stored), rel=1e-3)
    assert report["noise"] == pytest.approx(error(change, stored), abs=0.05)
    assert len(report["warnings"]) == (size < 10)


def test_a_rounded_copy_alone_has_nothing_to_extract():
    with pytest.raises(ls.LoraError, match="no more than the rounding"):
        ls.extract({"fc.weight": WEIGHT}, in_fp8(WEIGHT, torch.float8_e4m3fn), rank=8)


def test_a_small_change_to_the_rounded_weights_is_no_noise():
    base = in_fp8(WEIGHT, torch.float8_e4m3fn)
    lora, report = ls.extract(base, {"fc.weight": base["fc.weight"].float() + CHANGE / 50}, rank=4)
    assert error(lora.layers["fc"].dense(), CHANGE.double() / 50) < 1e-3 and not report["warnings"]
