"""A model is known by its names and shapes together, and no key is renamed on a guess."""

import pytest
import torch
from layouts import deltas, error, only_delta, pair, peft_pair
from safetensors.torch import load_file, save_file

import lora_spectra as ls
from lora_spectra.lora.families.shapes import Size

DM = "diffusion_model."


def attention(stem, width, blocks):
    names = (f"{stem.format(n)}.to_{x}" for n in range(blocks) for x in ("q", "k", "v", "out.0"))
    return {key: x for name in names for key, x in peft_pair(name, (width, width), 1).items()}


def comfyui(tensors, **options):
    return ls.check(ls.load(tensors), "comfyui", **options)["loaders"]["comfyui"]


def keys_after_resizing(tensors):
    return ls.to_state_dict(ls.resize(ls.load(tensors), rank=1)[0]).keys()


def test_a_size_finds_a_layer_by_the_longest_start_and_end():
    size = Size({"depths": {"a": 2}, "8x4+b": "q x.k", "2x4": "k a.{1,5}*q", "4": "norm k"})
    assert size.weights("a.0.q") == size.weights("a.1.x.k") == [((8, 4), True)]
    assert size.weights("a.1.q") == [((2, 4), False)] and size.weights("a.0.qq") == []
    assert [x.shape for x in size.weights("a.0.k")] == [(2, 4), (4, 1)]
    assert size.has_block("a.1.q") and size.has_block("b.7.q") and not size.has_block("a.2.q")


@pytest.mark.parametrize(
    ("width", "family", "loads"),
    [(3840, "Z-Image", True), (4608, "Ideogram 4", False), (3584, "Fibo 2", False)],
)
def test_the_shapes_tell_models_with_the_same_names_apart(width, family, loads):
    tensors = attention("transformer.layers.{}.attention", width, 2)
    assert (ls.load(tensors).base.family, comfyui(tensors)["loads"]) == (family, loads)


@pytest.mark.parametrize(
    ("width", "blocks", "more", "candidates"),
    [
        (2048, 36, {}, {"HunyuanVideo 1.5", "MiniMax Music 3"}),
        (4096, 8, {}, {"Flux.2", "Qwen-Image 2.1"}),
        (2816, 8, {}, set()),
        # One model's width, with a layer that it does not have, or has in another shape.
        (2048, 40, {"mlp_in": (8192, 2048)}, set()),
        (2048, 40, {"ff.net.2": (2048, 6144)}, set()),
    ],
)
def test_a_file_that_fits_no_single_model_keeps_its_keys(width, blocks, more, candidates):
    tensors = attention("transformer.transformer_blocks.{}.attn", width, blocks)
    for name, shape in more.items():
        for block in range(blocks):
            tensors |= peft_pair(f"transformer.transformer_blocks.{block}.{name}", shape, 1)
    base = ls.load(tensors).base
    assert base.family is None and set(base.candidates) == candidates
    assert keys_after_resizing(tensors) == tensors.keys()
    if not candidates:
        assert comfyui(tensors)["loads"] is None


@pytest.mark.parametrize(
    ("stem", "shape"),
    [
        ("base_model.model.model.layers.0.self_attn.o_proj", (2048, 2048)),  # Qwen3, not YuE2
        ("base_model.model.layers.0.self_attn.q_proj", (2048, 2048)),  # nor ACE-Step 1.5
        ("blocks.0.attn.qkv", (3456, 1152)),  # a vision transformer, not PixArt
    ],
)
def test_another_kind_of_network_is_not_taken_for_a_family(stem, shape):
    assert ls.load(peft_pair(stem, shape)).base.candidates == ()


@pytest.mark.parametrize(
    ("stem", "shape"),
    [
        (f"{DM}blocks.2.self_attn.q", (1536, 1024)),
        (f"{DM}blocks.35.self_attn.q", (1536, 1536)),  # Only the wider Wan is so deep.
        (f"{DM}patch_embedding", (1536, 7, 1, 2, 2)),
    ],
)
def test_one_layer_that_fits_no_size_is_not_said_to_load(stem, shape):
    good = pair(f"{DM}blocks.0.self_attn.q", (1536, 1536))
    good |= pair(f"{DM}blocks.1.self_attn.q", (1536, 1536))
    assert comfyui(good)["loads"] is True
    found = comfyui(good | pair(stem, shape))
    assert found["loads"] is None and stem in found["problems"][0]
    with pytest.raises(ls.LoraError, match="cannot tell"):
        ls.convert(ls.load(good | pair(stem, shape)), loader="comfyui")


