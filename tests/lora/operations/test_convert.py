"""`convert` for a loader writes a file that loads completely, or fails."""

import json
import shlex

import pytest
import torch
from layouts import deltas, error, only_delta, pair, peft_pair, randn
from safetensors.torch import load_file, save_file

import lora_spectra as ls
from lora_spectra.cli import main

DM = "diffusion_model."
SDXL = "input_blocks.4.1.transformer_blocks.0.attn2.to_k"
KOHYA = "lora_unet_" + SDXL.replace(".", "_")


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def converted(tensors, loader="comfyui", **options):
    result = ls.to_state_dict(ls.convert(ls.load(tensors), loader=loader, **options))
    assert ls.check(ls.load(result), loader)["loaders"][loader]["loads"] is not False
    return result


def lokr(stem, outer, inner):
    return {f"{stem}.lokr_w1": randn(0, *outer), f"{stem}.lokr_w2": randn(1, *inner)}


@pytest.mark.parametrize(
    "stem",
    [
        "lycoris__single_transformer_blocks_0_proj_out",
        "lora_transformer___single_transformer_blocks_0_proj_out",
        "transformer.single_transformer_blocks.0._checkpoint_wrapped_module.proj_out",
    ],
)
def test_the_model_is_found_behind_stray_underscores_and_wrappers(stem):
    tensors = pair(stem, (8, 40))
    assert ls.check(ls.load(tensors), "comfyui")["loaders"]["comfyui"]["loads"] is False
    ((found, delta),) = deltas(converted(tensors)).items()
    assert "__" not in found and "wrapped" not in found and error(delta, only_delta(tensors)) < 1e-6


@pytest.mark.parametrize(("outer", "inner"), [((12, 4), (6, 12)), ((2, 4), (36, 12))])
def test_q_k_and_v_that_a_trainer_joined_are_split(outer, inner):
    block = "lycoris_transformer_blocks_0_attn"
    joined = lokr(f"{block}_to_qkv", outer, inner)
    found = deltas(converted(joined | pair(f"{block}_to_gate", (48, 48))))
    parts = [found[f"{block}_to_{x}"] for x in "qkv"]
    assert [len(x) for x in parts] == [48, 12, 12]
    assert error(torch.cat(parts), only_delta(joined)) < 1e-5


def test_a_scalar_is_folded_in():
    tensors = pair(KOHYA, (640, 2048), alpha=1)
    result = converted(tensors | {f"{KOHYA}.scalar": torch.tensor(-0.5)})
    assert result.keys() == tensors.keys()
    assert error(only_delta(result), -0.5 * only_delta(tensors)) < 1e-6


def test_a_lokr_is_expanded_only_for_a_loader_that_needs_it():
    tensors = lokr(f"{DM}blocks.0.self_attn.q", (4, 4), (3, 3))
    assert converted(tensors).keys() >= tensors.keys()
    result = converted(tensors, "diffusers")
    assert not any("lokr" in key for key in result)
    assert error(only_delta(result), only_delta(tensors)) < 1e-6


def test_magnitudes_under_a_dotted_stem_belong_to_their_layer():
    stem = "lora_unet_down_blocks_1_attentions_0_transformer_blocks_0_attn2"
    tensors = pair(f"{stem}_to_k", (640, 2048))
    result = converted(tensors | {f"{stem}.to_k.lora_magnitude_vector": randn(0, 640)})
    assert torch.equal(result[f"{stem}_to_k.dora_scale"], randn(0, 640)[:, None])


@pytest.mark.parametrize("loader", ["comfyui", "diffusers", "forge"])
def test_a_model_that_we_do_not_know_is_refused(loader):
    with pytest.raises(ls.LoraError, match="cannot tell whether"):
        ls.convert(ls.load(pair("transformer.stack.0.to_x")), loader=loader)


def test_layers_that_the_model_lacks_are_left_out_only_on_request(capsys):
    names = [f"blocks.0.cross_attn.{x}" for x in ("k", "v", "k_img")]
    save_file({f"{x}.weight": torch.zeros(16, 16) for x in names[:2]}, "model.safetensors")
    layers = [pair(DM + name, (16, 16), seed=n) for n, name in enumerate(names)]
    save_file(layers[0] | layers[1] | layers[2], "a.safetensors")
    report = ls.check("a.safetensors", "comfyui", model="model.safetensors")
    *command, flag = shlex.split(report["loaders"]["comfyui"]["mend"])[1:]
    assert flag == "--partial" and main(command) == 1 and "k_img" in capsys.readouterr().err
    assert main([*command, flag, "--json"]) == 0
    report, norms = json.loads(capsys.readouterr().out), [only_delta(x).norm() for x in layers]
    assert report["left_out"] == names[2:]
    assert report["error"] == pytest.approx(float(norms[2] / torch.stack(norms).norm()), rel=1e-4)
    assert deltas(load_file("a-comfyui.safetensors")).keys() == {DM + x for x in names[:2]}


