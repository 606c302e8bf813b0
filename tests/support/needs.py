"""What some tests need from outside the repository. Without it they skip; in CI they fail."""

import os
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]


def missing(what):
    if os.environ.get("CI"):
        pytest.fail(f"CI must provide {what}")
    pytest.skip(f"needs {what}")


def data_folder():
    folder = Path(os.environ.get("LORA_SPECTRA_DATA", ROOT.parent / "shared" / "data"))
    if not (folder / "real").is_dir():
        missing("the test data (LORA_SPECTRA_DATA)")
    return folder
