"""Fixtures for every tier: the data folder, the device, and Triton's interpreter."""

import os
from importlib.util import find_spec

# The workers fill the cores, so each takes one thread. Torch and NumPy read this on import.
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["OMP_NUM_THREADS"] = "1"

import interpreter
import pytest
import torch
from browser import chromium
from tiers import Tiers

if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")
    if find_spec("triton"):
        interpreter.speed_up()


def pytest_addoption(parser):
    parser.addoption("--thorough", action="store_true", help="run the slow kernel tests too")


def pytest_configure(config):
    config.pluginmanager.register(Tiers(config))


@pytest.fixture(scope="session")
def data():
    """The folder of real LoRA files and key layouts."""
    from needs import data_folder

    return data_folder()


@pytest.fixture(scope="session")
def device():
    """The GPU where there is one, so that the same tests cover it."""
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


@pytest.fixture(scope="session")
def browser():
    """One for all tests: a process can drive only one at a time."""
    with chromium() as launched:
        yield launched
