"""Files for one model meet whatever trained them; files for two models never do."""

from itertools import combinations

import pytest
import torch
from layouts import deltas, error, filled, only_delta, pair, peft_pair, randn, thinned

from lora_spectra.lora.core.errors import LoraError
from lora_spectra.lora.families import DIALECTS, common_form, is_text_encoder
from lora_spectra.lora.families.blocks import place
from lora_spectra.lora.files.loading import from_state_dict
from lora_spectra.lora.operations.align import align
from lora_spectra.lora.operations.compare import compare
from lora_spectra.lora.operations.convert import convert
from lora_spectra.lora.operations.merge.merging import merge
from lora_spectra.lora.operations.save import to_state_dict

QKV = "lora_unet_double_blocks_0_img_attn_qkv"
PIECE = "lora_transformer_transformer_blocks_0_attn_to_{}"


def lora(*parts, name="lora"):
    return from_state_dict({key: x for part in parts for key, x in part.items()}, name=name)


def test_layouts_of_different_models_never_meet(data):
    names = [
        *("sd15-kohya", "sdxl-kohya", "flux-kohya", "flux2-klein-kohya", "wan-kohya", "wan-peft"),
        *("qwen-image-bare", "z-image-aitoolkit", "krea2-kohya", "h3-peft-default"),
    ]
    loras = [lora(filled(data, name), name=name) for name in names]
    for a, b in combinations(loras, 2):
        with pytest.raises(LoraError, match=f"{a.name} and {b.name}: .*different models"):
            common_form([a, b])


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (
            pair("lora_unet_blocks_0_self_attn_q", (16, 16)),
            pair("lora_unet_blocks_9_self_attn_q", (8, 8)),
        ),
        (
            pair("lora_unet_input_blocks_1_1_transformer_blocks_0_attn2_to_k", (320, 768)),
            pair("lora_unet_output_blocks_11_1_transformer_blocks_0_attn2_to_v", (320, 1024)),
        ),
        (
            pair("lora_te1_text_model_encoder_layers_0_mlp_fc1"),
            pair("lora_unet_blocks_0_self_attn_q"),
        ),
        (pair("diffusion_model.stack.0.a"), pair("diffusion_model.tower.0.a")),
    ],
)
def test_different_models_with_no_layer_in_common(one, other):
    with pytest.raises(LoraError, match="different models"):
        common_form([lora(one), lora(other)])


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("lora_unet_blocks_0_self_attn_q", "diffusion_model.blocks.9.ffn.0"),
        ("lora_te1_text_model_encoder_layers_0_mlp_fc1", "lora_unet_double_blocks_0_img_attn_proj"),
        ("diffusion_model.stack.0.a", "diffusion_model.stack.5.b"),
        ("lora_unet_input_blocks_4_1_proj_in", "lora_unet_input_blocks_7_1_proj_in"),
    ],
)
def test_parts_of_one_model_with_no_layer_in_common(one, other):
    for a, b in ((one, other), (other, one)):
        result = merge([lora(pair(a)), lora(pair(b, seed=1))])[0]
        found = sorted(deltas(to_state_dict(result)).values(), key=torch.norm)
        expected = sorted([only_delta(pair(a)), only_delta(pair(b, seed=1))], key=torch.norm)
        assert len(found) == 2 and max(map(error, found, expected)) < 1e-5


def test_hunyuan_video_is_not_flux_though_they_share_names_and_shapes():
    stems = [
        f"lora_unet_double_blocks_{n}_img_{x}" for n in (0, 19) for x in ("attn_qkv", "mlp_fc1")
    ]
    hunyuan = lora(*(pair(stem, (24, 8)) for stem in stems))
    # Only its depth tells a Flux file from one for the deeper model.
    flux = lora(*(pair(f"lora_unet_double_blocks_{n}_img_attn_qkv", (24, 8)) for n in range(19)))
    with pytest.raises(LoraError, match="different models"):
        common_form([flux, hunyuan])


