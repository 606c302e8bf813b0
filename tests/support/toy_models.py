"""A small denoiser with a sampler, and LoRAs for it, for the tests that run a model."""

from copy import deepcopy

import torch
from planted import dense, layer, randn
from torch import nn

from lora_spectra.lora.core.value import Lora

WIDTH = 32


class Block(nn.Module):
    in_place = False

    def __init__(self, gain):
        super().__init__()
        self.gain, self.first, self.second = gain, nn.Linear(WIDTH, 48), nn.Linear(48, WIDTH)

    def forward(self, x):
        change = self.gain * self.second(self.first(x).tanh())
        return x.add_(change) if self.in_place else x + change


class Denoiser(nn.Module):
    """Its inputs lie mostly in a few channels, and its blocks count for very different amounts."""

    def __init__(self, gains=(1.0, 0.02, 0.3)):
        super().__init__()
        self.blocks = nn.ModuleList(map(Block, gains))
        self.register_buffer("spread", 0.75 ** torch.arange(WIDTH))
        for seed, weight in enumerate(self.parameters()):
            weight.data = 0.1 * randn(seed, *weight.shape)

    def forward(self, x, time, prompt=0):
        h = (x + time[:, None, None]) * self.spread.roll(prompt)
        for block in self.blocks:
            h = block(h)
        return h


def sampler(model, prompt=0, seed=0, count=3, steps=10, tokens=24):
    @torch.no_grad()
    def run():
        x = randn(seed, count, tokens, WIDTH)
        for time in torch.linspace(1, 0, steps):
            x = x - 0.1 * model(x, time.expand(count), prompt=prompt)
        return x

    return run


def lora_for(model, seed=0, rank=6):
    linear = [(name, x) for name, x in model.named_modules() if isinstance(x, nn.Linear)]
    layers = {
        name: layer(100 * seed + i, tuple(x.weight.shape), rank, decay=0.9, scale=2.0)
        for i, (name, x) in enumerate(linear)
    }
    return Lora(layers, name=f"toy{seed}.safetensors")


def baked(model, lora):
    """A copy of the model with the LoRA in its weights."""
    model = deepcopy(model)
    for name, each in lora.layers.items():
        weight = model.get_submodule(name).weight
        weight.data += dense(each).view_as(weight).to(weight)
    for name, vector in lora.vectors.items():
        model.get_parameter(name).data += vector
    return model


def state_of(model):
    """All that a verb must leave as it was."""
    tensors = [*model.named_parameters(), *model.named_buffers()]
    return (
        [(k, id(x), x.requires_grad, x.grad is None, x.tolist()) for k, x in tensors],
        [(len(x._forward_hooks), len(x._forward_pre_hooks), [*vars(x)]) for x in model.modules()],
    )