def test_a_small_model_is_named_but_not_said_to_load():
    tensors = pair(f"{DM}blocks.0.self_attn.q", (64, 64))
    assert ls.load(tensors).base.family == "Wan" and comfyui(tensors)["loads"] is None
    assert comfyui(tensors, model={"blocks.0.self_attn.q.weight": torch.zeros(64, 64)})["loads"]


def test_a_text_encoders_shapes_and_a_missing_bias_count():
    unet = pair("lora_unet_input_blocks_4_1_transformer_blocks_0_attn2_to_k", (640, 2048))
    encoder = "lora_te2_text_model_encoder_layers_0_mlp_fc1"
    assert comfyui(unet | pair(encoder, (5120, 1280)))["loads"] is True
    assert comfyui(unet | pair(encoder, (3072, 768)))["loads"] is None
    bias = {min(unet).replace("lora_down.weight", "diff_b"): torch.ones(640)}
    assert comfyui(unet | bias)["ignored"] == [*bias]


# By family: the block, its fused weight, the slices, one slice's shape, and another layer.
TWO_FORMS = {
    "Flux 3": ("single_blocks.0", "qkv", ["q_proj", "k_proj", "v_proj"], (3072, 3072), "attn_out"),
    "MOSS-Image": ("layers.0.proj", "qkv", ["q", "k", "v"], (3072, 3072), "o"),
    "Qwen-Image 2.1": (
        "transformer_blocks.0",
        "img_mlp.gate_up",
        ["img_mlp.gate_layer", "img_mlp.proj"],
        (12288, 4096),
        "attn.to_q",
    ),
}


@pytest.mark.parametrize("family", TWO_FORMS)
def test_a_weight_that_is_fused_in_some_checkpoints_loads_and_bakes_in_both(family, tmp_path):
    block, fused, slices, (out, width), other = TWO_FORMS[family]
    whole = pair(f"{DM}{block}.{fused}", (out * len(slices), width))
    assert ls.load(whole).base.family == family
    assert (comfyui(whole)["loads"], comfyui(whole)["version"]) == (None, "0.42")
    apart = ls.to_state_dict(ls.convert(ls.load(whole), loader="comfyui"))
    assert comfyui(apart)["loads"] is True
    assert {key.partition(f"{block}.")[2].split(".lora")[0] for key in apart} >= {*slices}

    out, width = out // 128, width // 128
    parts = [pair(f"{DM}{block}.{x}", (out, width), seed=n) for n, x in enumerate(slices)]
    lora = ls.load({key: x for part in parts for key, x in part.items()})
    for names in ([fused], slices):
        base = {
            f"{block}.{x}.weight": torch.zeros(out * len(slices) // len(names), width)
            for x in names
        }
        base[f"{block}.{other}.weight"] = torch.zeros(width, width)
        save_file(base, tmp_path / "base.safetensors")
        assert ls.check(lora, "comfyui", model=base)["warnings"] == []
        ls.bake(tmp_path / "base.safetensors", [lora], tmp_path / "out.safetensors", force=True)
        baked = load_file(tmp_path / "out.safetensors")
        found = torch.cat([baked[f"{block}.{x}.weight"] for x in names])
        assert error(found, torch.cat([only_delta(part) for part in parts])) < 1e-6


def test_layers_match_a_model_under_any_prefix():
    names = [f"transformer_blocks.0.attn{n}.to_q" for n in (1, 2)]
    model = {f"{name}.weight": torch.zeros(32, 32) for name in (*names, "patchify_proj")}
    tensors = {}
    for name in names:
        tensors |= peft_pair(f"base_model.model.model.{name}", (32, 32))
    assert comfyui(tensors, model=model)["mend"]
    converted = ls.to_state_dict(ls.convert(ls.load(tensors), loader="comfyui", model=model))
    assert deltas(converted).keys() == {DM + name for name in names}


def test_keys_that_load_for_only_one_of_two_twins_are_not_said_to_load():
    """diffusers converts these keys for Anima, but not for Cosmos Predict2."""
    lora = ls.load(peft_pair(f"{DM}blocks.0.self_attn.q_proj", (2048, 2048)))
    found = ls.check(lora)["loaders"]
    assert found["comfyui"]["loads"] is True and found["diffusers"]["loads"] is None
    assert "Anima or Cosmos Predict2" in found["diffusers"]["problems"][0]
    converted = ls.to_state_dict(ls.convert(lora, loader="diffusers"))
    assert deltas(converted).keys() == {"transformer.transformer_blocks.0.attn1.to_q"}
