"""Spellings that users' files really have, at the real models' widths."""

import layouts
import pytest
import torch
from layouts import error, keys_load, only_delta, pair, peft_pair, randn

import lora_spectra as ls
from lora_spectra.lora.families import DIALECTS
from lora_spectra.lora.files.loading import from_state_dict
from lora_spectra.lora.operations.save import to_state_dict

DM = "diffusion_model."
ANIMA = pair(f"{DM}blocks.0.self_attn.output_proj", (2048, 2048), seed=9)


def deltas(tensors):
    """Of the first few inputs alone, since real widths make large matrices."""
    narrow = ("lora_down.weight", "lora_A.weight")
    return layouts.deltas({k: x[:, :8] if k.endswith(narrow) else x for k, x in tensors.items()})


def lora(*parts):
    return from_state_dict({key: x for part in parts for key, x in part.items()})


def stems(*parts, dialect=None):
    return {
        x.rsplit(".", 2)[0]
        for x in to_state_dict(lora(*parts), dialect=dialect)
        if x.endswith("weight")
    }


def merged(*files):
    return to_state_dict(ls.merge([lora(*parts) for parts in files])[0])


def loads(tensors):
    return keys_load(ls.check(from_state_dict(tensors), "comfyui")["loaders"]["comfyui"])


@pytest.mark.parametrize(
    ("one", "other", "shape", "beside"),
    [
        (f"{DM}double_blocks.0.img_mlp.fc1", f"{DM}double_blocks.0.img_mlp.0", (12288, 3072), {}),
        (
            "transformer.transformer_blocks.0.attn1.to_q",
            f"{DM}transformer_blocks.0.attn1.to_q",
            (2048, 2048),
            {},
        ),
        (
            "lora_te_layers_0_self_attn_q_proj",
            "text_encoders.qwen3_06b.transformer.model.layers.0.self_attn.q_proj",
            (2048, 1024),
            ANIMA,
        ),
        (
            "lora_te_layers_0_self_attn_q_proj",
            "text_encoders.qwen3_06b.transformer.model.layers.0.self_attn.q_proj",
            (2048, 1024),
            {},
        ),
        (
            "text_encoder.encoder.layers.0.mlp.fc1",
            "lora_te_text_model_encoder_layers_0_mlp_fc1",
            (3072, 768),
            pair("lora_unet_double_blocks_0_img_mod_lin", (18432, 3072), seed=9),
        ),
        (f"{DM}_orig_mod.blocks.0.self_attn.q", "lora_unet_blocks_0_self_attn_q", (64, 64), {}),
        (f"{DM}blocks.0._orig_mod.ffn.0", "lora_unet_blocks_0__orig_mod_ffn_0", (64, 32), {}),
    ],
)
def test_two_spellings_of_one_weight_add_and_load(one, other, shape, beside):
    a, b = pair(one, shape), pair(other, shape, seed=1)
    for files in (([a, beside], [b, beside]), ([b, beside], [a, beside])):
        tensors = merged(*files)
        (found,) = (x for stem, x in deltas(tensors).items() if stem not in deltas(beside))
        assert error(found, deltas(a)[one] + deltas(b)[other]) < 1e-5
        assert loads(tensors) or (not beside and "text_encoders" in other)


