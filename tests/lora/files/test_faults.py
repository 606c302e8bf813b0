"""Faults that recur in public reports against LoRA tools, each with its right result."""

import hashlib
import json
import math

import pytest
import safetensors.torch
import torch
from layouts import deltas, error, every_kind, only_delta, pair, peft_pair, randn
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from lora_spectra.lora.core.errors import LoraError
from lora_spectra.lora.families import DIALECTS
from lora_spectra.lora.files.loading import from_state_dict, load
from lora_spectra.lora.operations.align import align
from lora_spectra.lora.operations.merge.merging import merge
from lora_spectra.lora.operations.resize import resize
from lora_spectra.lora.operations.save import save, to_state_dict
from lora_spectra.lora.runtime.dtypes import DTYPES

H = 3072
LAYER = "diffusion_model.blocks.0.proj"


@pytest.fixture
def through(tmp_path):
    """Writes tensors to a file, and returns those of the file that a change to it gives."""

    def run(tensors, change=lambda lora: lora, metadata=None, **options):
        save_file(tensors, tmp_path / "in.safetensors", metadata)
        lora = change(load(tmp_path / "in.safetensors"))
        run.saved = save(lora, tmp_path / "out.safetensors", force=True, **options)
        with safe_open(tmp_path / "out.safetensors", "pt") as file:
            run.metadata = file.metadata()
        # The library maps the file, and Windows cannot replace a mapped file.
        return {key: x.clone() for key, x in load_file(tmp_path / "out.safetensors").items()}

    return run


def resized(**limit):
    return lambda lora: resize(lora, **limit)[0]


def merged(*state_dicts, weights=None):
    return to_state_dict(merge([from_state_dict(x) for x in state_dicts], weights)[0])


def test_to_k_lands_in_its_rows_of_linear1():
    fused = pair("lora_unet_single_blocks_0_linear1", (7 * H, H), 1)
    fused["lora_unet_single_blocks_0_linear1.lora_up.weight"].zero_()
    apart = peft_pair("transformer.single_transformer_blocks.0.attn.to_k", (H, H), seed=1)
    result = merged(fused, apart)
    up = result["lora_unet_single_blocks_0_linear1.lora_up.weight"]
    down = result["lora_unet_single_blocks_0_linear1.lora_down.weight"]
    assert not up[:3072].any() and not up[6144:].any()
    assert error(up[3072:6144] @ down, only_delta(apart)) < 1e-5


@pytest.mark.parametrize(
    ("stem", "endings"),
    [
        ("double_blocks.3.processor.proj_lora1", ("up", "down")),
        ("lora_transformer_transformer_blocks_3_attn_to_out_0", ("lora_up", "lora_down")),
        ("diffusion_model.double_blocks.3.img_attn.proj", ("lora_B", "lora_A")),
        ("base_model.model.double_blocks.3.img_attn.proj", ("lora_B", "lora_A")),
        ("base_model.model.transformer_blocks.3.attn.to_out.0", ("lora_B.mine", "lora_A.mine")),
        ("lycoris_transformer_blocks_3_attn_to_out_0", ("lora_up", "lora_down")),
        ("model.diffusion_model.double_blocks.3.img_attn.proj", ("lora.up", "lora.down")),
    ],
)
def test_every_trainers_prefix_names_the_same_layer(stem, endings):
    kohya = pair("lora_unet_double_blocks_3_img_attn_proj", (8, 8), seed=1)
    expected = only_delta(kohya) + only_delta(pair("x", (8, 8)))
    other = pair(stem, (8, 8), endings=endings)
    assert merged(kohya, other).keys() == kohya.keys()
    for inputs in ((kohya, other), (other, kohya)):
        assert error(only_delta(merged(*inputs)), expected) < 1e-5


