"""A PEFT folder meets its own checkpoint, whatever leads the keys: against transformers and PEFT.

With tied embeddings, every key of a checkpoint starts with `model.` or `transformer.`. Without,
`lm_head` stands beside those. GPT-2 also stores its weights transposed.
"""

import copy
import json
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from layouts import error
from needs import missing
from safetensors.torch import load_file

import lora_spectra as ls
from lora_spectra.lora.files.loading import from_state_dict

try:
    import peft
    import transformers
except ImportError:
    peft = None

TOKENS = torch.arange(8)[None]
pytestmark = pytest.mark.filterwarnings("ignore:fan_in_fan_out")


class Base(NamedTuple):
    model: torch.nn.Module
    targets: list[str]

    def trained(self, folder, **options):
        """The model with a random adapter, which is saved."""
        config = peft.LoraConfig(
            r=2, init_lora_weights=False, target_modules=self.targets, **options
        )
        trained = peft.get_peft_model(copy.deepcopy(self.model), config).eval()
        trained.save_pretrained(folder)
        return trained

    def loaded(self, lora):
        ls.save(lora, "out", force=True)
        return peft.PeftModel.from_pretrained(copy.deepcopy(self.model), "out").eval()

    @torch.no_grad()
    def miss(self, ours, theirs):
        """As a share of what `theirs` changes in the logits."""
        bare, found, wanted = (x(TOKENS).logits for x in (self.model, ours, theirs))
        return error(found - bare, wanted - bare)


@pytest.fixture(params=["gpt2 tied", "gpt2", "llama tied", "llama"])
def base(request, tmp_path, monkeypatch):
    if peft is None:
        missing("peft and transformers")
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 32}
    sizes["tie_word_embeddings"] = "tied" in request.param
    if "gpt2" in request.param:
        config, targets = transformers.GPT2Config(**sizes), ["c_attn", "c_proj"]
    else:
        config = transformers.LlamaConfig(**sizes, intermediate_size=24)
        targets = ["q_proj", "up_proj"]
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    model.save_pretrained("base")
    return Base(model, targets)


def test_check_takes_its_own_checkpoint_and_no_other(base):
    base.trained("a")
    report = ls.check("a", "peft", model="base")
    assert report["loaders"]["peft"]["loads"] and not report["warnings"]
    wider = {key: torch.cat([x, x]) for key, x in base.model.state_dict().items()}
    report = ls.check("a", "peft", model=wider)
    assert report["loaders"]["peft"]["loads"] is False and "another model" in report["warnings"][0]


@pytest.mark.parametrize("loader", ["peft", None])
def test_matched_to_its_checkpoint_it_acts_as_before(base, loader):
    trained = base.trained("a")
    matched = ls.convert(ls.load("a"), loader=loader, model="base")
    assert base.miss(base.loaded(matched), trained) < 1e-4


def test_its_own_keys_outrank_a_checkpoint_of_the_model_without_its_head(base):
    trained = base.trained("a")
    matched = ls.convert(ls.load("a"), loader="peft", model=base.model.base_model.state_dict())
    assert base.miss(base.loaded(matched), trained) < 1e-4


def test_a_dora_made_plain_acts_as_in_peft(base):
    trained = base.trained("a", use_dora=True)
    for checkpoint in ("base", base.model.state_dict()):
        plain, _ = ls.dora_to_lora(ls.load("a"), checkpoint)
        assert base.miss(base.loaded(plain), trained) < 1e-4


def baked(base, lora):
    ls.bake("base", [lora], "baked")
    return type(base.model).from_pretrained("baked").eval()


def test_baked_it_acts_as_in_peft(base):
    trained = base.trained("a")
    assert base.miss(baked(base, ls.load("a")), trained) < 1e-4


def test_an_extracted_folder_acts_as_the_tuned_model(base):
    tuned = base.trained("a").merge_and_unload()
    tuned.save_pretrained("tuned")
    for pair in (("base", "tuned"), (base.model.state_dict(), tuned.state_dict())):
        assert base.miss(base.loaded(ls.extract(*pair, rank=2)[0]), tuned) < 1e-4