def test_what_a_loader_cannot_apply_is_left_out_only_on_request():
    tensors = pair(KOHYA, (640, 2048), alpha=2)
    bundled = tensors | {"bundle_emb.ink.clip_l": randn(0, 1, 768)}
    assert converted(bundled, "a1111").keys() == bundled.keys()
    with pytest.raises(ls.LoraError, match=r"bundle_emb\.ink.*partial=True"):
        converted(bundled)
    assert converted(bundled, partial=True).keys() == tensors.keys()


def test_a_loaders_settings_are_no_change():
    tensors = pair(KOHYA, (640, 2048), alpha=2)
    setting = {f"{DM}input_blocks.4.1.comfy_attention.config": torch.zeros(9, dtype=torch.uint8)}
    assert ls.check(ls.load(tensors | setting), "comfyui")["loaders"]["comfyui"]["loads"]
    assert converted(tensors | setting).keys() == (tensors | setting).keys()
    assert setting.keys().isdisjoint(converted(tensors | setting, "diffusers"))


@pytest.mark.parametrize("loader", ["a1111", "forge", "invokeai"])
def test_other_programs_decide_the_exit_status_only_when_asked_for(loader):
    name = "a.safetensors" if loader != "forge" else "a.sft"
    save_file(pair(DM + SDXL if loader != "forge" else KOHYA, (640, 2048)), name)
    found = ls.check(name)["loaders"][loader]
    assert (found["loads"], found["relevant"], found["required"]) == (False, True, False)
    assert (
        main(["check", name, "--for", "comfyui"]) == 0
        and main(["check", name, "--for", loader]) == 1
    )
    assert main(shlex.split(found["mend"])[1:]) == 0
    assert ls.check(f"a-{loader}.safetensors", loader)["loaders"][loader]["loads"] is True


def test_a_language_models_adapter_does_not_fail_because_of_comfyui(data, capsys):
    assert main(["check", str(data / "real" / "gpt2-peft")]) == 0
    printed = capsys.readouterr().out
    assert "PEFT (0.22)" in printed and "ComfyUI" not in printed


@pytest.mark.parametrize(
    ("keys", "name"),
    [
        (
            ["model.layers.0.self_attn.q_proj.lora_a", "model.layers.0.self_attn.q_proj.lora_b"],
            "mlx-lm",
        ),
        (["blk.0.attn_q.weight.lora_a", "blk.0.attn_q.weight.lora_b"], r"llama\.cpp"),
        (["unet:0:down", "unet:0:up"], "cloneofsimo"),
        (
            [*peft_pair("base_model.model.model.layers.0.mlp.experts.base_layer")],
            "target_parameters",
        ),
    ],
)
def test_a_foreign_adapter_is_refused_as_what_it_is(keys, name):
    with pytest.raises(ls.LoraError, match=name):
        ls.load({key: torch.ones(2, 2) for key in keys})


def test_a_checkpoint_in_llama_cpps_names_is_refused_as_such():
    lora = ls.load(peft_pair("base_model.model.model.layers.0.self_attn.q_proj", (8, 8)))
    model = {"blk.0.attn_q.weight": torch.zeros(8, 8), "token_embd.weight": torch.zeros(16, 8)}
    for verb in (ls.check, ls.convert):
        with pytest.raises(ls.LoraError, match=r"llama\.cpp's names"):
            verb(lora, model=model)


def test_a_modulation_under_its_own_ending_is_found_in_the_model():
    tensors = pair(f"{DM}blocks.0.self_attn.q", (8, 8)) | {
        f"{DM}blocks.0.diff_m": randn(0, 1, 6, 8)
    }
    model = {
        "blocks.0.self_attn.q.weight": torch.zeros(8, 8),
        "blocks.0.modulation": torch.zeros(1, 6, 8),
    }
    mend = ls.check(ls.load(tensors), "comfyui", model=model)["loaders"]["comfyui"]["mend"]
    assert mend.endswith("--for comfyui")
    assert f"{DM}blocks.0.modulation.diff" in converted(tensors, model=model)
