"""What a safetensors header gives without torch."""

import pytest
import torch

from lora_spectra.lora.files.header import read_header
from lora_spectra.lora.files.safetensors import CODES, file_size, write_safetensors


@pytest.mark.parametrize("dtype", CODES)
def test_an_alpha_of_any_dtype_is_read_as_torch_reads_it(dtype, tmp_path):
    values = [-0.25, 2**-8, 3, 96] if dtype.is_floating_point else [0, 1, 96]
    alphas = {f"a{n}.alpha": torch.tensor(x).to(dtype) for n, x in enumerate(values)}
    metadata, path = {"sshs_model_hash": "stale"}, tmp_path / "a.safetensors"
    with path.open("w+b") as file:
        write_safetensors(file, alphas, metadata)
    assert path.stat().st_size == file_size(alphas, metadata)
    expected = {key.removesuffix(".alpha"): float(x) for key, x in alphas.items()}
    assert read_header(path).read_alphas() == expected
