import threading

import pytest
import torch
from needs import missing

from lora_spectra import kernels
from lora_spectra.kernels.runtime import building, dispatch
from lora_spectra.kernels.runtime.building import KernelFailure, StillBuilding


def test_a_build_goes_on_without_its_caller_and_is_not_begun_twice():
    key, may_end, calls = object(), threading.Event(), []
    builders = {key: lambda: calls.append(1) or (may_end.wait(30) and "kernel")}
    for _ in range(2):
        with building.without_waiting(), pytest.raises(StillBuilding):
            building.build(builders)
    assert key not in building.built
    may_end.set()
    building.build(builders)
    assert (building.built.pop(key), calls) == ("kernel", [1])


def test_builds_that_no_one_waits_for_run_one_at_a_time():
    may_end, begun = threading.Event(), []
    builders = {object(): lambda: begun.append(1) or may_end.wait(30) for _ in range(3)}
    with building.without_waiting(), pytest.raises(StillBuilding):
        building.build(builders)
    threading.Event().wait(0.1)
    assert begun == [1]
    may_end.set()
    building.build(builders)
    assert [building.built.pop(key) for key in builders] == [True] * len(begun) == [True] * 3


def test_a_failed_build_names_its_cause_and_is_not_tried_again():
    calls = []

    def builder():
        calls.append(1)
        raise OSError("ptxas failed\nat length")

    for _ in range(2):
        with pytest.raises(KernelFailure, match=r"\(OSError: ptxas failed\)"):
            building.build({builder: builder})
    assert calls == [1]


def normed(x):
    x, residual = x[0].clone(), x[1].clone()
    kernels.rms_norm_add_residual(x, residual, torch.ones_like(x[0]), 1e-6)
    return x + residual


CALLS = {
    "svd": lambda x: kernels.batched_svd(x)[0],
    "svdvals": kernels.batched_svdvals,
    "svd3": lambda x: kernels.batched_svd3(x[..., :3])[1],
    "procrustes": lambda x: kernels.batched_procrustes(x, x.flip(0))[0],
    "kabsch": lambda x: kernels.kabsch(x, x.flip(0))[0],
    "newton_schulz": lambda x: kernels.newton_schulz_invsqrt(x.mT @ x),
    "mhc_sinkhorn": kernels.mhc_sinkhorn,
    "l2_sinkhorn": lambda x: kernels.l2_sinkhorn(x[0])[0],
    "norm": normed,
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_a_kernel_that_cannot_run_means_torch_and_a_log_line(call, monkeypatch, caplog):
    if not kernels.HAS_TRITON:
        missing("Triton")
    x = torch.randn(2, 40, 6, generator=torch.Generator().manual_seed(0))
    wanted = call(x)

    def fail(self, *tensors):
        raise KernelFailure("no kernel image")

    monkeypatch.setattr(dispatch.triton_code("runtime.launch").Launch, "__call__", fail)
    monkeypatch.setattr(dispatch, "_preferred", lambda device: True)
    monkeypatch.setattr(dispatch, "_obstacle", lambda device: None)
    dispatch._say_once.cache_clear()
    assert torch.equal(call(x), wanted) and torch.equal(call(x), wanted)
    assert ["no kernel image" in record.getMessage() for record in caplog.records] == [True]
    with pytest.raises(RuntimeError, match="no kernel image"):
        kernels.batched_svd(x, "triton")
