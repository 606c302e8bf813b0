"""The project installed outside its checkout, and the rules of the Comfy Registry."""

import re
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
from checkouts import repository
from needs import ROOT
from packaging.requirements import Requirement

import lora_spectra

tomllib = pytest.importorskip("tomllib")
PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))
OFFLINE = ["--quiet", "--no-deps", "--no-index", "--no-build-isolation"]


def shipped(root):
    folders = ("cli", "kernels", "lora", "nodes", "web", "example_workflows")
    files = (path for folder in folders for path in (root / folder).rglob("*") if path.is_file())
    return {path.relative_to(root) for path in files if path.suffix != ".pyc"}


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_demo_runs_when_installed_from(source, tmp_path):
    origin, home = repository(tmp_path / "origin"), tmp_path / "environment"
    # The new environment borrows torch from this one. A path entry does not run this one's .pth
    # files, so an editable install stays out of sight.
    venv.create(home, symlinks=True)
    places = sysconfig.get_paths("venv", {"base": home, "platbase": home})
    site, scripts = Path(places["purelib"]), Path(places["scripts"])
    (site / "borrowed.pth").write_text("\n".join(p for p in sys.path if "-packages" in p))

    pip, wanted = [scripts / "python", "-m", "pip"], f"git+{origin.as_uri()}"
    if source == "wheel":
        subprocess.run([*pip, "wheel", *OFFLINE, origin], cwd=tmp_path, check=True)
        (wanted,) = tmp_path.glob("*.whl")
    subprocess.run([*pip, "install", *OFFLINE, "--ignore-installed", wanted], check=True)

    assert shipped(site / "lora_spectra") == shipped(origin)
    printed = subprocess.check_output([scripts / "lora-spectra", "demo"], cwd=tmp_path, text=True)
    assert "error" in printed


def test_the_registry_finds_what_it_asks_for():
    project, comfy = PYPROJECT["project"], PYPROJECT["tool"]["comfy"]
    assert re.fullmatch(r"[a-z][a-z0-9-]*", project["name"]) and "comfy" not in project["name"]
    assert re.fullmatch(r"\d+\.\d+\.\d+", project["version"])
    assert project["version"] == lora_spectra.__version__
    assert comfy["DisplayName"]
    assert "web" not in comfy  # beside WEB_DIRECTORY, it would load every script twice


def test_requirements_are_the_packages_own_and_leave_torch_alone():
    lines = (ROOT / "requirements.txt").read_text().splitlines()
    required = {line for line in lines if not line.startswith("#")}
    assert required <= set(PYPROJECT["project"]["dependencies"])
    assert {Requirement(line).name for line in required} == {"numpy", "psutil", "safetensors"}
