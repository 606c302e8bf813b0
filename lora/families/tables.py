"""The known models. One more is one more table here; an unknown one keeps its keys as they are."""

from collections.abc import Mapping
from functools import partial

from .family import Family

Table = dict[str, str]


def _under(native: str, diffusers: str, leaves: Mapping[str, str]) -> Table:
    return {f"{native}.{leaf}": other and f"{diffusers}.{other}" for leaf, other in leaves.items()}


def _blocks(native: str, diffusers: str, count: int, leaves: Mapping[str, str]) -> Table:
    table: Table = {}
    for index in range(count):
        table |= _under(f"{native}.{index}", f"{diffusers}.{index}", leaves)
    return table


def _same(paths: str) -> Table:
    return {path: path for path in paths.split()}


def _fused(whole: str, parts: str) -> Table:
    return {whole: ""} | {f"{whole}:{part}": parts.format(part) for part in "qkv"}


def _mlp(native: str, diffusers: str, first: str = "0", second: str = "2") -> Table:
    return _under(native, diffusers, {first: "linear_1", second: "linear_2"})


def _feed_forward(native: str, diffusers: str, first: str = "0", second: str = "2") -> Table:
    return _under(native, diffusers, {first: "net.0.proj", second: "net.2"})


_RESNET = {
    "in_layers.0": "norm1",
    "in_layers.2": "conv1",
    "emb_layers.1": "time_emb_proj",
    "out_layers.0": "norm2",
    "out_layers.3": "conv2",
    "skip_connection": "conv_shortcut",
}
_ATTENTION = _same("to_q to_k to_v to_out.0")
_TRANSFORMER = (
    _same("norm1 norm2 norm3 ff.net.0.proj ff.net.2")
    | _under("attn1", "attn1", _ATTENTION)
    | _under("attn2", "attn2", _ATTENTION)
)


def _unet(depths: tuple[int, ...], middle: int) -> Table:
    """`depths` has each level's number of transformer blocks. A level has two resnets."""

    def attention(depth: int) -> Table:
        blocks = _blocks("transformer_blocks", "transformer_blocks", depth, _TRANSFORMER)
        return blocks and blocks | _same("norm proj_in proj_out")

    def stage(native: str, diffusers: str, index: int, depth: int) -> Table:
        resnet = _under(f"{native}.0", f"{diffusers}.resnets.{index}", _RESNET)
        return resnet | _under(f"{native}.1", f"{diffusers}.attentions.{index}", attention(depth))

    table = {"input_blocks.0.0": "conv_in", "out.0": "conv_norm_out", "out.2": "conv_out"}
    table |= _mlp("time_embed", "time_embedding") | _mlp("label_emb.0", "add_embedding")
    table |= stage("middle_block", "mid_block", 0, middle)
    table |= _under("middle_block.2", "mid_block.resnets.1", _RESNET)
    for level, (down, up) in enumerate(zip(depths, reversed(depths), strict=True)):
        first = 3 * level
        for index in range(2):
            table |= stage(f"input_blocks.{first + index + 1}", f"down_blocks.{level}", index, down)
        for index in range(3):
            table |= stage(f"output_blocks.{first + index}", f"up_blocks.{level}", index, up)
        if level < len(depths) - 1:
            table[f"input_blocks.{first + 3}.0.op"] = f"down_blocks.{level}.downsamplers.0.conv"
            upsampler = f"output_blocks.{first + 2}.{2 if up else 1}.conv"
            table[upsampler] = f"up_blocks.{level}.upsamplers.0.conv"
    return table


_FINAL_LAYER = {
    "final_layer.linear": "proj_out",
    "final_layer.adaLN_modulation.1": "",
    "final_layer.adaLN_modulation.1:swapped": "norm_out.linear",
}
_FLUX_ATTENTION = (
    _fused("img_attn.qkv", "attn.to_{}")
    | _fused("txt_attn.qkv", "attn.add_{}_proj")
    | {
        "img_attn.proj": "attn.to_out.0",
        "txt_attn.proj": "attn.to_add_out",
        "img_attn.norm.query_norm": "attn.norm_q",
        "img_attn.norm.key_norm": "attn.norm_k",
        "txt_attn.norm.query_norm": "attn.norm_added_q",
        "txt_attn.norm.key_norm": "attn.norm_added_k",
    }
)
_FLUX_NORMS = {"norm.query_norm": "attn.norm_q", "norm.key_norm": "attn.norm_k"}


def _flux_ends(embedder: str) -> Table:
    table = _FINAL_LAYER | {"img_in": "x_embedder", "txt_in": "context_embedder"}
    for native, other in (("time", "timestep"), ("vector", "text"), ("guidance", "guidance")):
        table |= _mlp(f"{native}_in", f"{embedder}.{other}_embedder", "in_layer", "out_layer")
    return table


