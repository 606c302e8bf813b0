"""What some tests need from outside the repository. Without it they skip; in CI they fail."""

import os
from contextlib import suppress
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]


def missing(what):
    if os.environ.get("CI"):
        pytest.fail(f"CI must provide {what}")
    pytest.skip(f"needs {what}")


def symlink(path, target):
    """Windows makes a link only with a privilege, and Wine silently makes none."""
    with suppress(OSError):
        Path(path).symlink_to(target)
    if not os.path.islink(path):
        missing("symbolic links")


def data_folder():
    folder = Path(os.environ.get("LORA_SPECTRA_DATA", ROOT.parent / "shared" / "data"))
    if not (folder / "real").is_dir():
        missing("the test data (LORA_SPECTRA_DATA)")
    return folder
