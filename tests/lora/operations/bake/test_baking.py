"""Baking into safetensors checkpoints. The safetensors package reads the results."""

import json
import re
import shutil
from types import SimpleNamespace

import pytest
import torch
from layouts import deltas, error, every_kind, only_delta, pair, peft_pair, randn
from safetensors import deserialize, safe_open
from safetensors.torch import load_file, save_file

from lora_spectra import LoraError, bake, extract, load
from lora_spectra.kernels.bake import reference
from lora_spectra.lora.core.reports import worded
from lora_spectra.lora.files.checkpoints import rewriting
from lora_spectra.lora.files.loading import from_state_dict
from lora_spectra.lora.operations.save import to_state_dict

E4M3 = torch.float8_e4m3fn
KEY, STEM = "model.diffusion_model.stack.0.a.weight", "diffusion_model.stack.0.a"
OTHERS = {
    "model.diffusion_model.stack.0.b.weight": randn(7, 5, 3).half(),
    "model.diffusion_model.stack.0.b.bias": randn(8, 5),
    "first_stage_model.steps": torch.arange(3),
}


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def baked(device):
    def baked(base, *loras, metadata=None, **options):
        save_file(base, "base.safetensors", metadata)
        loras = [from_state_dict(x, name=f"{i}.safetensors") for i, x in enumerate(loras)]
        options = {"force": True, "device": device} | options
        report = bake("base.safetensors", loras, "out.safetensors", **options)
        return load_file("out.safetensors"), report

    return baked


def small(size, shape=(256, 512), seed=0):
    """A LoRA of rank 2 whose entries are about this large."""
    return pair(STEM, shape, seed=seed, alpha=size * 2**0.5)


def assert_true(report, before, after, change):
    gained = after.double() - before.double()
    survived = float((gained * change).sum() / change.square().sum())
    assert report["error"] == pytest.approx(error(gained, change), rel=2e-3, abs=1e-5)
    assert report["survived"] == pytest.approx(survived, abs=2e-3)
    noise = (gained - survived * change).norm() / change.norm()
    assert report["noise"] == pytest.approx(float(noise), rel=2e-3, abs=1e-5)


def test_every_kind_of_layer_and_a_bias_from_two_loras(baked):
    first = every_kind()
    second = pair("lora_unet_conv", (12, 4, 3, 3), seed=5) | {"lora_unet_conv.diff_b": randn(3, 12)}
    wanted = {f"model.{k}.weight": 0.5 * x for k, x in deltas(first).items()}
    wanted["model.diffusion_model.conv.weight"] -= 2 * only_delta(second)
    wanted["model.diffusion_model.conv.bias"] = -2 * randn(3, 12).double()
    base = {key: randn(1, *x.shape) for key, x in wanted.items()}
    base["model.diffusion_model.conv.weight"] = randn(2, 12, 4, 3, 3)
    out, report = baked(base, first, second, weights=[0.5, -2])
    for key, change in wanted.items():
        assert error((out[key] - base[key]).reshape(change.shape), change) < 1e-5, key
    assert report["error"] < 1e-6 and not report["warnings"]
    assert {x["name"] for x in report["layers"]} == wanted.keys()


def test_the_header_and_all_other_tensors_keep_their_bytes(baked, tmp_path):
    base = OTHERS | {KEY: randn(0, 256, 512).half()}
    _, report = baked(base, small(0.1), metadata={"z": "é"})
    old, new = ((tmp_path / f"{x}.safetensors").read_bytes() for x in ("base", "out"))
    start = old.index(base[KEY].numpy().tobytes())
    stop = start + base[KEY].nbytes
    assert old != new and (old[:start], old[stop:]) == (new[:start], new[stop:])
    assert report["bytes"] == len(new)


def test_the_hash_of_the_base_is_not_kept(baked):
    hashes = {"modelspec.hash_sha256": "0x1", "sshs_model_hash": "1", "sshs_legacy_hash": "2"}
    out, _ = baked(OTHERS | {KEY: randn(0, 256, 512)}, small(0.1), metadata={"z": "é"} | hashes)
    assert all(out[key].tolist() == x.tolist() for key, x in OTHERS.items())
    with safe_open("out.safetensors", "pt") as file:
        assert file.metadata() == {"z": "é"}


