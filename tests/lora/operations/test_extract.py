"""Extraction against the float64 SVD of the dense difference."""

import json
from collections.abc import Mapping

import pytest
import torch
from layouts import deltas, error, randn
from safetensors.torch import load_file, save_file

from lora_spectra import LoraError, bake, load
from lora_spectra.lora.files.loading import from_state_dict
from lora_spectra.lora.operations.extract import extract
from lora_spectra.lora.operations.save import save, to_state_dict
from lora_spectra.lora.spectral import dense

SHAPES = {"blocks.0.a": (300, 260), "blocks.1.a": (300, 260), "blocks.0.b": (40, 30, 3, 3)}
FP8 = randn(0, 4, 4).to(torch.float8_e4m3fn)


def with_spectrum(seed, shape, values):
    out, inputs = shape[0], torch.Size(shape[1:]).numel()
    values = values[: min(out, inputs)]
    u, v = (torch.linalg.qr(randn(seed + n, n, len(values))).Q for n in (out, inputs))
    return ((u * values) @ v.T).reshape(shape)


def models(prefix="model.diffusion_model.", dtype=torch.float32):
    base = {f"{name}.weight": randn(n, *shape) for n, (name, shape) in enumerate(SHAPES.items())}
    tuned = {
        key: weight + with_spectrum(n, weight.shape, 9 * torch.arange(1.0, 301) ** -(1.2 - 0.3 * n))
        for n, (key, weight) in enumerate(base.items())
    }
    same = {"blocks.2.a.weight": randn(7, 300, 260), "norm.bias": randn(8, 30)}
    base |= same | {"norm.weight": randn(5, 30), "blocks.0.a.bias": randn(6, 300)}
    tuned |= same | {"norm.weight": randn(9, 30), "blocks.0.a.bias": randn(10, 300)}
    return ({prefix + key: x.to(dtype) for key, x in model.items()} for model in (base, tuned))


def in_one_batch(monkeypatch):
    """As on a GPU."""
    split = dense.split
    monkeypatch.setattr(dense, "split", lambda costs, budget: split(costs, 2**30))


def differences(base, tuned):
    changes = {
        key.partition("diffusion_model.")[2]: tuned[key].double() - base[key].double()
        for key in base
    }
    return {name: changes[f"{name}.weight"].flatten(1) for name in SHAPES}


def true_error(tensors, changes):
    found = deltas(tensors)
    lost = sum(
        (x - found.get(f"diffusion_model.{name}", 0)).square().sum() for name, x in changes.items()
    )
    return float(lost / sum(x.square().sum() for x in changes.values())) ** 0.5


@pytest.mark.parametrize(
    "values",
    [
        *(torch.tensor([1.0] * 32 + [tail] * 300) for tail in (1e-4, 0.5, 0.8, 0.9)),
        *(torch.arange(1.0, 301) ** -power for power in (0.1, 1, 2)),
        torch.linspace(1, 0, 260),
    ],
)
@pytest.mark.parametrize("rank", [1, 32, 200])
def test_it_is_within_one_percent_of_the_best_and_says_its_error(values, rank, device):
    change = with_spectrum(0, (300, 260), values)
    lora, report = extract({"a.weight": 0 * change}, {"a.weight": change}, rank=rank, device=device)
    s = torch.linalg.svdvals(change.double())
    found = error(lora.layers["a"].dense(), change.double())
    assert found <= 1.01 * s[rank:].norm() / s.norm() + 1e-6
    assert report["error"] == pytest.approx(found, rel=1e-2, abs=1e-6)


def test_layers_biases_and_norms(device):
    base, tuned = models()
    lora, report = extract(base, tuned, rank=8, device=device)
    tensors = to_state_dict(lora)
    assert {key.split(".lora_")[0] for key in tensors if ".lora_" in key} == {
        f"diffusion_model.{x}" for x in SHAPES
    }
    assert tensors["diffusion_model.blocks.0.b.lora_down.weight"].shape == (8, 30, 3, 3)
    assert {key for key in tensors if "diff" in key[-6:]} == {
        "diffusion_model.norm.diff",
        "diffusion_model.blocks.0.a.diff_b",
    }
    assert torch.equal(tensors["diffusion_model.norm.diff"], randn(9, 30) - randn(5, 30))
    assert torch.equal(tensors["diffusion_model.blocks.0.a.diff_b"], randn(10, 300) - randn(6, 300))
    assert report["error"] == pytest.approx(true_error(tensors, differences(base, tuned)), rel=1e-4)
    assert "1 layers are the same" in report["notes"][0]
    json.dumps(report, allow_nan=False)


