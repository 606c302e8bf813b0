import pytest
import torch


def test_work_shows_progress_and_can_be_cancelled(run, load, comfy):
    lora = load("a")
    run("Resize", lora=lora)
    done, total = comfy.utils.updates[-1]
    assert done == total > 0
    comfy.model_management.interrupt_current_processing()
    with pytest.raises(comfy.model_management.InterruptProcessingException):
        run("Resize", lora=lora)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_work_on_the_gpu_leaves_no_memory_held(run, load, monkeypatch):
    monkeypatch.setattr("lora_spectra.lora.runtime.devices._GPU_START_SECONDS", -1)
    run("Merge", lora_1=load("a"), lora_2=load("b"))  # libraries keep their workspaces
    before = torch.cuda.memory_allocated()
    out = run("Merge", lora_1=load("a"), lora_2=load("c"))
    assert out.report["device"].startswith("cuda")
    assert torch.cuda.memory_allocated() == before
