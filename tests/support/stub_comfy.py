"""The little of ComfyUI that the nodes call, for tests without it.

tests/comfyui/test_stub.py asks this and the real one the same questions.
"""

import re
import sys
from pathlib import Path
from types import SimpleNamespace

import torch

_EXTENSIONS = {".safetensors", ".bin", ".pt", ".ckpt", ".gguf"}


class InterruptProcessingException(BaseException):
    pass


def _folder_paths(base):
    def roots(folder_name):
        return [base / "models" / folder_name, base / "output" / folder_name]

    def get_filename_list(folder_name):
        files = [(root, path) for root in roots(folder_name) for path in root.rglob("*")]
        return sorted(str(p.relative_to(root)) for root, p in files if p.suffix in _EXTENSIONS)

    def get_full_path(folder_name, filename):
        paths = (root / filename for root in roots(folder_name))
        listed = filename in get_filename_list(folder_name)
        return next((str(path) for path in paths if listed and path.is_file()), None)

    def get_full_path_or_raise(folder_name, filename):
        if path := get_full_path(folder_name, filename):
            return path
        raise FileNotFoundError(filename)

    def get_save_image_path(filename_prefix, output_dir):
        target = Path(output_dir, filename_prefix).resolve()
        if not target.parent.is_relative_to(output_dir):
            raise Exception("outside the output folder")
        target.parent.mkdir(parents=True, exist_ok=True)
        numbered = re.compile(rf"{re.escape(target.name)}_(\d+)_")
        taken = [int(m[1]) for p in target.parent.iterdir() if (m := numbered.match(p.name))]
        return str(target.parent), target.name, max(taken, default=0) + 1, "", filename_prefix

    return SimpleNamespace(
        folder_names_and_paths=dict.fromkeys(["checkpoints", "diffusion_models", "loras"]),
        get_filename_list=get_filename_list,
        get_full_path=get_full_path,
        get_full_path_or_raise=get_full_path_or_raise,
        get_output_directory=lambda: str(base / "output"),
        get_save_image_path=get_save_image_path,
    )


def _model_management():
    pending = []

    def throw_exception_if_processing_interrupted():
        if pending:
            raise pending.pop()

    return SimpleNamespace(
        InterruptProcessingException=InterruptProcessingException,
        interrupt_current_processing=lambda: pending.append(InterruptProcessingException()),
        throw_exception_if_processing_interrupted=throw_exception_if_processing_interrupted,
        get_torch_device=lambda: torch.device("cuda" if torch.cuda.is_available() else "cpu"),
        get_free_memory=lambda device: 2**34,
        free_memory=lambda needed, device: None,
        soft_empty_cache=lambda: None,
    )


def _utils():
    class ProgressBar:
        def __init__(self, total):
            self.total = total

        def update_absolute(self, value, total=None):
            self.current, self.total = value, total or self.total
            utils.updates.append((self.current, self.total))

    utils = SimpleNamespace(ProgressBar=ProgressBar, updates=[])
    return utils


def modules(base):
    """By name, for `sys.modules`."""
    parts = {"model_management": _model_management(), "utils": _utils()}
    choices = SimpleNamespace(SAMPLERS=["euler"], SCHEDULERS=["simple"])  # the host has more
    parts["samplers"] = SimpleNamespace(KSampler=choices)
    named = {f"comfy.{name}": part for name, part in parts.items()}
    named["comfyui_version"] = SimpleNamespace(__version__="0.30.0")
    return named | {"comfy": SimpleNamespace(**parts), "folder_paths": _folder_paths(base)}


def install(base, monkeypatch):
    """For one test. Gives the `comfy` module."""
    for name, module in modules(base).items():
        monkeypatch.setitem(sys.modules, name, module)
    return sys.modules["comfy"]