@pytest.mark.parametrize(
    ("stem", "shape", "dialect", "expected"),
    [
        (
            f"{DM}double_blocks.0.img_mlp.fc1",
            (12288, 3072),
            "kohya",
            "lora_unet_double_blocks_0_img_mlp_0",
        ),
        (
            f"{DM}double_blocks.0.img_attn.qkv",
            (6144, 2048),
            "diffusers",
            f"{DM}double_blocks.0.img_attn.qkv",
        ),
        # No family has this width, so it is a new model and keeps its names.
        (
            f"{DM}double_blocks.0.img_attn.qkv",
            (7680, 2560),
            "diffusers",
            f"{DM}double_blocks.0.img_attn.qkv",
        ),
        ("blocks.0.attn.out_proj", (5376, 7168), "comfy", f"{DM}blocks.0.attn.out_proj"),
        (
            "transformer.base_model.model.transformer_blocks.0.attn.to_out.0",
            (3072, 3072),
            "diffusers",
            "transformer.transformer_blocks.0.attn.to_out.0",
        ),
        ("transformer.layers.0.attn.to_k", (768, 2304), "comfy", f"{DM}layers.0.attention.qkv"),
        (
            "transformer.transformer_blocks.0.attn2.to_k",
            (2048, 1024),
            "comfy",
            f"{DM}blocks.0.cross_attn.k_proj",
        ),
        (
            "transformer.distilled_guidance_layer.layers.0.linear_1",
            (5120, 5120),
            "comfy",
            f"{DM}distilled_guidance_layer.layers.0.in_layer",
        ),
        ("blocks.0.attn.qkv", (2304, 768), "comfy", "blocks.0.attn.qkv"),  # any vision transformer
    ],
)
def test_converted_names(stem, shape, dialect, expected):
    assert stems(pair(stem, shape), dialect=dialect) == {expected}


def test_the_width_of_its_text_input_tells_ltx_from_anima():
    stem = "transformer.transformer_blocks.0.attn2.to_k"
    assert stems(peft_pair(stem, (2048, 2048))) == {f"{DM}transformer_blocks.0.attn2.to_k"}
    assert stems(peft_pair(stem, (2048, 1024))) == {f"{DM}blocks.0.cross_attn.k_proj"}


def test_a_norm_under_its_checkpoints_name_gets_comfyuis():
    norms = ["distilled_guidance_layer.norms.0", "double_blocks.0.img_attn.norm.key_norm"]
    changes = {f"{DM}{norm}.scale.diff": randn(0, 8) for norm in norms}
    tensors = to_state_dict(lora(pair(f"{DM}distilled_guidance_layer.in_proj"), changes))
    assert {key for key in tensors if key.endswith("diff")} == {f"{DM}{x}.diff" for x in norms}


def test_a_clip_without_its_root_module_gets_it_back():
    found = stems(peft_pair("text_encoder.encoder.layers.0.mlp.fc1"))
    assert found == {"lora_te_text_model_encoder_layers_0_mlp_fc1"}


def test_the_diffusers_dialect_keeps_to_comfyui_where_no_form_suits_both():
    found = ls.convert(lora(pair(f"{DM}blocks.0.attn_out", (3072, 3072))), "diffusers")
    assert found.base.family == "CogVideoX" and found.messages[-1].code == "other_loader"
    assert ls.check(found, "comfyui")["loaders"]["comfyui"]["loads"]


def test_luminas_narrow_k_and_v_have_their_own_rows():
    k, v = (
        peft_pair(f"transformer.layers.0.attn.to_{x}", (768, 2304), seed=n)
        for n, x in enumerate("kv")
    )
    expected = torch.cat([torch.zeros(2304, 2304), only_delta(k), only_delta(v)])
    assert error(only_delta(to_state_dict(lora(k, v))), expected) < 1e-6


def test_rows_that_a_trainer_orders_by_head_are_put_in_comfyuis_order():
    tensors = pair(
        "blocks.0.attn.qkv_proj", (768, 192), endings=("lora_B.default", "lora_A.default")
    )
    by_head = only_delta(tensors).view(2, 3, 128, 192)
    assert (
        error(only_delta(to_state_dict(lora(tensors))), by_head.transpose(0, 1).reshape(768, 192))
        < 1e-6
    )


@pytest.mark.parametrize("dialect", DIALECTS)
def test_a_koala_file_keeps_to_koalas_blocks(dialect):
    block = "lora_unet_down_blocks_2_attentions_0_transformer_blocks_4_attn1_to_q"
    found = lora(to_state_dict(lora(pair(block, (1280, 1280))), dialect=dialect))
    assert [*found.layers] == ["input_blocks.5.1.transformer_blocks.4.attn1.to_q"]


