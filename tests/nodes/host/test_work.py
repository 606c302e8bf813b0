from unittest.mock import patch

import pytest
import torch

from lora_spectra import inspect
from lora_spectra.kernels.backend import Backend
from lora_spectra.lora.spectral import forms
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
def test_a_chain_sends_and_decomposes_once_and_leaves_no_memory_held(run, load, monkeypatch):
    torch.cuda.init()  # as ComfyUI has
    monkeypatch.setattr("lora_spectra.lora.runtime.devices._LAUNCH_SECONDS", -1)
    monkeypatch.setattr("lora_spectra.lora.runtime.devices.patience", lambda _: None)

    def chain():
        lora = load("a")
        run("Analyse", lora=lora)
        assert run("Resize", lora=lora, value=2).report["backend"] == "triton"
        work._clearing.join()

    chain()  # libraries keep their workspaces
    before = torch.cuda.memory_allocated()
    with (
        patch.object(forms, "upload", wraps=forms.upload) as sent,
        patch.object(Backend, "_core", autospec=True, side_effect=Backend._core) as decomposed,
    ):
        chain()
    assert sent.call_count == decomposed.call_count == 1
    decomposed.reset_mock()  # which holds its arguments
    assert torch.cuda.memory_allocated() == before


def test_a_chain_of_nodes_analyses_each_lora_once_for_each_dtype(run, load, monkeypatch):
    a, analysed = load("a"), []

    def counted(lora, **options):
        analysed.append((lora.name, lora.dtype))
        return inspect(lora, **options)

    monkeypatch.setattr("lora_spectra.nodes.host.work.inspect", counted)
    alone = run("Resize", lora=load("a"), value=2).panel
    analysed.clear()
    run("Analyse", lora=a)
    assert run("Resize", lora=a, value=2).panel == alone
    run("BlockWeights", lora=a)
    for value in (2, 3):
        run("Resize", lora=a, value=value, dtype="bf16")
    assert analysed == [("a.safetensors", torch.float32), ("a.safetensors", torch.bfloat16)]
