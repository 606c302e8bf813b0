"""Runs inside ComfyUI: each of its model classes on the meta device, with its LoRA key map.

The settings are those that ComfyUI would detect in a released checkpoint of the model.
"""

# ruff: noqa: C408  (keywords read better than quoted names here)
import re
from functools import cache
from unittest.mock import patch

import comfy.lora
import comfy.lora_convert
import comfy.supported_models
import comfy.text_encoders.gpt_oss
import torch
from comfy.text_encoders import flux, hidream, lt, newbie, ovis


def _unet(down, middle, blocks=2, **more):
    return {
        **{"use_checkpoint": False, "image_size": 32, "in_channels": 4, "out_channels": 4},
        **{"use_spatial_transformer": True, "legacy": False, "transformer_depth_middle": middle},
        "num_res_blocks": [blocks] * len(down),
        "channel_mult": [1, 2, 4, 4][: len(down)],
        "transformer_depth": [depth for depth in down for _ in range(blocks)],
        "transformer_depth_output": [depth for depth in down for _ in range(blocks + 1)],
        "num_classes": "sequential",
        **more,
    }


_SD = _unet([1, 1, 1, 0], 1, num_classes=None)
_VIDEO_UNET = _unet([1, 1, 1, 0], 1, extra_ff_mix_layer=True, use_spatial_context=True)
_VIDEO_UNET |= dict(merge_strategy="learned_with_images", merge_factor=0.0)
_VIDEO_UNET |= dict(video_kernel_size=[3, 1, 1], disable_temporal_crossattention=False)
_FLUX = dict(hidden_size=3072, num_heads=24, theta=10000, txt_ids_dims=[], in_channels=16)
_FLUX |= dict(out_channels=16, patch_size=2, vec_in_dim=768, depth=19, depth_single_blocks=38)
_FLUX |= dict(context_in_dim=4096, mlp_ratio=4.0, qkv_bias=True, axes_dim=[16, 56, 56])
_FLUX2 = _FLUX | dict(in_channels=128, out_channels=128, patch_size=1, vec_in_dim=None, depth=5)
_FLUX2 |= dict(context_in_dim=7680, mlp_ratio=3.0, depth_single_blocks=20, qkv_bias=False)
_FLUX2 |= dict(axes_dim=[32] * 4, global_modulation=True, mlp_silu_act=True, ops_bias=False)
_CHROMA = _FLUX | dict(in_channels=64, out_channels=64, in_dim=64, out_dim=3072, hidden_dim=5120)
_CHROMA |= dict(n_layers=5, vec_in_dim=None)
_RADIANCE = _CHROMA | dict(in_channels=3, out_channels=3, patch_size=16, nerf_hidden_size=64)
_RADIANCE |= dict(nerf_mlp_ratio=4, nerf_depth=4, nerf_max_freqs=8, nerf_tile_size=512)
_RADIANCE |= dict(nerf_final_head_type="conv", nerf_embedder_dtype=None, use_x0=False)
_RADIANCE |= dict(use_sequential_txt_ids=False)
_HUNYUAN = {key: value for key, value in _FLUX.items() if key != "txt_ids_dims"}
_HUNYUAN |= dict(patch_size=[1, 2, 2], depth=20, depth_single_blocks=40, guidance_embed=True)
_HUNYUAN |= dict(byt5=False, meanflow=False, use_cond_type_embedding=False, vision_in_dim=None)
_HUNYUAN |= dict(meanflow_sum=False)
_HUNYUAN_IMAGE = _HUNYUAN | dict(hidden_size=3584, num_heads=28, context_in_dim=3584, byt5=True)
_HUNYUAN_IMAGE |= dict(patch_size=[1, 1], axes_dim=[64, 64], in_channels=64, meanflow=True)
_HUNYUAN_15 = _HUNYUAN | dict(hidden_size=2048, num_heads=16, depth=54, depth_single_blocks=0)
_HUNYUAN_15 |= dict(vec_in_dim=None, byt5=True, use_cond_type_embedding=True, meanflow=True)
_HUNYUAN_15 |= dict(context_in_dim=3584, in_channels=65, out_channels=32, patch_size=[1, 1, 1])
_COSMOS = dict(max_img_h=240, max_img_w=240, max_frames=128, out_channels=16, patch_spatial=2)
_COSMOS |= dict(patch_temporal=1, pos_emb_cls="rope3d", use_adaln_lora=True, in_channels=16)
_COSMOS_1 = _COSMOS | dict(block_config="FA-CA-MLP", affline_emb_norm=True, block_x_format="THWBD")
_COSMOS_1 |= dict(extra_per_block_abs_pos_emb=True, extra_per_block_abs_pos_emb_type="learnable")
_COSMOS_SMALL = dict(model_channels=2048, num_blocks=28, num_heads=16)
_COSMOS_LARGE = dict(model_channels=5120, num_blocks=36, num_heads=40)
_LUMINA = dict(patch_size=2, in_channels=16, qk_norm=True, axes_lens=[1536, 512, 512])
_Z_IMAGE = _LUMINA | dict(dim=3840, cap_feat_dim=2560, n_layers=30, n_heads=30, n_kv_heads=30)
_Z_IMAGE |= dict(axes_dims=[32, 48, 48], ffn_dim_multiplier=8 / 3, z_image_modulation=True)
_Z_IMAGE |= dict(pad_tokens_multiple=32)
_LUMINA |= dict(dim=2304, cap_feat_dim=2304, n_layers=26, n_heads=24, n_kv_heads=8)
_LUMINA |= dict(axes_dims=[32, 32, 32], ffn_dim_multiplier=4.0)
_WAN = dict(dim=5120, ffn_dim=13824, num_heads=40, num_layers=40)
# Most of these classes differ only outside their blocks, so three blocks stand for thirty.
_WAN_SMALL = dict(dim=1536, ffn_dim=8960, num_heads=12, num_layers=3)
_SHAPES_3D = dict(in_channels=64, context_in_dim=1536, hidden_size=1024, mlp_ratio=4.0)
_SHAPES_3D |= dict(num_heads=16, depth=16, depth_single_blocks=32, qkv_bias=True)
_SHAPES_3D |= dict(guidance_embed=True)
_PIXART = dict(num_heads=16, patch_size=2, hidden_size=1152, in_channels=4, depth=28)
_CONTEXT = {"target": "torch.nn.Linear", "params": {"in_features": 4096, "out_features": 1536}}
_COGVIDEO = dict(num_attention_heads=48, num_layers=42, time_embed_dim=512)

