"""The bound on a file's size holds, and is close."""

import json
import random
from dataclasses import replace

import pytest
import torch
from layouts import NAMES, filled, thinned

import lora_spectra as ls
from lora_spectra import save
from lora_spectra.lora.core.layers import LowRank
from lora_spectra.lora.files.loading import from_state_dict
from lora_spectra.lora.files.metadata import RANK_FIELDS
from lora_spectra.lora.files.sizes import size_model
from lora_spectra.lora.operations.save import folder_size


@pytest.mark.parametrize(
    "name", ["sd15-kohya", "flux-diffusers", "flux-onetrainer-dora", "wan-peft", "flux-control"]
)
def test_the_size_model_is_never_under_and_hardly_over(data, name, tmp_path):
    lora = from_state_dict(filled(data, name, by=16, rank=4), metadata={"ss_network_dim": "4"})
    model = size_model(lora, dtype=torch.float16)
    ranks = torch.randint(1, 5, [len(lora.layers)], generator=torch.Generator().manual_seed(0))
    layers = {
        key: LowRank(x.up[:, :k], x.down[:k], x.scale, x.kernel, x.magnitude)
        for (key, x), k in zip(lora.layers.items(), ranks.tolist(), strict=True)
    }
    cut = replace(lora, layers=layers)
    size = save(cut, tmp_path / "out.safetensors", dtype=torch.float16)["bytes"]
    predicted = model.fixed + sum(
        model.overhead[key] + x.rank * model.per_component[key] for key, x in layers.items()
    )
    alphas = 0
    if name == "sd15-kohya":  # they are counted, but are written only if all ranks are equal
        entry = '"{}.alpha":{{"dtype":"F16","shape":[],"data_offsets":[100000,100002]}},'
        alphas = sum(len(entry.format(key.stem)) + 2 for key in lora.spelling.keys.values())
    assert size <= predicted <= 1.01 * (size + alphas)


@pytest.mark.parametrize("seed", range(12))
def test_a_size_holds_with_any_metadata_and_after_any_conversion(data, seed, tmp_path):
    chance = random.Random(seed)
    name = chance.choice([x for x in NAMES if x.startswith(("flux-", "wan-")) and "lokr" not in x])
    metadata = dict.fromkeys([*RANK_FIELDS, "sshs_model_hash", "modelspec.hash_sha256"], "1")
    metadata["ss_network_args"] = json.dumps({"conv_dim": 1, "note": "猫"}, separators=(",", ":"))
    tensors = {k: x for k, x in thinned(filled(data, name, rank=12)).items() if "dora" not in k}
    lora = from_state_dict(tensors, metadata=metadata)
    options = chance.choice([{"dialect": "diffusers"}, {"dialect": "kohya"}, {}])
    lora = ls.convert(lora, **options) if options else lora
    size = int(save(lora, tmp_path / "whole.safetensors")["bytes"] * chance.uniform(0.4, 0.9))
    small, report = ls.resize(lora, size_mb=size / 1e6)
    assert save(small, tmp_path / "out.safetensors")["bytes"] <= report["bytes"] <= size


def test_the_size_of_a_folder_is_known_without_writing_it(data, tmp_path):
    small, _ = ls.resize(ls.load(data / "real" / "gpt2-peft"), max_error=0.3)
    save(small, tmp_path)
    assert folder_size(small) == sum(file.stat().st_size for file in tmp_path.iterdir())
