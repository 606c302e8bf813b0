"""`check` says what diffusers and PEFT really do, and `convert` writes what they apply."""

import copy
import json
import re
from dataclasses import replace
from functools import cache

import pytest
import torch
from layouts import error, keys_load, pair, peft_pair, randn
from needs import missing
from safetensors.torch import save_file
from spoiled import spoiled

import lora_spectra as ls
from lora_spectra.lora.core.spelling import BaseModel
from lora_spectra.lora.families.family import families
from lora_spectra.lora.families.names import as_family
from lora_spectra.lora.files.loaders import judge, readings
from lora_spectra.lora.files.loading import from_state_dict
from lora_spectra.lora.operations.check import read_manifest
from lora_spectra.lora.operations.save import to_state_dict

FAMILIES = ["SD 1 or 2", "SDXL", "Flux", "Flux.2", "Chroma", "SD3", "Wan", "Qwen-Image"]
FAMILIES += ["LTX-Video", "HunyuanVideo", "Lumina 2", "Anima", "Z-Image", "Cosmos Predict2"]
FAMILIES += ["AuraFlow", "CogVideoX", "Ernie Image", "HiDream", "Kandinsky 5", "Krea 2", "LTX-2"]
FAMILIES += ["MiniMax H3"]
# For these, diffusers' converters have the real models' widths written in.
FULL_WIDTH_ONLY = {"Flux": "single_", "Chroma": "single_", "HunyuanVideo": "single_"}


@cache
def pipelines():
    try:
        import tiny_pipelines
    except ImportError:
        missing("diffusers, transformers and PEFT (the dev extra)")
    return tiny_pipelines


def sample(family, *, blocks_only=False, encoders=False, biases=False, ranks=(2,)):
    """A LoRA on a small model's matrices under diffusers' names, and the change it stands for."""
    tensors, expected = {}, {}
    for component, model in pipelines().components(family).items():
        in_encoder = component.startswith("text")
        for path, module in model.named_modules() if encoders or not in_encoder else ():
            path = path.removeprefix("text_model.")
            in_block = (
                re.search(r"(blocks?|^layers|\.layers|^\w+_refiner)\.", path)
                and "embedder" not in path
            )
            if not isinstance(module, torch.nn.Linear | torch.nn.Conv2d | torch.nn.Conv3d):
                continue
            if not in_block and (blocks_only or in_encoder):
                continue
            if blocks_only and path.startswith(FULL_WIDTH_ONLY.get(family, "-")):
                continue
            stem = f"{component}.{'text_model.' * in_encoder}{path}"
            rank = ranks[len(expected) % len(ranks)]
            up, down = (found := peft_pair(stem, module.weight.shape, rank, len(expected))).values()
            tensors |= found
            expected[f"{component}.{path}"] = up.flatten(1) @ down.flatten(1)
            if biases and not in_encoder and module.bias is not None and len(expected) % 3:
                expected[f"{component}.{path}.bias"] = randn(len(expected), len(up))
                tensors[f"{stem}.lora_B.bias"] = expected[f"{component}.{path}.bias"]
    # Models this small lack the widths that tell some families apart.
    return as_family(from_state_dict(tensors), families()[family]), expected


def is_applied(family, path, expected):
    found = pipelines().loaded(family, path)
    same = found is not None and found.keys() == expected.keys()
    same = same and all(found[key].shape == x.shape for key, x in expected.items())
    return same and all(error(found[key], x.double()) < 1e-4 for key, x in expected.items())


def verdict(family, path):
    files = readings(read_manifest(path), base=BaseModel(family))
    found = judge(files, "diffusers").verdict()
    return found | {"loads": keys_load(found)}


@pytest.mark.parametrize("family", FAMILIES)
def test_converting_for_diffusers_gives_every_layer_its_change(family, tmp_path):
    lora, expected = sample(
        family, encoders=True, biases=family in ("Flux", "Wan", "SD3"), ranks=(1, 2, 3)
    )
    assert lora.layers.keys() - families()[family].paths.keys() <= {
        *filter(lambda x: "text_enc" in x, lora.layers)
    }
    native = as_family(from_state_dict(to_state_dict(lora, dialect="comfy")), families()[family])
    ls.save(ls.convert(native, loader="diffusers"), path := tmp_path / "out.safetensors")
    assert is_applied(family, path, expected)
    assert verdict(family, path)["loads"]


