"""Small diffusers models built from configurations, and what their LoRA loaders do to them."""

# ruff: noqa: C408  (keywords read better than quoted names here)
import copy
import logging
import re
from functools import cache

import diffusers
import torch
import transformers
from diffusers import loaders

_UNET = dict(block_out_channels=(8, 16, 16, 16), norm_num_groups=4, cross_attention_dim=12)
_UNET |= dict(attention_head_dim=2, sample_size=8)
_XL = _UNET | dict(block_out_channels=(8, 16, 16), transformer_layers_per_block=(1, 2, 2))
_XL |= dict(down_block_types=("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"))
_XL |= dict(up_block_types=("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"))
_XL |= dict(use_linear_projection=True)
_HEADS = dict(num_layers=2, attention_head_dim=8, num_attention_heads=2)
_FLUX = _HEADS | dict(num_single_layers=1, joint_attention_dim=12, in_channels=4)
_COSMOS = _HEADS | dict(attention_head_dim=12, text_embed_dim=12, adaln_lora_dim=4)
_COSMOS |= dict(extra_pos_embed_type=None)
_LUMINA = dict(hidden_size=24, num_layers=2, num_refiner_layers=1, num_attention_heads=3)

# By family: the loader, the model and its configuration.
MODELS = {
    "SD 1 or 2": ("StableDiffusion", "UNet2DConditionModel", _UNET),
    "SDXL": ("StableDiffusionXL", "UNet2DConditionModel", _XL),
    "Flux": ("Flux", "FluxTransformer2DModel", _FLUX | dict(pooled_projection_dim=12)),
    "Flux.2": ("Flux2", "Flux2Transformer2DModel", _FLUX),
    "Chroma": ("Flux", "ChromaTransformer2DModel", _FLUX | dict(approximator_hidden_dim=8)),
    "SD3": (
        "SD3",
        "SD3Transformer2DModel",
        _HEADS | dict(joint_attention_dim=12, caption_projection_dim=16, pos_embed_max_size=8),
    ),
    "Wan": ("Wan", "WanTransformer3DModel", _HEADS | dict(ffn_dim=24, text_dim=12)),
    "Qwen-Image": (
        "QwenImage",
        "QwenImageTransformer2DModel",
        _HEADS | dict(joint_attention_dim=12, axes_dims_rope=(2, 2, 4)),
    ),
    "LTX-Video": (
        "LTXVideo",
        "LTXVideoTransformer3DModel",
        _HEADS | dict(cross_attention_dim=16, caption_channels=12),
    ),
    "HunyuanVideo": (
        "HunyuanVideo",
        "HunyuanVideoTransformer3DModel",
        _HEADS | dict(num_single_layers=1, num_refiner_layers=1, text_embed_dim=12),
    ),
    "Lumina 2": ("Lumina2", "Lumina2Transformer2DModel", _LUMINA | dict(num_kv_heads=1)),
    "Anima": ("Anima", "CosmosTransformer3DModel", _COSMOS),
    "Z-Image": (
        "ZImage",
        "ZImageTransformer2DModel",
        dict(dim=24, n_layers=2, n_refiner_layers=1, n_heads=3, n_kv_heads=3, cap_feat_dim=12)
        | dict(axes_dims=[2, 2, 4]),
    ),
    "Cosmos Predict2": ("Cosmos", "CosmosTransformer3DModel", _COSMOS),
    "AuraFlow": (
        "AuraFlow",
        "AuraFlowTransformer2DModel",
        dict(num_mmdit_layers=1, num_single_dit_layers=1, attention_head_dim=8)
        | dict(num_attention_heads=2, joint_attention_dim=12, caption_projection_dim=16),
    ),
    "CogVideoX": (
        "CogVideoX",
        "CogVideoXTransformer3DModel",
        _HEADS | dict(time_embed_dim=4, text_embed_dim=12, sample_width=4, sample_height=4),
    ),
    "Ernie Image": (
        "ErnieImage",
        "ErnieImageTransformer2DModel",
        dict(hidden_size=16, num_attention_heads=2, num_layers=1, ffn_hidden_size=24)
        | dict(text_in_dim=12),
    ),
    "HiDream": (
        "HiDreamImage",
        "HiDreamImageTransformer2DModel",
        _HEADS
        | dict(num_layers=1, num_single_layers=1, patch_size=2, caption_channels=[12, 12])
        | dict(text_emb_dim=12, num_routed_experts=2),
    ),
    "Kandinsky 5": (
        "Kandinsky",
        "Kandinsky5Transformer3DModel",
        dict(in_text_dim=12, in_text_dim2=12, time_dim=4, model_dim=16, ff_dim=24)
        | dict(num_text_blocks=1, num_visual_blocks=1, axes_dims=(2, 2, 4)),
    ),
    "Krea 2": (
        "Krea2",
        "Krea2Transformer2DModel",
        _HEADS
        | dict(num_layers=1, num_key_value_heads=1, intermediate_size=24, text_hidden_dim=16)
        | dict(text_num_attention_heads=2, text_num_key_value_heads=2, text_intermediate_size=24)
        | dict(num_layerwise_text_blocks=1, num_refiner_text_blocks=1, axes_dims_rope=(2, 2, 4)),
    ),
    "LTX-2": (
        "LTX2",
        "LTX2VideoTransformer3DModel",
        _HEADS
        | dict(num_layers=1, cross_attention_dim=16, caption_channels=12)
        | dict(audio_num_attention_heads=2, audio_attention_head_dim=4)
        | dict(audio_cross_attention_dim=8),
    ),
    "MiniMax H3": (
        "MiniMaxH3",
        "MiniMaxH3Transformer3DModel",
        dict(num_attention_heads=7, attention_head_dim=8, hidden_size=42, ffn_dim=112)
        | dict(num_layers=1, num_refiner_layers=1, text_dim=12)
        | dict(time_embed_hidden_dim=42, time_embed_dim=21),
    ),
}
_CLIP = dict(hidden_size=12, intermediate_size=20, num_hidden_layers=2, num_attention_heads=2)
# No model is run, so a UNet needs only a few of its blocks. That keeps the tests quick.
_UNUSED = re.compile(r"(down|up)_blocks.([023]|1.(resnets|attentions).[12])|mid_block.resnets.1")
_WITH_CLIP = {"SD 1 or 2": 1, "SDXL": 2, "Flux": 1, "SD3": 2}


