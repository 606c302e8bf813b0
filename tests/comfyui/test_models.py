"""The nodes beside real MODELs and CLIPs. ComfyUI's own loader and sampler are the judges."""

import json

import pytest
import tiny_loras
import torch
from graphs import node
from host import RunError
from planted import randn
from safetensors.torch import load_file, save_file

FLUX = ["flux", 0]
MODELS = {"flux": node("UNETLoader", unet_name="base.safetensors", weight_dtype="default")}


def loader(name, strength=1.0, model=FLUX):
    return node("LoraLoaderModelOnly", model=model, lora_name=name, strength_model=strength)


def load(name):
    return node("Load", lora_name=name)


APPLY = node("Apply", model=FLUX, lora=["lora", 0])


@pytest.fixture
def sample(ask):
    """The latent that a graph's node "model" makes."""

    def sample(**graph):
        steps = {"seed": 1, "steps": 2, "cfg": 1.0, "denoise": 1.0}
        steps |= {"sampler_name": "euler", "scheduler": "simple"}
        inputs = {"positive": ["text", 0], "negative": ["text", 0], "latent_image": ["empty", 0]}
        graph = {"text": node("probe_conditioning")} | graph
        graph |= MODELS | {
            "empty": node("EmptySD3LatentImage", width=64, height=64, batch_size=1),
            "sampler": node("KSampler", model=["model", 0], **steps, **inputs),
        }
        return torch.tensor(ask("latent", graph, samples=["sampler", 0]))

    return sample


@pytest.fixture
def same(sample):
    """Whether two latents agree, measured by how far the second is from the bare model's."""
    bare = sample(model=MODELS["flux"])

    def same(got, wanted, tolerance=1e-3):
        return (got - wanted).norm() < tolerance * (wanted - bare).norm()

    return same


@pytest.fixture
def write(server):
    def write(name, tensors):
        save_file(tensors, server.base / "models" / "loras" / name)
        return name

    return write


def test_a_merge_applied_from_memory_samples_like_stacked_loaders(sample, same):
    stacked = sample(
        first=loader("a.safetensors", 0.35),
        second=loader("b.safetensors", -0.2, ["first", 0]),
        model=loader("c.safetensors", 0.5, ["second", 0]),
    )
    graph = {
        "a": load("a.safetensors"),
        "b": load("b.safetensors"),
        "stack": node("probe_stack", entries=json.dumps([["c.safetensors", 1, 1]])),
        "lora": node(
            "Merge", weights="0.7 -0.4", lora_1=["a", 0], lora_3=["b", 0], lora_stack=["stack", 0]
        ),
    }
    halved = node("Apply", model=FLUX, lora=["lora", 0], strength_model=0.5)
    assert same(sample(**graph, model=halved), stacked)
    assert not same(sample(**graph, model=APPLY), stacked)


def test_slices_dense_changes_and_biases_are_applied_as_the_loader_does(sample, same, write):
    layers = {f"transformer.transformer_blocks.0.attn.to_{x}": (128, 128) for x in "qv"}
    layers["transformer.single_transformer_blocks.0.proj_mlp"] = (512, 128)
    tensors = tiny_loras.tensors(0, layers) | {
        "diffusion_model.img_in.diff": torch.linspace(-0.1, 0.1, 128 * 64).view(128, 64),
        "diffusion_model.img_in.diff_b": torch.linspace(-1, 1, 128),
    }
    name = write("mixed.safetensors", tensors)
    assert same(sample(lora=load(name), model=APPLY), sample(model=loader(name)))


def test_comfyuis_own_type_goes_both_ways(sample, same):
    got = sample(
        theirs=node("probe_lora_model", name="a.safetensors"),
        ours=node("FromLoraModel", lora_model=["theirs", 0]),
        back=node("ToLoraModel", lora=["ours", 0]),
        model=node("LoraModelLoader", model=FLUX, lora=["back", 0], strength_model=1, bypass=False),
    )
    assert same(got, sample(model=loader("a.safetensors")))


@pytest.mark.parametrize("dialect", ["keep", "kohya", "diffusers", "comfy"])
def test_a_saved_file_can_be_picked_in_comfyuis_loader(server, sample, same, dialect):
    save = node("Save", lora=["a", 0], filename_prefix=f"picked/{dialect}", dialect=dialect)
    server.run({"a": load("a.safetensors"), "save": save})
    got = sample(model=loader(f"picked/{dialect}_00001_.safetensors"))
    assert same(got, sample(model=loader("a.safetensors")))


