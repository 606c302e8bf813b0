"""A small change to every kind of model, written by each verb and applied by its own loader.

What the loader makes of a file must be as far from what was meant as the report says, and `bake`
must give the same weights.
"""

import copy
import math
from pathlib import Path

import host
import pytest
import torch
from layouts import error, randn
from needs import ROOT, missing
from safetensors.torch import load_file, save_file

import lora_spectra as ls

try:
    import peft
    import tiny_pipelines
    import transformers
except ImportError:
    tiny_pipelines = None

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
LAYERS = torch.nn.Linear | torch.nn.Conv2d | torch.nn.Conv3d


@pytest.fixture
def libraries(tmp_path, monkeypatch):
    if tiny_pipelines is None:
        missing("diffusers, transformers and PEFT (the dev extra)")
    monkeypatch.chdir(tmp_path)


def test_every_model_class_of_comfyui():
    results = host.call(ROOT / "tests" / "support" / "host_round_trips.py", "run")
    assert len(results) >= 98
    assert {name: faults for name, faults in results.items() if faults} == {}


def norm(changes):
    return math.hypot(*(float(x.norm()) for x in changes.values()))


def combined(*terms):
    keys = {key for _, changes in terms for key in changes}
    return {key: sum(weight * x[key] for weight, x in terms if key in x) for key in keys}


def assert_as_reported(found, meant, report):
    """The error of a LoRA is that of its layers. Its other tensors are exact."""
    whole = math.hypot(*(layer["norm"] for layer in report["layers"]))
    assert norm(combined((1, found), (-1, meant))) / whole == pytest.approx(
        report["error"], abs=1e-4
    )


def random_changes(weights, keys):
    """Each has a rank of 3, so that a limit of 2 loses some of it."""
    changes = {}
    for seed, key in enumerate(keys):
        shape = weights[key].shape
        matrix = randn(seed, shape[0], 3) @ randn(seed + 1, 3, math.prod(shape[1:]))
        changes[key] = 0.05 * matrix.view(shape)
    return changes


@pytest.mark.parametrize("family", tiny_pipelines.MODELS if tiny_pipelines else [None])
def test_every_model_of_diffusers(libraries, family):
    component, model = next(iter(tiny_pipelines.components(family).items()))
    base = {key: x.clone() for key, x in model.state_dict().items()}
    save_file(base, "base.safetensors")
    layers = [f"{path}.weight" for path, x in model.named_modules() if isinstance(x, LAYERS)]
    layers = layers[:: 1 + len(layers) // 16]
    others = [key for key, x in model.named_parameters() if x.ndim == 1 or "weight" not in key]
    wanted = random_changes(base, [*layers, *others[:: 1 + len(others) // 16]])

    def in_peft(lora):
        ls.save(lora, "folder", force=True)
        # Before 0.22, PEFT also wants `single_blocks.0.norm` if `blocks.0.norm` is listed.
        listed = tuple(peft.LoraConfig.from_pretrained("folder").modules_to_save or ())
        whole = {f"base_model.model.{x}" for x in base if x.rpartition(".")[0].endswith(listed)}
        assert whole <= load_file("folder/adapter_model.safetensors").keys()
        merged = peft.PeftModel.from_pretrained(copy.deepcopy(model), "folder").merge_and_unload()
        found = combined((1, merged.state_dict()), (-1, base))
        ls.bake("base.safetensors", [ls.load("folder")], "baked.safetensors", force=True)
        gained = combined((1, load_file("baked.safetensors")), (-1, base))
        assert norm(combined((1, gained), (-1, found))) < 1e-4 * norm(found)
        return found

    first, report = ls.extract(base, combined((1, base), (1, wanted)), rank=2)
    assert_as_reported(of_first := in_peft(first), wanted, report)
    second, _ = ls.resize(first, rank=1)
    merged, report = ls.merge([first, second], [0.7, -0.4], rank=2)
    meant = combined((0.7, of_first), (-0.4, in_peft(second)))
    assert_as_reported(in_peft(merged), meant, report)

    # A pipeline's loader takes only layers.
    wanted = {key: wanted[key] for key in layers if len(wanted[key]) > 1}
    lora, report = ls.extract(base, combined((1, base), (1, wanted)), rank=2)
    ls.save(ls.convert(lora, loader="diffusers"), "a.safetensors")
    found = tiny_pipelines.loaded(family, Path("a.safetensors").resolve())
    meant = {f"{component}.{k.removesuffix('.weight')}": x.flatten(1) for k, x in wanted.items()}
    assert_as_reported(found, meant, report)


@torch.no_grad()
@pytest.mark.parametrize("tied", [False, True])
def test_a_language_model_with_an_embedding_and_a_trained_head(libraries, tied):
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2, "vocab_size": 32}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=1, tie_word_embeddings=tied)
    model, tokens = transformers.LlamaForCausalLM(config).eval(), torch.arange(32)[None]
    model.save_pretrained("base")
    for name in "ab":
        settings = peft.LoraConfig(
            r=3, target_modules=["embed_tokens", "q_proj"], modules_to_save=["lm_head"]
        )
        trained = peft.get_peft_model(copy.deepcopy(model), settings)
        for parameter in filter(lambda x: x.requires_grad, trained.parameters()):
            parameter += 0.1 * torch.randn_like(parameter)
        trained.save_pretrained(name)

    def changes(folder):
        """Of a baked model that acts as PEFT's does. The head is not tied any more."""
        ls.bake("base", [ls.load(folder)], "baked", force=True)
        baked = transformers.LlamaForCausalLM.from_pretrained("baked").eval()
        loaded = peft.PeftModel.from_pretrained(copy.deepcopy(model), folder).eval()
        assert error(baked(tokens).logits, loaded(tokens).logits) < 1e-5
        return combined((1, baked.state_dict()), (-1, model.state_dict()))

    (a, b), (of_a, of_b) = map(ls.load, "ab"), map(changes, "ab")
    jobs = [
        (ls.resize(ls.convert(a, loader="peft", model="base"), rank=2), of_a),
        (ls.merge([a, b], [0.7, -0.4], base="base", rank=4), combined((0.7, of_a), (-0.4, of_b))),
    ]
    for (lora, report), meant in jobs:
        ls.save(lora, "out", force=True)
        assert_as_reported(changes("out"), meant, report)
