"""A baked folder loads in transformers or diffusers, and acts as the base does with the adapter."""

import copy
import json
from pathlib import Path

import pytest
import torch
from layouts import error, only_delta, pair
from needs import missing
from safetensors.torch import load_file, save_file

import lora_spectra as ls
from lora_spectra.lora.files.loading import from_state_dict

try:
    import diffusers
    import peft
    import transformers
except ImportError:
    peft = None

TOKENS = torch.arange(8)[None]
SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
SIZES |= {"intermediate_size": 24}
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    if peft is None:
        missing("diffusers, peft and transformers")
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


def llama(tied=False):
    config = transformers.LlamaConfig(
        **SIZES, vocab_size=32, attention_bias=True, tie_word_embeddings=tied
    )
    model = transformers.LlamaForCausalLM(config).eval()
    model.save_pretrained("base", max_shard_size="4KB")
    return model


@torch.no_grad()
def trained(model, target_modules=("q_proj",), saving=None, **options):
    """The model with an adapter in which all that PEFT trains has moved. It is saved as `a`."""
    config = peft.LoraConfig(r=2, target_modules=[*target_modules], **options)
    result = peft.get_peft_model(copy.deepcopy(model), config).eval()
    for parameter in filter(lambda x: x.requires_grad, result.parameters()):
        parameter += 0.1 * torch.randn_like(parameter)
    result.save_pretrained("a", **saving or {})
    return result


@torch.no_grad()
def assert_acts_as(wanted, kind, **options):
    report = ls.bake("base", [ls.load("a")], "baked")
    model, info = kind.from_pretrained("baked", output_loading_info=True, **options)
    assert not any(info.values()) and not report["left_out"] and report["error"] < 1e-5
    assert error(model.eval()(TOKENS).logits, wanted(TOKENS).logits) < 1e-5
    return model


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": ["embed_tokens"]},
        {"target_modules": ["lm_head"]},
        {"target_modules": ["embed_tokens"], "ensure_weight_tying": True},
        {"modules_to_save": ["lm_head", "norm"]},
        {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
        {"bias": "all"},
        {"lora_bias": True},
        {"trainable_token_indices": [5, 3]},
        {"trainable_token_indices": {"embed_tokens": [2]}, "modules_to_save": ["norm"]},
    ],
    ids=str,
)
def test_all_that_peft_trains(tied, options):
    model = assert_acts_as(trained(llama(tied), **options), transformers.LlamaForCausalLM)
    parts = ("embed_tokens", "lm_head")
    one_alone = any(
        x in parts for k in ("target_modules", "modules_to_save") for x in options.get(k, ())
    )
    stays_tied = tied and ("ensure_weight_tying" in options or not one_alone)
    assert model.config.tie_word_embeddings == stays_tied


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("size", [30, 35])
def test_another_vocabulary(tied, size):
    model = llama(tied)
    model.resize_token_embeddings(size, mean_resizing=False)
    wanted = trained(model, saving={"save_embedding_layers": True})
    assert assert_acts_as(wanted, transformers.LlamaForCausalLM).config.vocab_size == size


def test_a_classifier_that_the_base_lacks():
    llama(tied=True)
    kind = transformers.LlamaForSequenceClassification
    assert_acts_as(trained(kind.from_pretrained("base"), task_type="SEQ_CLS"), kind)


def test_one_file_cannot_say_that_a_head_is_no_longer_tied():
    model = llama(tied=True)
    model.save_pretrained("whole")
    trained(model, ["lm_head"])
    with pytest.raises(ls.LoraError, match=r"shares the embedding's weight.*name a folder"):
        ls.bake("whole", [ls.load("a")], "baked.safetensors")


@pytest.mark.parametrize("kind", ["Llava", "Qwen2VL"])
def test_a_checkpoint_that_transformers_renames(kind):
    text = SIZES | {"vocab_size": 32, "num_key_value_heads": 2}
    vision = SIZES | {"image_size": 8, "patch_size": 4}
    if kind == "Qwen2VL":
        text |= {"rope_scaling": {"type": "mrope", "mrope_section": [1, 1, 2]}}
        vision = {"depth": 1, "embed_dim": 16, "hidden_size": 16, "num_heads": 2}
    config = getattr(transformers, f"{kind}Config")(text_config=text, vision_config=vision)
    model = getattr(transformers, f"{kind}ForConditionalGeneration")(config).eval()
    model.save_pretrained("base")
    assert load_file("base/model.safetensors").keys() != model.state_dict().keys()
    wanted = trained(model, ["q_proj", "qkv", "fc1"], modules_to_save=["lm_head"])
    found = assert_acts_as(wanted, type(model)).state_dict()
    assert (
        max(
            error(found[k], x) for k, x in wanted.merge_and_unload().state_dict().items() if x.any()
        )
        < 1e-6
    )


