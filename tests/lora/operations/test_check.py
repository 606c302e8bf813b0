"""`check`, and `convert` for a loader or a model."""

import json
import shlex
import subprocess
import sys

import pytest
import torch
from layouts import (
    NAMES,
    deltas,
    error,
    filled,
    keys_load,
    only_delta,
    pair,
    peft_pair,
    randn,
    thinned,
)
from safetensors.torch import load_file, save_file

import lora_spectra as ls
from lora_spectra.cli import main
from lora_spectra.lora.files import safetensors
from lora_spectra.lora.files.loading import from_state_dict
from lora_spectra.lora.operations.save import to_state_dict

WAN = "transformer.blocks.0.attn1.to_q"
FLUX = "transformer.single_transformer_blocks.0"
NEW_MODEL = {f"stack.{n}.{x}.weight": torch.zeros(12, 8) for n in range(2) for x in ("to_x", "y")}


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def written(tensors, name="a.safetensors"):
    save_file({key: x.contiguous() for key, x in tensors.items()}, name)
    return name


def verdict(file, loader="comfyui", **options):
    """Most files here are small, so this takes their shapes for those of a model."""
    found = ls.check(file, [loader], **options)["loaders"][loader]
    return found | {"loads": keys_load(found)}


def test_the_command_that_it_gives_mends_the_file(capsys, monkeypatch):
    name = written(tensors := peft_pair(WAN, (1536, 1536)), "my lora.safetensors")
    with monkeypatch.context() as patch:
        patch.delattr(safetensors.OpenedFile, "read")  # the tensors are never read
        assert main(["check", name, "--json"]) == 1
    report = json.loads(capsys.readouterr().out)
    assert report["family"] == "Wan" and report == ls.check(name)
    loads = {loader: x["loads"] for loader, x in report["loaders"].items() if x["relevant"]}
    assert loads == {"comfyui": False, "diffusers": True}
    assert {x["loads"] for x in report["loaders"].values() if not x["relevant"]} == {None}
    assert report["loaders"]["comfyui"]["ignored"] == sorted(tensors)
    assert main(shlex.split(report["loaders"]["comfyui"]["mend"])[1:]) == 0
    assert main(["check", "my lora-comfyui.safetensors"]) == 0


@pytest.mark.parametrize("count", [1, 2])
def test_the_command_imports_no_torch(count):
    name = written(pair("lycoris_blocks_0_self_attn_q", (1536, 1536), alpha=1))
    script = (
        "import sys; from lora_spectra.cli import main; main();"
        "print('imported:', *{'torch', 'numpy', 'triton'} & sys.modules.keys())"
    )
    done = subprocess.run(
        [sys.executable, "-c", script, "check", *[name] * count], capture_output=True, text=True
    )
    assert "lora-spectra convert" in done.stdout and done.stdout.endswith("imported:\n")


def test_a_file_that_cannot_be_read_does_not_end_a_check_of_several(capsys):
    good = written(pair("lora_unet_blocks_0_self_attn_q"))
    assert main(["check", "none.safetensors", good, "--for", "comfyui", "--json"]) == 1
    report = json.loads(capsys.readouterr().out)
    assert [x["file"] for x in report["failed"]] == ["none.safetensors"]
    assert report["files"] == [ls.check(good, ["comfyui"])]


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("loader", ["comfyui", "diffusers", "nunchaku", "a1111", "invokeai"])
def test_converting_for_a_loader_passes_its_check_or_names_a_layer(data, name, loader):
    tensors = thinned(filled(data, name))
    try:
        ls.save(ls.convert(from_state_dict(tensors), loader=loader), "out.safetensors")
    except ls.LoraError as refusal:
        assert loader != "comfyui", refusal
        assert verdict(written(tensors), loader)["mend"] is None
    else:
        # In diffusers' names, the XLabs sample is too small to tell its model.
        unknown = name == "flux-xlabs" and loader in ("diffusers", "nunchaku")
        assert verdict("out.safetensors", loader)["loads"] is (None if unknown else True)
        before = verdict(written(tensors), loader)
        assert bool(before["mend"]) == (before["loads"] is False)