def respelled(tensors, *, to_peft=False, alpha=None):
    """With the other pair of endings, or with another alpha at the same strength, or with none."""
    tensors = {key: x.clone() for key, x in tensors.items() if not key.endswith(".alpha")}
    for key in [key for key in tensors if alpha and key.endswith("lora_down.weight")]:
        tensors[key] *= len(tensors[key]) / alpha
        tensors[key.replace("lora_down.weight", "alpha")] = torch.tensor(alpha)
    if to_peft:
        return {
            k.replace("lora_up", "lora_B").replace("lora_down", "lora_A"): x
            for k, x in tensors.items()
        }
    return tensors


def variants(family):
    """Files that all stand for one change, good and broken, by a name for each."""
    lora, expected = sample(family, blocks_only=True, ranks=(1, 2, 2))
    native, flat = (to_state_dict(lora, dialect=x) for x in ("comfy", "kohya"))
    own = to_state_dict(lora, dialect="diffusers")
    first = min(flat).partition(".")[0]
    files = {"dialect": own, "bare": {k.partition(".")[2]: x for k, x in own.items()}}
    files["native"], files["native alpha"] = respelled(native), respelled(native, alpha=4.0)
    files["native A"] = respelled(native, to_peft=True)
    files["native A alpha"] = respelled(native, to_peft=True, alpha=4.0)
    files["flat"], files["flat alpha"] = respelled(flat), respelled(flat, alpha=4.0)
    files["flat alpha of rank"] = files["flat"] | {
        key.replace("lora_down.weight", "alpha"): torch.tensor(float(len(x)))
        for key, x in flat.items()
        if key.endswith("lora_down.weight")
    }
    files["two prefixes"] = {k: x for k, x in flat.items() if k.startswith(f"{first}.")} | {
        k: x for k, x in native.items() if not k.replace(".", "_")[16:].startswith(f"{first[10:]}_")
    }
    yield from ((name, tensors, expected) for name, tensors in files.items())
    lora, expected = sample(family, encoders=True)
    yield "all native", respelled(to_state_dict(lora, dialect="comfy"), to_peft=True), expected
    yield "all flat", to_state_dict(lora, dialect="kohya"), expected


@pytest.mark.filterwarnings("ignore:The following alpha_pattern keys")
@pytest.mark.parametrize("family", FAMILIES)
def test_a_verdict_is_what_diffusers_does(family, tmp_path):
    wrong, answers = {}, set()
    for name, tensors, expected in variants(family):
        if (family in FULL_WIDTH_ONLY and name.startswith("all")) or (
            family == "Lumina 2" and name in ("native A", "dialect")
        ):
            continue
        path = tmp_path / "in.safetensors"
        save_file({key: x.clone() for key, x in tensors.items()}, path)
        said = verdict(family, path)
        answers.add(said["loads"])
        if said["loads"] is not None and said["loads"] != is_applied(family, path, expected):
            wrong[name] = said["problems"]
    assert wrong == {} and answers != {None}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("family", ["SD 1 or 2", "Flux", "Wan", "Qwen-Image", "Z-Image"])
