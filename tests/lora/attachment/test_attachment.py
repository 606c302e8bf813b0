from copy import deepcopy
from dataclasses import replace

import pytest
import torch
from planted import dense, layer, randn
from torch import nn
from toy_models import Denoiser, baked, lora_for, sampler, state_of

from lora_spectra import Lora, LoraError, attach
from lora_spectra.lora.attachment.attachment import attached
from lora_spectra.lora.attachment.branches import Branches
from lora_spectra.lora.attachment.placement import locate
from lora_spectra.lora.core.layers import Dense, Hadamard, Kronecker, LowRank, Tucker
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

    with attached(model, (placement := locate(model, lora)).terms) as attachment:
        for _ in range(2):  # the first call finds out which modules are never called
            torch.testing.assert_close(model(words), wanted(words))
        beside = {term.name for branch in attachment.branches.all for term in branch.terms}
        assert beside == {"turned", "strided", "last", "last.bias"}
        assert not attachment.warnings(lora, placement)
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
    branches = Branches(locate(model, lora).terms)
    branches.set_gains(lambda term: 1.0)
    outputs = {path: torch.zeros(2, rows) for path, (rows, _) in in_model.items()}
    for branch in branches.all:
        branch(branch.module, (x,), outputs[branch.terms[0].path])
    wanted = torch.cat([x @ pair.down.T @ pair.up.T for pair in pairs], 1)
    torch.testing.assert_close(torch.cat([*outputs.values()], 1), wanted)


def test_layers_without_a_place_are_named_and_a_lora_for_another_model_is_refused():
    model = Denoiser()
    lora = lora_for(model)
    strangers = {"blocks.9.first": layer(0, (48, 32)), "blocks.0.first": layer(0, (48, 31))}
    lora = replace(lora, layers=lora.layers | strangers)
    with pytest.raises(LoraError, match=r"blocks.9.first.*partial=True"), attach(model, [lora]):
        pass
    with attach(model, [lora], partial=True) as stack:
        sampler(model, steps=1)()
    assert {*stack.left_out} == {*strangers}
    with pytest.raises(
        LoraError, match=r"toy0.*blocks.9.first: none of its layers is in this model"
    ):
        locate(model, replace(lora, layers=strangers))


def test_a_peft_file_finds_a_model_whose_own_paths_start_with_transformer():
    model = nn.ModuleDict({"transformer": nn.ModuleDict({"h": nn.ModuleList([Conv1D()])})})
    stem = "base_model.model.transformer.h.0"
    tensors = {f"{stem}.lora_A.weight": randn(0, 2, 8), f"{stem}.lora_B.weight": randn(1, 12, 2)}
    [site] = locate(model, from_state_dict(tensors)).terms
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
    with attach(model, [lora]):
        torch.testing.assert_close(two_calls(model), wanted)


class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.conv = nn.Linear(36, 24), nn.Conv2d(4, 24, 3, padding=1)
        self.norm, self.unused = nn.LayerNorm(24), nn.Linear(36, 24)
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        return self.norm(self.linear(x) + self.conv(x.view(-1, 4, 3, 3))[..., 1, 0])


def of_every_kind():
    """LoRAs for `Layers`, with factors of no special rank."""

    def pair(seed, shape=(24, 36), rank=3):
        return LowRank(0.2 * randn(seed, shape[0], rank), randn(seed + 1, rank, shape[1]), 0.7)

    def unit(layer):
        return replace(layer, scale=1.0)

    kinds = [
        pair(0),
        pair(2, rank=7),
        Kronecker(Dense(randn(4, 3, 2)), Dense(0.1 * randn(5, 8, 18)), -0.5),
        Kronecker(unit(pair(6, (3, 2), 1)), unit(pair(8, (8, 18), 2)), 0.5),
    ]
    loras = [Lora({"linear": x, "conv": x, "unused": x}) for x in kinds]
    tucker = Tucker(0.1 * randn(0, 24, 3), randn(1, 3, 2, 3, 3), randn(2, 2, 4))
    vectors = {"linear.bias": randn(3, 24), "conv.bias": randn(4, 24), "norm.weight": randn(5, 24)}
    loha = Hadamard(unit(pair(10)), unit(pair(12)))
    return [*loras, Lora({"conv": tucker}, vectors)], Lora({"linear": loha})