def test_outliers_are_not_clamped():
    change = torch.outer(randn(0, 300).index_fill(0, torch.tensor([3]), 500), randn(1, 260))
    lora, _ = extract({"a.weight": 0 * change}, {"a.weight": change}, rank=4)
    assert lora.layers["a"].rank == 1 and error(lora.layers["a"].dense(), change.double()) < 1e-5


@pytest.mark.parametrize("energy", [0.5, 0.99])
def test_energy_looks_as_far_as_it_must(energy, device):
    base, tuned = models()
    _, report = extract(base, tuned, energy=energy, device=device)
    for layer in report["layers"]:
        s = torch.linalg.svdvals(differences(base, tuned)[layer["name"]])
        fewest = int((s.square().cumsum(0) < energy * s.square().sum()).sum()) + 1
        assert fewest <= layer["rank"] <= fewest + 1
        assert layer["error"] ** 2 <= 1 - energy + 1e-5


def best_ranks(changes):
    """Each component's bytes in fp16 and its energy, the most energy for a byte first."""
    items = [
        (2 * sum(x.shape), float(s) ** 2) for x in changes.values() for s in torch.linalg.svdvals(x)
    ]
    return torch.tensor(sorted(items, key=lambda item: -item[1] / item[0]), dtype=torch.float64)


@pytest.mark.parametrize(
    "limit", [{"size_mb": 0.1}, {"size_mb": 0.35}, {"max_error": 0.2}, {"max_error": 0.02}]
)
def test_budgets_hold_and_are_near_the_best(limit, tmp_path, device):
    base, tuned = models()
    lora, report = extract(base, tuned, **limit, dtype=torch.float16, device=device)
    size = save(lora, tmp_path / "a.safetensors")["bytes"]
    changes = differences(base, tuned)
    found = true_error(load_file(tmp_path / "a.safetensors"), changes)
    assert report["error"] == pytest.approx(found, rel=1e-3)
    assert found <= limit.get("max_error", 1)
    assert 0.98 * report["bytes"] <= size <= report["bytes"] <= 1e6 * limit.get("size_mb", 9)
    items = best_ranks(changes)
    spent = sum(2 * x.rank * sum(x.shape) for x in lora.layers.values())
    lost = items[items[:, 0].cumsum(0) > spent, 1].sum()
    assert found <= 1.02 * (lost / items[:, 1].sum()).sqrt()


def test_a_budget_that_cannot_be_met_gives_the_least_possible():
    with pytest.raises(LoraError, match="least possible"):
        extract(*models(), max_error=0.01, rank=4)


def test_a_seed_gives_its_bytes_in_any_order_and_batch(tmp_path, device, monkeypatch):
    base, tuned = models()
    state = torch.random.get_rng_state()

    def run(name, tuned, seed):
        save(extract(base, tuned, rank=8, seed=seed, device=device)[0], tmp_path / name)
        return (tmp_path / name).read_bytes()

    first = run("a.safetensors", tuned, 5)
    assert run("b.safetensors", dict(reversed(tuned.items())), 5) == first
    assert torch.equal(torch.random.get_rng_state(), state)
    other = extract(base, tuned, rank=8, seed=6, device=device)[0].layers["blocks.1.a"]
    alone = extract(base, tuned, rank=8, seed=5, device=device)[0].layers["blocks.1.a"]
    assert not torch.equal(other.up, alone.up)
    in_one_batch(monkeypatch)
    together = extract(base, tuned, rank=8, seed=5, device=device)[0].layers["blocks.1.a"]
    assert error(together.up, alone.up.double()) < 1e-3


def test_weights_are_made_one_at_a_time_and_left_unchanged():
    base, tuned = models()
    reads = []

    class Lazy(Mapping):
        __len__, __iter__ = tuned.__len__, tuned.__iter__

        def __getitem__(self, key):
            reads.append(key)
            return tuned[key]

    calls = []
    extract(base, Lazy(), rank=4, progress=lambda done, total: calls.append((done, len(reads))))
    assert sorted(reads) == sorted(tuned)
    assert all(done == count for done, count in calls) and calls[-1][0] == len(tuned)
    assert all(
        torch.equal(x, y)
        for a, b in zip((base, tuned), models(), strict=True)
        for x, y in zip(a.values(), b.values(), strict=True)
    )


