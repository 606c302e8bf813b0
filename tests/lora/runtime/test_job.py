import gc
import weakref
from contextlib import contextmanager
from dataclasses import replace

import planted
import pytest
import torch
from planted import gap, of, on, same_bits
from torch.overrides import TorchFunctionMode

from lora_spectra import align, compare, extract, inspect, merge, resize
from lora_spectra.kernels.backend import Backend
from lora_spectra.kernels.ragged.reference import TorchBackend
from lora_spectra.lora.core.errors import LoraError
from lora_spectra.lora.core.layers import LowRank
from lora_spectra.lora.runtime import devices
from lora_spectra.lora.runtime import job as jobs
from lora_spectra.lora.spectral import source, truncation

RANKS = (6, 6, 3, 9, 6, 6, 20, 9) * 2

JOBS = {
    "resize": lambda x, **how: resize(x[0], rank=4, **how),
    "resize to a size": lambda x, **how: resize(x[0], size_mb=0.02, dtype=torch.float16, **how),
    "align": lambda x, **how: align(x[0], x[1], **how)[::2],
    "sum": lambda x, **how: merge(x, [1, -0.5, 2], max_error=0.1, **how),
    "procrustes": lambda x, **how: merge(x, method="procrustes", **how),
    "tsv": lambda x, **how: merge(x, method="tsv", rank=8, **how),
    "ties": lambda x, **how: merge(x, method="ties", **how),
}
every_job = pytest.mark.parametrize("job", JOBS.values(), ids=JOBS)


@pytest.fixture
def loras():
    return [planted.lora(seed, RANKS) for seed in (1, 2, 3)]


def with_budget(monkeypatch, size):
    monkeypatch.setattr(devices, "memory_budget", lambda device: size)


@every_job
def test_the_bits_do_not_depend_on_chunks_order_or_where_the_input_lies(
    device, loras, job, monkeypatch
):
    steps = []
    whole, _ = job([on(device, x) for x in loras], progress=lambda done, total: steps.append(done))
    whole = on("cpu", whole)
    backwards = [replace(x, layers=dict(reversed(x.layers.items()))) for x in loras]
    assert same_bits(job(backwards, device=device)[0], whole)
    for budget in (1, 400_000):
        with_budget(monkeypatch, budget)
        calls = []
        chunked, _ = job(loras, device=device, progress=lambda *call, to=calls: to.append(call))
        assert same_bits(chunked, whole)
        assert chunked.recipe == whole.recipe
        assert len(calls) > len(steps) or budget > 1
        assert calls == sorted(calls) and calls[-1][0] == calls[-1][1]


@pytest.mark.parametrize("job", [*JOBS.values(), lambda x, **how: inspect(x[0], **how), compare])
def test_progress_can_cancel(loras, job):
    class Cancelled(BaseException):
        pass

    def cancel(done, total):
        raise Cancelled

    with pytest.raises(Cancelled):
        job(loras, progress=cancel)


def test_a_budget_loads_nothing_twice_where_it_fits(loras, monkeypatch):
    loaded, parts = [], source.load_factors
    monkeypatch.setattr(
        source, "load_factors", lambda job, b: loaded.extend(b.rows) or parts(job, b)
    )
    merge(loras, size_mb=0.03)
    assert sorted(loaded) == list(range(len(RANKS)))


@pytest.mark.parametrize(("method", "fewer"), [("sum", True), ("tsv", False)])
def test_a_low_rank_lets_more_layers_share_a_batch_only_where_it_saves_memory(
    monkeypatch, method, fewer
):
    with_budget(monkeypatch, 10**6)
    loras = [planted.lora(seed, (4,) * 24, ((500, 500),)) for seed in (1, 2)]
    low, high = [], []
    for rank, steps in ((1, low), (8, high)):
        merge(loras, method=method, rank=rank, progress=lambda *call, to=steps: to.append(call))
    assert len(low) < len(high) if fewer else low == high


