from dataclasses import replace
from functools import partial
from unittest.mock import patch

import planted
import pytest
import torch

from lora_spectra import compare, inspect, merge, resize
from lora_spectra.kernels.backend import Backend
from lora_spectra.lora.runtime import job
from lora_spectra.lora.runtime.shelf import Shelf


@pytest.fixture
def shelve(monkeypatch):
    """From this call on, jobs have a shelf as they do on a host's GPU."""

    def shelve():
        shelf, made = Shelf(), job.Job
        monkeypatch.setattr(job, "Job", lambda *x, **y: made(*x, **y | {"shelf": shelf}))
        return shelf

    return shelve


def test_a_chain_decomposes_once_and_gives_what_each_job_alone_does(shelve):
    lora = planted.lora(1, (6,) * 5)
    name, layer = next(iter(lora.layers.items()))
    layer.up[3] *= 100
    jobs = partial(inspect, lora, device="cpu"), partial(resize, lora, rank=2, device="cpu")
    alone = [each() for each in jobs]
    shelve()
    with patch.object(Backend, "_core", autospec=True, side_effect=Backend._core) as decomposed:
        report, (small, cut) = (each() for each in jobs)
    assert decomposed.call_count == 2  # the second is of the one layer with a dominant channel
    for got, want in zip(report["layers"], alone[0]["layers"], strict=True):
        assert got["singular_values"] == pytest.approx(want["singular_values"], rel=1e-4)
        assert [x["index"] for x in got["dominant_channels"]] == [3] * (got["name"] == name)
    assert cut["error"] == pytest.approx(alone[1][1]["error"], rel=1e-5)
    for key, x in small.layers.items():
        torch.testing.assert_close(x.dense(), alone[1][0].layers[key].dense())


def test_other_layers_and_weights_are_not_taken_for_those_on_the_shelf(shelve):
    a, b = (planted.lora(seed, (4,) * 3) for seed in (1, 2))
    doubled = replace(a, layers={k: replace(x, scale=2 * x.scale) for k, x in a.layers.items()})

    def figures():
        norms = [inspect(x, device="cpu")["norm"] for x in (a, b, doubled)]
        merged = merge([a, b], [2, 0.5], method="tsv", device="cpu")[0]
        cosine = compare([a, b], device="cpu")["cosine"][0][1]
        return [*norms, cosine, inspect(merged, device="cpu")["norm"]]

    alone = figures()
    shelve()
    assert figures() == figures() == pytest.approx(alone, rel=1e-4)


def test_the_oldest_make_room_and_what_cannot_fit_is_not_kept():
    shelf, items = Shelf(), [([object()], size) for size in (10, 10, 10, 30)]

    def fetch(layers, size):
        return shelf.fetch(layers, "how", object, size, budget=100)

    first = [fetch(*x) for x in items]
    again = [fetch(*x) for x in items[::-1]][::-1]
    assert [x is y for x, y in zip(first, again, strict=True)] == [False, True, True, False]