def _flux() -> Table:
    double = (
        _FLUX_ATTENTION | _feed_forward("img_mlp", "ff") | _feed_forward("txt_mlp", "ff_context")
    )
    double |= {"img_mod.lin": "norm1.linear", "txt_mod.lin": "norm1_context.linear"}
    single = _fused("linear1", "attn.to_{}") | _FLUX_NORMS
    single |= {"linear1:mlp": "proj_mlp", "linear1:qkv": "", "linear2": "proj_out"}
    single |= {"modulation.lin": "norm.linear"}
    return (
        _flux_ends("time_text_embed")
        | _blocks("double_blocks", "transformer_blocks", 19, double)
        | _blocks("single_blocks", "single_transformer_blocks", 38, single)
    )


def _flux_aliases() -> Table:
    """XLabs' attention processors, and ComfyUI's name for the first rows of `linear1`."""
    double = {
        "processor.qkv_lora1": "img_attn.qkv",
        "processor.qkv_lora2": "txt_attn.qkv",
        "processor.proj_lora1": "img_attn.proj",
        "processor.proj_lora2": "txt_attn.proj",
    }
    single = {
        "processor.qkv": "linear1:qkv",
        "linear1_qkv": "linear1:qkv",
        "processor.proj": "linear2",
    }
    doubles = _blocks("double_blocks", "double_blocks", 19, double)
    return doubles | _blocks("single_blocks", "single_blocks", 38, single)


def _flux2() -> Table:
    double = dict(_FLUX_ATTENTION)
    for native, other in (("img_mlp", "ff"), ("txt_mlp", "ff_context")):
        double |= _under(native, other, {"0": "linear_in", "2": "linear_out"})
    single = _FLUX_NORMS | {"linear1": "attn.to_qkv_mlp_proj", "linear2": "attn.to_out"}
    streams = "double_stream_modulation_img double_stream_modulation_txt single_stream_modulation"
    return (
        _flux_ends("time_guidance_embed")
        | {f"{stream}.lin": f"{stream}.linear" for stream in streams.split()}
        | _blocks("double_blocks", "transformer_blocks", 8, double)
        | _blocks("single_blocks", "single_transformer_blocks", 48, single)
    )


def _sd3() -> Table:
    block = _fused("context_block.attn.qkv", "attn.add_{}_proj")
    for attn in ("attn", "attn2"):
        block |= _fused(f"x_block.{attn}.qkv", attn + ".to_{}")
        leaves = {"proj": "to_out.0", "ln_q": "norm_q", "ln_k": "norm_k"}
        block |= _under(f"x_block.{attn}", attn, leaves)
    leaves = {"proj": "to_add_out", "ln_q": "norm_added_q", "ln_k": "norm_added_k"}
    block |= _under("context_block.attn", "attn", leaves)
    block |= _feed_forward("x_block.mlp", "ff", "fc1", "fc2")
    block |= _feed_forward("context_block.mlp", "ff_context", "fc1", "fc2")
    block |= {
        "x_block.adaLN_modulation.1": "norm1.linear",
        "context_block.adaLN_modulation.1": "norm1_context.linear",
        "context_block.adaLN_modulation.1:swapped": "norm1_context.linear",
    }
    return (
        _FINAL_LAYER
        | {"context_embedder": "context_embedder", "x_embedder.proj": "pos_embed.proj"}
        | _mlp("t_embedder.mlp", "time_text_embed.timestep_embedder")
        | _mlp("y_embedder.mlp", "time_text_embed.text_embedder")
        | _blocks("joint_blocks", "transformer_blocks", 38, block)
    )


def _qwen_image() -> Table:
    attention = _ATTENTION | _same(
        "add_q_proj add_k_proj add_v_proj to_add_out norm_q norm_k norm_added_q norm_added_k"
    )
    block = _under("attn", "attn", attention)
    for side in ("img", "txt"):
        block |= _same(f"{side}_mod.1 {side}_mlp.net.0.proj {side}_mlp.net.2")
    embedder = "time_text_embed.timestep_embedder"
    ends = (
        f"img_in txt_in txt_norm norm_out.linear proj_out {embedder}.linear_1 {embedder}.linear_2"
    )
    return _same(ends) | _blocks("transformer_blocks", "transformer_blocks", 60, block)


