"""Where `auto` runs a job, and what it does when that fails. The GPU is a stand-in on the CPU."""

import threading
from types import SimpleNamespace

import planted
import pytest
import torch
from planted import gap, of, same_bits

from lora_spectra import LoraError, align, compare, inspect, merge, resize
from lora_spectra.kernels import backend as backends
from lora_spectra.kernels.backend import KernelFailure
from lora_spectra.kernels.ragged.reference import TorchBackend
from lora_spectra.kernels.runtime import building
from lora_spectra.lora.core.layers import LowRank
from lora_spectra.lora.runtime import batching, devices
from lora_spectra.lora.runtime import job as jobs
from lora_spectra.lora.runtime.devices import CPU

CARD = torch.device("cpu", 0)


@pytest.fixture
def card(monkeypatch):
    """`trial` is called where Triton is chosen, and `launch` wherever it would run a kernel."""
    card = SimpleNamespace(started=True, trial=lambda: None, launch=lambda: None)

    class Triton(TorchBackend):
        def _roots(self, left, right):
            card.launch()
            return super()._roots(left, right)

    def select(device, request="auto", width=1):
        if device != CARD or request == "torch":
            return TorchBackend("torch")
        card.trial()
        return Triton("triton")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: card.started)
    monkeypatch.setattr(devices, "named_device", lambda name: CPU if name == "cpu" else CARD)
    for module in (backends, jobs):
        monkeypatch.setattr(module, "select_backend", select)
    return card


def chosen(count, rank, backend="auto"):
    layer = LowRank(torch.empty(1280, rank), torch.empty(rank, 1280))
    workload = batching.tabulate([of(*[layer] * count)]).workload
    run = jobs.Run(backend=backend)
    return jobs.run_job(lambda job: (job.device, job.backend(rank).name), workload, run)


def test_a_started_gpu_takes_all_but_small_jobs(card):
    assert (chosen(722, 32), chosen(128, 4)) == ((CARD, "triton"), (CPU, "torch"))
    assert (chosen(722, 32, "torch"), chosen(1, 4, "triton")) == ((CARD, "torch"), (CARD, "triton"))


def test_cuda_is_started_for_a_long_job_and_triton_for_a_very_long_one(card):
    card.started = False
    assert [chosen(722, 32) for _ in range(20)] == [(CPU, "torch")] * 20
    assert (chosen(722, 128), chosen(722, 384)) == ((CARD, "torch"), (CARD, "triton"))


VERBS = {
    "inspect": lambda x, **how: (None, inspect(x[0], **how)),
    "compare": lambda x, **how: (None, compare(x, **how)),
    "resize": lambda x, **how: resize(x[0], max_error=0.2, **how),
    "align": lambda x, **how: align(*x, **how)[::2],
    "tsv": lambda x, **how: merge(x, method="tsv", **how),
}


@pytest.fixture
def loras(monkeypatch):
    monkeypatch.setattr(devices, "_GPU_CALL_SECONDS", 0)
    return [planted.lora(seed, (6, 3, 6)) for seed in (1, 2)]


@pytest.mark.parametrize(("slow", "used"), [("launch", "triton+torch"), ("trial", "torch")])
@pytest.mark.parametrize("verb", VERBS.values(), ids=VERBS)
def test_torch_does_a_step_on_the_gpu_while_its_kernel_compiles(card, loras, verb, slow, used):
    key, may_end, steps = object(), threading.Event(), []
    setattr(card, slow, lambda: building.build({key: lambda: may_end.wait(30)}))
    wanted, _ = verb(loras, device="cpu")
    try:
        result, report = verb(loras, progress=lambda done, total: steps.append(done))
    finally:
        may_end.set()
    assert (report["backend"], report["device"]) == (used, str(CARD))
    assert [x["code"] for x in report["messages"]] == ["compiling"]
    assert steps == sorted(steps), "the job ran once"
    assert result is None or gap(result, wanted) < 1e-6
    building._one_at_a_time.submit(int).result()
    report = verb(loras)[1]
    assert (report["backend"], report["messages"]) == ("triton", [])


def test_a_device_that_was_asked_for_waits_for_its_kernels(card, loras):
    key = object()
    card.launch = lambda: building.build({key: lambda: threading.Event().wait(0.1)})
    assert resize(loras[0], rank=2, device="cuda")[1]["backend"] == "triton"


def test_a_kernel_that_cannot_run_means_torch_unless_triton_was_asked_for(card, loras):
    def launch():
        raise KernelFailure("out of shared memory")

    card.launch = launch
    result, report = resize(loras[0], rank=2)
    assert same_bits(result, resize(loras[0], rank=2, device="cpu")[0])
    assert (report["backend"], report["device"]) == ("torch", str(CARD))
    assert ["out of shared memory" in note for note in report["notes"]] == [True]
    with pytest.raises(LoraError, match="out of shared memory"):
        resize(loras[0], rank=2, backend="triton")


def test_running_out_of_memory_is_known_by_the_error_and_not_by_its_text(card, loras):
    def launch():
        raise error

    card.launch, error = launch, RuntimeError("the layer 'out of memory' is odd")
    with pytest.raises(RuntimeError, match="odd"):
        resize(loras[0], rank=2)
    wanted, from_cuda = resize(loras[0], rank=2, device="cpu")[0], RuntimeError("CUDA error")
    from_cuda.error_code = 2
    for error in (torch.cuda.OutOfMemoryError("full"), from_cuda):  # noqa: B007
        result, report = resize(loras[0], rank=2)
        assert report["device"] == "cpu" and same_bits(result, wanted)
        assert ["out of memory" in warning for warning in report["warnings"]] == [True]
