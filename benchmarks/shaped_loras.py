"""Random LoRAs with the layer shapes of real models, and a float64 check of a result."""

import torch
from torch import Tensor

from lora_spectra.lora.core.layers import LowRank
from lora_spectra.lora.core.value import Lora

Pair = tuple[Tensor, Tensor]


def _sdxl(width: int, blocks: int, transformers: int) -> list[tuple[int, int]]:
    block = [(width, width)] * 6 + [(width, 2048)] * 2 + [(8 * width, width), (width, 4 * width)]
    return block * blocks + [(width, width)] * 2 * transformers


_DOUBLE = [(9216, 3072), (3072, 3072), (12288, 3072), (3072, 12288), (18432, 3072)]
SHAPES = {
    "SDXL": _sdxl(640, 10, 5) + _sdxl(1280, 60, 6),
    "Flux": _DOUBLE * 38 + [(21504, 3072), (3072, 15360), (9216, 3072)] * 38,
}


def random_lora(model: str, rank: int | None, device: str, every: int = 1) -> Lora:
    """fp16 factors with a falling spectrum. With no rank, the layers take all from 4 to 128."""
    layers = {}
    for i, (out, size) in enumerate(SHAPES[model][::every]):
        r = rank or 4 + 37 * i % 125
        up = torch.randn(out, r, device=device) * torch.logspace(-1, -2.5, r, device=device)
        turn = torch.randn(r, r, device=device) * (0.3 / r**0.5) + torch.eye(r, device=device)
        down = 0.02 * torch.randn(r, size, device=device)
        layers[f"blocks.{i // 10}.linear{i % 10}"] = LowRank((up @ turn).half(), down.half())
    return Lora(layers, dtype=torch.float16)


def pairs(lora: Lora) -> list[Pair]:
    layers = (lora.layers[name].low_rank() for name in sorted(lora.layers))
    return [(x.up, x.down) for x in layers]


def side_by_side(inputs: list[list[Pair]], i: int) -> Pair:
    return torch.cat([x[i][0] for x in inputs], 1), torch.cat([x[i][1] for x in inputs])


def excess(inputs: list[list[Pair]], result: list[Pair], rank: int, sample: int = 4) -> float:
    """The result's error against the dense sum over the least possible, on a few layers."""
    got = best = 0.0
    for i in range(0, len(result), max(1, len(result) // sample)):
        up, down = (x.double() for x in side_by_side(inputs, i))
        made_up, made_down = (x.to(up) for x in result[i])
        for rows, made in zip(up.split(256), made_up.split(256), strict=True):  # within the cache
            got += (rows @ down).addmm_(made, made_down, alpha=-1).square_().sum().item()
        core = torch.linalg.qr(up, "r").R @ torch.linalg.qr(down.T, "r").R.T
        best += torch.linalg.svdvals(core.cpu())[rank:].square().sum().item()
    return (got / best) ** 0.5
