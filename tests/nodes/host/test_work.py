import pytest
import torch

from lora_spectra.kernels.runtime import building
from lora_spectra.lora.operations.inspect import inspect_lora
from lora_spectra.nodes.host import work


def test_work_shows_progress_and_can_be_cancelled(run, load, comfy):
    lora = load("a")
    run("Resize", lora=lora)
    done, total = comfy.utils.updates[-1]
    assert done == total > 0
    comfy.model_management.interrupt_current_processing()
    with pytest.raises(comfy.model_management.InterruptProcessingException):
        run("Resize", lora=lora)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_chain_runs_on_the_gpu_and_leaves_no_memory_held(run, load, monkeypatch):
    torch.cuda.init()  # as ComfyUI has
    monkeypatch.setattr("lora_spectra.lora.runtime.devices._GPU_CALL_SECONDS", -1)

    def chain():
        lora = load("a")
        run("Analyse", lora=lora)
        report = run("Resize", lora=lora, value=2).report
        building._one_at_a_time.submit(int).result()
        return report["backend"], report["device"]

    assert [chain() for _ in range(4)][-1] == ("triton", "cuda:0")
    before = torch.cuda.memory_allocated()  # Libraries keep their workspaces.
    chain()
    assert torch.cuda.memory_allocated() == before


def test_comfyui_is_asked_for_memory_only_if_the_card_is_full(comfy, monkeypatch):
    asked, management, card = [], comfy.model_management, torch.device("cuda")
    monkeypatch.setattr(management, "get_torch_device", lambda: card)
    monkeypatch.setattr(management, "free_memory", lambda *request: asked.append(request))
    for free in (2**30, 2**20):
        monkeypatch.setattr(management, "get_free_memory", lambda device, free=free: free)
        with work.host_run() as run:
            assert run.device is None
    assert asked == [(400 * 2**20, card)]


def test_a_chain_of_nodes_analyses_each_lora_once_for_each_dtype(run, load, monkeypatch):
    a, analysed = load("a"), []

    def counted(lora, run, **options):
        analysed.append((lora.name, lora.dtype))
        return inspect_lora(lora, run, **options)

    monkeypatch.setattr("lora_spectra.nodes.host.work.inspect_lora", counted)
    alone = run("Resize", lora=load("a"), value=2).panel
    analysed.clear()
    run("Analyse", lora=a)
    assert run("Resize", lora=a, value=2).panel == alone
    run("BlockWeights", lora=a)
    for value in (2, 3):
        run("Resize", lora=a, value=value, dtype="bf16")
    assert analysed == [("a.safetensors", torch.float32), ("a.safetensors", torch.bfloat16)]