@pytest.mark.parametrize("prefix", ["", "diffusion_model.", "net.", "module.my_wrapper."])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_files_with_any_prefix(tmp_path, prefix, dtype, device):
    base, tuned = models(dtype=dtype)
    save_file(
        base | {"first_stage_model.conv.weight": randn(0, 4, 4)}, tmp_path / "base.safetensors"
    )
    save_file([*models(prefix, dtype)][1], tmp_path / "tuned.safetensors")
    lora, report = extract(
        tmp_path / "base.safetensors", tmp_path / "tuned.safetensors", rank=300, device=device
    )
    assert lora.dtype == dtype and not report["warnings"]
    assert true_error(to_state_dict(lora, dtype=torch.float32), differences(base, tuned)) < 1e-5


@pytest.mark.parametrize("given", ["", "m.safetensors.index.json", "m-00002-of-00002.safetensors"])
def test_shards(tmp_path, given):
    base, tuned = models()
    files = {key: f"m-0000{1 + n % 2}-of-00002.safetensors" for n, key in enumerate(tuned)}
    for name in set(files.values()):
        save_file({key: x for key, x in tuned.items() if files[key] == name}, tmp_path / name)
    (tmp_path / "m.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    torch.save({"state_dict": base, "global_step": 3}, tmp_path / "base.ckpt")
    lora, _ = extract(tmp_path / "base.ckpt", tmp_path / given, rank=300)
    assert true_error(to_state_dict(lora), differences(base, tuned)) < 1e-5
    (tmp_path / "m-00001-of-00002.safetensors").unlink()
    missing = "No such file|not found|cannot find"  # Each system has its own words.
    with pytest.raises(LoraError, match=rf"m-00001-of-00002\.safetensors: .*({missing})"):
        extract(base, tmp_path / given, rank=1)


@pytest.mark.parametrize(
    ("ending", "shape", "block"),
    [
        ("scale_weight", (), (300, 256)),
        ("weight_scale", (300, 1), (1, 256)),
        ("weight_scale", (300,), (1, 256)),
        ("scale_weight", (300, 4, 1), (1, 64)),
        ("weight_scale_inv", (3, 2), (128, 128)),
    ],
)
def test_fp8_is_dequantised(tmp_path, ending, shape, block, device):
    stored, scale = randn(0, 300, 256).to(torch.float8_e4m3fn), 0.1 + randn(1, *shape).abs()
    grid = scale.reshape(-(-300 // block[0]), -1)
    weight = stored.float() * torch.kron(grid, torch.ones(block))[:300]
    quantised = {
        "a.weight": stored,
        f"a.{ending}": scale,
        "a.scale_input": randn(2),
        "scaled_fp8": torch.zeros(2),
    }
    save_file(quantised, tmp_path / "fp8.safetensors")
    change = with_spectrum(0, (300, 256), torch.ones(2))
    lora, report = extract(
        tmp_path / "fp8.safetensors", {"a.weight": weight + change}, rank=2, device=device
    )
    assert error(lora.layers["a"].dense(), change.double()) < 1e-4
    assert lora.dtype == torch.float16 and not lora.vectors and not report["warnings"]


@pytest.mark.parametrize(
    ("tensors", "cause"),
    [
        ({"a.weight": torch.ones(8, 1).byte(), "a.weight.absmax": randn(0, 1)}, "bitsandbytes"),
        ({"a.qweight": torch.ones(4, 1).int()}, "GPTQ"),
        ({"a.weight": torch.ones(4, 2).byte(), "a.weight_scale_2": randn(0)}, "NVFP4"),
        ({"a.weight": torch.ones(4, 4).char(), "a.weight_scale": randn(0)}, "quantised to int8"),
        ({"a.weight": FP8, "a.weight_scale": torch.ones(4, 1).byte()}, "MXFP8 in another"),
        ({"a.weight": FP8, "a.weight_scale": randn(0, 3, 3)}, "scale is"),
        ({"a.weight": randn(0, 4, 4) / 0}, "layer a.weight: .*NaN"),
        ({"a.weight": randn(0, 4, 5)}, "4×4 in the first, 4×5 in the second"),
        ({"b.weight": randn(0, 4, 4)}, "different models"),
        ({"a.weight": randn(0, 4, 4)}, "the same"),
        ({"a.lora_up.weight": randn(0, 4, 4)}, "is a LoRA"),
    ],
)
def test_what_cannot_be_extracted(tensors, cause, device):
    with pytest.raises(LoraError, match=cause):
        extract({"a.weight": randn(0, 4, 4)}, tensors, rank=2, device=device)


def test_a_weight_that_is_dequantised_already_is_not_scaled_again():
    tuned = {"a.weight": randn(0, 4, 4), "a.weight_scale": torch.tensor(0.5)}
    lora, _ = extract({"a.weight": torch.zeros(4, 4)}, tuned, rank=4)
    assert error(lora.layers["a"].dense(), randn(0, 4, 4)) < 1e-5


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        (None, randn(0, 4, 4), "only the tuned model has it"),
        (randn(0, 4, 4), None, "only the base has it"),
        (randn(1, 4, 6), randn(0, 4, 4), "its shape is 4×6 in the first, 4×4"),
    ],
)
def test_a_difference_that_no_lora_can_hold_is_refused_or_counted(old, new, cause):
    key, (base, tuned) = "model.diffusion_model.adapter.weight", models()
    changes = differences(base, tuned) | {"adapter": randn(0, 4, 4).double()}
    pair = [x if own is None else x | {key: own} for x, own in ((base, old), (tuned, new))]
    with pytest.raises(LoraError, match=f"layer adapter.weight: {cause}.*partial"):
        extract(*pair, rank=300)
    lora, report = extract(*pair, rank=300, partial=True)
    assert report["left_out"] == ["adapter.weight"]
    assert report["error"] == pytest.approx(true_error(to_state_dict(lora), changes), rel=1e-4)


def test_buffers_settings_and_other_parts_are_outside_an_extraction():
    base, tuned = models()
    ids = "model.diffusion_model.embeddings.position_ids"
    tuned |= {ids: torch.arange(9.0)[None] * 0.999, "model_ema.decay": randn(0, 1)}
    tuned["model.diffusion_model.blocks.0.comfy_attention.config"] = torch.ones(9).byte()
    lora, report = extract(base | {ids: torch.arange(9.0)[None]}, tuned, rank=1)
    assert len(lora.vectors) == 2 and not report["warnings"] and not lora.carried
    assert any(x.startswith("3 tensors") and "index buffers" in x for x in report["notes"])


def test_a_changed_weight_beside_the_model_is_named():
    (base, tuned), key = models(), "text_projection.embed.weight"
    extract(base | {key: randn(0, 4, 4)}, tuned | {key: randn(0, 4, 4).half()}, rank=1)
    with pytest.raises(LoraError, match=f"layer {key}: it has changed"):
        extract(base | {key: randn(0, 4, 4)}, tuned | {key: randn(1, 4, 4)}, rank=1)


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [("first", (8, 4, 3, 3), (8, 9, 3, 3)), ("embed_tokens", (8, 4), (11, 4))],
)
def test_a_widened_weight_is_extracted_and_baked_back(tmp_path, name, old, new):
    key, (base, tuned) = f"model.diffusion_model.{name}.weight", models()
    save_file(base | {key: randn(0, *old)}, path := tmp_path / "base.safetensors")
    tuned[key] = randn(1, *new)
    save(extract(path, tuned, rank=300)[0], tmp_path / "a.safetensors")
    bake(path, [load(tmp_path / "a.safetensors")], tmp_path / "out.safetensors")
    found = load_file(tmp_path / "out.safetensors")
    assert max(error(found[key], x) for key, x in tuned.items()) < 1e-5


