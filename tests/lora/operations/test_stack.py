"""A stack's strengths and shares, against dense float64."""

from itertools import product

import pytest
import torch
from planted import randn

from lora_spectra.lora.core.layers import Dense, Hadamard, Kronecker, LowRank
from lora_spectra.lora.core.value import Lora
from lora_spectra.lora.operations.stack import InnerProducts, Row, joined
from lora_spectra.lora.runtime.job import Run


def pair(seed, rank=3, shape=(12, 8)):
    return LowRank(randn(seed, shape[0], rank), randn(seed + 50, rank, shape[1]), 0.5)


def test_ltx2_layers_follow_the_stream_that_they_write_to():
    audio = ["audio_attn1.to_q", "audio_ff.net.2", "video_to_audio_attn.to_k"]
    video = ["attn1.to_q", "ff.net.2", "audio_to_video_attn.to_k"]
    lora = Lora({f"transformer_blocks.0.{x}": pair(i) for i, x in enumerate(audio + video)})
    row, wanted = Row(2, audio=0.25, video=1.5), [0.5] * 3 + [3] * 3
    assert [*row.gains(lora).values()] == wanted
    result = joined([lora], [row], Run())
    for (name, layer), gain in zip(lora.layers.items(), wanted, strict=True):
        torch.testing.assert_close(result.layers[name].dense(), gain * layer.dense())


def test_inner_products_of_every_kind_of_layer_equal_the_dense_ones(device):
    kinds = [
        pair(0),
        pair(1, rank=5),
        Hadamard(pair(2), pair(3)),
        Kronecker(Dense(randn(4, 3, 2)), pair(5, 2, (4, 4)), 2.0),
        Kronecker(Dense(randn(6, 3, 2)), Dense(randn(7, 4, 4))),
        Dense(randn(8, 12, 8)),
    ]
    loras = [Lora({"mixed": x, "plain": pair(10 + i, 1 + i)}) for i, x in enumerate(kinds)]
    found = InnerProducts.of(loras, Run(device=device))
    for (row, name), (i, a), (j, b) in product(enumerate(found.names), *[[*enumerate(loras)]] * 2):
        x, y = (lora.layers[name].dense().double() for lora in (a, b))
        wanted = pytest.approx(float((x * y).sum()), abs=1e-5 * float(x.norm() * y.norm()))
        assert found.values[row, i, j] == wanted
