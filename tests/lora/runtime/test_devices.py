"""Where `auto` runs a job, and what it does when that fails. The GPU is a stand-in on the CPU."""

import threading
from types import SimpleNamespace

import planted
import pytest
import torch
from planted import of, same_bits

from lora_spectra import LoraError, align, compare, inspect, merge, resize
from lora_spectra.kernels.backend import KernelFailure, StillBuilding
from lora_spectra.kernels.ragged.reference import TorchBackend
from lora_spectra.kernels.runtime import building
from lora_spectra.lora.core.layers import LowRank
from lora_spectra.lora.runtime import devices, table
from lora_spectra.lora.runtime import job as jobs
from lora_spectra.lora.runtime.devices import CPU, Workload

CARD = torch.device("cpu", 0)


@pytest.fixture
def card(monkeypatch):
    """`launch` is called wherever Triton would run a kernel."""
    card = SimpleNamespace(started=True, has_triton=True, budget=2**30, launch=lambda: None)

    class Triton(TorchBackend):
        def _roots(self, left, right):
            card.launch()
            return super()._roots(left, right)

    def select(device, request="auto", width=1):
        fused = device == CARD and card.has_triton and request != "torch"
        return Triton("triton") if fused else TorchBackend("torch")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: card.started)
    monkeypatch.setattr(devices, "named_device", lambda name: CPU if name == "cpu" else CARD)
    monkeypatch.setattr(devices, "memory_budget", lambda device: card.budget)
    monkeypatch.setattr(devices, "_cpu_seconds_spent", 0.0)
    for module in (devices, jobs):
        monkeypatch.setattr(module, "select_backend", select)
    return card


def chosen(count, rank, backend="auto"):
    layer = LowRank(torch.empty(1280, rank), torch.empty(rank, 1280))
    workload = table.tabulate([of(*[layer] * count)]).workload
    return jobs.run(lambda job: job.device, workload, None, backend, None)


def test_a_started_gpu_takes_all_but_the_smallest_jobs(card):
    assert (chosen(722, 32), chosen(128, 4), chosen(2, 4)) == (CARD, CARD, CPU)


def test_cuda_is_started_for_one_long_job_or_after_many_short_ones(card):
    card.started = False
    assert (chosen(128, 4), chosen(722, 128), chosen(1, 4, "triton")) == (CPU, CARD, CARD)
    places = [chosen(722, 32) for _ in range(10)]
    assert places == [CPU] * places.index(CARD) + [CARD] * places.count(CARD)
    assert 2 <= places.index(CARD) <= 6


def test_a_gpu_without_triton_leaves_small_files_to_the_cpu(card):
    assert (chosen(128, 4, "torch"), chosen(722, 32, "torch")) == (CPU, CARD)
    card.has_triton = False
    assert (chosen(128, 4), chosen(722, 32)) == (CPU, CARD)


@pytest.mark.parametrize(
    ("started", "workload", "waits"),
    [
        (True, Workload(CPU, 0.5, True), False),
        (True, Workload(CPU, 6, True), False),
        (True, Workload(CPU, 60, True), True),
        (True, Workload(CPU, 0.5, False), True),
        (True, Workload(torch.device("cuda"), 0.5, True), True),
        (False, Workload(CPU, 6, True), True),
    ],
)
def test_which_jobs_wait_for_their_kernels(card, started, workload, waits):
    card.started = started
    seconds = devices.patience(workload)
    assert seconds is None if waits else seconds < min(3, workload.cpu_seconds)


VERBS = {
    "inspect": lambda x, **how: (None, inspect(x[0], **how)),
    "compare": lambda x, **how: (None, compare(x, **how)),
    "resize": lambda x, **how: resize(x[0], max_error=0.2, **how),
    "align": lambda x, **how: align(*x, **how)[::2],
    "tsv": lambda x, **how: merge(x, method="tsv", **how),
}


@pytest.fixture
def loras(monkeypatch):
    monkeypatch.setattr(devices, "_LAUNCH_SECONDS", 0)
    return [planted.lora(seed, (6, 3, 6)) for seed in (1, 2)]


@pytest.mark.parametrize("verb", VERBS.values(), ids=VERBS)
def test_the_cpu_does_a_job_while_its_kernels_are_built_for_the_next(card, loras, verb):
    """The second kernel is met only once the first is there, so only a rehearsal finds it."""
    keys, may_end = (object(), object()), threading.Event()
    card.launch = lambda: [building.build({key: lambda: may_end.wait(30)}) for key in keys]
    wanted, wanted_report = verb(loras, device="cpu")
    try:
        result, report = verb(loras)
    finally:
        may_end.set()
    jobs._rehearsals.submit(int).result()
    assert all(key in building.built for key in keys)
    assert report["notes"].pop() == report["messages"].pop()["text"]
    assert report == wanted_report and (result is None or same_bits(result, wanted))
    assert verb(loras)[1]["backend"] == "triton"


def test_a_device_that_was_asked_for_waits_for_its_kernels(card, loras):
    key = object()
    card.launch = lambda: building.build({key: lambda: threading.Event().wait(0.1)})
    assert resize(loras[0], rank=2, device="cuda")[1]["backend"] == "triton"


def test_few_jobs_are_kept_for_a_rehearsal(card, loras):
    may_end, rehearsed = threading.Event(), []

    def launch():
        if threading.current_thread() is threading.main_thread():
            raise StillBuilding
        rehearsed.append(may_end.wait(30))

    card.launch = launch
    for _ in range(8):
        resize(of(planted.layer(1)), rank=2)
    may_end.set()
    jobs._rehearsals.submit(int).result()
    assert rehearsed == [True] * 3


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
    from_cuda = RuntimeError("CUDA error")
    from_cuda.error_code = 2
    for error in (torch.cuda.OutOfMemoryError("full"), from_cuda):  # noqa: B007
        assert resize(loras[0], rank=2)[1]["device"] == "cpu"


def test_the_host_is_asked_for_a_little_of_a_full_card_where_that_repays(card):
    asked = []
    token = devices.free_memory.set(lambda *request: asked.append(request))
    try:
        chosen(722, 32)
        card.budget = 2**20
        chosen(128, 4)
        assert not asked
        chosen(722, 32)
    finally:
        devices.free_memory.reset(token)
    assert asked == [(400 * 2**20, CARD)]