def test_an_unknown_models_underscores_meet_its_dots():
    flat, dotted = (
        pair("lora_unet_my_stack_0_to_x"),
        peft_pair("diffusion_model.my_stack.0.to_x", seed=1),
    )
    for a, b in ((flat, dotted), (dotted, flat)):
        tensors = to_state_dict(merge([lora(a), lora(b)])[0])
        assert tensors.keys() == a.keys()
        assert error(only_delta(tensors), only_delta(a) + only_delta(b)) < 1e-5


def test_an_unknown_model_keeps_the_names_that_cannot_be_converted():
    tensors = peft_pair("transformer.my_stack.0.to_x")
    converted = convert(lora(tensors), "kohya")
    assert deltas(to_state_dict(converted)).keys() == deltas(tensors).keys()
    assert "keep their names" in converted.notes[-1]


def test_an_unknown_model_that_is_named_like_a_known_one_keeps_its_keys():
    stems = [f"diffusion_model.transformer_blocks.0.{x}" for x in ("attn.to_q", "ff.net.2")]
    tensors = pair(stems[0], (3072, 3072)) | pair(stems[1], (3072, 12288))
    assert to_state_dict(lora(tensors), dialect="comfy").keys() >= tensors.keys()


def test_a_unet_of_another_build_is_not_renamed():
    tensors = pair("lora_unet_input_blocks_1_1_proj_in") | pair(
        "lora_unet_input_blocks_3_1_proj_in"
    )
    assert deltas(to_state_dict(lora(tensors), dialect="kohya")).keys() == deltas(tensors).keys()


@pytest.mark.parametrize(
    ("width", "blocks", "expected"),
    [(1536, 24, "joint_blocks.0.x_block.attn.qkv:q"), (3072, 60, "transformer_blocks.0.attn.to_q")],
)
def test_attention_alone_is_told_by_its_width_and_depth(width, blocks, expected):
    stems = [f"transformer.transformer_blocks.{n}.attn.to_q" for n in (0, blocks - 1)]
    assert expected in lora(*(peft_pair(stem, (width, width)) for stem in stems)).layers


@pytest.mark.parametrize("name", ["sd15-kohya", "sdxl-kohya", "flux-kohya-te1", "flux-diffusers"])
@pytest.mark.parametrize("dialect", DIALECTS)
def test_a_file_aligns_and_compares_with_its_conversion(data, name, dialect):
    one = lora(thinned(filled(data, name)))
    other = lora(to_state_dict(one, dialect=dialect))
    assert compare([one, other])["cosine"][0][1] == pytest.approx(1, abs=1e-5)
    assert align(one, other)[2]["agreement_after"] == pytest.approx(1, abs=1e-4)


def test_fusing_is_free_of_the_order():
    loras = [lora(pair(QKV, (24, 8))), lora(pair(PIECE.format("k"), (8, 8)))]
    for inputs in (loras, loras[::-1]):
        names = {name for x in common_form(inputs, fuse=True) for name in x.layers}
        assert names == {"double_blocks.0.img_attn.qkv"}


def _lokr(stem, outer, inner, seed=0):
    return {f"{stem}.lokr_w1": randn(seed, *outer), f"{stem}.lokr_w2": randn(seed + 1, *inner)}


def _loha(stem, seed):
    shapes = {"w1_a": (8, 2), "w1_b": (2, 8), "w2_a": (8, 2), "w2_b": (2, 8)}
    return {f"{stem}.hada_{end}": randn(seed + i, *x) for i, (end, x) in enumerate(shapes.items())}


FLUX = pair("lora_unet_single_blocks_0_linear2", (8, 40))


@pytest.mark.parametrize(
    "pieces",
    [
        [_loha(PIECE.format(x), 4 * n) for n, x in enumerate("qv")],
        [{f"{PIECE.format(x)}.diff": randn(n, 8, 8)} for n, x in enumerate("qv")],
    ],
)
def test_pieces_fuse_into_their_own_kind(pieces):
    apart = lora(FLUX, *pieces)
    fused = lora(to_state_dict(apart, dialect="kohya")).layers["double_blocks.0.img_attn.qkv"]
    q, v = map(only_delta, pieces)
    assert type(fused) is type(apart.layers["double_blocks.0.img_attn.qkv:q"])
    assert error(fused.dense(), torch.cat([q, 0 * q, v])) < 1e-6