def test_a_scale_that_only_peft_reads_is_a_wrong_strength_in_comfyui():
    settings = {"transformer.r": 2, "transformer.lora_alpha": 8}
    tensors = peft_pair(f"{FLUX}.proj_out", (8, 40))
    save_file(tensors, "a.safetensors", {"lora_adapter_metadata": json.dumps(settings)})
    found = verdict("a.safetensors")
    assert (
        found["loads"] is False and found["ignored"] == [] and "should be 4" in found["problems"][0]
    )
    assert verdict("a.safetensors", "diffusers")["loads"]
    assert main(shlex.split(found["mend"])[1:]) == 0
    assert error(only_delta(load_file("a-comfyui.safetensors")), 4 * only_delta(tensors)) < 1e-6


def test_an_unknown_model_is_never_guessed_at():
    name = written(peft_pair("transformer.stack.0.to_x"))
    report = ls.check(name)
    assert report["family"] is None and {x["loads"] for x in report["loaders"].values()} == {None}
    assert "not checked" in ls.save(ls.load(name), "out.safetensors")["notes"][-1]
    # No model loads an ending that ComfyUI does not read.
    ending = pair("diffusion_model.stack.0.to_x", endings=("lora_B.mine", "lora_A.mine"))
    assert verdict(written(ending))["loads"] is False