@cache
def components(family):
    """The models of a pipeline, by their names in it. They are never changed."""
    torch.manual_seed(0)
    _, kind, config = MODELS[family]
    name = "unet" if "UNet" in kind else "transformer"
    clips = {
        "text_encoder": transformers.CLIPTextModel,
        "text_encoder_2": transformers.CLIPTextModelWithProjection,
    }
    settings = transformers.CLIPTextConfig(**_CLIP, vocab_size=8, bos_token_id=0, eos_token_id=1)
    encoders = {x: clip(settings) for x, clip in [*clips.items()][: _WITH_CLIP.get(family, 0)]}
    model = getattr(diffusers, kind)(**config)
    for path in [path for path, _ in model.named_modules() if _UNUSED.fullmatch(path)]:
        model.set_submodule(path, torch.nn.Identity())
    return {name: model, **encoders}


def loaded(family, path):
    """The change that `load_lora_weights` makes to each weight and bias; None if it raises.

    Its keys are a component's name and the path in it.
    """
    models = copy.deepcopy(components(family))
    mixin = getattr(loaders, f"{MODELS[family][0]}LoraLoaderMixin")
    attributes = {"text_encoder": None, "hf_device_map": None, "components": models, **models}
    pipeline = type("Pipeline", (mixin,), attributes)()
    logging.disable(logging.ERROR)
    try:
        pipeline.load_lora_weights(path.parent, weight_name=path.name, adapter_name="lora")
        return {
            f"{name}.{key}": change
            for name, model in models.items()
            for key, change in changes(model, "lora").items()
        }
    except Exception:  # its converters raise whatever they run into
        return None
    finally:
        logging.disable(logging.NOTSET)


def changes(model, adapter):
    """What the PEFT layers of a model add to its weights and biases."""
    found = {}
    for path, module in model.named_modules():
        if adapter in getattr(module, "lora_B", ()):
            up, down = module.lora_B[adapter], module.lora_A[adapter]
            scale, path = module.scaling[adapter], path.removeprefix("text_model.")
            found[path] = scale * (up.weight.flatten(1) @ down.weight.flatten(1)).detach().cpu()
            if up.bias is not None:
                found[f"{path}.bias"] = scale * up.bias.detach().cpu()
    return {key: change for key, change in found.items() if change.any()}