@pytest.mark.parametrize("axis", [0, 1])
def test_a_dora_moves_the_weight_by_its_weight(baked, axis):
    weight, tensors = randn(0, 6, 4, 3, 3), pair(STEM, (6, 4, 3, 3))
    shape = [n if i == axis else 1 for i, n in enumerate(weight.shape)]
    magnitude = 2 + randn(3, *shape).abs()
    moved = weight.double() + only_delta(tensors).view(weight.shape)
    wanted = moved * magnitude / moved.transpose(0, axis).flatten(1).norm(dim=1).view(shape)
    out, report = baked(
        OTHERS | {KEY: weight}, tensors | {f"{STEM}.dora_scale": magnitude}, weights=[0.7]
    )
    assert error(out[KEY] - weight, 0.7 * (wanted - weight)) < 1e-5
    assert [x["code"] for x in report["messages"]] == ["dora_not_chosen"] * (axis == 0)


@pytest.mark.parametrize("dora", ["trainer", "comfyui"])
def test_loras_doras_and_trained_weights_apply_in_turn(baked, dora):
    weight, new, magnitude = randn(0, 12, 8), randn(1, 12, 8), 2 + randn(3, 12, 1).abs()
    first, second = pair(STEM, seed=4), pair(STEM, seed=5)
    inputs = first, {f"{STEM}.set_weight": new}, second | {f"{STEM}.dora_scale": magnitude}
    out, report = baked(OTHERS | {KEY: weight}, *inputs, weights=[2, 0.25, 0.5], dora=dora)
    before = torch.lerp(weight + 2 * only_delta(first), new.double(), 0.25)
    moved = before + only_delta(second)
    norms = (moved if dora == "trainer" else before).norm(dim=1, keepdim=True)
    assert error(out[KEY], torch.lerp(before, moved * magnitude / norms, 0.5)) < 1e-6
    assert [x["code"] for x in report["messages"]][-1] == "dora_norms" and not report["warnings"]


@pytest.mark.parametrize("window", [(), (3, 3)])
def test_a_weight_is_widened_for_a_layer_with_more_inputs(baked, window):
    weight, narrow = randn(0, 12, 4, *window), pair(STEM, (12, 4, *window), seed=3)
    wide = pair(STEM, (12, 9, *window))
    shape = {f"{STEM}.reshape_weight": torch.tensor([12, 9, *window])}
    out, report = baked(OTHERS | {KEY: weight}, wide | shape, narrow)
    wanted = only_delta(wide).view(12, 9, *window)
    wanted[:, :4] += weight + only_delta(narrow).view(weight.shape)
    assert error(out[KEY], wanted) < 1e-6 and report["error"] < 1e-6


def test_a_scalar_a_modulation_and_a_layer_beside_the_model(baked):
    table, beside = "model.diffusion_model.stack.0.modulation", "text_projection.embed"
    base = OTHERS | {KEY: torch.zeros(12, 8), table: torch.zeros(1, 6, 8)}
    base |= {f"{beside}.weight": torch.zeros(12, 8)}
    tensors = pair(STEM) | pair(beside, seed=2) | {f"{STEM}.scalar": torch.tensor(0.5)}
    tensors["diffusion_model.stack.0.diff_m"] = randn(1, 1, 6, 8)
    tensors["diffusion_model.stack.0.comfy_attention.config"] = configuration(attention="sdpa")
    out, report = baked(base, tensors)
    assert error(out[KEY], 0.5 * only_delta(pair(STEM))) < 1e-6 and not report["left_out"]
    assert error(out[f"{beside}.weight"], only_delta(pair(beside, seed=2))) < 1e-6
    assert torch.equal(out[table], randn(1, 1, 6, 8))


@pytest.mark.parametrize(
    ("stem", "path", "embedding"),
    [
        ("lora_te3_", "encoder.block.0.layer.0.SelfAttention.q", "shared"),
        ("lora_te_", "model.layers.0.self_attn.q_proj", "model.embed_tokens"),
    ],
)
def test_a_text_encoders_own_file(baked, stem, path, embedding):
    tensors = pair(stem + path.removeprefix("model.").replace(".", "_"))
    base = {f"{path}.weight": torch.zeros(12, 8), f"{embedding}.weight": randn(0, 5, 8)}
    assert error(baked(base, tensors)[0][f"{path}.weight"], only_delta(tensors)) < 1e-6