def as_gguf(tensors):
    gguf = pytest.importorskip("gguf")
    writer = gguf.GGUFWriter("model.gguf", "new")
    for key, x in tensors.items():
        if key.startswith("stack.0."):  # reshaped, as ComfyUI's converter does for block sizes
            writer.add_array(f"comfy.gguf.orig_shape.{key}", list(x.shape))
        writer.add_tensor(key, (x.view(3, 32) if key.startswith("stack.0.") else x).numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return "model.gguf"


def as_shards(tensors):
    for n in range(2):
        written(dict([*tensors.items()][n::2]), f"model-0000{n + 1}-of-00002.safetensors")
    return "model-00001-of-00002.safetensors"


def as_checkpoint(tensors):
    return written({f"model.diffusion_model.{k}": x for k, x in tensors.items()}, "model.sft")


@pytest.mark.parametrize("store", [as_checkpoint, as_shards, as_gguf])
def test_a_model_of_no_known_family_is_matched_by_its_header(store, monkeypatch):
    model = store(NEW_MODEL)
    a = peft_pair("transformer.wrapper.stack.0.to_x")
    b = pair("lycoris_stack_0_to_x", seed=1) | pair("lycoris_stack_1_y", seed=2)
    files = written(a), written(b, "b.safetensors")
    for file in files:
        found = verdict(file, model=model)
        # ComfyUI may load other prefixes for a model that we do not know.
        assert found["loads"] is None and main(shlex.split(found["mend"])[1:]) == 0
    assert verdict("b-comfyui.safetensors", model=model)["loads"]
    assert main(["merge", *files, "-o", "out.safetensors", "--model", model]) == 0
    found = deltas(load_file("out.safetensors"))
    assert found.keys() == {"diffusion_model.stack.0.to_x", "diffusion_model.stack.1.y"}
    expected = only_delta(a) + deltas(b)["lycoris_stack_0_to_x"]
    assert error(found["diffusion_model.stack.0.to_x"], expected) < 1e-5


def test_gguf_without_its_package_says_what_to_install(monkeypatch):
    model = as_gguf(NEW_MODEL)
    monkeypatch.setitem(sys.modules, "gguf", None)
    with pytest.raises(ls.LoraError, match=r"model\.gguf: .*pip install gguf"):
        ls.check(written(pair("a")), model=model)


def test_a_model_shows_wrong_shapes_and_files_for_another_model():
    good, wrong = pair("lora_unet_stack_0_y"), pair("lora_unet_stack_1_y", (8, 12))
    report = ls.check(written(good | wrong), model=NEW_MODEL)
    assert report["loaders"]["comfyui"]["ignored"] == sorted(wrong) and not report["warnings"]
    with pytest.raises(ls.LoraError, match=r"layer stack\.1\.y: .*another shape"):
        ls.convert(ls.load("a.safetensors"), loader="comfyui", model=NEW_MODEL)
    report = ls.check(written(peft_pair(WAN, (1536, 1536))), model=NEW_MODEL)
    assert report["family"] == "Wan" and "another model" in report["warnings"][0]
    assert (
        report["loaders"]["comfyui"]["loads"] is False and not report["loaders"]["comfyui"]["mend"]
    )


@pytest.mark.parametrize("shape", [(), (7,), (1, 8)])
def test_a_bias_or_a_norm_of_the_wrong_shape_does_not_load(shape):
    bias = f"{FLUX}.proj_out.diff_b"
    found = verdict(written(peft_pair(f"{FLUX}.proj_out", (8, 40)) | {bias: torch.ones(shape)}))
    assert found["ignored"] == [bias] and found["mend"] is None
    with pytest.raises(ls.LoraError, match=r"linear2.*its shape"):
        ls.convert(ls.load("a.safetensors"), loader="diffusers")
    model = NEW_MODEL | {f"stack.{n}.norm.weight": torch.zeros(8) for n in range(2)}
    norms = {"lora_unet_stack_0_norm.diff": (8,), "lora_unet_stack_1_norm.diff": shape}
    name = written({key: torch.ones(x) for key, x in norms.items()}, "b.safetensors")
    assert verdict(name, model=model)["ignored"] == ["lora_unet_stack_1_norm.diff"]


def test_it_says_which_family_it_took_for_a_file_that_fits_several():
    report = ls.check(written(pair("lora_unet_double_blocks_0_img_mlp_0", (12288, 3072))))
    assert report["family"] == "Flux" and "HunyuanVideo" in report["notes"][0]


def test_a_model_whose_own_paths_start_as_diffusers_prefix_has_its_family():
    paths = [f"transformer.layers.0.self_attn.to_{x}" for x in ("qkv", "out")]
    shapes = dict(zip(paths, [(4608, 1536), (1536, 1536)], strict=True))
    model = {f"model.diffusion_model.{k}.weight": torch.empty(x) for k, x in shapes.items()}
    report = ls.check(written(pair(f"diffusion_model.{paths[1]}", (1536, 1536))), model=model)
    assert report["family"] == "Stable Audio" and report["loaders"]["comfyui"]["loads"]


def test_a_model_settles_a_name_that_several_families_have():
    tensors = peft_pair("transformer.transformer_blocks.0.attn.to_q", (16, 16))
    assert verdict(written(tensors), "nunchaku")["loads"] is None
    model = {
        f"joint_blocks.0.{x}_block.attn.qkv.weight": torch.zeros(48, 16) for x in ("x", "context")
    }
    assert verdict("a.safetensors", model=model)["loads"]
    found = deltas(to_state_dict(ls.convert(ls.load("a.safetensors"), "comfy", model=model)))
    assert [*found] == ["diffusion_model.joint_blocks.0.x_block.attn.qkv"]


def test_nunchaku_gets_zeros_for_the_layers_that_it_fuses():
    tensors = peft_pair(f"{FLUX}.attn.to_k", (8, 8)) | peft_pair(f"{FLUX}.proj_out", (8, 40))
    tensors |= peft_pair("transformer.transformer_blocks.0.ff.net.0.proj", (32, 8))
    assert verdict(written(tensors), "nunchaku")["ignored"] == sorted(tensors)
    assert main(["convert", "a.safetensors", "-o", "out.safetensors", "--for", "nunchaku"]) == 0
    found = deltas(load_file("out.safetensors"))
    assert all(error(found.pop(stem), x) < 1e-6 for stem, x in deltas(tensors).items())
    assert not any(x.any() for x in found.values())
    shapes = {stem.rpartition(".")[2]: tuple(x.shape) for stem, x in found.items()}
    assert shapes == {"to_q": (8, 8), "to_v": (8, 8), "proj_mlp": (32, 8), "2": (8, 32)}


def with_faint_layers():
    tensors = peft_pair("transformer.transformer_blocks.0.attn.to_add_out", (192, 192), 3)
    for block, strengths in enumerate([(1e-3, 1, 1), (1e-3, 1e-3, 1e-3)]):
        for x, strength in zip("qkv", strengths, strict=True):
            stem = f"transformer.single_transformer_blocks.{block}.attn.to_{x}"
            tensors |= {k: strength * v for k, v in peft_pair(stem, (192, 192), 3, ord(x)).items()}
    return from_state_dict(tensors)


@pytest.mark.parametrize("limit", [{"max_error": 0.1}, {"size_mb": 0.016}])
def test_a_budget_keeps_the_layers_that_nunchaku_fuses(limit):
    small, _ = ls.resize(lora := with_faint_layers(), **limit)
    assert small.layers.keys() == lora.layers.keys()
    report = ls.save(small, "out.safetensors")
    assert report["bytes"] <= limit.get("size_mb", 1) * 1e6 and report["warnings"] == []
    assert verdict("out.safetensors", "nunchaku")["loads"]


def test_the_size_curve_counts_the_layers_that_nunchaku_fuses():
    curve = ls.inspect(lora := with_faint_layers())["size_curve"]
    for point in curve:
        small, report = ls.resize(lora, size_mb=point["bytes"] / 1e6)
        assert sum(name.startswith("single") for name in small.layers) == 6
        assert report["error"] == pytest.approx(point["error"], abs=1e-5)
    # A size below the curve is still met, by dropping layers.
    assert 0 < len(ls.resize(lora, size_mb=curve[0]["bytes"] / 2e6)[0].layers) < 6


def test_a_loader_and_the_kind_of_output_must_agree(capsys):
    name = written(peft_pair(WAN))
    assert main(["convert", name, "-o", "out.safetensors", "--for", "peft"]) == 1
    assert main(["convert", name, "-o", "out/", "--for", "comfyui"]) == 1
    assert main(["convert", name, "-o", ".safetensors"]) == 1
    assert "name before .safetensors is empty" in capsys.readouterr().err
    assert main(["convert", name, "-o", "out/", "--for", "peft"]) == 0
    assert verdict("out", "peft")["loads"] and verdict(name, "peft")["loads"] is False


def test_losing_every_layer_is_worse_than_losing_one_key():
    block = "diffusion_model.blocks.0"
    tensors = pair(f"{block}.self_attn.q") | pair("diffusion_model.patch_embedding", (12, 8, 1, 2))
    name = written(tensors | {f"{block}.self_attn.q.lora_up.bias": randn(0, 12)})
    assert verdict(name)["ignored"] == [f"{block}.self_attn.q.lora_up.bias"]
    report = ls.save(ls.load(name), "out.safetensors", dialect="diffusers")
    assert "loads worse in ComfyUI" in report["warnings"][0]


def test_a_lora_is_judged_as_its_file_until_it_is_changed():
    lora = ls.load(written(peft_pair(WAN)))
    assert verdict(lora)["loads"] is False
    assert verdict(ls.resize(lora, rank=1)[0])["loads"] and verdict(ls.convert(lora))["loads"]


def test_zeros_after_the_last_tensor_are_read_with_a_note():
    tensors = peft_pair(f"{FLUX}.proj_out", (8, 40))
    with open(written(tensors), "ab") as file:
        file.write(bytes(64))
    lora = ls.load("a.safetensors")
    assert error(only_delta(to_state_dict(lora)), only_delta(tensors)) < 1e-6
    assert "64 zero bytes" in lora.notes[0]
    assert verdict("a.safetensors")["loads"] is None  # It depends on which reader ComfyUI uses.
    assert verdict("a.safetensors", "diffusers")["loads"] is False


def test_lightx2vs_modulation_gets_the_name_that_comfyui_takes():
    change = randn(0, 1, 6, 8)
    name = written(
        pair("diffusion_model.blocks.0.self_attn.q") | {"diffusion_model.blocks.0.diff_m": change}
    )
    assert verdict(name)["ignored"] == ["diffusion_model.blocks.0.diff_m"]
    ls.save(ls.convert(ls.load(name), loader="comfyui"), "out.safetensors")
    assert torch.equal(
        load_file("out.safetensors")["diffusion_model.blocks.0.modulation.diff"], change
    )


@pytest.mark.parametrize("verb", ["convert", "merge a.safetensors"])
def test_matching_to_a_model_that_has_none_of_its_layers_is_an_error(verb, capsys, tmp_path):
    files = [written(peft_pair(WAN, (1536, 1536))), "--model", written(NEW_MODEL, "m.safetensors")]
    assert main([*verb.split(), *files, "-o", "out.safetensors"]) == 1
    assert "a.safetensors: none of its layers is in m.safetensors" in capsys.readouterr().err
    assert not (tmp_path / "out.safetensors").exists()
