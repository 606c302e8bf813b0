"""Each path of the kernels. Without a GPU, Triton's interpreter runs them on small inputs."""

import pytest
import torch
from needs import missing

from lora_spectra import kernels
from lora_spectra.kernels import backend
from lora_spectra.kernels.runtime import cards, dispatch


def _take(path, monkeypatch, device):
    monkeypatch.setattr(dispatch, "_preferred", lambda device: path.startswith("triton"))
    if path == "stacked":  # the ragged back end that "torch" is on CUDA, on any device
        monkeypatch.setattr(backend, "_plain_torch", lambda *_: backend.StackedBackend)
    elif path != "torch":
        if not kernels.HAS_TRITON:
            missing("Triton")
        card = cards.card_of(device)._replace(fast_float64=path == "triton", processors=4)
        monkeypatch.setattr(cards, "override", card)
    return path


@pytest.fixture(params=["torch", "triton"])
def path(request, monkeypatch, device):
    """Makes `auto` take this path on any device."""
    return _take(request.param, monkeypatch, device)


@pytest.fixture(params=["torch", "triton", "triton, all fp32"])
def variant(request, monkeypatch, device):
    """As `path`, and also the kernels of cards with slow float64."""
    return _take(request.param, monkeypatch, device)


@pytest.fixture
def randn(device):
    generator = torch.Generator().manual_seed(0)

    def draw(*shape, dtype=torch.float32):
        return torch.randn(shape, generator=generator, dtype=torch.float64).to(device, dtype)

    return draw
