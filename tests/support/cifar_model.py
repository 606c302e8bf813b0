"""google/ddpm-cifar10-32 as a ComfyUI MODEL, with its weights under diffusers' names."""

import math

import comfy.latent_formats
import comfy.model_base
import comfy.model_patcher
import comfy.supported_models_base
import torch
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional

_OLD_NAMES = {"query": "to_q", "key": "to_k", "value": "to_v", "proj_attn": "to_out.0"}


class UNet(nn.Module):
    """It has a module for each weight of the file. A prompt is added to the time embedding."""

    dtype = torch.float32

    def __init__(self, path, device=None, operations=None):
        super().__init__()
        weights = load_file(path)
        for key in (key.removesuffix(".weight") for key in weights if key.endswith(".weight")):
            weight, steps = weights[f"{key}.weight"], key.split(".")
            *parents, last = [*steps[:-1], *_OLD_NAMES.get(steps[-1], steps[-1]).split(".")]
            module = _module(operations, weight.shape, halves="downsamplers" in key)
            module.weight, module.bias = map(nn.Parameter, (weight, weights[f"{key}.bias"]))
            owner = self
            for step in parents:
                if not hasattr(owner, step):
                    owner.add_module(step, nn.Module())
                owner = getattr(owner, step)
            owner.add_module(last, module)

    def forward(self, x, times, context, **_):
        angles = times[:, None] * torch.exp(-math.log(1e4) * torch.arange(64) / 63)
        time = self.time_embedding.linear_1(torch.cat([angles.sin(), angles.cos()], 1))
        time = functional.silu(self.time_embedding.linear_2(functional.silu(time)) + context[:, 0])
        skips = [h := self.conv_in(x)]
        for block in _in_order(self.down_blocks):
            for number, resnet in enumerate(_in_order(block.resnets)):
                skips.append(h := _attend(block, number, _resnet(resnet, h, time)))
            for halve in _in_order(getattr(block, "downsamplers", nn.Module())):
                skips.append(h := halve.conv(functional.pad(h, (0, 1, 0, 1))))
        for number, resnet in enumerate(_in_order(self.mid_block.resnets)):
            h = _attend(self.mid_block, number, _resnet(resnet, h, time))
        for block in _in_order(self.up_blocks):
            for number, resnet in enumerate(_in_order(block.resnets)):
                h = _attend(block, number, _resnet(resnet, torch.cat([h, skips.pop()], 1), time))
            for double in _in_order(getattr(block, "upsamplers", nn.Module())):
                h = double.conv(functional.interpolate(h, scale_factor=2))
        return self.conv_out(functional.silu(self.conv_norm_out(h)))


def _module(operations, shape, halves):
    if len(shape) == 1:
        return operations.GroupNorm(32, shape[0], 1e-6)
    if len(shape) == 2:
        return operations.Linear(shape[1], shape[0])
    steps = {"stride": 2} if halves else {"padding": shape[2] // 2}
    return operations.Conv2d(shape[1], shape[0], shape[2], **steps)


def _in_order(numbered):
    return [child for _, child in sorted(numbered.named_children())]


def _resnet(block, x, time):
    h = block.conv1(functional.silu(block.norm1(x))) + block.time_emb_proj(time)[:, :, None, None]
    h = block.conv2(functional.silu(block.norm2(h)))
    return h + (block.conv_shortcut(x) if hasattr(block, "conv_shortcut") else x)


def _attend(block, number, x):
    if (part := getattr(getattr(block, "attentions", None), str(number), None)) is None:
        return x
    h = part.group_norm(x).flatten(2).mT
    h = functional.scaled_dot_product_attention(part.to_q(h), part.to_k(h), part.to_v(h))
    return x + part.to_out.get_submodule("0")(h).mT.reshape(x.shape)


class Pixels(comfy.latent_formats.LatentFormat):
    latent_channels, spacial_downscale_ratio = 3, 1


class Config(comfy.supported_models_base.BASE):
    unet_extra_config, latent_format = {}, Pixels


def load(path):
    model = comfy.model_base.BaseModel(Config({"path": path}), unet_model=UNet)
    kept = (1 - torch.linspace(1e-4, 0.02, 1000)).cumprod(0)
    model.model_sampling.set_sigmas(((1 - kept) / kept).sqrt())
    cpu = torch.device("cpu")
    return comfy.model_patcher.ModelPatcher(model, cpu, cpu)
