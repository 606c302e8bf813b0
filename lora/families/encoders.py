"""The names of text encoders' layers."""

import re

from ..core.spelling import Style
from .family import Family, flat

PREFIX = "text_encoders."
_STEM = re.compile(
    r"lora_(?:prior_)?te(\d?)_(.+)"
    r"|(?:base_model\.model\.)?text_encoder(?:_(\d))?\.(?:base_model\.model\.)?(.+)"
)
_CLIP_NAME = re.compile(r"text_encoders\.clip_([lgh])\.transformer\.(.+)")
_CLIP = re.compile(r"text_model_encoder_layers_(\d+)_(self_attn|mlp)_((?:[qkv]|out)_proj|fc[12])")
_T5 = re.compile(r"encoder_block_(\d+)_layer_(\d)_(SelfAttention|DenseReluDense)_(\w+)")


def is_text_encoder(name: str) -> bool:
    return name.startswith(PREFIX)


def read(stem: str) -> tuple[str, bool] | None:
    """A text encoder layer's name and whether ComfyUI takes this stem; None for other layers."""
    if is_text_encoder(stem):
        # Trainers' keys do not tell SD2's encoder from SD1's, so the names do not either.
        clip = _clip(stem)
        return stem.replace("clip_h", "clip_l", 1) if clip else stem, True
    if not (match := _STEM.fullmatch(stem)):
        return None
    index, path = match[1] or match[3] or "1", match[2] or match[4]
    if (layer := _CLIP.fullmatch(flat(path))) and index in "12":
        encoder = "clip_l" if index == "1" else "clip_g"
        path = layer.expand(r"text_model.encoder.layers.\1.\2.\3")
        return f"{PREFIX}{encoder}.transformer.{path}", "base_model" not in stem
    if (layer := _T5.fullmatch(flat(path))) and (index != "1" or stem.startswith("lora_te1")):
        path = layer.expand(r"encoder.block.\1.layer.\2.\3.\4")
        return f"{PREFIX}t5xxl.transformer.{path}", stem.startswith("lora_")
    return f"{PREFIX}te{index}.{path}", True


def write(name: str, stem: str | None, style: Style, family: Family | None) -> str:
    """The stem in this style. `stem` is the present one, if ComfyUI takes that."""
    if not (clip := _clip(name)):
        return stem or name
    second, path = clip[1] == "g", clip[2]
    if style.diffusers and not style.prefix.endswith("_"):
        return f"text_encoder{'_2' if second else ''}.{path}"
    if stem and stem.startswith("lora_" if style.prefix.endswith("_") else ("lora_", PREFIX)):
        return stem
    numbered = family and family.name not in ("SD 1 or 2", "SDXL refiner")
    return f"lora_te{'2' if second else '1' if numbered else ''}_{flat(path)}"


def _clip(name: str) -> re.Match[str] | None:
    match = _CLIP_NAME.fullmatch(name)
    return match if match and _CLIP.fullmatch(flat(match[2])) else None