def test_an_unknown_layer_is_still_a_layer(through):
    tensors = pair("lora_unet_double_blocks_0_img_attn_proj") | pair(
        "lora_unet_brand_new_7", seed=1
    )
    for dialect in (None, *DIALECTS):
        after = deltas(through(tensors, resized(rank=2), dialect=dialect))
        assert (
            error(after["lora_unet_brand_new_7"], deltas(tensors)["lora_unet_brand_new_7"]) < 1e-5
        )


def test_alpha_in_the_header_is_applied_and_written_for_comfyui(through):
    tensors = peft_pair("transformer.a.q", rank=4) | peft_pair("text_encoder.b.q", rank=2, seed=1)
    fields = {"transformer.r": 4, "transformer.lora_alpha": 12}
    fields |= {"text_encoder.r": 2, "text_encoder.lora_alpha": 1}
    after = deltas(through(tensors, metadata={"lora_adapter_metadata": json.dumps(fields)}))
    for stem, scale in (("transformer.a.q", 3), ("text_encoder.b.q", 0.5)):
        assert error(after[stem], scale * deltas(tensors)[stem]) < 1e-6
    written = json.loads(through.metadata["lora_adapter_metadata"])
    assert (written["transformer.r"], written["transformer.lora_alpha"]) == (4, 4)


def test_ss_network_alpha_is_never_applied():
    tensors = pair(LAYER, rank=4)
    lora = from_state_dict(tensors, metadata={"ss_network_alpha": "1"})
    assert error(only_delta(to_state_dict(lora)), only_delta(tensors)) == 0
    assert "ss_network_alpha" in lora.notes[0]


def test_mixed_ranks_without_alpha_keep_a_scale_of_one(through):
    tensors = peft_pair("transformer.a.q", rank=4) | peft_pair("transformer.b.q", rank=2, seed=1)
    written = through(tensors)
    assert all(torch.equal(written[key], tensors[key]) for key in tensors)
    fields = json.loads(through.metadata["lora_adapter_metadata"])
    assert fields["transformer.alpha_pattern"] == fields["transformer.rank_pattern"]
    assert fields["transformer.rank_pattern"] == {"a.q": 4, "b.q": 2}


@pytest.mark.parametrize("kind", ["plain", "mid", "loha", "lokr_full", "lokr_both"])
def test_a_tiny_up_and_a_large_down_survive_fp16(through, kind):
    tensors = {key: x for key, x in every_kind().items() if f".{kind}." in key}
    first, *_, last = (key for key in tensors if "alpha" not in key)
    tensors |= {first: tensors[first] * 1e-9, last: tensors[last] * 1e7}
    slip = error(only_delta(through(tensors, dtype=torch.float16)), only_delta(tensors))
    assert slip < 1e-3
    assert through.saved["error"] == pytest.approx(slip, rel=1e-2)


@pytest.mark.parametrize("shape", [(12, 1), (1, 8)])
def test_dora_magnitudes_go_through_resize_align_and_convert(through, shape):
    tensors = pair(LAYER, rank=4) | {f"{LAYER}.dora_scale": randn(5, *shape)}
    reference = from_state_dict(pair(LAYER, rank=4, seed=1))
    for change in (resized(rank=2), lambda lora: align(lora, reference)[0], lambda lora: lora):
        written = through(tensors, change, dialect="kohya")
        assert torch.equal(written["lora_unet_blocks_0_proj.dora_scale"], randn(5, *shape))
    with pytest.raises(LoraError, match="base"):
        merged(tensors, pair(LAYER))


def test_every_kind_keeps_its_tensors_and_resizes_to_its_change(through):
    tensors = every_kind()
    expected = deltas(tensors)
    for change in (lambda lora: lora, resized(rank=64)):
        after = deltas(through(tensors, change))
        assert after.keys() == expected.keys()
        assert max(error(after[stem], expected[stem]) for stem in expected) < 1e-5
    shapes = {key: x.shape for key, x in through(tensors).items()}
    assert shapes == {key: x.shape for key, x in tensors.items()}


