"""ComfyUI's own key maps take every key that we write, and patch the weights as the input does."""

import host
import pytest
from needs import ROOT

_XLABS = [
    ("double_blocks", "diffusion_model.double_blocks"),
    *[(f"processor.{part}_lora1.", f"img_attn.{part}.lora_") for part in ("qkv", "proj")],
    *[(f"processor.{part}_lora2.", f"txt_attn.{part}.lora_") for part in ("qkv", "proj")],
]
_WAN = [("lycoris_", "lora_unet_"), ("attn1", "self_attn"), ("attn2", "cross_attn")]
# The model, and what would make ComfyUI load a layout that it does not load as it is.
LAYOUTS = {
    "sd15-kohya": ["SD15"],
    "sdxl-kohya": ["SDXL"],
    "sdxl-lycoris-loha": ["SDXL"],
    "flux-kohya": ["Flux"],
    "flux-kohya-te1": ["Flux"],
    "flux-diffusers": ["Flux"],
    "flux-diffusers-all-linear": ["Flux"],
    "flux-aitoolkit": ["Flux"],
    "flux-onetrainer-dora": ["Flux"],
    "flux-control": ["Flux"],
    "flux-xlabs": ["Flux", *_XLABS],
    "flux2-klein-kohya": ["Flux2"],
    "wan-kohya": ["WAN21_I2V"],
    "wan-peft": ["WAN22_T2V"],
    "wan-simpletuner-lokr": ["WAN21_I2V", *_WAN, ("to_out_0", "o"), ("to_", "")],
    "qwen-image-bare": ["QwenImage"],
    "qwen-image-loha-dora": ["QwenImage", ("lora_transformer_", "lora_unet_")],
    "z-image-aitoolkit": ["ZImage"],
    "krea2-kohya": ["Krea2"],
    "krea2-lokr": ["Krea2"],
}
_NATIVE = ["lora_unet_", "lora_te"], ["diffusion_model.", "text_encoders."]
# LoRAs on every matrix of a model, named from ComfyUI's map. The first and last are merged.
SPELLINGS = {
    "SD15": [*_NATIVE, ["unet.", "text_encoder."]],
    "SD20": [["lycoris_", "lora_te_"], _NATIVE[1]],
    "SDXL": [*_NATIVE, ["unet.", "text_encoder.", "text_encoder_2."]],
    "SDXLRefiner": [["lycoris_", "lora_te_"], ["diffusion_model."]],
    "Flux": [*_NATIVE, ["lora_transformer_"], ["transformer.", "text_encoder."]],
    "Flux2": [*_NATIVE, ["transformer."]],
    "SD3": [*_NATIVE, ["base_model.model."], ["transformer."]],
    "QwenImage": [*_NATIVE, ["transformer."]],
    "WAN21_I2V": list(_NATIVE),
    "ZImage": [*_NATIVE, ["transformer."]],
    "Krea2": [*_NATIVE, ["transformer."]],
}
MERGES = [
    ("Flux", "flux-kohya", "flux-diffusers"),
    ("Flux", "flux-kohya-te1", "flux-diffusers-all-linear"),
    ("SDXL", "sdxl-kohya", "sdxl-lycoris-loha"),
    ("Krea2", "krea2-kohya", "krea2-lokr"),
]
CASES = [
    "kinds",
    "extracted",
    "unknown",
    *LAYOUTS,
    *(f"{model} {x[0]}" for model, variants in SPELLINGS.items() for x in variants),
    *(f"{model} merged" for model in SPELLINGS),
    *(" + ".join(names) for _, *names in MERGES),
]


@pytest.fixture(scope="module")
def distances(data):
    script = ROOT / "tests" / "support" / "host_patches.py"
    return host.call(script, "run", data, LAYOUTS, SPELLINGS, MERGES)


@pytest.mark.parametrize("case", CASES)
def test_patched_weights_are_the_inputs(distances, case):
    assert distances[case] == pytest.approx(dict.fromkeys(distances[case], 0), abs=1e-4)
