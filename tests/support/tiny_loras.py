"""LoRA files for the tiny Flux of probe_nodes.py, and their dense changes in float64."""

import torch
from safetensors.torch import load_file, save_file

SHAPES = {
    "double_blocks.0.img_attn.qkv": (384, 128),
    "double_blocks.0.img_attn.proj": (128, 128),
    "double_blocks.0.img_mlp.0": (512, 128),
    "single_blocks.0.linear2": (128, 640),
}
LAYERS = {f"diffusion_model.{name}": shape for name, shape in SHAPES.items()}
TEXT_LAYER = {"lora_te1_text_model_encoder_layers_0_self_attn_q_proj": (768, 768)}


def tensors(seed, layers=LAYERS, rank=8):
    generator = torch.Generator().manual_seed(seed)
    made = {}
    for index, (stem, (rows, columns)) in enumerate(layers.items()):
        decay = 0.1 * (0.5 + 0.1 * (index % 5)) ** torch.arange(rank)
        made[f"{stem}.lora_up.weight"] = torch.randn(rows, rank, generator=generator) * decay
        made[f"{stem}.lora_down.weight"] = torch.randn(rank, columns, generator=generator)
        made[f"{stem}.alpha"] = torch.tensor(rank / 2)
    return made


def write(path, seed, layers=LAYERS):
    save_file(tensors(seed, layers), path)
    return path.name


def deltas(source):
    """By stem, from a state dict or a file."""
    held = source if isinstance(source, dict) else load_file(source)
    stems = [key.removesuffix(".lora_up.weight") for key in held if key.endswith("_up.weight")]

    def delta(stem):
        up, down = (held[f"{stem}.lora_{side}.weight"].double() for side in ("up", "down"))
        return up @ down * float(held.get(f"{stem}.alpha", len(down))) / len(down)

    return {stem: delta(stem) for stem in stems}


def weighted_sum(*parts):
    """Of (source, weight) pairs."""
    total = {}
    for source, weight in parts:
        for stem, delta in deltas(source).items():
            total[stem] = total.get(stem, 0) + weight * delta
    return total


def distance(got, wanted):
    """The whole-file relative error. A layer that is left out counts as zero."""
    assert got.keys() <= wanted.keys()
    lost = sum((got.get(stem, 0) - delta).square().sum() for stem, delta in wanted.items())
    return float((lost / sum(delta.square().sum() for delta in wanted.values())).sqrt())


def lokr():
    """One layer of rank 256, in far fewer numbers than plain factors would take."""
    parts = torch.randn(2, 16, 16, generator=torch.Generator().manual_seed(0))
    return {f"diffusion_model.blocks.0.proj.lokr_w{i + 1}": part for i, part in enumerate(parts)}
