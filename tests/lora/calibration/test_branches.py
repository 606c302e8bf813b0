from dataclasses import replace

import pytest
import torch
from planted import dense, layer, randn
from torch import nn
from toy_models import Denoiser, baked, lora_for, sampler, state_of

from lora_spectra import Lora, LoraError
from lora_spectra.lora.calibration.branches import applied, unapplied_warnings
from lora_spectra.lora.calibration.sites import locate
from lora_spectra.lora.core.layers import Dense, Kronecker
from lora_spectra.lora.files.loading import from_state_dict


class Conv1D(nn.Module):
    """As GPT-2's, with its weight as (in, out)."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(randn(0, 8, 12))

    def forward(self, x):
        return x @ self.weight


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.turned = nn.Embedding(5, 8), Conv1D()
        self.attention = nn.MultiheadAttention(12, 2, batch_first=True)  # never calls `out_proj`
        self.strided = nn.Conv2d(3, 4, 3, stride=2, padding=1, padding_mode="reflect")
        self.grouped, self.last = nn.Conv2d(4, 4, 1, groups=2), nn.Linear(6, 6)

    def forward(self, words):
        h = self.turned(self.words(words))
        h = self.attention(h, h, h)[0][:, None].expand(-1, 3, -1, -1)
        return self.last(self.grouped(self.strided(h)))


@torch.no_grad()
def test_a_lora_beside_any_module_acts_as_it_does_in_the_weights():
    model, words = Mixed(), torch.tensor([[0, 3, 4, 1], [2, 2, 0, 1]])
    shapes = {
        "words": (5, 8),
        "attention.out_proj": (12, 12),
        "strided": (4, 27),
        "grouped": (4, 2),
    }
    layers = {name: layer(i, shape, 2, scale=20) for i, (name, shape) in enumerate(shapes.items())}
    layers["last"] = Kronecker(Dense(randn(1, 2, 3)), Dense(randn(2, 3, 2)), -0.5)
    lora = Lora(layers, vectors={"last.bias": randn(3, 6)})
    wanted, turned, before = baked(model, lora), layer(9, (12, 8), scale=20), state_of(model)
    wanted.turned.weight += dense(turned).T
    lora = replace(lora, layers=layers | {"turned": turned})

    with applied(model, lora, placement := locate(model, lora)) as branches:
        for _ in range(2):  # the first call finds out which modules are never called
            torch.testing.assert_close(model(words), wanted(words))
    assert {x.site.layer for x in branches if x.in_weight} == {
        "words",
        "attention.out_proj",
        "grouped",
    }
    assert not unapplied_warnings(lora, placement, branches)
    assert state_of(model) == before


def modules(shapes):
    root = nn.Module()
    for path, (rows, columns) in shapes.items():
        *parents, last = path.split(".")
        owner = root
        for step in parents:
            if not hasattr(owner, step):
                owner.add_module(step, nn.Module())
            owner = getattr(owner, step)
        owner.add_module(last, nn.Linear(columns, rows, bias=False))
    return root


H = 3072
FUSED = {"double_blocks.0.img_attn.qkv": (3 * H, H)}
APART = {f"transformer_blocks.0.attn.to_{x}": (H, H) for x in "qkv"}


@pytest.mark.parametrize(("in_file", "in_model"), [(FUSED, APART), (APART, FUSED)])
@torch.no_grad()
def test_fused_and_separate_layers_find_their_rows(in_file, in_model):
    prefix = "diffusion_model." if in_file is FUSED else "transformer."
    pairs = [layer(i, shape, 2) for i, shape in enumerate(in_file.values())]
    tensors = {}
    for path, pair in zip(in_file, pairs, strict=True):
        tensors |= {
            f"{prefix}{path}.lora_B.weight": pair.up,
            f"{prefix}{path}.lora_A.weight": pair.down,
        }
    others = {
        "single_blocks.0.linear2"
        if in_model is FUSED
        else "single_transformer_blocks.0.proj_out": (H, 5 * H)
    }
    with torch.device("meta"):
        model = modules(in_model | others)
    lora, x = from_state_dict(tensors), randn(0, 2, H)
    placement = locate(model, lora)
    with applied(model, lora, placement) as branches:
        outputs = {path: torch.zeros(2, rows) for path, (rows, _) in in_model.items()}
        for branch in branches:
            branch(branch.site.module, (x,), outputs[branch.site.path])
    wanted = torch.cat([x @ pair.down.T @ pair.up.T for pair in pairs], 1)
    torch.testing.assert_close(torch.cat([*outputs.values()], 1), wanted)


def test_layers_without_a_place_are_named_and_a_lora_for_another_model_is_refused():
    model = Denoiser()
    lora = lora_for(model)
    strangers = {"blocks.9.first": layer(0, (48, 32)), "blocks.0.first": layer(0, (48, 31))}
    with applied(
        model, lora := replace(lora, layers=lora.layers | strangers), found := locate(model, lora)
    ) as branches:
        sampler(model, steps=1)()
    [warning] = unapplied_warnings(lora, found, branches)
    assert all(name in warning.text and name in warning.layers for name in strangers)
    with pytest.raises(
        LoraError, match=r"toy0.*blocks.9.first: none of its layers is in this model"
    ):
        locate(model, replace(lora, layers=strangers))


def test_a_peft_file_finds_a_model_whose_own_paths_start_with_transformer():
    model = nn.ModuleDict({"transformer": nn.ModuleDict({"h": nn.ModuleList([Conv1D()])})})
    stem = "base_model.model.transformer.h.0"
    tensors = {f"{stem}.lora_A.weight": randn(0, 2, 8), f"{stem}.lora_B.weight": randn(1, 12, 2)}
    [site] = locate(model, from_state_dict(tensors)).sites
    assert site.path == "transformer.h.0"


class GrowingCache:
    def __init__(self):
        self.rows = []


class Unruly(nn.Module):
    """It reads a weight without calling its module, and its call leaves three kinds of trace."""

    def __init__(self):
        super().__init__()
        self.read = nn.Linear(8, 8)

    def forward(self, x, cache):
        cache.rows.append(x.mul_(0.5) + torch.randn_like(x))
        return torch.cat(cache.rows) @ self.read.weight.T


@torch.no_grad()
def test_a_first_call_that_is_made_again_gives_what_one_call_would():
    model, lora = Unruly(), Lora({"read": layer(0, (8, 8), scale=20)})
    model.register_forward_hook(lambda _, args, y: 2 * y)

    def two_calls(model):
        with torch.random.fork_rng([]):
            x, cache = randn(0, 3, 8), GrowingCache()
            return [model(x, cache=cache), model(x, cache=cache), x]

    wanted = two_calls(baked(model, lora))
    with applied(model, lora, locate(model, lora)):
        torch.testing.assert_close(two_calls(model), wanted)