def in_float64(model, loras, weights):
    """The model with each LoRA added to its weights in turn, and a DoRA by its definition."""
    model = deepcopy(model).double()
    for lora, strength in zip(loras, weights, strict=True):
        for name, x in lora.layers.items():
            weight = model.get_submodule(name).weight
            new = weight + dense(x).to(weight).view(weight.shape)
            if x.magnitude is not None:
                new *= x.magnitude.to(new) / new.norm(dim=1, keepdim=True)
            weight += strength * (new - weight)
        for name, x in lora.vectors.items():
            model.get_parameter(name).add_(x.to(model.linear.weight), alpha=strength)
    return model


@pytest.mark.parametrize("more", ["none", "loha", "dora"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@torch.no_grad()
def test_any_stack_equals_float64_at_any_weights(device, more, dtype):
    model, x = Layers().to(device, dtype), randn(0, 5, 36).to(device, dtype)
    loras, loha = of_every_kind()
    dora = Lora({"linear": replace(loras[0].layers["linear"], magnitude=randn(9, 24, 1).abs())})
    loras[2:2] = {"none": [], "loha": [loha], "dora": [dora]}[more]
    bare, before, weight = model(x), state_of(model), model.conv.weight
    trials = [randn(seed, len(loras)).tolist() for seed in range(2)] + [[0.0] * len(loras)]
    wanted = [in_float64(model, loras, weights)(x.double()) for weights in trials]
    model.calls = 0
    with attach(model, loras) as stack:
        for stack.weights, exact in zip(trials, wanted, strict=True):
            # A GPU's float32 convolutions round their inputs to 10 bits.
            most = 2e-2 if dtype == torch.bfloat16 else 2e-3 if x.is_cuda else 1e-6
            assert (model(x) - exact).norm() < most * exact.norm()
        assert model.conv.weight is weight, "it runs beside the weight"
    assert model.calls == len(trials), "a module that is never used costs no repeated call"
    assert state_of(model) == before and torch.equal(model(x), bare)


@torch.no_grad()
def test_a_model_that_is_cast_meanwhile_gets_all_its_weights_back_in_the_new_dtype():
    model, x, (_, loha) = Layers(), randn(0, 5, 36).double(), of_every_kind()
    wanted = deepcopy(model).double()(x)
    with attach(model, [loha]):
        model.double()
    assert torch.equal(model(x), wanted)


class Causal(nn.Conv1d):
    def forward(self, x):
        return super().forward(nn.functional.pad(x, (2, 0)))


@pytest.mark.parametrize("kind", ["lora", "lokr"])
@torch.no_grad()
def test_a_convolution_that_pads_its_own_input_gets_its_lora(kind):
    model, x = nn.Sequential(Causal(4, 6, 3)), randn(0, 2, 4, 7)
    lokr = Kronecker(Dense(randn(1, 2, 2)), Dense(randn(2, 3, 6)))
    lora = Lora({"0": lokr if kind == "lokr" else layer(0, (6, 12), 2, scale=20)})
    wanted = baked(model, lora)(x)
    with attach(model, [lora]):
        torch.testing.assert_close(model(x), wanted)


@torch.no_grad()
def test_a_model_that_was_compiled_before_gets_the_loras():
    model, x, (loras, _) = Layers(), randn(0, 5, 36), of_every_kind()
    wanted = in_float64(model, loras, [1] * len(loras))(x.double()).float()
    compiled = torch.compile(model, backend="eager")
    bare = compiled(x)
    with attach(compiled, loras):
        torch.testing.assert_close(compiled(x), wanted)
    assert torch.equal(compiled(x), bare)


def test_an_exception_leaves_the_model_as_it_was_and_bad_weights_are_refused():
    model, (loras, loha) = Layers(), of_every_kind()
    before = state_of(model)
    with (
        pytest.raises(LoraError, match="one finite weight"),
        attach(model, [*loras, loha]) as stack,
    ):
        stack.weights = [1.0]
    assert state_of(model) == before
    assert all(type(x._parameters) is type(nn.Module()._parameters) for x in model.modules())


@torch.no_grad()
def test_a_layer_that_cannot_be_applied_is_an_error_and_not_skipped():
    model = Unruly()
    with (
        pytest.raises(LoraError, match="layer read: these can go neither"),
        attach(model, [Lora({"read": layer(0, (8, 8))})]),
    ):
        model.forward(randn(0, 3, 8), GrowingCache())  # No hook sees this call.