def test_layers_that_all_differ_in_rank_make_a_batch_for_each_bucket(device, monkeypatch):
    with_budget(monkeypatch, 2**30)
    monkeypatch.setattr(Backend, "bucket", lambda self, width: -(-width // 32) * 32)
    lora, steps = on(device, planted.lora(1, range(1, 65), ((96, 80),))), []
    small, _ = resize(lora, rank=3, progress=lambda done, total: steps.append(done))
    assert steps == [32, 64]
    assert gap(small, {k: planted.truncated(x, 3) for k, x in planted.deltas(lora).items()}) < 1e-4


@every_job
def test_padding_changes_nothing(loras, job, monkeypatch):
    exact, _ = job(loras)
    monkeypatch.setattr(Backend, "bucket", lambda self, width: -(-width // 32) * 32)
    assert gap(job(loras)[0], exact) < 1e-4


def test_no_torch_operation_runs_per_layer_outside_the_kernels(monkeypatch):
    class Count(TorchFunctionMode):
        calls = 0

        def __torch_function__(self, function, types, args=(), kwargs=None):
            free = function.__name__ in ("__get__", "data_ptr", "is_contiguous")
            self.calls += not free
            return function(*args, **(kwargs or {}))

    def uncounted(method):
        def run(*args):
            with torch._C.DisableTorchFunction():
                return method(*args)

        return run

    for method in ("product_svd", "multiply", "join"):
        monkeypatch.setattr(Backend, method, uncounted(getattr(Backend, method)))
    counts = []
    for layers in (20, 80):
        loras = [planted.lora(seed, (4,) * layers) for seed in (1, 2, 3)]
        with Count() as count:
            merge(loras, [1, 2, 3], rank=4, device="cpu")
        counts.append(count.calls)
    assert counts[0] == counts[1] > 0


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize(
    ("layers", "size", "allowed_mb", "place"), [(200, 3072, 150, "cuda"), (2, 200_000, 10, "cpu")]
)
def test_a_gpu_that_is_nearly_full(layers, size, allowed_mb, place, monkeypatch):
    monkeypatch.setattr(devices, "free_gpu_bytes", lambda device: allowed_mb * 10**6)
    lora = planted.lora(1, (64,) * layers, ((size, size),))
    want, _ = resize(lora, rank=8, device="cuda")
    gc.collect()
    torch.cuda.empty_cache()
    held, total = torch.cuda.memory_allocated(), torch.cuda.mem_get_info()[1]
    allowed = torch.cuda.memory_reserved() + allowed_mb * 1e6
    torch.cuda.set_per_process_memory_fraction(allowed / total)
    try:
        got, report = resize(lora, rank=8, device="cuda")
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert report["device"].startswith(place)
    assert torch.cuda.memory_allocated() <= held
    corners = (
        planted.changed(x, lambda y: LowRank(y.up[:99], y.down[:, :99])) for x in (got, want)
    )
    assert gap(*corners) < 1e-4


@every_job
def test_nothing_waits_for_the_garbage_collector(loras, job):
    gc.disable()
    try:
        result, _ = job(loras)
        alive = [weakref.ref(next(iter(x.layers.values())).up) for x in (result, *loras)]
        del result, loras[:]
        assert [ref() for ref in alive] == [None] * 4
    finally:
        gc.enable()


def test_a_job_runs_on_triton_when_asked_by_name(device):
    """Without a GPU, under Triton's interpreter."""
    pytest.importorskip("triton", minversion="3.6")
    a, b = (of(planted.layer(rank, (40, 24), rank)) for rank in (2, 3))
    a.layers[planted.name(0)].up[3] *= 200
    loras = [on(device, a, torch.float16), on(device, b, torch.bfloat16)]
    merged, report = merge(loras, [1, -2], backend="triton")
    found = inspect(loras[0], backend="triton")
    assert report["backend"] == found["backend"] == "triton"
    assert gap(merged, planted.weighted_sum(loras, [1, -2])) < 2e-6
    assert [channel["index"] for channel in found["layers"][0]["dominant_channels"]] == [3]


@pytest.mark.parametrize("dtype", [None, torch.float16])
def test_layers_made_ahead_of_their_values_are_made_again_only_for_a_null_component(
    device, monkeypatch, dtype
):
    calls, multiply, values = [], Backend.multiply, truncation.singular_values
    monkeypatch.setattr(Backend, "multiply", lambda *a: calls.append("side") or multiply(*a))
    monkeypatch.setattr(
        truncation, "singular_values", lambda *a: calls.append("wait") or values(*a)
    )
    monkeypatch.setattr(jobs, "select_backend", lambda *_: TorchBackend("triton"))
    monkeypatch.setattr(Backend, "bucket", lambda self, width: 8)
    shapes = (((40, 24), 6), ((40, 24), 2), ((3, 24), 6))
    layers = [planted.layer(i, shape, rank) for i, (shape, rank) in enumerate(shapes)]
    zero = LowRank(torch.zeros(40, 6), layers[0].down)
    for more, ranks, again in (([], [4, 2, 3], []), ([zero], [4, 2, 3, 1], ["side"] * 2)):
        lora = on(device, of(*layers, *more))
        want, wanted = resize(lora, rank=4, energy=1, dtype=dtype)  # waits for the values
        calls.clear()
        got, report = resize(lora, rank=4, dtype=dtype)
        assert calls == ["side", "side", "wait", *again]
        assert [layer.rank for layer in got.layers.values()] == ranks
        assert same_bits(got, want) and report == wanted


@contextmanager
def newer_tf32_switch():
    switch = torch.backends.cuda.matmul
    if not hasattr(switch, "fp32_precision"):
        pytest.skip("this torch has only the older switch")
    before, switch.fp32_precision = switch.fp32_precision, "tf32"
    try:
        yield
    finally:
        switch.fp32_precision = before


@pytest.mark.parametrize("switch", ["autocast", "fp32_precision"])
def test_a_switch_that_other_code_has_set_costs_no_accuracy(device, switch):
    lora = planted.lora(1, (24,), ((200, 160),))
    tuned = {f"{name}.weight": x.float() for name, x in planted.deltas(lora).items()}
    base = {name: torch.zeros_like(x) for name, x in tuned.items()}
    how = {"rank": 24, "device": device, "backend": "torch"}
    with torch.autocast(device.type) if switch == "autocast" else newer_tf32_switch():
        results = resize(lora, **how), extract(base, tuned, **how)
    for result, report in results:
        assert gap(result, lora) < 1e-5 and report["error"] < 1e-5


@every_job
@pytest.mark.parametrize("default", [torch.float16, torch.float64])
def test_the_default_dtype_changes_nothing(device, job, default):
    loras = [on(device, planted.lora(seed, (6, 3))) for seed in range(3)]
    wanted, report = job(loras)
    torch.set_default_dtype(default)
    try:
        got, same_report = job(loras)
    finally:
        torch.set_default_dtype(torch.float32)
    assert same_bits(got, wanted) and same_report == report


def test_factors_may_be_strided_mixed_or_need_gradients(device):
    a, b, c = (planted.layer(seed) for seed in range(3))
    a = replace(a, up=a.up.T.contiguous().T, down=a.down.clone().requires_grad_())
    lora = on(
        device,
        of(a, replace(b, up=b.up.half()), replace(c, up=c.up.double(), down=c.down.double())),
    )
    small, _ = resize(lora, rank=6)
    assert not small.layers[planted.name(0)].down.requires_grad
    with torch.no_grad():
        assert gap(small, lora) < 2e-6


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": "nowhere"}, "nowhere"),
        ({"device": "cuda:99"}, "cuda:99"),
        ({"backend": "x"}, "triton"),
    ],
)
def test_a_device_or_back_end_that_does_not_exist(options, message):
    with pytest.raises(LoraError, match=message):
        resize(planted.lora(1), rank=1, **options)


def test_factors_that_do_not_fit_or_are_too_wide_are_refused():
    with pytest.raises(LoraError, match="ranks 3 and 4"):
        resize(of(LowRank(torch.ones(8, 3), torch.ones(4, 8))), rank=1)
    wide = of(LowRank(torch.ones(2, 9000), torch.ones(9000, 2)))
    with pytest.raises(LoraError, match="18000 is past the limit"):
        merge([wide, wide])


@pytest.mark.parametrize("weights", [[1, 1], [1, 0]])
def test_inputs_of_the_same_names_and_other_shapes_are_refused(weights):
    a, b = (of(planted.layer(1, shape)) for shape in ((40, 24), (40, 32)))
    with pytest.raises(LoraError, match="40×24 in the first, 40×32 in the second"):
        merge([a, b], weights)