def _wan() -> Table:
    attention = {"q": "to_q", "k": "to_k", "v": "to_v", "o": "to_out.0"} | _same("norm_q norm_k")
    image = {"k_img": "add_k_proj", "v_img": "add_v_proj", "norm_k_img": "norm_added_k"}
    block = _under("self_attn", "attn1", attention) | _feed_forward("ffn", "ffn")
    block |= _under("cross_attn", "attn2", attention | image) | {"norm3": "norm2"}
    projection = {"0": "norm1", "1": "ff.net.0.proj", "3": "ff.net.2", "4": "norm2"}
    return (
        {"patch_embedding": "patch_embedding", "head.head": "proj_out"}
        | {"time_projection.1": "condition_embedder.time_proj"}
        | _mlp("time_embedding", "condition_embedder.time_embedder")
        | _mlp("text_embedding", "condition_embedder.text_embedder")
        | _under("img_emb.proj", "condition_embedder.image_embedder", projection)
        | _blocks("blocks", "blocks", 40, block)
    )


def _z_image() -> Table:
    block = _fused("attention.qkv", "attention.to_{}")
    leaves = {"out": "to_out.0", "q_norm": "norm_q", "k_norm": "norm_k"}
    block |= _under("attention", "attention", leaves)
    block |= _same("feed_forward.w1 feed_forward.w2 feed_forward.w3 adaLN_modulation.0")
    block |= _same("attention_norm1 attention_norm2 ffn_norm1 ffn_norm2")
    table = _same("cap_embedder.0 cap_embedder.1 t_embedder.mlp.0 t_embedder.mlp.2")
    table |= _under("final_layer", "all_final_layer.2-1", _same("linear adaLN_modulation.1"))
    table["x_embedder"] = "all_x_embedder.2-1"
    for stack, count in (("layers", 30), ("context_refiner", 2), ("noise_refiner", 2)):
        table |= _blocks(stack, stack, count, block)
    return table


def _krea2() -> Table:
    leaves = {"wq": "to_q", "wk": "to_k", "wv": "to_v", "wo": "to_out.0", "gate": "to_gate"}
    block = _under("attn", "attn", leaves) | _under("mlp", "ff", _same("gate up down"))
    table = {"first": "img_in", "last.linear": "final_layer.linear", "tproj.1": "time_mod_proj"}
    table |= _mlp("tmlp", "time_embed") | _mlp("txtmlp", "txt_in", "1", "3")
    table["txtfusion.projector"] = "text_fusion.projector"
    for stack in ("layerwise_blocks", "refiner_blocks"):
        table |= _blocks(f"txtfusion.{stack}", f"text_fusion.{stack}", 2, block)
    return table | _blocks("blocks", "transformer_blocks", 28, block)


def _unet_family(
    name: str, depths: tuple[int, ...], middle: int, context: tuple[int, ...], *encoders: str
) -> Family:
    return Family(
        name,
        partial(_unet, depths, middle),
        ("unet.", "", "lora_unet_", "lycoris_"),
        widths={"attn2.to_k": context, "attn2.to_v": context},
        encoders=encoders,
        unet=True,
    )


_DIFFUSERS = ("transformer.", "", "lycoris_")
_CLIPS = ("clip_l", "clip_g")

FAMILIES = {
    family.name: family
    for family in (
        _unet_family("SD 1 or 2", (1, 1, 1, 0), 1, (768, 1024), "clip_l"),
        _unet_family("SDXL", (0, 2, 10), 10, (2048,), *_CLIPS),
        _unet_family("SDXL refiner", (0, 4, 4, 0), 4, (1280,), *_CLIPS),
        Family(
            "Flux",
            _flux,
            (*_DIFFUSERS, "lora_transformer_"),
            aliases=_flux_aliases,
            ratios={"linear1": 7, "linear2": 1 / 5, "_mlp.0": 4, "_mlp.2": 1 / 4},
            widths={"qkv": (3072,), ":q": (3072,)},
            encoders=("clip_l",),
        ),
        Family(
            "Flux.2",
            _flux2,
            (*_DIFFUSERS, "lora_transformer_"),
            unmapped=("time_guidance_embed", "double_stream", "single_stream"),
            ratios={"linear1": 9, "linear2": 1 / 4, "_mlp.0": 6, "_mlp.2": 1 / 3},
            widths={"qkv": (3072, 4096, 6144), ":q": (3072, 4096, 6144)},
        ),
        Family(
            "SD3",
            _sd3,
            ("transformer.", "base_model.model.", "lycoris_", "lora_transformer_"),
            widths={":q": (1536, 2432)},
            encoders=_CLIPS,
        ),
        Family("Qwen-Image", _qwen_image, _DIFFUSERS, widths={"to_q": (3072,)}),
        Family("Wan", _wan),
        Family("Z-Image", _z_image, (*_DIFFUSERS, "diffusion_model.")),
        Family("Krea 2", _krea2, (*_DIFFUSERS, "diffusion_model."), widths={"wq": (6144,)}),
    )
}
