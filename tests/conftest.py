"""Fixtures for every tier: the data folder, the device, and Triton's interpreter."""

import os
import sys
from importlib import import_module

import pytest
import torch

if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")

# `promises/` stays as the first release wrote it, and it imports two private modules that moved.
for then, now in {"methods": "operations.merge.methods", "names": "families"}.items():
    sys.modules[f"lora_spectra.lora.{then}"] = import_module(f"lora_spectra.lora.{now}")


@pytest.fixture(scope="session")
def data():
    """The folder of real LoRA files and key layouts."""
    from needs import data_folder

    return data_folder()


@pytest.fixture(scope="session")
def device():
    """The GPU where there is one, so that the same tests cover it."""
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")