# By class. A name with a slash is another released model of that class. A class that is not here
# takes the settings of its nearest base class that is.
SETTINGS = {
    "SD15": _SD,
    "SD20": _SD,
    "Stable_Zero123": _SD,
    "SD21UnclipL": _unet([1, 1, 1, 0], 1),
    "SD21UnclipH": _unet([1, 1, 1, 0], 1),
    "LotusD": _unet([1, 1, 1, 0], 1, context_dim=1024),
    "SD_X4Upscaler": _unet([0, 1, 1, 1], 1, channel_mult=[1, 2, 2, 4]),
    "SDXL": _unet([0, 2, 10], 10),
    "SDXLRefiner": _unet([0, 4, 4, 0], 4),
    "SSD1B": _unet([0, 2, 4], -1, transformer_depth_output=[0, 0, 0, 1, 1, 2, 10, 4, 4]),
    "Segmind_Vega": _unet([0, 1, 2], -1),
    "KOALA_700M": _unet([0, 2, 5], -2, blocks=1),
    "KOALA_1B": _unet([0, 2, 6], 6, blocks=1),
    "SVD_img2vid": _VIDEO_UNET,
    "SD3": dict(patch_size=2, depth=24, input_size=None, adm_in_channels=2048, qk_norm="rms")
    | dict(context_embedder_config=_CONTEXT, num_patches=36864, pos_embed_max_size=192)
    | dict(x_block_self_attn_layers=list(range(13))),
    "StableAudio": dict(global_cond_dim=1536, embed_dim=1536, depth=24, io_channels=64),
    "StableAudio3": dict(global_cond_dim=768, embed_dim=1536, depth=24, io_channels=256)
    | dict(attn_kwargs={"qk_norm": "rms", "differential": True}, norm_type="rms_norm")
    | dict(global_cond_type="adaLN", local_add_cond_dim=257, num_memory_tokens=64)
    | dict(timestep_features_type="expo"),
    "AuraFlow": dict(n_double_layers=4, n_layers=36),
    "PixArtAlpha": _PIXART | dict(micro_condition=True),
    "PixArtSigma": _PIXART | dict(micro_condition=False),
    "HunyuanDiT": dict(depth=40, hidden_size=1408, mlp_ratio=4.3637),
    "HunyuanDiT1": dict(depth=40, hidden_size=1408, mlp_ratio=4.3637)
    | dict(size_cond=True, use_style_cond=True),
    "Flux": _FLUX,
    "LongCatImage": _FLUX | dict(depth=10, depth_single_blocks=20),
    "FluxSchnell/Ovis": _FLUX
    | dict(depth=6, depth_single_blocks=27, vec_in_dim=None, context_in_dim=2048)
    | dict(yak_mlp=True, txt_norm=True),
    "Flux2": _FLUX2 | dict(guidance_embed=True),
    "Flux2/9B": _FLUX2
    | dict(hidden_size=4096, num_heads=32, context_in_dim=12288, depth=8, depth_single_blocks=24)
    | dict(guidance_embed=False),
    "Flux2/Dev": _FLUX2
    | dict(hidden_size=6144, num_heads=48, context_in_dim=15360, depth=8, depth_single_blocks=48)
    | dict(guidance_embed=True),
    "Chroma": _CHROMA,
    "ChromaRadiance": _RADIANCE,
    "GenmoMochi": dict(depth=48, patch_size=2, num_heads=24, hidden_size_x=3072, in_channels=12)
    | dict(hidden_size_y=1536, mlp_ratio_x=4.0, mlp_ratio_y=4.0, qk_norm=True, qkv_bias=False)
    | dict(use_t5=True, t5_feat_dim=4096, t5_token_length=256, posenc_preserve_area=True),
    "LTXV": dict(num_layers=28, attention_head_dim=64, cross_attention_dim=2048),
    "LTXV/13B": dict(num_layers=48, attention_head_dim=128, cross_attention_dim=4096),
    "LTXAV": dict(num_layers=48, attention_head_dim=128, cross_attention_dim=4096),
    "LTXAV/2.3": dict(num_layers=48, attention_head_dim=128, cross_attention_dim=4096)
    | dict(apply_gated_attention=True, cross_attention_adaln=True, connector_num_layers=8),
    "HunyuanVideo": _HUNYUAN,
    "HunyuanImage21": _HUNYUAN_IMAGE,
    "HunyuanImage21Refiner": _HUNYUAN | dict(hidden_size=3328, num_heads=26),
    "HunyuanVideo15": _HUNYUAN_15,
    "HunyuanVideo15_SR_Distilled": _HUNYUAN_15,
    "CosmosT2V": _COSMOS_1 | dict(model_channels=4096, num_blocks=28, num_heads=32),
    "CosmosI2V": _COSMOS_1 | _COSMOS_LARGE,
    "CosmosT2IPredict2": _COSMOS | _COSMOS_SMALL,
    "CosmosI2VPredict2": _COSMOS | _COSMOS_LARGE,
    "Anima": _COSMOS | _COSMOS_SMALL,
    "Lumina2": _LUMINA,
    "Lumina2/NewBie": _LUMINA | dict(n_layers=36, cap_feat_dim=2560, clip_text_dim=1024),
    "ZImage": _Z_IMAGE,
    "ZImagePixelSpace": _Z_IMAGE | dict(patch_size=32, in_channels=3),
    "WAN21_T2V": _WAN_SMALL,
    "WAN21_I2V": _WAN | dict(flf_pos_embed_token_number=514),
    "WAN21_FunControl2V": _WAN_SMALL | dict(in_dim_ref_conv=16),
    "WAN22_T2V": dict(dim=3072, ffn_dim=14336, num_heads=24, num_layers=30),
    "WAN21_Vace": _WAN_SMALL | dict(vace_in_dim=96, vace_layers=3),
    **dict.fromkeys(["WAN22_S2V", "WAN22_Animate", "WAN22_WanDancer"], _WAN),
    "Hunyuan3Dv2": _SHAPES_3D,
    "Hunyuan3Dv2mini": _SHAPES_3D | dict(depth_single_blocks=16),
    "Hunyuan3Dv2_1": dict(in_channels=64, context_dim=1024, hidden_size=2048, depth=21)
    | dict(num_heads=16, qkv_bias=False),
    "HiDream": dict(attention_head_dim=128, axes_dims_rope=[64, 32, 32], in_channels=16)
    | dict(caption_channels=[4096, 4096], llama_layers=list(range(48)), num_attention_heads=20)
    | dict(num_layers=16, num_single_layers=32, patch_size=2, text_emb_dim=2048),
    "SeedVR2": dict(vid_dim=2560, heads=20, num_layers=32, norm_eps=1e-5, mlp_type="swiglu")
    | dict(vid_out_norm=True),
    "SeedVR2/7B": dict(vid_dim=3072, heads=24, num_layers=36, mm_layers=36, norm_eps=1e-5)
    | dict(rope_type="rope3d", rope_dim=64, mlp_type="normal"),
    "ACEStep": dict(attention_head_dim=128, in_channels=8, inner_dim=2560, mlp_ratio=2.5)
    | dict(num_attention_heads=20, num_layers=24, out_channels=8, patch_size=[16, 1])
    | dict(ssl_encoder_depths=[8, 8], ssl_latent_dims=[1024, 768], ssl_names=["a", "b"]),
    "Omnigen2": dict(hidden_size=2520, num_attention_heads=21, num_kv_heads=7, num_layers=32)
    | dict(axes_dim_rope=[40, 40, 40], text_feat_dim=2048),
    "Boogu": {},
    "Trellis2": dict(resolution=64, init_txt_model=True),
    "Krea2": dict(layers=28),
    "Kandinsky5": dict(model_dim=4096, axes_dims=(32, 48, 48), time_dim=1024, ff_dim=16384)
    | dict(num_text_blocks=4, num_visual_blocks=60),
    "Kandinsky5/Lite": {},
    "Kandinsky5Image": dict(axes_dims=(32, 48, 48), ff_dim=10240, num_visual_blocks=50),
    "ACEStep15/XL": dict(hidden_size=2560, intermediate_size=9728, num_heads=32)
    | dict(num_dit_layers=32),
    "CogVideoX_T2V": _COGVIDEO,
    "CogVideoX_I2V": _COGVIDEO | dict(patch_size_t=2, ofs_embed_dim=512),
    "DepthAnything3": dict(backbone_name="vitl", alt_start=8, rope_start=8, qknorm_start=8)
    | dict(cat_token=True, head_type="dualdpt", has_cam_enc=True, has_cam_dec=True),
}
NAMES = [kind.__name__ for kind in comfy.supported_models.models]
NAMES += [name for name in SETTINGS if "/" in name]
# What ComfyUI looks for in a checkpoint to decide which text encoders it has.
_ENCODER_MARKS = [
    "text_encoders.clip_l.transformer.text_model.final_layer_norm.weight",
    "text_encoders.clip_g.transformer.text_model.final_layer_norm.weight",
    "text_encoders.t5xxl.transformer.encoder.final_layer_norm.weight",
    "text_encoders.qwen3_2b.transformer.model.norm.weight",
]
# For these the class names no encoders, or another model's, and the CLIP loader's are taken.
_LOADED_APART = {
    "Flux2": flux.klein_te(),
    "Flux2/9B": flux.klein_te(model_type="qwen3_8b"),
    "Flux2/Dev": flux.flux2_te(),
    "HiDream": hidream.hidream_clip(),
    "FluxSchnell/Ovis": ovis.te(),
    "LTXAV": lt.ltxav_te(),
    "Lumina2/NewBie": newbie.te(),
}
_ENCODERS = {}