def test_a_partial_bake_counts_what_it_leaves_out(baked):
    missing, other_shape = pair("diffusion_model.stack.9.a", seed=1), pair(STEM, (8, 12), seed=2)
    inputs = pair(STEM) | missing, other_shape | {"emb_params": randn(0, 2, 8)}
    out, report = baked(GOOD, *inputs, weights=[1, 0.5], partial=True)
    assert report["left_out"] == ["stack.9.a", "emb_params", "stack.0.a"]
    lacking = [only_delta(missing), 0.5 * only_delta(other_shape), 0.5 * randn(0, 2, 8)]
    change = torch.cat([x.flatten() for x in (only_delta(pair(STEM)), *lacking)])
    gained = torch.zeros_like(change)
    gained[:96] = (out[KEY] - GOOD[KEY]).flatten()
    assert_true(report, 0 * change, gained, change)
    assert [x["code"] for x in report["messages"] if x["level"] == "warning"] == ["left_out"] * 2


@pytest.mark.parametrize(
    "sign",
    [
        {"h.0.mlp.up.weight": randn(0, 8, 32), "h.0.mlp.up.bias": randn(0, 32)},
        {"h.0.attn.c_attn.weight": randn(0, 8, 24)},
    ],
)
def test_a_square_layer_beside_a_transposed_weight_is_refused(baked, sign):
    base = {f"h.{n}.attn.out.weight": torch.zeros(8, 8) for n in (0, 1)} | sign
    with pytest.raises(LoraError, match=r"layer h\.0\.attn\.out: it is square, and h\.0\..* seems"):
        baked(base, pair("diffusion_model.h.0.attn.out", (8, 8)))
    out, _ = baked(base, tensors := pair("diffusion_model.h.1.attn.out", (8, 8)))
    assert error(out["h.1.attn.out.weight"], only_delta(tensors)) < 1e-6


@pytest.mark.parametrize("dtype", [None, torch.float16])
def test_every_dtype_of_safetensors_and_any_untouched_format_is_copied(tmp_path, dtype):
    pytest.importorskip("safetensors", minversion="0.7")  # Older ones cannot read the result.
    bits = {"C64": 64, "F8_E8M0": 8, "F8_E4M3FNUZ": 8, "F8_E5M2FNUZ": 8, "F4": 4, "F6_E2M3": 6}
    bits |= {"F6_E3M2": 6}
    stored = {KEY: ("F32", [12, 8], bytes(384))}
    stored |= {
        f"diffusion_model.{k}.weight_scale_2": (k, [2, 4], bytes(range(n))) for k, n in bits.items()
    }
    header, data = {}, b""
    for key, (kind, shape, values) in stored.items():
        offsets = [len(data), len(data := data + values)]
        header[key] = {"dtype": kind, "shape": shape, "data_offsets": offsets}
    text = json.dumps(header).encode()
    (tmp_path / "base.sft").write_bytes(len(text).to_bytes(8, "little") + text + data)
    bake("base.sft", [from_state_dict(pair(STEM))], "out.sft", dtype=dtype)
    out = dict(deserialize((tmp_path / "out.sft").read_bytes()))
    assert any(out.pop(KEY)["data"]) and stored.pop(KEY)
    assert {k: (x["dtype"], x["shape"], bytes(x["data"])) for k, x in out.items()} == stored


FUSED = "double_blocks.0.img_attn.qkv"
SPLIT = [f"transformer_blocks.0.attn.to_{x}" for x in "qkv"]


def flux(*stems):
    """With a weight that marks the family, in the same format."""
    fused = stems[0] == FUSED
    mark = "single_blocks.0.linear2" if fused else "single_transformer_blocks.0.proj_out"
    base = {f"{mark}.weight": torch.zeros(96, 480)}
    for stem in stems:
        height = 288 if fused else 96
        base |= {f"{stem}.weight": torch.zeros(height, 96), f"{stem}.bias": torch.zeros(height)}
    return base


def test_split_attention_goes_into_a_fused_weight(baked):
    tensors = peft_pair(f"transformer.{SPLIT[1]}", (96, 96))
    out, _ = baked(flux(FUSED), tensors)
    q, k, v = out[f"{FUSED}.weight"].split(96)
    assert error(k, only_delta(tensors)) < 1e-6 and not q.any() and not v.any()