gpt2 = pytest.mark.parametrize("base", ["gpt2"], indirect=True)
square_or_mixed = pytest.mark.parametrize("targets", [["attn.c_proj"], ["c_attn", "c_proj"]])


def as_one_file(folder):
    """It has no configuration, and so no `fan_in_fan_out`."""
    ls.save(ls.load(folder), "one.safetensors")
    return ls.load("one.safetensors")


@gpt2
@square_or_mixed
@pytest.mark.parametrize("use_dora", [False, True])
def test_one_file_is_baked_into_transposed_weights_as_peft_merges_it(base, targets, use_dora):
    merged = base._replace(targets=targets).trained("a", use_dora=use_dora).merge_and_unload()
    assert base.miss(baked(base, as_one_file("a")), merged) < 1e-4
    assert not ls.check("one.safetensors", model="base")["warnings"]


@gpt2
@square_or_mixed
def test_a_dora_in_one_file_is_made_plain_on_transposed_weights(base, targets):
    trained = base._replace(targets=targets).trained("a", use_dora=True)
    plain, _ = ls.dora_to_lora(as_one_file("a"), "base")
    assert base.miss(base.loaded(plain), trained) < 1e-4


@gpt2
def test_a_square_linear_layer_beside_transposed_ones_is_not_transposed(base):
    base.model.extra = torch.nn.Linear(16, 16)
    base.model.save_pretrained("base")
    merged = base._replace(targets=["extra", "c_proj"]).trained("a").merge_and_unload()
    config = Path("a/adapter_config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"fan_in_fan_out": True}))
    ls.bake("base", [ls.load("a")], "baked.safetensors")
    found = load_file("baked.safetensors")
    assert max(error(found[k], x) for k, x in merged.state_dict().items() if x.ndim == 2) < 1e-6


def test_linear_layers_under_the_names_of_gpt2_are_not_transposed(tmp_path, monkeypatch):
    if peft is None:
        missing("peft and transformers")
    monkeypatch.chdir(tmp_path)
    config = transformers.GPTBigCodeConfig(n_embd=16, n_layer=1, n_head=2, vocab_size=32)
    base = Base(transformers.AutoModelForCausalLM.from_config(config).eval(), ["attn.c_proj"])
    base.model.save_pretrained("base")
    merged = base.trained("a").merge_and_unload()
    assert base.miss(baked(base, as_one_file("a")), merged) < 1e-4


@gpt2
def test_a_checkpoint_of_square_weights_alone_is_stored_as_the_other_one_is(base):
    tuned = base._replace(targets=["attn.c_proj"]).trained("a").merge_and_unload()
    changed = {k: x for k, x in tuned.state_dict().items() if "attn.c_proj" in k}
    whole = base.model.state_dict()
    for state in (whole, changed):  # so that no prefix is common to all keys
        state["extra.weight"] = torch.ones(1)
    assert base.miss(base.loaded(ls.extract(whole, changed, rank=2, partial=True)[0]), tuned) < 1e-4


@gpt2
def test_factors_of_the_weights_as_they_are_stored_are_baked_as_that(base):
    """Release 0.1 extracted them so."""
    tuned = base.trained("a").merge_and_unload()
    old, factors = base.model.state_dict(), {}
    for key, new in tuned.state_dict().items():
        if not torch.equal(new, old[key]):
            stem = f"diffusion_model.{key.removesuffix('.weight')}"
            factors[f"{stem}.lora_up.weight"] = new - old[key]
            factors[f"{stem}.lora_down.weight"] = torch.eye(new.shape[1])
    assert base.miss(baked(base, from_state_dict(factors)), tuned) < 1e-4


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_full_fine_tune_is_extracted_to_a_folder_and_baked_back(base):
    tuned = copy.deepcopy(base.model)
    for parameter in tuned.parameters():
        parameter.data += 0.01 * torch.randn_like(parameter)
    tuned.save_pretrained("tuned")
    lora, report = ls.extract("base", "tuned", rank=16)
    assert report["error"] < 1e-5 and base.miss(base.loaded(lora), tuned) < 1e-4
    result = baked(base, ls.load("out"))
    assert base.miss(result, tuned) < 1e-4
    assert result.config.tie_word_embeddings == base.model.config.tie_word_embeddings