def test_every_file_goes_along_except_other_copies_of_the_weights():
    trained(llama())
    names = ["tokenizer.json", "2_Dense/model.safetensors", "original/params.json"]
    stale = ["original/consolidated.pth", "pytorch_model.bin", "pytorch_model.bin.index.json"]
    for name in (*names, *stale, ".git/HEAD"):
        Path("base", name).parent.mkdir(exist_ok=True)
        Path("base", name).write_text(name)
    before = {x.relative_to("base").as_posix() for x in Path("base").rglob("*") if x.is_file()}
    for _ in range(2):  # The second run must not copy the first one's result.
        report = ls.bake("base", [ls.load("a")], "base/baked", force=True)
    after = {x.relative_to("base/baked").as_posix(): x for x in Path("base/baked").rglob("*.*")}
    assert after.keys() == before - {*stale, ".git/HEAD"} and "generation_config.json" in after
    assert all(after[name].read_text() == name for name in names)
    assert all(name in report["notes"][-1] for name in stale)


def test_a_pipeline_with_its_text_encoders():
    clip = transformers.CLIPTextConfig(**SIZES, vocab_size=8, bos_token_id=0, eos_token_id=1)
    blocks = {"down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D")}
    blocks |= {"up_block_types": ("CrossAttnUpBlock2D", "UpBlock2D"), "block_out_channels": (8, 16)}
    models = {
        "unet": diffusers.UNet2DConditionModel(
            **blocks, norm_num_groups=4, cross_attention_dim=12, attention_head_dim=2
        ),
        "text_encoder": transformers.CLIPTextModel(clip),
        "text_encoder_2": transformers.CLIPTextModelWithProjection(clip),
        "vae": diffusers.AutoencoderKL(block_out_channels=(4,), norm_num_groups=4),
    }
    absent = {"tokenizer": None, "tokenizer_2": None}
    kind = diffusers.StableDiffusionXLPipeline
    pipeline = kind(**models, **absent, scheduler=diffusers.DDIMScheduler())
    pipeline.save_pretrained("base")
    pipeline.save_pretrained("base", variant="fp16")
    path, fc1 = "down_blocks.1.attentions.0.transformer_blocks.0.attn2.to_k", "layers.0.mlp.fc1"
    changes = {
        ("unet", path): pair(f"lora_unet_{path.replace('.', '_')}", (16, 12)),
        ("text_encoder", fc1): pair(
            "lora_te1_text_model_encoder_layers_0_mlp_fc1", (24, 16), seed=1
        ),
        ("text_encoder_2", fc1): pair(
            "lora_te2_text_model_encoder_layers_0_mlp_fc1", (24, 16), seed=2
        ),
    }
    lora = from_state_dict({key: x for part in changes.values() for key, x in part.items()})
    ls.bake("base", [lora], "baked", dtype=torch.float16)
    result = kind.from_pretrained("baked", **absent, dtype=torch.float32)
    for name, model in models.items():
        for key, old in model.state_dict().items():
            found = [
                x
                for (part, end), x in changes.items()
                if part == name and key.endswith(f"{end}.weight")
            ]
            new = getattr(result, name).state_dict()[key]
            assert error(new - old, only_delta(found[0])) < 1e-3 if found else torch.equal(new, old)
    assert not [*Path("baked/unet").glob("*fp16*")]
    with pytest.raises(ls.LoraError, match="is a pipeline: name a folder"):
        ls.bake("base", [lora], "baked.safetensors")
    Path("base/unet_2").mkdir()
    with pytest.raises(ls.LoraError, match="unet and unet_2: name the folder of one"):
        ls.bake("base", [lora], "other")


def test_a_square_layer_of_a_model_whose_configuration_says_gpt2_is_refused():
    Path("base").mkdir()
    Path("base/config.json").write_text(json.dumps({"model_type": "gpt2"}))
    save_file({"h.0.attn.c_proj.weight": torch.zeros(8, 8)}, "base/model.safetensors")
    with pytest.raises(ls.LoraError, match=r"the weights of gpt2 are stored as \(in, out\)"):
        ls.bake("base", [from_state_dict(pair("diffusion_model.h.0.attn.c_proj", (8, 8)))], "out")