def flux_in_both_formats(seed):
    """With fused attention and its bias, a renamed norm, and a weight whose halves are swapped."""
    qkv, bias, norm = randn(seed, 288, 96), randn(seed + 1, 288), randn(seed + 2, 8)
    single, last = randn(seed + 3, 96, 480), randn(seed + 4, 192, 96)
    ours, theirs = "double_blocks.0.img_attn", "transformer_blocks.0.attn"
    native = {f"{ours}.qkv.weight": qkv, f"{ours}.qkv.bias": bias}
    native |= {f"{ours}.norm.key_norm.scale": norm, "single_blocks.0.linear2.weight": single}
    native["final_layer.adaLN_modulation.1.weight"] = last
    other = {f"{theirs}.norm_k.weight": norm, "single_transformer_blocks.0.proj_out.weight": single}
    for part, weight, own in zip("qkv", qkv.chunk(3), bias.chunk(3), strict=True):
        other |= {f"{theirs}.to_{part}.weight": weight, f"{theirs}.to_{part}.bias": own}
    return native, other | {"norm_out.linear.weight": last.roll(96, 0)}


@pytest.mark.parametrize("own", [0, 1])
def test_across_the_two_formats_of_a_known_model(tmp_path, own):
    base, tuned = flux_in_both_formats(0)[own], flux_in_both_formats(10)
    save_file({key: x.clone() for key, x in base.items()}, path := tmp_path / "base.safetensors")
    lora, report = extract(path, tuned[1 - own], rank=96)
    bake(path, [from_state_dict(to_state_dict(lora))], tmp_path / "out.safetensors")
    found = load_file(tmp_path / "out.safetensors")
    assert max(error(found[key], x) for key, x in tuned[own].items()) < 1e-5
    assert not report["left_out"] and not report["warnings"]