def test_a_reshape_weight_stays_with_its_layer():
    stem, shape = f"{DM}patch_embedding", torch.tensor([1536, 32, 1, 2, 2])
    wide = pair(stem, shape.tolist()) | {f"{stem}.reshape_weight": shape}
    tensors = merged([pair("lora_unet_blocks_0_self_attn_q", (1536, 1536))], [wide])
    (key,) = (key for key in tensors if key.endswith("reshape_weight"))
    assert key.replace("reshape_weight", "lora_up.weight") in tensors and loads(tensors)


def test_vace_blocks_are_part_of_wan():
    one, other = (
        [pair(f"{DM}{stack}.0.self_attn.{x}", (1536, 1536)) for x in "qkvo"]
        for stack in ("vace_blocks", "blocks")
    )
    assert len(deltas(merged(one, other))) == 8


def test_a_widened_layer_meets_a_narrower_one():
    wide, narrow = (
        peft_pair("img_in", (3072, 128)),
        peft_pair("transformer.x_embedder", (3072, 64), seed=1),
    )
    control = wide | {"single_blocks.0.norm.key_norm.scale": randn(0, 128)}
    expected = only_delta(wide) + torch.nn.functional.pad(only_delta(narrow), (0, 64))
    for files in (([control], [narrow]), ([narrow], [control]), ([wide], [narrow])):
        tensors = merged(*files)
        assert error(only_delta(tensors), expected) < 1e-5 and loads(tensors) is not False
        shapes = [x.tolist() for key, x in tensors.items() if key.endswith("reshape_weight")]
        # ComfyUI widens the layer by itself for a file that it knows as a control LoRA.
        assert shapes == [[3072, 128]] or tensors.keys() >= control.keys()


def test_a_layer_of_another_width_is_still_refused():
    files = [[pair(f"{DM}blocks.0.self_attn.q", (1536, n))] for n in (1536, 768)]
    with pytest.raises(ls.LoraError, match="different models"):
        merged(*files)


def test_parts_that_comfyui_ignores_do_not_add_to_the_fused_weight():
    whole = pair("lora_unet_layers_0_attention_qkv", (11520, 3840))
    parts = [pair(f"lora_unet_layers_0_attention_to_{x}", (3840, 3840)) for x in "qkv"]
    found = lora(whole, *parts)
    assert error(*deltas(to_state_dict(found)).values(), *deltas(whole).values()) < 1e-6
    assert "3 layers" in found.notes[0] and "left out" in found.notes[0]


def test_a_control_lora_of_a_controlnet_is_refused_as_one():
    tensors = {"lora_controlnet": torch.empty(0)}
    tensors |= {f"input_blocks.4.1.proj_in.{side}": randn(0, 4, 4) for side in ("up", "down")}
    with pytest.raises(ls.LoraError, match="ControlNet"):
        from_state_dict(tensors)


@pytest.mark.parametrize("shape", [(), (1, 8), (0,)])
def test_a_bias_of_the_wrong_shape_on_a_part_is_refused(shape):
    stem = "transformer.single_transformer_blocks.0.proj_mlp"
    with pytest.raises(ls.LoraError, match=r"linear1:mlp: its bias has the shape"):
        lora(peft_pair(stem, (32, 8)), {f"{stem}.diff_b": torch.ones(shape)})


def test_checkpoints_names_for_one_weight_meet_in_extraction():
    names = ["distilled_guidance_layer.norms.0.{}", "double_blocks.0.img_attn.norm.key_norm.{}"]
    base = {x.format("scale"): torch.ones(8) for x in names}
    base["distilled_guidance_layer.in_proj.weight"] = randn(0, 8, 4)
    tuned = {
        f"_orig_mod.{key}".replace(".scale", ".weight").replace(".0.", ".0._orig_mod."): 2 * x
        for key, x in base.items()
    }
    found, report = ls.extract(base, tuned, rank=4)
    assert len(found.vectors) == 2 and report["warnings"] == [] and loads(to_state_dict(found))
