"""A result is complete, or it is refused, or its report says and counts what it lacks."""

from dataclasses import replace

import pytest
import torch
from layouts import deltas, every_kind, pair, randn

from lora_spectra import LoraError, load, resize, save
from lora_spectra.lora.core.accounting import energy_of, leave_out
from lora_spectra.lora.core.reports import build_report
from lora_spectra.lora.files.loading import from_state_dict

TENSORS = pair("diffusion_model.a", rank=4) | pair("diffusion_model.b", seed=3)
CAUSES = {"b": "the model lacks it"}


def test_the_energy_of_every_kind_of_layer():
    tensors = every_kind()
    for name, layer in from_state_dict(tensors).layers.items():
        wanted = float(deltas(tensors)[f"diffusion_model.{name}"].square().sum())
        assert energy_of(layer) == pytest.approx(wanted, rel=1e-5), name


def test_a_tensor_is_left_out_only_on_request():
    with pytest.raises(LoraError, match=r"layer b: the model lacks it\. .*also lack a\. .*partial"):
        leave_out(from_state_dict(TENSORS), CAUSES | {"a": "it is too wide"}, partial=False)


@pytest.mark.parametrize("rank", [None, 1])
def test_the_error_counts_what_is_left_out_once(tmp_path, rank):
    lora, path = leave_out(from_state_dict(TENSORS), CAUSES, True), tmp_path / "a.safetensors"
    if rank:
        lora, report = resize(lora, rank=rank)
        assert save(lora, path)["error"] == 0
    else:
        report = save(lora, path)
    a, b = deltas(TENSORS).values()
    lost = torch.hypot((load(path).layers["a"].dense() - a).norm(), b.norm())
    assert report["error"] == pytest.approx(float(lost / torch.hypot(a.norm(), b.norm())), rel=1e-5)
    assert report["left_out"] == ["b"] and "the model lacks it" in report["warnings"][0]


@pytest.mark.parametrize("part", ["layers", "vectors", "carried"])
def test_no_report_is_built_for_a_result_that_lost_a_tensor(part):
    lora = from_state_dict(TENSORS)
    assert build_report("resize", [lora], accounted={"a", "b"})["left_out"] == []
    extra = lora.layers["a"] if part == "layers" else randn(0, 3)
    lora = replace(lora, **{part: {**getattr(lora, part), "c": extra}})
    with pytest.raises(LoraError, match="layer c: it would be lost"):
        build_report("resize", [lora], accounted={"a", "b"})