def test_check_never_says_the_opposite_of_diffusers_about_a_spoiled_file(family, tmp_path):
    lora, expected = sample(family, blocks_only=True)
    model = next(iter(pipelines().components(family).values())).state_dict()
    own = to_state_dict(ls.convert(lora, loader="diffusers"))
    files = [to_state_dict(lora, dialect="kohya")] + [own] * (family != "SD 1 or 2")
    wrong, answers = {}, set()
    for seed in range(40):
        path = spoiled(files[seed // 4 % len(files)], tmp_path, seed)
        said = ls.check(path, "diffusers", model=model)["loaders"]["diffusers"]
        # A stray key fails, even if all the other keys are applied.
        really = seed % 4 != 2 and is_applied(family, path, expected)
        if said["loads"] is (not really):
            wrong[path.name] = said["problems"]
        answers.add(said["loads"])
    assert wrong == {} and answers >= {True, False}


@pytest.mark.parametrize("family", ["SD 1 or 2", "SDXL"])
@pytest.mark.parametrize("dialect", [None, "diffusers"])
def test_a_rank_for_each_layer_has_the_same_strength_in_diffusers(family, dialect, tmp_path):
    lora, expected = sample(family, blocks_only=True, encoders=True, ranks=(1, 2, 2, 3))
    kohya = from_state_dict(respelled(to_state_dict(lora, dialect="kohya"), alpha=4.0))
    report = ls.save(kohya, path := tmp_path / "out.safetensors", dialect=dialect)
    assert is_applied(family, path, expected) and report["warnings"] == []


def test_a_kohya_wan_file_still_loads_when_a_layer_is_dropped(tmp_path):
    lora, expected = sample("Wan", blocks_only=True)
    kohya = from_state_dict(to_state_dict(lora, dialect="kohya"))
    less = replace(kohya, layers={k: x for k, x in kohya.layers.items() if k != "blocks.1.ffn.2"})
    del expected["transformer.blocks.1.ffn.net.2"]
    report = ls.save(less, path := tmp_path / "out.safetensors")
    assert is_applied("Wan", path, expected) and report["warnings"] == []
    assert keys_load(ls.check(path, "comfyui")["loaders"]["comfyui"])
    # Asked for by name, the dialect stays, and the report says what that costs.
    report = ls.save(less, path, dialect="kohya", force=True)
    assert pipelines().loaded("Wan", path) is None
    assert "loads worse in diffusers" in report["warnings"][0]


def test_kohya_wan_merged_with_a_distillation_file_has_one_prefix(tmp_path):
    lora, expected = sample("Wan", blocks_only=True)
    other = pair("diffusion_model.text_embedding.0", (16, 12))
    other |= {"diffusion_model.blocks.0.norm3.diff": randn(0, 16)}
    other |= {"diffusion_model.blocks.0.diff_m": randn(1, 1, 6, 16)}
    merged, _ = ls.merge(
        [from_state_dict(to_state_dict(lora, dialect="kohya")), from_state_dict(other)]
    )
    ls.save(merged, path := tmp_path / "out.safetensors")
    assert all(key.startswith("diffusion_model.") for key in read_manifest(path).shapes)
    up, down = list(other.values())[:2]
    expected["transformer.condition_embedder.text_embedder.linear_1"] = up @ down
    assert is_applied("Wan", path, expected)


@pytest.mark.parametrize(
    ("family", "in_comfyui"), [("Flux.2", True), ("Wan", False), ("Flux", False)]
)
def test_the_diffusers_dialect_loads_in_diffusers(family, in_comfyui, tmp_path):
    """With modulation, with `patch_embedding`, and with biases."""
    lora, expected = sample(family, biases=family == "Flux")
    if family == "Flux.2":
        # diffusers converts this one wrongly, so that only its own form is right.
        lora = replace(lora, layers={k: x for k, x in lora.layers.items() if "adaLN" not in k})
        del expected["transformer.norm_out.linear"]
    native = from_state_dict(to_state_dict(lora, dialect="comfy"))
    report = ls.save(native, path := tmp_path / "out.safetensors", dialect="diffusers")
    assert is_applied(family, path, expected)
    assert keys_load(ls.check(path, "comfyui")["loaders"]["comfyui"]) == in_comfyui
    assert any("loads worse in ComfyUI" in x for x in report["warnings"]) != in_comfyui


def in_peft(family, folder):
    import peft

    model = copy.deepcopy(pipelines().components(family)["transformer"])
    try:
        found = pipelines().changes(peft.PeftModel.from_pretrained(model, folder), "default")
    except (ValueError, RuntimeError):
        return None
    return {key.replace("base_model.model", "transformer"): x for key, x in found.items()}


@pytest.mark.filterwarnings("ignore:.*adapter keys")
@pytest.mark.parametrize("fault", [None, "target", "prefix", "adapter name", "rank"])
def test_a_verdict_is_what_peft_does(fault, tmp_path):
    from safetensors.torch import load_file

    lora, expected = sample("Flux", ranks=(1, 2))
    native = from_state_dict(to_state_dict(lora, dialect="kohya"))
    ls.save(ls.convert(native, loader="peft"), folder := tmp_path / "out")
    weights, settings = folder / "adapter_model.safetensors", folder / "adapter_config.json"
    config, tensors = json.loads(settings.read_text()), load_file(weights)
    change = {
        "prefix": ("base_model.model.proj_out", "proj_out"),
        "adapter name": (".weight", ".mine.weight"),
    }
    tensors = {key.replace(*change.get(fault, ("", ""))): x.clone() for key, x in tensors.items()}
    config["target_modules"] = [
        x for x in config["target_modules"] if fault != "target" or x != "x_embedder"
    ]
    config["r"] += fault == "rank"
    weights.unlink()
    save_file(tensors, weights)
    settings.write_text(json.dumps(config))
    found = in_peft("Flux", folder) or {}
    whole = found.keys() == expected.keys() and all(
        error(found[k], x.double()) < 1e-4 for k, x in expected.items()
    )
    assert whole == (fault is None) == keys_load(ls.check(folder, "peft")["loaders"]["peft"])
