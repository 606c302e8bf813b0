"""Reading torch's own files (.pt, .bin, .ckpt), without ever running their code."""

import os
import pickle
import re
import warnings
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor
from torch.torch_version import TorchVersion

from ..core.errors import LoraError
from . import limits
from .header import check_count

_WRAPPERS = ("state_dict", "module", "model", "weight")
_SMALL = 2**26  # An expansion to fewer bytes than this does no harm.


class Contents(NamedTuple):
    tensors: dict[str, Tensor]
    metadata: dict[str, str]  # its texts and numbers
    # If the weights are under a key such as `state_dict`, these are the other tensors' keys.
    beside: list[str]
    is_plain: bool  # whether it holds only named tensors


def read_pickle(path: Path, *, mapped: bool = False) -> Contents:
    """The tensors and plain values of a torch file. `mapped` leaves the data on the disk."""
    # An older torch can run a file's code (CVE-2025-32434), and a ComfyUI may still have one.
    if TorchVersion(torch.__version__) < "2.6":
        raise LoraError(
            f"it is a torch file, which could run code under torch {torch.__version__}: "
            "update torch to 2.6 or newer, or use a safetensors file"
        )
    allowed = max(_SMALL, limits.PICKLE_EXPANSION * os.stat(path).st_size)
    too_large = LoraError(f"it expands to over {limits.PICKLE_EXPANSION} times its size")
    try:
        with path.open("rb") as file, warnings.catch_warnings():
            warnings.simplefilter("ignore")
            zipped = file.read(2) == b"PK"
            if zipped and sum(x.file_size for x in zipfile.ZipFile(file).infolist()) > allowed:
                raise too_large
            file.seek(0)
            # Given a path with that extension, torch would read the file as safetensors.
            mapped = mapped and zipped and path.suffix != ".safetensors"
            value = torch.load(path if mapped else file, "cpu", weights_only=True, mmap=mapped)
    except LoraError:
        raise
    except Exception as error:  # Damage can raise almost any exception in the unpickler.
        raise LoraError(_failure(error)) from error
    contents = _contents(value)
    check_count(len(contents.tensors))
    if sum(tensor.nbytes for tensor in contents.tensors.values()) > allowed:
        raise too_large
    return contents


def _failure(error: Exception) -> str:
    call = re.search(r"GLOBAL ([\w.]+)", str(error))
    if isinstance(error, pickle.UnpicklingError) and call:
        return f"it is a pickle that wants to run code ({call[1]}), and was not loaded"
    return "it is a damaged or cut-off torch file, or an archive of something else"


def _contents(value: object) -> Contents:
    if isinstance(value, list | tuple | Tensor):
        raise LoraError("it holds tensors with no names, so nothing says which layers they change")
    if not isinstance(value, Mapping):
        raise LoraError("it holds no tensors")
    metadata = {
        str(key): str(item) for key, item in value.items() if isinstance(item, str | int | float)
    }
    beside, is_plain = [], all(isinstance(item, Tensor) for item in value.values())
    for wrapper in _WRAPPERS:
        if isinstance(value.get(wrapper), Mapping):
            beside = [str(key) for key, x in value.items() if key != wrapper and _has_tensors(x)]
            value = value[wrapper]
            break
    tensors = {}
    for key, item in value.items():
        if isinstance(item, Tensor) and isinstance(key, str):
            if item.layout != torch.strided or item.is_meta or item.is_quantized or item.is_nested:
                raise LoraError(f"{key} is not a plain tensor")
            tensors[key] = item.detach()
        elif isinstance(item, int | float) and str(key).endswith(".alpha"):
            tensors[key] = torch.tensor(float(item), dtype=torch.float64)
            metadata.pop(key, None)
        elif item is not None and not isinstance(item, str | int | float):
            raise LoraError(f"its entry {key} is no named tensor")
    return Contents(tensors, metadata, beside, is_plain)


def _has_tensors(value: object) -> bool:
    """Whether it is a tensor or a state dict. An optimiser's state is nested deeper than that."""
    items = value.values() if isinstance(value, Mapping) else [value]
    return any(isinstance(item, Tensor) for item in items)