def test_a_lora_extracted_from_a_patched_model_reproduces_its_latent(sample, same):
    patches = {
        "first": loader("a.safetensors"),
        "tuned": loader("b.safetensors", 0.5, ["first", 0]),
    }
    wanted = sample(first=patches["first"], model=patches["tuned"])
    extract = node("ExtractModels", base_model=FLUX, tuned_model=["tuned", 0], value=16)
    assert same(sample(**patches, lora=extract, model=APPLY), wanted)


def test_extraction_ignores_patches_left_in_the_module_that_the_base_shares(sample, same):
    tuned = node("UNETLoader", unet_name="tuned.safetensors", weight_dtype="default")
    wanted, clone = sample(model=tuned), loader("b.safetensors", 0.9)
    sample(model=clone)
    extract = node("ExtractModels", base_model=FLUX, tuned_model=["tuned", 0], value=16)
    assert same(sample(clone=clone, tuned=tuned, lora=extract, model=APPLY), wanted)


def test_a_lora_is_extracted_from_a_patched_fp8_model(server):
    folder = server.base / "models" / "diffusion_models"
    weights = load_file(folder / "base.safetensors")
    for name in tiny_loras.SHAPES:
        weights[f"{name}.weight"] = (weights[f"{name}.weight"] * 100).to(torch.float8_e4m3fn)
        weights[f"{name}.weight_scale"] = torch.tensor(0.01)
        weights[f"{name}.comfy_quant"] = torch.tensor([*b'{"format": "float8_e4m3fn"}']).byte()
    save_file(weights, folder / "fp8.safetensors")
    entry = server.run(
        {
            "flux": node("UNETLoader", unet_name="fp8.safetensors", weight_dtype="default"),
            "lora": load("a.safetensors"),
            "tuned": APPLY,
            "found": node("ExtractModels", base_model=FLUX, tuned_model=["tuned", 0], value=8),
            "save": node("Save", lora=["found", 0], filename_prefix="fp8", dtype="fp32"),
            "text": node("PreviewAny", source=["found", 1]),
        }
    )
    got = tiny_loras.deltas(server.base / "output" / "loras" / "fp8_00001_.safetensors")
    wanted = tiny_loras.deltas(server.base / "models" / "loras" / "a.safetensors")
    # On a GPU the model computes in bf16, so the LoRA is rounded to that, and the report says so.
    report = json.loads(entry["outputs"]["text"]["text"][0])
    rounding = report["error"] if torch.cuda.is_available() else 0
    assert report["error"] < 2**-8 and report["noise"] == 0  # The two share their fp8 weights.
    assert tiny_loras.distance(got, wanted) == pytest.approx(rounding, abs=1e-4)


def test_a_lora_extracted_from_files_reproduces_the_tuned_model(sample, same):
    files = {name: f"diffusion_models/{name}.safetensors" for name in ("base", "tuned")}
    extract = node("ExtractFiles", **files, limit="rank", value=8, max_rank=0)
    tuned = node("UNETLoader", unet_name="tuned.safetensors", weight_dtype="default")
    assert same(sample(lora=extract, model=APPLY), sample(model=tuned))


@pytest.mark.parametrize("by_output", [False, True])
def test_a_dora_made_plain_samples_like_the_dora(sample, same, write, by_output):
    generator = torch.Generator().manual_seed(0)
    magnitudes = {
        f"{stem}.dora_scale": 0.5
        + torch.rand((rows, 1) if by_output else (1, columns), generator=generator)
        for stem, (rows, columns) in tiny_loras.LAYERS.items()
    }
    name = write(f"dora-{by_output}.safetensors", tiny_loras.tensors(0) | magnitudes)
    wanted = sample(model=loader(name))
    assert same(sample(lora=load(name), model=APPLY), wanted)
    plain = node("DoraToLora", lora=["dora", 0], model=FLUX, limit="rank", value=128)
    assert same(sample(dora=load(name), lora=plain, model=APPLY), wanted)