def test_fused_attention_goes_into_split_weights(baked):
    tensors = pair(f"diffusion_model.{FUSED}", (288, 96))
    out, _ = baked(flux(*SPLIT), tensors | {f"diffusion_model.{FUSED}.diff_b": randn(1, 288)})
    assert error(torch.cat([out[f"{x}.weight"] for x in SPLIT]), only_delta(tensors)) < 1e-6
    assert torch.equal(torch.cat([out[f"{x}.bias"] for x in SPLIT]), randn(1, 288))


@pytest.mark.parametrize(("stems", "axis"), [([FUSED], 0), (SPLIT, 0), (SPLIT, 1)])
def test_a_dora_goes_from_fused_to_split_attention_and_back(baked, stems, axis):
    in_model = SPLIT if stems == [FUSED] else [FUSED]
    weight, tensors, wanted = randn(9, 288, 96), {}, []
    for i, (stem, own) in enumerate(zip(stems, weight.chunk(len(stems)), strict=True)):
        factors = pair(f"transformer.{stem}", own.shape, seed=i)
        moved = own.double() + only_delta(factors)
        norms = moved.norm(dim=1 - axis, keepdim=True)
        magnitude = 2 + randn(i, *norms.shape).abs()
        tensors |= factors | {f"transformer.{stem}.dora_scale": magnitude}
        wanted.append(moved * magnitude / norms)
    keys = [f"{stem}.weight" for stem in in_model]
    stored = dict(zip(keys, map(torch.clone, weight.chunk(len(keys))), strict=True))
    out, _ = baked(flux(*in_model) | stored, tensors)
    assert error(torch.cat([out[key] for key in keys]), torch.cat(wanted)) < 1e-6


def test_a_dora_whose_norms_span_split_weights_is_refused_for_that(baked):
    stem = f"diffusion_model.{FUSED}"
    with pytest.raises(LoraError, match="norms run over all of a fused weight"):
        baked(flux(*SPLIT), pair(stem, (288, 96)) | {f"{stem}.dora_scale": torch.ones(1, 96)})


def test_weights_that_peft_says_are_stored_transposed(tmp_path):
    shapes = {"h.0.attn.c_proj": (8, 8), "h.0.attn.c_attn": (24, 8), "lm_head": (5, 8)}
    pairs = {name: peft_pair(f"base_model.model.{name}", x) for name, x in shapes.items()}
    wanted = {f"{k}.weight": only_delta(x) for k, x in pairs.items()}
    wanted = {k: x.T if "attn" in k else x for k, x in wanted.items()}
    save_file({k: torch.zeros(x.shape) for k, x in wanted.items()}, "base.safetensors")
    (folder := tmp_path / "adapter").mkdir()
    tensors = {k: x for each in pairs.values() for k, x in each.items()}
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"r": 2, "lora_alpha": 2, "fan_in_fan_out": True}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    bake("base.safetensors", [load(folder)], "out.safetensors")
    out = load_file("out.safetensors")
    assert max(error(out[key], x) for key, x in wanted.items()) < 1e-6


def test_a_dtype_that_would_clip_the_base_is_refused(baked):
    weight = randn(0, 256, 512)
    weight[3, 4] = -500
    with pytest.raises(LoraError, match="it holds 500, and fp8 ends at 448"):
        baked(OTHERS | {KEY: weight}, small(1), dtype=E4M3)


@pytest.mark.parametrize("name", ["flux.1-baked", "my.model/"])
def test_one_file_may_go_into_a_folder(baked, tmp_path, name, device):
    baked(OTHERS | {KEY: randn(0, 12, 8)}, pair(STEM))
    bake("base.safetensors", [from_state_dict(pair(STEM))], name, device=device)
    new, wanted = tmp_path / name / "base.safetensors", tmp_path / "out.safetensors"
    assert new.read_bytes() == wanted.read_bytes()