@cache
def _config(name):
    kind = getattr(comfy.supported_models, name.partition("/")[0])
    names = [name, *(base.__name__ for base in kind.__mro__)]
    settings = next((SETTINGS[x] for x in names if x in SETTINGS), {})
    config = kind({**settings, **kind.unet_config})
    config.set_inference_dtype(torch.float32, None)
    return config


def _described(module, key_map):
    """The stems that name a real weight, and every weight's shape."""
    weights = module.state_dict()
    module.state_dict = lambda: weights  # which takes as long as building it
    shapes, found = (
        {key: tuple(weight.shape) for key, weight in weights.items()},
        key_map(module, {}),
    )
    return {k: v for k, v in found.items() if (v if isinstance(v, str) else v[0]) in shapes}, shapes


def build(name):
    """A few classes read small tensors from their checkpoint, or a value from a buffer."""
    item = torch.Tensor.item
    stored = dict.fromkeys(["cc_projection.weight", "cc_projection.bias"], torch.zeros(1, 1))
    with (
        patch.object(torch.nn.Module, "load_state_dict"),
        patch.object(torch.Tensor, "item", lambda x: 1 if x.is_meta else item(x)),
    ):
        return _config(name).get_model(stored, device=torch.device("meta"))


@cache
def denoiser(name):
    return _described(build(name), comfy.lora.model_lora_keys_unet)


