import os
import re
import subprocess
import sys

import pytest
import torch
from needs import ROOT

from lora_spectra import kernels
from lora_spectra.kernels.backend import select_backend
from lora_spectra.kernels.runtime import cards, dispatch


def run(script):
    environment = {k: v for k, v in os.environ.items() if k != "TRITON_INTERPRET"}
    done = subprocess.run(
        [sys.executable, "-c", script],
        env=environment,
        capture_output=True,
        text=True,
        cwd=sys.prefix,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def test_without_triton_auto_works_and_asking_for_it_is_an_error():
    output = run("""
import sys, torch
sys.modules["triton"] = None
from lora_spectra import kernels
print(kernels.HAS_TRITON, kernels.batched_svd(torch.eye(2))[1].tolist())
try:
    kernels.batched_svd(torch.eye(2), "triton")
except RuntimeError as error:
    print(error)
""")
    assert output.startswith("False [1.0, 1.0]\nTriton cannot run on cpu: ")


def test_a_triton_that_cannot_compile_means_torch_and_one_log_line(monkeypatch, caplog):
    class Broken:
        def launch_on(self, device):
            raise RuntimeError("Failed to find C compiler.\nPlease specify one.")

    monkeypatch.setattr(dispatch, "triton_code", lambda name: Broken())
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 6))
    card = torch.device("cuda", 99)
    assert [select_backend(card).name for _ in range(2)] == ["torch", "torch"]
    [record] = caplog.records
    assert record.getMessage().endswith("Failed to find C compiler.")
    with pytest.raises(RuntimeError, match="C compiler"):
        select_backend(card, "triton")


def test_auto_takes_triton_on_a_gpu_alone_and_up_to_its_widest_kernel(device, monkeypatch):
    assert select_backend(device).name == ("triton" if device.type == "cuda" else "torch")
    monkeypatch.setattr(dispatch, "_preferred", lambda device: kernels.HAS_TRITON)
    assert select_backend(device, width=1024).name == ("triton" if kernels.HAS_TRITON else "torch")
    assert select_backend(device, width=1025).name == "torch"


@pytest.mark.parametrize(
    ("capability", "fast_float64", "fp8"),
    [((7, 0), False, False), ((8, 0), True, False), ((8, 7), False, False), ((10, 3), False, True)],
)
def test_a_card_that_is_not_listed_is_not_trusted_with_float64(capability, fast_float64, fp8):
    card = cards.profile(capability)
    assert (card.fast_float64, card.fp8) == (fast_float64, fp8)


def test_the_examples_in_the_manual_run():
    text = (ROOT / "docs" / "kernels.md").read_text("utf-8")
    code = "\n".join(re.findall(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE))
    assert all(f"kernels.{name}" in code for name in kernels.__all__)
    run(code)