def test_a_text_encoder_that_is_stored_fused_or_transposed(baked):
    stored = "conditioner.embedders.1.model"
    fused = f"{stored}.transformer.resblocks.31.attn.in_proj_weight"
    base = OTHERS | {fused: torch.zeros(24, 8), f"{stored}.text_projection": torch.zeros(8, 6)}
    value = pair("lora_te2_text_model_encoder_layers_31_self_attn_v_proj", (8, 8))
    projection = pair("lora_te2_text_projection", (6, 8), seed=1)
    out, _ = baked(base, value | projection)
    assert error(out[fused][16:], only_delta(value)) < 1e-6 and not out[fused][:16].any()
    assert error(out[f"{stored}.text_projection"].T, only_delta(projection)) < 1e-6


@pytest.mark.parametrize(
    ("dtype", "size"),
    [(torch.float16, 5e-5), (torch.bfloat16, 4e-4), (E4M3, 6e-3), (torch.float8_e5m2, 1e-2)],
)
def test_a_change_that_nearest_would_lose_survives(baked, dtype, size):
    weight, tensors = (1 + randn(0, 256, 512).abs()).to(dtype), small(size)
    change = only_delta(tensors)
    out, report = baked(OTHERS | {KEY: weight}, tensors)
    nearest = (weight.double() + change).to(dtype).double() - weight.double()
    assert (nearest * change).sum() / change.square().sum() < 0.1
    assert out[KEY].dtype == dtype and report["survived"] == pytest.approx(1, abs=0.05)
    assert_true(report, weight, out[KEY], change)
    steps = weight.double().log2().floor().exp2() * torch.finfo(dtype).eps
    noise = report["noise"] * report["norm"] / (steps.norm() / 12**0.5)
    assert report["noise_over_format"] == pytest.approx(float(noise), rel=0.02)
    assert report["noise"] > 1 and not report["warnings"]


def test_a_change_that_the_format_clips_gives_a_warning_with_its_remedy(baked):
    _, report = baked(OTHERS | {KEY: torch.full((256, 512), 448).to(E4M3)}, small(50))
    assert report["survived"] == pytest.approx(0.5, abs=0.05)
    assert re.match(r"Only \d+% .* survived.*wider --dtype", *worded(report, "warning", "cli"))


def configuration(**fields):
    return torch.tensor([*json.dumps(fields).encode()], dtype=torch.uint8)