def text_encoders(name):
    if name in _LOADED_APART:
        clip = _LOADED_APART[name]
    elif target := _config(name).clip_target(dict.fromkeys(_ENCODER_MARKS, torch.zeros(1))):
        clip = target.clip
    else:
        return {}, {}
    # Many classes share one.
    kind = name if name in _LOADED_APART else f"{clip.__module__}.{clip.__qualname__}"
    if kind not in _ENCODERS:
        _ENCODERS[kind] = _text_encoders(clip)
    return _ENCODERS[kind]


def _text_encoders(kind):
    # One encoder is built on the CPU whatever it is asked for.
    empty = torch.empty
    on_meta = patch.object(
        torch, "empty", lambda *x, **rest: empty(*x, **rest | {"device": "meta"})
    )
    with torch.device("meta"), on_meta:
        encoders = kind(device="meta", dtype=torch.float32)
    return _described(encoders, comfy.lora.model_lora_keys_clip)


def load_lora(tensors, key_map):
    """ComfyUI's patches for a file. It is spared the thousands of stems that start no key."""
    tensors = comfy.lora_convert.convert_lora(tensors)
    starts = {key[: dot.start()] for key in tensors for dot in re.finditer(r"\.|_lora", key)}
    return comfy.lora.load_lora(tensors, {k: x for k, x in key_map.items() if k in starts})
