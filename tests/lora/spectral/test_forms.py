import planted
import torch

from lora_spectra.kernels.backend import select_backend
from lora_spectra.kernels.ragged import Ragged
from lora_spectra.lora.spectral.forms import Factors


def test_under_a_metric_the_components_kept_are_the_best_for_such_inputs(device):
    layer = planted.layer(0, (40, 24), 8, scale=1.0)
    inputs = planted.randn(5, 100, 24) * 0.8 ** torch.arange(24)
    backend = select_backend(device)
    up, down, metric = (
        Ragged([x.to(device)], width=backend.bucket(8))
        for x in (layer.up, layer.down.T, inputs @ layer.down.T)
    )
    form = Factors(backend, up, down, torch.ones(1, 1, device=device), metric).decompose()
    u, v = (side.tall()[0].cpu().double() for side in form.balanced(up.widths - 5))
    outputs = planted.dense(layer) @ inputs.double().T
    assert planted.gap({0: u @ v.T @ inputs.double().T}, {0: planted.truncated(outputs, 3)}) < 1e-4
