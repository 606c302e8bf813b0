"""Whole jobs on the back end of CUDA without Triton, which also runs on a CPU."""

import planted
import pytest
import torch
from planted import deltas, gap, on, truncated, weighted_sum

from lora_spectra import align, compare, inspect, merge, resize
from lora_spectra.kernels import backend
from lora_spectra.kernels.runtime.building import StillBuilding
from lora_spectra.lora.runtime import devices
from lora_spectra.lora.runtime.job import Job

RANKS = (6, 7, 3, 9, 5, 8, 20, 12, 1, 4, 2, 14)
WEIGHTS = [1.0, -0.6, 1.3]


@pytest.fixture
def loras(device):
    return [on(device, planted.lora(i, RANKS[i:] + RANKS[:i]), torch.float16) for i in (1, 2, 3)]


@pytest.fixture
def stacked(monkeypatch, device):
    """Calls a verb with that back end."""

    def call(verb, *args, **options):
        with monkeypatch.context() as patch:
            patch.setattr(backend, "_plain_torch", lambda *_: backend.StackedBackend)
            return verb(*args, **options, backend="torch", device=device)

    return call


def numbers(value):
    """All the floats of a report, in order."""
    if isinstance(value, dict | list | tuple):
        items = value.values() if isinstance(value, dict) else value
        return [number for item in items for number in numbers(item)]
    return [value] if isinstance(value, float) else []


@pytest.mark.parametrize("budget", [1, 2**30])
def test_resize_and_merge_against_dense_float64(loras, stacked, monkeypatch, budget):
    monkeypatch.setattr(devices, "memory_budget", lambda device: budget)
    whole = weighted_sum(loras, WEIGHTS)
    assert gap(stacked(merge, loras, WEIGHTS)[0], whole) < 2e-6
    for (small, report), exact in (
        (stacked(resize, loras[0], rank=4), deltas(loras[0])),
        (stacked(merge, loras, WEIGHTS, rank=4), whole),
    ):
        assert gap(small, {key: truncated(x, 4) for key, x in exact.items()}) < 1e-4
        assert report["error"] == pytest.approx(gap(small, exact), abs=1e-6)


def test_a_lora_merged_with_itself_keeps_its_ranks(loras, stacked):
    merged, _ = stacked(merge, [loras[0]] * 3)
    assert gap(merged, weighted_sum(loras[:1], [3])) < 2e-6
    assert all(x.rank == loras[0].layers[key].rank for key, x in merged.layers.items())


@pytest.mark.parametrize("method", ["procrustes", "tsv", "ties"])
def test_other_merges_agree_with_the_cpu(loras, stacked, method):
    want, _ = merge(loras, method=method, device="cpu")
    assert gap(stacked(merge, loras, method=method)[0], want) < 1e-4


def test_align_changes_no_delta_and_reports_agree_with_the_cpu(loras, stacked):
    aligned, *_, report = stacked(align, *loras[:2])
    assert gap(aligned, loras[0]) < 2e-6
    for got, want in (
        (report, align(*loras[:2], device="cpu")[-1]),
        (stacked(inspect, loras[0]), inspect(loras[0], device="cpu")),
        (stacked(compare, loras), compare(loras, device="cpu")),
    ):
        assert numbers(got) == pytest.approx(numbers(want), rel=1e-4, abs=1e-5)
        assert numbers(got)


@pytest.mark.parametrize("ready", [(), ("multiply",), ("cross", "matmul", "join")])
def test_torch_can_take_over_any_step_from_triton(device, monkeypatch, ready):
    """The steps get Triton's padding, and its batches that are joined without a copy."""
    pytest.importorskip("triton", minversion="3.6")
    triton = backend.select_backend(device, "triton")

    class Compiling:
        name = "triton"

        def __getattr__(self, step):
            if step not in ("bucket", "_bucket", "side_by_side", *ready):
                raise StillBuilding
            return getattr(triton, step)

    mixed = backend._TritonOrTorch(Compiling(), backend.StackedBackend("torch"), lambda: None)
    monkeypatch.setattr(Job, "select", lambda job, width: mixed)
    for ranks in ((32, 32), (5, 3)):
        loras = [on(device, planted.lora(i, ranks, ((96, 80),)), torch.float16) for i in (1, 2)]
        merged, report = merge(loras, WEIGHTS[:2], rank=6, dtype=torch.float16)
        whole = weighted_sum(loras, WEIGHTS[:2])
        assert gap(merged, {name: truncated(x, 6) for name, x in whole.items()}) < 2e-3
        assert report["error"] == pytest.approx(gap(merged, whole), abs=1e-5)