def test_a_weight_that_the_other_format_orders_in_an_unknown_way_is_refused():
    native, other = flux_in_both_formats(0)
    other["single_transformer_blocks.0.proj_out.weight"] = randn(3, 96, 480).roll(1, 1)
    with pytest.raises(LoraError, match=r"linear2\.weight: the two formats seem to order"):
        extract(native, other, rank=1)


def test_a_unet_gets_the_keys_that_every_program_loads():
    clip = "cond_stage_model.transformer.text_model.encoder.layers.0.mlp.fc1.weight"
    unet = "model.diffusion_model.input_blocks.1.1.transformer_blocks.0.attn2.to_k.weight"
    tuned = {unet: randn(0, 320, 768), clip: randn(1, 3072, 768)}
    lora, _ = extract({key: 0 * x for key, x in tuned.items()}, tuned, rank=1)
    assert deltas(to_state_dict(lora)).keys() == {
        "lora_unet_down_blocks_0_attentions_0_transformer_blocks_0_attn2_to_k",
        "lora_te_text_model_encoder_layers_0_mlp_fc1",
    }


def test_a_t5_encoders_own_file_gets_a_text_encoders_keys():
    path = "encoder.block.0.layer.0.SelfAttention.q"
    base = {f"{path}.weight": torch.zeros(8, 8), "shared.weight": randn(0, 5, 8)}
    lora, _ = extract(base, base | {f"{path}.weight": randn(0, 8, 8)}, rank=1)
    assert [*deltas(to_state_dict(lora))] == [f"text_encoders.transformer.{path}"]


def test_the_text_encoders_of_an_sdxl_checkpoint():
    clip_l = "conditioner.embedders.0.transformer.text_model.encoder.layers.0.mlp.fc1.weight"
    clip_g = "conditioner.embedders.1.model."
    shapes = {
        clip_l: (8, 4),
        f"{clip_g}transformer.resblocks.3.attn.in_proj_weight": (12, 4),
        f"{clip_g}text_projection": (4, 6),
    }
    tuned = {key: randn(0, *shape) for key, shape in shapes.items()}
    found = deltas(to_state_dict(extract({k: 0 * x for k, x in tuned.items()}, tuned, rank=4)[0]))
    start = "text_encoders.clip_g.transformer."
    assert len(found) == 5
    assert (
        error(found[f"{start}text_model.encoder.layers.3.self_attn.k_proj"], randn(0, 12, 4)[4:8])
        < 1e-5
    )
    assert error(found[f"{start}text_projection"], randn(0, 4, 6).T) < 1e-5
    assert "text_encoders.clip_l.transformer.text_model.encoder.layers.0.mlp.fc1" in found


def test_checkpoints_in_diffusers_format_give_keys_that_comfyui_takes():
    block = "single_transformer_blocks.0"
    tuned = {f"{block}.attn.to_k.weight": randn(0, 8, 8), f"{block}.attn.to_k.bias": randn(1, 8)}
    tuned["x_embedder.weight"] = randn(2, 8, 4)
    tensors = to_state_dict(extract({k: 0 * x for k, x in tuned.items()}, tuned, rank=8)[0])
    assert error(deltas(tensors)[f"transformer.{block}.attn.to_k"], randn(0, 8, 8)) < 1e-5
    assert torch.equal(tensors["diffusion_model.single_blocks.0.linear1.diff_b"][8:16], randn(1, 8))


@pytest.mark.parametrize("size", [8, 200])
def test_a_change_that_overflows_in_the_sketch_is_not_taken_for_none(size):
    base, tuned = models()
    key = "model.diffusion_model.huge.weight"
    base[key], tuned[key] = torch.zeros(size, size), torch.full((size, size), 3e38)
    with pytest.raises(LoraError, match="too large") as caught:
        extract(base, tuned, rank=4)
    assert caught.value.layer == "huge.weight"


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_one_bad_value_is_laid_to_its_own_layer_of_a_batch(value, device, monkeypatch):
    in_one_batch(monkeypatch)
    base, tuned = models("")
    tuned["blocks.1.a.weight"][17, 5] = value
    with pytest.raises(LoraError, match="NaN or infinity") as caught:
        extract(base, tuned, rank=4, device=device)
    assert caught.value.layer == "blocks.1.a.weight"
