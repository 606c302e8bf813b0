"""A PEFT folder meets its own checkpoint, whatever leads the keys: against transformers and PEFT.

With tied embeddings, every key of a checkpoint starts with `model.` or `transformer.`. Without,
`lm_head` stands beside those. GPT-2 also stores its weights transposed.
"""

import copy
from typing import NamedTuple

import pytest
import torch
from layouts import error
from needs import missing

import lora_spectra as ls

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


def test_baked_it_acts_as_in_peft(base):
    trained = base.trained("a")
    ls.bake("base", [ls.load("a")], "baked")
    assert base.miss(type(base.model).from_pretrained("baked").eval(), trained) < 1e-4


@pytest.mark.parametrize("base", ["llama tied", "llama"], indirect=True)
def test_an_extracted_folder_acts_as_the_tuned_model(base):
    tuned = base.trained("a").merge_and_unload()
    tuned.save_pretrained("tuned")
    assert base.miss(base.loaded(ls.extract("base", "tuned", rank=2)[0]), tuned) < 1e-4