def scaled(dtype, block, ending=".weight_scale"):
    """A quantised weight's tensors, and how to read it from such tensors."""
    weight, highest = randn(0, 256, 512), 127 if dtype == torch.int8 else torch.finfo(dtype).max
    scale = torch.nn.functional.max_pool2d(weight.abs()[None], block)[0] / highest
    scale_key = KEY.removesuffix(".weight") + ending

    def spread(scale):
        return torch.kron(scale.reshape(256 // block[0], -1).double(), torch.ones(block))

    values = weight / spread(scale)
    tensors = {KEY: (values.round() if dtype == torch.int8 else values).to(dtype)}
    tensors[scale_key] = scale.reshape(()) if scale.numel() == 1 else scale
    kind = "int8_tensorwise" if dtype == torch.int8 else "float8_e4m3fn"
    tensors[KEY.replace(".weight", ".comfy_quant")] = configuration(format=kind)
    return OTHERS | tensors, lambda x: x[KEY].double() * spread(x[scale_key])


@pytest.mark.parametrize("size", [3e-3, 2.0])
@pytest.mark.parametrize(
    "stored",
    [
        (E4M3, (256, 512)),
        (E4M3, (256, 512), ".scale_weight"),
        (E4M3, (128, 128), ".weight_scale_inv"),
        (torch.int8, (256, 512)),
        (torch.int8, (1, 512)),
    ],
)
def test_scales_are_renewed_so_that_nothing_is_clipped(baked, stored, size):
    (base, read), tensors = scaled(*stored), small(size)
    out, report = baked(base, tensors)
    assert {k: (x.dtype, x.shape) for k, x in out.items()} == {
        k: (x.dtype, x.shape) for k, x in base.items()
    }
    assert_true(report, read(base), read(out), only_delta(tensors))
    assert report["survived"] == pytest.approx(1, abs=0.05 if size < 1 else 1e-3)
    assert report["noise"] < (5 if size < 1 else 0.05)


@pytest.mark.parametrize("size", [0.05, 20])
@pytest.mark.parametrize("codebook", [False, True])
def test_w4a8_keeps_its_format(baked, size, codebook):
    module = KEY.removesuffix("weight")
    numbers = torch.arange(-8.0, 8)
    base = {
        KEY: (1e4 * randn(0, 256, 256)).long().char(),
        f"{module}weight_s_rel": (8 + randn(1, 256, 32)).to(E4M3),
        f"{module}weight_s_channel": 0.02 + randn(2, 256).abs() / 100,
        f"{module}comfy_quant": configuration(format="asym_w4a8_int8", convrot_groupsize=4),
    }
    if codebook:
        base[f"{module}weight_codebook"] = numbers = (numbers / 6).sinh() * 5

    def read(x):
        codes = torch.stack([x[KEY].long() & 15, x[KEY].long() >> 4 & 15], 2).view(256, 32, 16)
        levels = numbers[codes] * x[f"{module}weight_s_rel"].float()[..., None]
        rotated = levels.round().clamp(-127, 127).double().view(256, -1, 4)
        values = rotated.sum(2, keepdim=True) / 2 - rotated.flip(2)
        return values.view(256, 512) * x[f"{module}weight_s_channel"][:, None]

    out, report = baked(OTHERS | base, tensors := small(size))
    assert all(out[k].dtype == x.dtype and out[k].shape == x.shape for k, x in base.items())
    assert_true(report, read(base), read(out), only_delta(tensors))
    assert report["survived"] == pytest.approx(1, abs=0.03) and not report["warnings"]


def test_a_wider_dtype_takes_the_place_of_a_scale(baked):
    (base, read), tensors = scaled(E4M3, (256, 512)), small(3e-3)
    layers = {"stack.0.a": {"format": "float8_e4m3fn"}, "stack.1.a": {"format": "float8_e4m3fn"}}
    metadata = {"_quantization_metadata": json.dumps({"layers": layers})}
    out, report = baked(base, tensors, dtype=torch.float16, metadata=metadata)
    assert out.keys() == {KEY, *OTHERS} and out[KEY].dtype == torch.float16
    assert all(torch.equal(out[key], x) for key, x in OTHERS.items())
    assert_true(report, read(base), out[KEY], only_delta(tensors))
    assert report["error"] < 0.1 and report["layers"][0]["dtype"] == "fp16"
    with safe_open("out.safetensors", "pt") as file:
        assert [*json.loads(file.metadata()["_quantization_metadata"])["layers"]] == ["stack.1.a"]


def test_the_bytes_follow_from_the_seed_and_not_from_the_chunks(baked, monkeypatch, tmp_path):
    def made(**options):
        baked(OTHERS | {KEY: randn(0, 256, 512).to(E4M3)}, small(0.01), **options)
        return (tmp_path / "out.safetensors").read_bytes()

    whole = made()
    assert made(seed=1) != whole
    monkeypatch.setattr(rewriting, "_COPIED_BYTES", 7)
    monkeypatch.setattr(rewriting, "_QUEUED_BYTES", 1)
    blocks = [slice(top, top + 48) for top in range(0, 256, 48)]
    monkeypatch.setattr(reference, "row_blocks", lambda matrix: blocks)
    assert made() == whole


def test_triton_does_plain_products_when_it_is_asked_for(baked):
    pytest.importorskip("triton", minversion="3.6")
    weight, tensors = randn(0, 70, 90).half(), small(0.01, (70, 90))
    out, report = baked(OTHERS | {KEY: weight}, tensors, backend="triton")
    assert report["backend"] == "triton" and report["error"] < 0.05
    assert_true(report, weight, out[KEY], only_delta(tensors))


@pytest.mark.parametrize("dtype", [None, torch.float32])
def test_shards_keep_their_names_their_index_and_their_configuration(tmp_path, dtype):
    names = [f"m-0000{i}-of-00002.safetensors" for i in (1, 2)]
    shards, tensors = [OTHERS, {KEY: randn(0, 256, 512).half()}], small(1)
    (old := tmp_path / "old").mkdir()
    for name, shard in zip(names, shards, strict=True):
        save_file(shard, old / name)
    index = {
        "metadata": {"total_size": sum(x.nbytes for shard in shards for x in shard.values())},
        "weight_map": {key: name for name, x in zip(names, shards, strict=True) for key in x},
    }
    (old / "m.safetensors.index.json").write_text(json.dumps(index))
    (old / "config.json").write_text("{ }")
    bake(old, [from_state_dict(tensors)], "new", dtype=dtype)
    same = {
        x.name for x in old.iterdir() if x.read_bytes() == (tmp_path / "new" / x.name).read_bytes()
    }
    assert same == {names[0], "config.json", *([] if dtype else ["m.safetensors.index.json"])}
    index["metadata"]["total_size"] += 2 * 256 * 512 * bool(dtype)
    assert json.loads((tmp_path / "new/m.safetensors.index.json").read_text()) == index
    back = to_state_dict(extract(old, "new", rank=2)[0])
    assert error(only_delta(back), only_delta(tensors)) < 1e-3
    with pytest.raises(LoraError, match="2 shards: name a folder"):
        bake(old, [from_state_dict(tensors)], "new.safetensors")


GOOD = OTHERS | {KEY: randn(0, 12, 8)}
SCALE = {KEY.replace(".weight", ".weight_scale"): torch.tensor(1.0)}
UNKNOWN = {KEY.replace(".weight", ".comfy_quant"): configuration(format="w2a2")}


@pytest.mark.parametrize(
    ("base", "tensors", "cause"),
    [
        (
            GOOD,
            pair(STEM) | pair("diffusion_model.stack.9.a"),
            r"0\.safetensors: layer .*9.* no such",
        ),
        (GOOD, pair(STEM) | {f"{STEM}.diff_b": randn(0, 12)}, "bias: .* no such weight"),
        (GOOD, pair("lora_te_text_model_encoder_layers_0_mlp_fc1"), "no text encoders"),
        (GOOD, pair(STEM, (8, 12)), "8×12 where base.safetensors has 12×8"),
        (GOOD, pair(STEM) | {f"{STEM}.set_weight": randn(0, 12, 9)}, "12×9 where"),
        (GOOD, pair(STEM) | {"emb_params": randn(0, 2, 8)}, "emb_params: it is no change.*partial"),
        (GOOD | {KEY: randn(0, 12, 8) / 0}, pair(STEM), r"base\.safetensors: layer .*NaN"),
        (GOOD | SCALE | {KEY: torch.ones(12, 8).char()}, pair(STEM), "quantised to int8"),
        (GOOD | SCALE | UNKNOWN | {KEY: torch.ones(12, 4).char()}, pair(STEM), "w2a2.*float model"),
        (GOOD | {f"{KEY}.absmax": randn(0, 1)}, pair(STEM), "bitsandbytes"),
        (pair(STEM), pair(STEM), "is a LoRA"),
    ],
)
def test_what_cannot_be_baked_leaves_no_file(baked, tmp_path, base, tensors, cause):
    with pytest.raises(LoraError, match=cause):
        baked(base, tensors)
    assert [x.name for x in tmp_path.iterdir()] == ["base.safetensors"]


def test_no_file_is_harmed(baked, tmp_path, monkeypatch):
    baked(GOOD, pair(STEM))
    before, loras = {x: x.read_bytes() for x in tmp_path.iterdir()}, [from_state_dict(pair(STEM))]

    def cancel(done, total):
        assert 0 < done <= total
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        bake("base.safetensors", loras, "out.safetensors", [2], force=True, progress=cancel)
    with pytest.raises(KeyboardInterrupt):
        bake("base.safetensors", loras, "new/folders", progress=cancel)
    with pytest.raises(LoraError, match="exists already"):
        bake("base.safetensors", loras, "out.safetensors")
    with pytest.raises(LoraError, match="would replace the input"):
        bake("base.safetensors", loras, "base.safetensors", force=True)
    for name in ("out.gguf", "out.safetensor"):
        with pytest.raises(LoraError, match=r"must end in \.safetensors"):
            bake("base.safetensors", loras, name)
    with pytest.raises(LoraError, match="give a path"):
        bake("base.safetensors", loras, [0.5])
    with pytest.raises(LoraError, match="seed must be a whole number"):
        bake("base.safetensors", loras, "new.safetensors", seed=None)
    with pytest.raises(LoraError, match="nothing to bake"):
        bake("base.safetensors", loras, "new.safetensors", [0])
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=100))
    with pytest.raises(LoraError, match="the disk has 0 MB free"):
        bake("base.safetensors", loras, "new/new.safetensors")
    assert {x: x.read_bytes() for x in tmp_path.iterdir()} == before