def test_a_text_encoder_is_patched_and_extracted(ask, write):
    tensors = tiny_loras.tensors(1, tiny_loras.LAYERS | tiny_loras.TEXT_LAYER)
    graph = MODELS | {
        "clip": node("probe_clip"),
        "lora": load(write("text.safetensors", tensors)),
        "tuned": node("Apply", model=FLUX, clip=["clip", 0], lora=["lora", 0], strength_clip=0.5),
        "found": node("ExtractModels", base_clip=["clip", 0], tuned_clip=["tuned", 1], value=8),
        "again": node("Apply", model=FLUX, clip=["clip", 0], lora=["found", 0]),
    }
    key = "clip_l.transformer.text_model.encoder.layers.0.self_attn.q_proj.weight"
    wanted = 0.25 + 0.5 * tiny_loras.deltas(tensors)[next(iter(tiny_loras.TEXT_LAYER))][0]
    for source in ("tuned", "again"):
        got = torch.tensor(ask("clip_row", graph, clip=[source, 1], key=key), dtype=torch.float64)
        torch.testing.assert_close(got, wanted, rtol=0, atol=1e-5)


def apply(server, name):
    # Any output node will do to make Apply run.
    end = node("ExtractModels", base_model=FLUX, tuned_model=["apply", 0])
    graph = {
        "lora": load(name),
        "apply": APPLY,
        "end": end,
        "see": node("Analyse", lora=["end", 0]),
    }
    return server.run(MODELS | graph)["outputs"]["apply"]["spectra"][0]


def test_apply_names_the_layers_that_the_model_lacks(server, write):
    absent = {"diffusion_model.double_blocks.7.img_attn.proj": (128, 128)}
    tensors = tiny_loras.tensors(0, tiny_loras.LAYERS | absent | tiny_loras.TEXT_LAYER)
    panel = apply(server, write("longer.safetensors", tensors))
    assert panel["title"] == "Applied 4 of 6 layers"
    assert panel["warnings"] == [
        "The model lacks 1 layer: double_blocks.7.img_attn.proj.",
        "Connect a CLIP to apply 1 text-encoder layer.",
    ]


def test_apply_applies_the_rest_and_names_a_layer_of_the_wrong_shape(server, write, sample, same):
    turned = {"diffusion_model.double_blocks.0.txt_mlp.2": (512, 128)}
    good = tiny_loras.tensors(0)
    name = write("partly.safetensors", good | tiny_loras.tensors(1, turned))
    (warning,) = apply(server, name)["warnings"]
    assert "double_blocks.0.txt_mlp.2 (it is 512×128 where the model has 128×512)" in warning
    assert same(
        sample(lora=load(name), model=APPLY), sample(model=loader(write("rest.safetensors", good)))
    )


def test_apply_and_stack_attach_the_metadata_as_the_loader_does(server, ask):
    metadata = {"modelspec.trigger_phrase": "ink"}
    save_file(tiny_loras.tensors(0), server.base / "models" / "loras" / "ink.safetensors", metadata)
    graph = MODELS | {
        "lora": load("ink.safetensors"),
        "ours": APPLY,
        "stack": node("Stack", model=FLUX, rows='[{"file": "ink.safetensors"}]'),
        "theirs": loader("ink.safetensors"),
    }
    for source in ("ours", "stack", "theirs"):
        assert ask("attached", graph, model=[source, 0]) == metadata


def test_a_lora_in_bypass_mode_is_extracted_in_the_models_dtype(server):
    folder = server.base / "models" / "diffusion_models"
    bypass = {"model": FLUX, "lora_name": "a.safetensors", "strength_model": 0.5}
    halves = {key: x.bfloat16() for key, x in load_file(folder / "base.safetensors").items()}
    save_file(halves, folder / "bf16.safetensors")
    graph = {
        "flux": node("probe_bf16_model", path=str(folder / "bf16.safetensors")),
        "tuned": node("LoraLoaderBypassModelOnly", **bypass),
        "found": node("ExtractModels", base_model=FLUX, tuned_model=["tuned", 0], value=8),
        "save": node("Save", lora=["found", 0], filename_prefix="bypass"),
    }
    server.run(graph)
    saved = server.base / "output" / "loras" / "bypass_00001_.safetensors"
    assert {x.dtype for x in load_file(saved).values()} == {torch.bfloat16}
    wanted = tiny_loras.deltas(server.base / "models" / "loras" / "a.safetensors")
    assert (
        tiny_loras.distance(tiny_loras.deltas(saved), {k: x / 2 for k, x in wanted.items()}) < 0.01
    )


