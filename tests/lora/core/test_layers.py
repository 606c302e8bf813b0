from dataclasses import replace

import planted
import torch

from lora_spectra.lora.core.layers import is_stored_as, map_factors


def test_every_kind_has_one_change_whether_dense_or_as_factors():
    lora, matrices = planted.every_kind()
    for name, layer in lora.layers.items():
        assert layer.shape == matrices[name].shape
        assert layer.rank >= torch.linalg.matrix_rank(matrices[name], rtol=1e-6)
        for change in (layer.dense().double(), planted.dense(layer)):
            assert planted.gap({name: change}, {name: matrices[name]}) < 1e-6


def test_a_file_holds_a_layer_as_it_is_only_in_its_dtype_and_at_a_scale_of_one():
    for layer in planted.every_kind()[0].layers.values():
        half = replace(map_factors(layer, torch.Tensor.half), scale=1.0)
        assert is_stored_as(half, torch.float16)
        assert not is_stored_as(half, torch.bfloat16)
        assert not is_stored_as(replace(half, scale=0.5), torch.float16)
