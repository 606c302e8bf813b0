"""Runs inside ComfyUI: what its own key maps and patch code make of a LoRA and of our output.

The models are full-size on the meta device, for their names and shapes. The weights that are
patched have those shapes shrunk, as the LoRAs have.
"""

import gc
import math
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import comfy.lora
import comfy.supported_models
import host_models
from layouts import SHRINK, every_kind, filled, pair, peft_pair, randn, shrunk, thinned

from lora_spectra.lora.families import DIALECTS
from lora_spectra.lora.families.family import families
from lora_spectra.lora.files.loading import from_state_dict
from lora_spectra.lora.operations.check import check
from lora_spectra.lora.operations.convert import convert
from lora_spectra.lora.operations.extract import extract
from lora_spectra.lora.operations.merge.merging import merge
from lora_spectra.lora.operations.resize import resize
from lora_spectra.lora.operations.save import to_state_dict
from lora_spectra.nodes.host.models import describe

_WITH_ENCODERS = ("SD15", "SD20", "SDXL", "SDXLRefiner", "Flux", "SD3")


@cache
def _model(name):
    """The key map, with offsets shrunk, and every weight's shrunk shape."""
    key_map, shapes = host_models.denoiser(name)
    encoder_map, encoder_shapes = ({}, {})
    if name in _WITH_ENCODERS:
        encoder_map, encoder_shapes = host_models.text_encoders(name)
    key_map = key_map | encoder_map
    for stem, target in key_map.items():
        if isinstance(target, tuple) and target[1]:
            key_map[stem] = (target[0], tuple(n // SHRINK for n in target[1]), *target[2:])
    return key_map, {key: shrunk(shape) for key, shape in (shapes | encoder_shapes).items()}


@cache
def base_weight(*shape):
    return randn(0, *shape)


def changes_of(tensors, key_map, shapes):
    """What patching does to each weight. ComfyUI logs any key that it does not take."""
    patches = {}
    loaded = host_models.load_lora(tensors, key_map)
    for target, found in loaded.items():
        key, offset, function = (*target, None)[:3] if isinstance(target, tuple) else (target,) * 3
        offset, function = (offset, function) if isinstance(target, tuple) else (None, None)
        patches.setdefault(key, []).append((1.0, found, 1.0, offset, function))
    changes = {}
    for key, found in patches.items():
        base = base_weight(*shapes[key])
        patched = comfy.lora.calculate_weight(found, base.clone(), key)
        changes[key] = patched - base if patched.shape == base.shape else patched
    return changes


def _distance(found, expected):
    if found.keys() != expected.keys():
        return f"other weights: {sorted(found.keys() ^ expected.keys())[:4]}"
    return max(float((found[key] - x).norm() / x.norm()) for key, x in expected.items())


def _outputs(tensors, dialects=DIALECTS):
    lora = from_state_dict(tensors)
    yield "as it was", to_state_dict(lora)
    yield "resized", to_state_dict(resize(lora, rank=4096)[0])
    for dialect in dialects:
        yield dialect, to_state_dict(lora, dialect=dialect)


def _compare(tensors, model, meaning=None):
    expected = changes_of(meaning or tensors, *_model(model))
    return {how: _distance(changes_of(x, *_model(model)), expected) for how, x in _outputs(tensors)}


def _layout(data, name, model, renames):
    """`renames` makes a layout that ComfyUI does not load into one that it does."""
    # ComfyUI ignores LyCORIS's `.scalar`, which we apply.
    tensors = {k: v for k, v in thinned(filled(Path(data), name)).items() if ".scalar" not in k}
    meaning = {}
    for key, tensor in tensors.items():
        for old, new in renames:
            key = key.replace(old, new)
        meaning[key] = tensor
    return _compare(tensors, model, meaning)


def _all_layers(model, prefixes, seed=0):
    """A layer for every matrix, under the names in ComfyUI's map that start as given."""
    key_map, shapes = _model(model)
    tensors, taken = {}, set()
    for stem, target in sorted(key_map.items()):
        key, offset = target[:2] if isinstance(target, tuple) else (target, None)
        shape = [offset[2], *shapes[key][1:]] if offset else shapes[key]
        prefix = next((prefix for prefix in prefixes if stem.startswith(prefix)), None)
        native = prefix in ("diffusion_model.", "lora_unet_")
        if (
            prefix is None
            or not key.endswith(".weight")
            or len(shape) < 2
            or (key, offset) in taken
        ):
            continue
        own = key.removeprefix("diffusion_model.").removesuffix(".weight")
        if native and stem.replace(".", "_") != (prefix + own).replace(".", "_"):
            continue
        # ComfyUI's map of Flux holds the diffusers names of both its versions.
        other = ("linear_in", "linear_out", "to_qkv_mlp_proj")
        second = any(part in stem for part in other) or (
            "single_" in stem and stem.replace("_to_", ".to_").endswith(".to_out")
        )
        first = any(part in stem for part in ("net", "proj_mlp", "time_text", "class_embedding"))
        first = first or ("single_" in stem and not second)
        if not native and (second if model != "Flux2" else first):
            continue
        if "class_embedding" in stem or (model == "Krea2" and stem.endswith("to_out")):
            continue
        taken.add((key, offset))
        make = peft_pair if prefix == "transformer." else pair
        tensors |= make(stem, shape, 2, seed + len(taken))
    return thinned(tensors)


def _merged(model, inputs, weights=(0.7, -1.3)):
    parts = [changes_of(tensors, *_model(model)) for tensors in inputs]
    results = {}
    for order in (1, -1):
        loras = [from_state_dict(tensors) for tensors in inputs][::order]
        tensors = to_state_dict(merge(loras, list(weights[::order]))[0])
        expected = {
            key: sum(w * part[key] for w, part in zip(weights, parts, strict=True) if key in part)
            for key in {key for part in parts for key in part}
        }
        results[order] = _distance(changes_of(tensors, *_model(model)), expected)
    return results


def _kinds():
    # ComfyUI's own patch code fails on a LoKr with a core.
    tensors = {key: tensor for key, tensor in every_kind().items() if "lokr_core" not in key}
    lora = from_state_dict(tensors)
    shapes = {
        name: [x.shape[0], x.shape[1] // math.prod(x.kernel), *x.kernel]
        for name, x in lora.layers.items()
    }
    for name, axis in (("plain", 0), ("conv", 1), ("loha", 1), ("lokr_inner", 0)):
        size = [n if i == axis else 1 for i, n in enumerate(shapes[name])]
        tensors[f"diffusion_model.{name}.dora_scale"] = 1 + randn(1, *size).abs()
    tensors |= {
        "diffusion_model.norm.w_norm": randn(2, 5),
        "diffusion_model.norm.b_norm": randn(3, 5),
    }
    tensors |= {"diffusion_model.plain.diff_b": randn(4, 12)}
    shapes = {f"{name}.weight": shape for name, shape in (shapes | {"norm": [5]}).items()}
    key_map = {p + key[:-7]: key for key in shapes for p in ("diffusion_model.", "lora_unet_")}
    shapes |= {"norm.bias": [5], "plain.bias": [12]}
    expected = changes_of(tensors, key_map, shapes)
    return {
        how: _distance(changes_of(x, key_map, shapes), expected) for how, x in _outputs(tensors)
    }


def _extracted():
    """An SDXL checkpoint's own keys against ComfyUI's reading of that checkpoint."""
    key_map, shapes = _model("SDXL")
    config = comfy.supported_models.SDXL(comfy.supported_models.SDXL.unet_config)
    weights = {
        key: randn(n, *shape)
        for n, (key, shape) in enumerate(thinned(shapes).items())
        if key.startswith("diffusion_model.")
        or (key.startswith("clip_") and ".transformer." in key)
    }
    # ComfyUI's conversion to a checkpoint needs every block of the encoders.
    weights |= {key: randn(len(key), *shapes[key]) for key in shapes if ".text_model." in key}
    del weights["clip_l.transformer.text_projection.weight"]  # no checkpoint has it
    encoders = {key: x for key, x in weights.items() if key.startswith("clip_")}
    tuned = config.process_clip_state_dict_for_saving(encoders)
    tuned |= {f"model.{key}": x for key, x in weights.items() if key.startswith("diffusion_model.")}
    lora, _ = extract({key: 0 * x for key, x in tuned.items()}, tuned, rank=4096)
    return {"extracted": _distance(changes_of(to_state_dict(lora), key_map, shapes), weights)}


def _unknown_model():
    """With every family forgotten, a MODEL's own key map must do their work."""
    small = {"hidden_size": 128, "num_heads": 1, "depth": 1, "depth_single_blocks": 1}
    with patch.dict(host_models.SETTINGS, {"Flux/small": host_models.SETTINGS["Flux"] | small}):
        model = describe(SimpleNamespace(model=host_models.build("Flux/small"))).model
        key_map, shapes = host_models.denoiser("Flux/small")
    block = "transformer.transformer_blocks.0"
    apart = peft_pair(f"{block}.attn.to_k", (128, 128)) | peft_pair(
        f"{block}.attn.to_v", (128, 128), seed=1
    )
    apart |= peft_pair(f"{block}.ff.net.2", (128, 512))
    apart |= peft_pair("transformer.norm_out.linear", (256, 128))  # with its halves swapped
    fused = pair("lora_unet_double_blocks_0_img_attn_qkv", (384, 128), seed=2)
    fused |= pair("lora_unet_double_blocks_0_img_mlp_2", (128, 512), seed=3)
    dead = {key.replace("lora_unet_", "lycoris_"): x for key, x in fused.items()}
    expected = changes_of(apart, key_map, shapes)
    for key, change in changes_of(fused, key_map, shapes).items():
        expected[key] = expected[key] + change
    with patch.dict(families(), clear=True):
        loras = [from_state_dict(x) for x in (apart, dead)]
        verdicts = [check(x, "comfyui", model=model)["loaders"]["comfyui"]["loads"] for x in loras]
        assert verdicts == [True, False] and not model.family
        merged = to_state_dict(merge([convert(x, model=model) for x in loras])[0])
    return {"merged": _distance(changes_of(merged, key_map, shapes), expected)}


def run(data, layouts, spellings, layout_merges):
    """The distance of each output's changes from the input's, or what else differs."""
    gc.disable()  # it would walk through all models again and again
    results = {"kinds": _kinds(), "extracted": _extracted(), "unknown": _unknown_model()}
    for name, (model, *renames) in layouts.items():
        results[name] = _layout(data, name, model, renames)
    for model, variants in spellings.items():
        inputs = [_all_layers(model, x, 10_000 * seed) for seed, x in enumerate(variants)]
        for prefixes, tensors in zip(variants, inputs, strict=True):
            assert len(tensors) > 50, (model, prefixes)
            results[f"{model} {prefixes[0]}"] = _compare(tensors, model)
        results[f"{model} merged"] = _merged(model, [inputs[0], inputs[-1]])
    for model, *names in layout_merges:
        inputs = [thinned(filled(Path(data), name, seed)) for seed, name in enumerate(names)]
        results[" + ".join(names)] = _merged(model, inputs)
    return results
