import json

import planted
import pytest
from safetensors.torch import save_file

from lora_spectra.cli import main


@pytest.fixture
def write():
    """Writes a LoRA as a trainer would, without the product's own writer."""

    def write(path, lora, dtype=None):
        tensors = {}
        for name, x in lora.layers.items():
            tensors[f"diffusion_model.{name}.lora_up.weight"] = (x.up * x.scale).to(dtype)
            tensors[f"diffusion_model.{name}.lora_down.weight"] = x.down.to(dtype)
        save_file({key: value.contiguous() for key, value in tensors.items()}, path)

    return write


@pytest.fixture
def here(tmp_path, monkeypatch, write):
    """A working folder with a.safetensors and b.safetensors, which are planted.lora(1) and (2)."""
    monkeypatch.chdir(tmp_path)
    write("a.safetensors", planted.lora(1))
    write("b.safetensors", planted.lora(2))
    return tmp_path


@pytest.fixture
def run(here, capsys, device):
    """Runs a command, checks its status, and returns its JSON or its two streams' text."""

    def run(command, *more, status=0):
        arguments = [*command.split(), *more]
        if "--device" not in arguments:
            arguments += ["--device", str(device)]
        try:
            code = main(arguments)
        except SystemExit as stop:
            code = stop.code
        out, err = capsys.readouterr()
        assert code == status, err
        return json.loads(out) if "--json" in arguments else out + err

    return run
