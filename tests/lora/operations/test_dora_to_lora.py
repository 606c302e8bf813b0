"""A DoRA made plain changes the base as PEFT's and the paper's formula does."""

import pytest
import torch
from layouts import deltas, error, only_delta, pair, randn

from lora_spectra.lora.core.errors import LoraError
from lora_spectra.lora.files.loading import from_state_dict
from lora_spectra.lora.operations.dora_to_lora import dora_to_lora
from lora_spectra.lora.operations.merge.merging import merge
from lora_spectra.lora.operations.save import to_state_dict


def dora(stem, weight, axis):
    """The tensors, and their change to this weight."""
    tensors = pair(stem, weight.shape, alpha=0.5)
    shape = [n if i == axis else 1 for i, n in enumerate(weight.shape)]
    magnitude = 2 + randn(3, *shape).abs()
    moved = weight.double() + only_delta(tensors).view(weight.shape)
    norms = moved.transpose(0, axis).flatten(1).norm(dim=1).view(shape)
    return tensors | {f"{stem}.dora_scale": magnitude}, (
        moved * magnitude / norms - weight
    ).flatten(1)


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("shape", [(12, 8), (8, 8), (6, 4, 3, 3)])
def test_either_axis_of_any_layer(axis, shape, device):
    base = {"model.diffusion_model.my_stack.0.a.weight": randn(9, *shape)}
    tensors, expected = dora("lora_unet_my_stack_0_a", randn(9, *shape), axis)
    other = pair("lora_unet_my_stack_0_b", seed=4)
    plain, report = dora_to_lora(from_state_dict(tensors | other), base, device=device)
    written = to_state_dict(merge([plain, plain], [0.25, 0.75])[0])
    assert not any("dora" in key for key in written) and report["error"] < 1e-5
    assert error(deltas(written)["lora_unet_my_stack_0_a"], expected) < 1e-5
    assert error(deltas(written)["lora_unet_my_stack_0_b"], only_delta(other)) < 1e-5


def test_a_piece_of_a_fused_weight_and_a_text_encoder():
    clip = "text_encoders.clip_l.transformer.text_model.encoder.layers.0.mlp.fc1.weight"
    base = {
        "diffusion_model.single_blocks.0.linear1.weight": randn(0, 56, 8),
        clip: randn(1, 12, 8),
    }
    stems = (
        "lora_transformer_single_transformer_blocks_0_attn_to_k",
        "lora_te1_text_model_encoder_layers_0_mlp_fc1",
    )
    parts = dora(stems[0], randn(0, 56, 8)[8:16], 1), dora(stems[1], randn(1, 12, 8), 1)
    found = deltas(to_state_dict(dora_to_lora(from_state_dict(parts[0][0] | parts[1][0]), base)[0]))
    assert all(error(found[stem], part[1]) < 1e-5 for stem, part in zip(stems, parts, strict=True))


def test_a_limit_reports_its_error():
    tensors, expected = dora("diffusion_model.a", randn(0, 90, 80), 0)
    plain, report = dora_to_lora(from_state_dict(tensors), {"a.weight": randn(0, 90, 80)}, rank=5)
    s = torch.linalg.svdvals(expected)
    assert report["error"] == pytest.approx(error(plain.layers["a"].dense(), expected), rel=1e-4)
    assert report["error"] <= 1.01 * s[5:].norm() / s.norm()


@pytest.mark.parametrize(
    ("base", "cause"),
    [
        ({"b.weight": randn(0, 12, 8)}, "no such weight"),
        ({"a.weight": randn(0, 12, 9)}, "shape is"),
    ],
)
def test_the_wrong_base(base, cause):
    with pytest.raises(LoraError, match=f"layer a: .*{cause}"):
        dora_to_lora(from_state_dict(dora("diffusion_model.a", randn(0, 12, 8), 0)[0]), base)


def test_it_says_how_far_comfyuis_reading_of_an_output_dora_is():
    weight, tensors = randn(0, 12, 8).double(), pair("diffusion_model.fc")
    magnitude = weight.norm(dim=1, keepdim=True)
    dora = from_state_dict(tensors | {"diffusion_model.fc.dora_scale": magnitude.float()})
    moved = weight + only_delta(tensors)
    paper, host = (
        moved * magnitude / x.norm(dim=1, keepdim=True) - weight for x in (moved, weight)
    )
    _, report = dora_to_lora(dora, {"fc.weight": weight.float()})
    assert f"{error(host, paper):.1%} away" in report["warnings"][-1]
    for meaning, wanted in (("trainer", paper), ("comfyui", host)):
        plain, report = dora_to_lora(dora, {"fc.weight": weight.float()}, dora=meaning)
        assert error(plain.layers["fc"].dense(), wanted) < 1e-5 and not report["warnings"]


@pytest.mark.parametrize("axis", [0, 1])
def test_a_fused_dora_on_a_base_that_has_q_k_and_v_apart(axis):
    stem, weight = "diffusion_model.double_blocks.0.img_attn.qkv", randn(0, 24, 8)
    paths = (f"transformer_blocks.0.attn.to_{x}.weight" for x in "qkv")
    base = dict(zip(paths, weight.split(8), strict=True)) | {"proj_out.weight": randn(1, 4, 8)}
    tensors, expected = dora(stem, weight, axis)
    tensors |= pair("diffusion_model.single_blocks.0.linear1", (56, 8), seed=2)
    plain, _ = dora_to_lora(from_state_dict(tensors), base)
    assert error(deltas(to_state_dict(plain))[stem], expected) < 1e-5