@pytest.mark.parametrize(("outer", "inner", "stems"), [((6, 2), (4, 4), 3), ((4, 2), (6, 4), 1)])
def test_a_lokr_is_split_only_where_its_blocks_allow(outer, inner, stems):
    tensors = _lokr(QKV, outer, inner)
    converted = convert(lora(tensors), "diffusers")
    written = to_state_dict(converted)
    assert sum(key.endswith("lokr_w1") for key in written) == stems
    assert bool(converted.notes) == (stems == 1)
    parts = deltas(written)
    ordered = sorted(parts, key=lambda stem: "qkv".find(stem[-1]))
    assert error(torch.cat([parts[stem] for stem in ordered]), only_delta(tensors)) < 1e-6
    # A merge has no kind to keep.
    k = pair(PIECE.format("k"), (8, 8))
    total = deltas(to_state_dict(merge([lora(k), lora(tensors)])[0]))[PIECE.format("k")]
    assert error(total, only_delta(k) + only_delta(tensors)[8:16]) < 1e-5


def test_a_dora_by_input_cannot_be_regrouped():
    k = pair(PIECE.format("k"), (8, 8)) | {f"{PIECE.format('k')}.dora_scale": randn(0, 1, 8)}
    with pytest.raises(LoraError, match=r"img_attn\.qkv: .*: second is a DoRA"):
        common_form([lora(pair(QKV, (24, 8))), lora(k, name="second")])


def test_a_dora_by_output_is_split_with_its_magnitudes():
    written = to_state_dict(
        lora(pair(QKV, (24, 8)), {f"{QKV}.dora_scale": randn(0, 24, 1)}), dialect="diffusers"
    )
    found = written["transformer.transformer_blocks.0.attn.to_k.dora_scale"]
    assert torch.equal(found, randn(0, 24, 1)[8:16])


def test_a_weight_that_is_changed_whole_and_by_pieces_gets_both():
    whole, k = pair(QKV, (24, 8)), pair(PIECE.format("k"), (8, 8), seed=1)
    expected = only_delta(whole)
    expected[8:16] += only_delta(k)
    for dialect in DIALECTS:
        written = to_state_dict(
            lora(to_state_dict(lora(FLUX, whole, k), dialect=dialect)), dialect="kohya"
        )
        assert error(deltas(written)[QKV], expected) < 1e-6


def test_xlabs_single_blocks_change_the_first_rows_of_linear1():
    tensors = pair("single_blocks.4.processor.qkv_lora", (24, 8), endings=("up", "down"))
    found = deltas(to_state_dict(lora(tensors)))["diffusion_model.single_blocks.4.linear1"]
    assert error(found, torch.cat([only_delta(tensors), torch.zeros(32, 8)])) < 1e-6


@pytest.mark.parametrize(
    ("stem", "expected"),
    [
        (QKV, ("double_blocks.0", "img_attn.qkv")),
        (
            "lora_unet_down_blocks_1_attentions_0_transformer_blocks_0_attn1_to_q",
            ("input_blocks.4", "attn1.to_q"),
        ),
        ("lora_unet_middle_block_1_proj_in", ("middle_block", "proj_in")),
        ("lora_unet_blocks_12_ffn_0", ("blocks.12", "ffn.0")),
        ("lora_unet_time_embed_0", ("other", "time_embed.0")),
        ("lora_te2_text_model_encoder_layers_31_mlp_fc1", ("clip_g.31", "mlp.fc1")),
        ("lora_unet_my_stack_3_to_x", ("my_stack_3", "to_x")),
    ],
)
def test_places(stem, expected):
    (name,) = lora(pair(stem)).layers
    assert place(name) == place(f"{name}.bias") == expected
    assert is_text_encoder(name) == stem.startswith("lora_te")


def test_a_merge_that_regrouping_makes_larger_than_its_inputs_says_why():
    whole = lora(pair(QKV, (192, 64)))
    apart = lora(*(pair(PIECE.format(x), (64, 64), seed=ord(x)) for x in "qkv"))
    for inputs in ([whole, apart], [apart, whole]):
        assert "as large as its inputs together" in merge(inputs)[1]["notes"][-1]
    assert merge([whole, whole])[1]["notes"] == []