def test_the_patches_of_a_model_include_a_lora_in_bypass_mode(server):
    first = {"model": FLUX, "lora_name": "a.safetensors", "strength_model": 0.5}
    second = {"model": ["usual", 0], "lora_name": "b.safetensors", "strength_model": 2}
    graph = {
        "flux": node("UNETLoader", unet_name="base.safetensors", weight_dtype="default"),
        "usual": node("LoraLoaderModelOnly", **first),
        "both": node("LoraLoaderBypassModelOnly", **second),
        "sum": node("FromPatches", model=["both", 0]),
        "save": node("Save", lora=["sum", 0], filename_prefix="both_modes"),
    }
    server.run(graph)
    a, b = (server.base / "models" / "loras" / f"{x}.safetensors" for x in "ab")
    saved = tiny_loras.deltas(server.base / "output" / "loras" / "both_modes_00001_.safetensors")
    assert tiny_loras.distance(saved, tiny_loras.weighted_sum((a, 0.5), (b, 2))) < 1e-5


def test_check_judges_a_file_by_the_model_and_save_mends_it(server, write, sample, same):
    good = tiny_loras.tensors(0)
    name = write(
        "bare.safetensors", {k.removeprefix("diffusion_model."): x for k, x in good.items()}
    )
    graph = {
        "lora": load(name),
        "check": node("Check", lora=["lora", 0], loader="comfyui", model=FLUX),
        "save": node("Save", lora=["check", 0], filename_prefix="mended", loader="comfyui"),
    }
    panels = {k: x["spectra"][0] for k, x in server.run(MODELS | graph)["outputs"].items()}
    for step in ("lora", "check"):
        assert panels[step]["title"] == "bare.safetensors: for Flux"
        assert "does not load" in panels[step]["warnings"][0]
    assert panels["save"]["warnings"] == []
    wanted = sample(model=loader(write("dotted.safetensors", good)))
    assert same(sample(model=loader("mended_00001_.safetensors")), wanted)


def test_apply_refuses_a_lora_for_another_model(server, write, real_files):
    with pytest.raises(RunError, match=r"sd15-a\.safetensors: none of its 128 layers"):
        apply(server, real_files[0])
    # ComfyUI would reshape this one without a word.
    turned = tiny_loras.tensors(0, {"diffusion_model.single_blocks.0.linear2": (640, 128)})
    with pytest.raises(RunError, match=r"linear2: .*640×128.*128×640"):
        apply(server, write("turned.safetensors", turned))


def test_apply_asks_for_a_clip_when_that_is_all_a_lora_changes(server, write):
    name = write("words.safetensors", tiny_loras.tensors(0, tiny_loras.TEXT_LAYER))
    with pytest.raises(RunError, match="only text encoders: connect a CLIP"):
        apply(server, name)


def test_a_lora_weighted_to_nothing_leaves_the_model_as_it_was(sample):
    graph = {"a": load("a.safetensors")}
    graph["lora"] = node("BlockWeights", lora=["a", 0], strength_model=0)
    loader = node("LoraLoaderModelOnly", model=FLUX, lora_name="a.safetensors", strength_model=0)
    assert sample(**graph, model=APPLY).tolist() == sample(model=loader).tolist()


def test_patches_of_every_additive_kind_come_back_exactly(server, ask):
    block, dotted = "diffusion_model.double_blocks.0", "transformer.transformer_blocks.0"
    pieces = {f"{dotted}.attn.to_k": (128, 128), "transformer.norm_out.linear": (256, 128)}
    others = {f"{block}.img_attn.proj.lokr_w1": (4, 4), f"{block}.img_attn.proj.lokr_w2": (32, 32)}
    others |= {f"{block}.txt_attn.proj.hada_w{i}_a": (128, 2) for i in (1, 2)}
    others |= {f"{block}.txt_attn.proj.hada_w{i}_b": (2, 128) for i in (1, 2)}
    others |= {f"{block}.img_mlp.0.diff": (512, 128), f"{block}.img_mlp.0.diff_b": (512,)}
    folder = server.base / "models" / "loras"
    tiny_loras.write(folder / "pieces.safetensors", 3, pieces)
    tensors = {key: randn(i, *shape) for i, (key, shape) in enumerate(others.items())}
    save_file(tensors, folder / "kinds.safetensors")
    graph = MODELS | {
        "1": loader("a.safetensors", 0.7),
        "2": loader("pieces.safetensors", -2, ["1", 0]),
        "3": loader("kinds.safetensors", 0.1, ["2", 0]),
        "lora": node("FromPatches", model=["3", 0]),
        "model": APPLY,
    }
    assert ask("patch_distance", graph, model=["model", 0], other=["3", 0]) < 1e-6
    report = server.run(graph | {"look": node("Analyse", lora=["lora", 0])})["outputs"]["look"]
    ranks = {layer["name"]: layer["rank"] for layer in report["spectra"][0]["layers"]}
    assert ranks["double_blocks.0.img_attn.qkv"] == 16