def test_dense_and_unknown_tensors_are_kept(through):
    others = {
        f"{LAYER}.diff_b": randn(1, 12),
        "diffusion_model.blocks.0.norm.diff": randn(2, 12),
        "diffusion_model.blocks.0.diff_m": randn(3, 1, 6, 12),
        "diffusion_model.blocks.0.modulation.diff": randn(4, 1, 6, 12),
        "diffusion_model.blocks.1.proj.lora_B.bias": randn(5, 12),
        "diffusion_model.blocks.1.norm.w_norm": randn(6, 12),
        "diffusion_model.blocks.1.norm.b_norm": randn(7, 12),
    }
    carried = {"bundle_emb.word.string_to_param.*": randn(8, 2, 4), "steps": torch.tensor([7])}
    tensors = pair(LAYER) | peft_pair("diffusion_model.blocks.1.proj") | others
    written = through(tensors | carried, resized(rank=1))
    assert all(torch.equal(written[key], x) for key, x in (others | carried).items())
    doubled = merged(tensors, tensors, weights=[1.5, 0.5])
    assert all(torch.allclose(doubled[key], 2 * x) for key, x in others.items())


def test_a_bias_of_to_k_lands_in_its_rows_of_the_fused_bias():
    stem = "transformer.single_transformer_blocks.0.attn.to_k"
    tensors = peft_pair(stem, (8, 8)) | {f"{stem}.lora_B.bias": randn(1, 8)}
    tensors |= peft_pair("transformer.single_transformer_blocks.0.proj_out", (8, 40))
    bias = to_state_dict(from_state_dict(tensors))["diffusion_model.single_blocks.0.linear1.diff_b"]
    assert torch.equal(bias, torch.cat([torch.zeros(8), randn(1, 8), torch.zeros(40)]))


def test_unequal_ranks_add():
    a, b = pair(LAYER, rank=2, alpha=1), pair(LAYER, rank=5, seed=1, alpha=20)
    assert error(only_delta(merged(a, b)), only_delta(a) + only_delta(b)) < 1e-5


@pytest.mark.parametrize(("rank", "target", "expected"), [(32, 16, 8), (3, 64, 3)])
def test_the_rank_never_grows(through, rank, target, expected):
    tensors = pair(LAYER, rank=rank)
    written = through(tensors, resized(rank=target))
    assert len(written[f"{LAYER}.lora_down.weight"]) == expected
    assert error(only_delta(written), only_delta(tensors)) < 1e-5


@pytest.mark.parametrize(("energy", "rank"), [(0.8, 1), (0.94, 2)])
def test_energy_is_not_off_by_one(through, energy, rank):
    up = torch.tensor([0.9, 0.05, 0.05]).sqrt().diag()
    tensors = {f"{LAYER}.lora_up.weight": up, f"{LAYER}.lora_down.weight": torch.eye(3)}
    assert len(through(tensors, resized(energy=energy))[f"{LAYER}.lora_down.weight"]) == rank


@pytest.mark.parametrize(
    "stem",
    [LAYER, "lora_te_text_model_encoder_layers_0_mlp_fc1", "lora_unet_middle_block_1_proj_in"],
)
def test_other_widths_are_an_error_with_the_layer_and_both_shapes(stem):
    with pytest.raises(LoraError, match=r"layer .*(proj|fc1).*320×768 .* 320×1024"):
        merged(pair(stem, (320, 768)), pair(stem, (320, 1024)))


@pytest.mark.parametrize("dtype", DTYPES.values())
def test_every_dtype_is_read_resized_and_kept(through, dtype):
    tensors = {key: x.to(dtype) for key, x in pair(LAYER, (64, 48), 4).items()}
    assert all(torch.equal(x.float(), tensors[key].float()) for key, x in through(tensors).items())
    written = through(tensors, resized(rank=4))
    assert {x.dtype for x in written.values()} == {dtype}
    slip = error(only_delta(written), only_delta(tensors))
    assert slip < max(1e-5, torch.finfo(dtype).eps / 2)
    assert through.saved["error"] == pytest.approx(slip, rel=1e-2, abs=1e-5)


