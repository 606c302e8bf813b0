from dataclasses import replace

import planted
import pytest
import tiny_loras
import torch

import lora_spectra as ls
from lora_spectra.lora.collection.similarity import sketch
from lora_spectra.lora.core.layers import Dense
from lora_spectra.lora.files.loading import from_state_dict


def test_every_kind_of_layer_has_the_sketch_of_its_dense_change():
    lora, matrices = planted.every_kind()
    for name, layer in lora.layers.items():
        own, dense = (replace(lora, layers={name: x}) for x in (layer, Dense(matrices[name])))
        assert sketch(own) == pytest.approx(sketch(dense), abs=1e-5)


def test_a_lokr_in_float64_has_the_same_sketch():
    wide = from_state_dict({key: x.double() for key, x in tiny_loras.lokr().items()})
    assert sketch(wide) == pytest.approx(sketch(from_state_dict(tiny_loras.lokr())), abs=1e-5)


def test_a_fused_weight_and_its_pieces_have_one_sketch():
    fused = from_state_dict(tiny_loras.tensors(0))
    ls.save(fused, "split.safetensors", dialect="diffusers")
    split = ls.load("split.safetensors")
    assert len(split.layers) > len(fused.layers)
    assert sketch(split) == pytest.approx(sketch(fused), abs=1e-5)


@pytest.mark.parametrize("cosine", [0.0, 0.5, 0.95])
def test_the_cosine_of_sketches_is_near_the_true_one_even_for_one_component(cosine):
    estimates = []
    for seed in range(100):
        pair, down = planted.orthonormal(seed, 96, 2).float(), planted.randn(seed, 1, 64)
        ups = pair[:, :1], pair @ torch.tensor([[cosine], [(1 - cosine**2) ** 0.5]])
        a, b = (sketch(planted.of(planted.LowRank(up, down))) for up in ups)
        estimates.append(float(a @ b))
    estimates = torch.tensor(estimates)
    assert float(estimates.mean()) == pytest.approx(cosine, abs=0.05)
    assert estimates.std() < 0.22 * (1 - cosine**2)