def test_patches_on_packed_weights_come_back(server, quantised):
    graph = {
        "flux": node("UNETLoader", unet_name=quantised("nvfp4"), weight_dtype="default"),
        "1": loader("a.safetensors"),
        "lora": node("FromPatches", model=["1", 0]),
        "save": node("Save", lora=["lora", 0], filename_prefix="packed"),
    }
    server.run(graph)
    found = tiny_loras.deltas(server.base / "output" / "loras" / "packed_00001_.safetensors")
    wanted = tiny_loras.deltas(server.base / "models" / "loras" / "a.safetensors")
    assert tiny_loras.distance(found, wanted) < 1e-6


def test_a_clips_patches_come_back_too(server, ask):
    path = server.base / "models" / "loras" / "words.safetensors"
    both = {"model": FLUX, "clip": ["clip", 0], "strength_model": 1, "strength_clip": 0.5}
    graph = MODELS | {
        "clip": node("probe_clip"),
        "1": node("LoraLoader", lora_name=tiny_loras.write(path, 0, tiny_loras.TEXT_LAYER), **both),
        "lora": node("FromPatches", clip=["1", 1]),
        "2": node("Apply", model=FLUX, clip=["clip", 0], lora=["lora", 0]),
    }
    key = "clip_l.transformer.text_model.encoder.layers.0.self_attn.q_proj.weight"
    got, wanted = (ask("clip_row", graph, clip=[x, 1], key=key) for x in "21")
    assert got == pytest.approx(wanted, abs=1e-6) and len(set(got)) > 1


def test_patches_that_are_no_additive_change_are_refused(server):
    stem = "diffusion_model.double_blocks.0.img_attn.proj"
    dora = tiny_loras.tensors(0) | {f"{stem}.dora_scale": torch.ones(1, 128)}
    save_file(dora, server.base / "models" / "loras" / "magnitudes.safetensors")
    merged = node("ModelMergeSimple", model1=FLUX, model2=FLUX, ratio=0.5)
    for model, words in [
        (loader("magnitudes.safetensors"), f"{stem}.*Extract LoRA from Models"),
        (merged, "Extract LoRA from Models"),
        (MODELS["flux"], "nothing is patched"),
    ]:
        graph = {"1": model, "lora": node("FromPatches", model=["1", 0])}
        with pytest.raises(RunError, match=words):
            server.run(MODELS | graph | {"look": node("Analyse", lora=["lora", 0])})


def test_hooks_sample_as_the_loader_does(sample, same):
    hooked = sample(
        model=MODELS["flux"],
        lora=load("a.safetensors"),
        hooks=node("ToHooks", lora=["lora", 0], strength_model=0.5),
        plain=node("probe_conditioning"),
        text=node("probe_hooked", text=["plain", 0], hooks=["hooks", 0]),
    )
    assert same(hooked, sample(model=loader("a.safetensors", 0.5)))


def test_a_sweep_samples_each_variant_in_its_order(server, sample, same):
    sweep = node("Sweep", lora=["file", 0], vary="strength", first=0.5, last=1.5, steps=2)
    sample(file=load("a.safetensors"), lora=sweep, model=APPLY)
    *_, last = server.get("/history?max_items=1").values()
    for latent, strength in zip(last["outputs"]["probe"]["answer"], (0.5, 1.5), strict=True):
        assert same(torch.tensor(latent), sample(model=loader("a.safetensors", strength)))