def test_an_all_zero_layer_works(through):
    tensors = pair(LAYER) | pair(f"{LAYER}2")
    tensors[f"{LAYER}.lora_up.weight"].zero_()
    after = deltas(through(tensors, resized(rank=2), dtype=torch.float16))
    assert not after[LAYER].any() and after[f"{LAYER}2"].any()
    assert through.saved["layers"][0]["error"] == 0


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.float8_e5m2])
def test_nan_is_an_error_that_names_the_layer(through, value, dtype):
    tensors = pair(LAYER) | pair("diffusion_model.other")
    tensors[f"{LAYER}.lora_down.weight"][1, 3] = value
    with pytest.raises(LoraError, match=f"in.safetensors: layer {LAYER}: .*NaN or infinity"):
        through({key: x.to(dtype) for key, x in tensors.items()})


def test_a_negative_weight_subtracts():
    a, b = pair(LAYER), pair(LAYER, seed=1)
    assert error(only_delta(merged(a, b, weights=[1, -1])), only_delta(a) - only_delta(b)) < 1e-5


def test_negated_factors_add_to_twice_the_change():
    a = pair(LAYER)
    assert error(only_delta(merged(a, {k: -x for k, x in a.items()})), 2 * only_delta(a)) < 1e-5


def test_non_contiguous_tensors_are_saved(tmp_path):
    tensors = {key: x.T.contiguous().T for key, x in pair(LAYER).items()}
    save(from_state_dict(tensors), tmp_path / "out.safetensors")
    written = load_file(tmp_path / "out.safetensors")
    assert all(torch.equal(written[key], x) for key, x in tensors.items())


def test_a_saved_file_keeps_its_encoder_dtype_and_words_with_ranks_and_hashes_true(
    through, tmp_path
):
    encoder = "lora_te_text_model_encoder_layers_0_mlp_fc1"
    tensors = pair(encoder, (60_000, 40_000), 8, alpha=4) | pair(
        "lora_unet_a", (9, 8, 3, 3), 2, alpha=1
    )
    words = {"modelspec.trigger_phrase": "猫 <b>", "ss_tag_frequency": '{"1_cat": {"cat": 3}}'}
    stale = dict.fromkeys(("sshs_model_hash", "sshs_legacy_hash", "modelspec.hash_sha256"), "old")
    ranks = {"ss_network_dim": "8", "ss_network_alpha": "4"}
    ranks["ss_network_args"] = json.dumps({"conv_dim": "4", "conv_alpha": "1", "dropout": "0.1"})
    half = {key: x.half() for key, x in tensors.items()}
    written = through(half, resized(rank=6), words | stale | ranks)

    # With several ranks it has no alphas, since diffusers would give all layers the same one.
    assert written.keys() == {key for key in tensors if not key.endswith(".alpha")}
    assert {x.dtype for x in written.values()} == {torch.float16}
    metadata = through.metadata
    assert words.items() <= metadata.items()
    assert (metadata["ss_network_dim"], metadata["ss_network_alpha"]) == ("6", "6")
    assert json.loads(metadata["ss_network_args"]) == {
        "conv_dim": "2",
        "conv_alpha": "2",
        "dropout": "0.1",
    }
    # As kohya's scripts work them out, with the format's own writer.
    data = safetensors.torch.save(written, {k: v for k, v in metadata.items() if k[:3] == "ss_"})
    digest = hashlib.sha256(data[8 + int.from_bytes(data[:8], "little") :]).hexdigest()
    assert len(data) > 0x110000
    assert metadata["sshs_model_hash"] == digest == metadata["modelspec.hash_sha256"][2:]
    assert metadata["sshs_legacy_hash"] == hashlib.sha256(data[0x100000:0x110000]).hexdigest()[:8]
    step = json.loads(metadata["lora_spectra_recipe"])["steps"][0]
    assert step["inputs"] == ["in.safetensors"] and step["error"] > 0
    assert str(tmp_path) not in json.dumps(metadata)
