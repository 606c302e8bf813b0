"""A LoRA's calibration in a file of its own, so that it need not be made again.

It is a safetensors file, under an extension that no loader lists. It has each layer's sampled
inputs. It lacks the model's recorded calls, which `refit` needs: those hold the host's own objects.
"""

import json
import math
import os
from dataclasses import replace
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save

from ..core.arguments import check_lora, check_path
from ..core.calibration import LayerSample, Observation
from ..core.errors import LoraError, in_file
from ..core.recipe import hash_of
from ..core.value import Lora
from ..runtime.dtypes import all_finite
from .metadata import json_object
from .transaction import Transaction

_FIELD, _FORMAT = "lora_spectra_calibration", 1


def path_beside(lora_path: Path) -> Path:
    """Where the nodes and the command line keep the calibration of this LoRA file."""
    return lora_path.with_name(f"{lora_path.name}.calibration")


def kept_path(lora: Lora) -> Path:
    """`path_beside` the LoRA's own file. It is an error if it has none, or was changed since."""
    if not (lora.read_as and lora.read_as.path and lora.read_as.recipe == lora.recipe):
        cause = "a calibration is kept beside a file: connect the LoRA straight from Load LoRA"
        raise LoraError(cause, file=lora.name)
    return path_beside(lora.read_as.path)


def save_calibration(lora: Lora, path: str | os.PathLike[str]) -> None:
    """Write the calibration of a LoRA from `calibrate` to a file. The LoRA itself is not saved.

    It replaces an earlier calibration of that name, and no other kind of file.
    """
    check_lora(lora)
    check_path(path)
    if not lora.calibration:
        raise LoraError("it has no calibration to save", file=lora.name, code="needs_calibration")
    tensors: dict[str, torch.Tensor] = {}
    runs = []
    for number, run in enumerate(lora.calibration):
        tensors |= {f"{number}/rows/{name}": x.rows for name, x in run.layers.items()}
        tensors |= {} if run.noise is None else {f"{number}/noise": run.noise}
        sensitivities = {name: x.sensitivity for name, x in run.layers.items()}
        runs.append({"layers": sensitivities, "plain": run.plain_sensitivity})
    about = {"format": _FORMAT, "lora": lora.name, "hash": hash_of(lora), "runs": runs}
    copies = {key: x.clone(memory_format=torch.contiguous_format) for key, x in tensors.items()}
    path = Path(path)
    with in_file(path.name), Transaction(_is_calibration(path)) as to, to.create(path) as file:
        file.write(save(copies, {_FIELD: json.dumps(about)}))


def load_calibration(lora: Lora, path: str | os.PathLike[str]) -> Lora:
    """The LoRA with the calibration in this file. One that was made for another LoRA is refused."""
    check_lora(lora)
    check_path(path)
    if not os.path.isfile(path):
        cause = f"it has no saved calibration, which would be {path}"
        raise LoraError(cause, file=lora.name, code="needs_calibration")
    with in_file(Path(path).name):
        try:
            with safe_open(path, "pt") as file:
                about = json.loads(file.metadata()[_FIELD])
                if about["format"] != _FORMAT:
                    raise LoraError("this calibration is from a later release")
                if about["hash"] != hash_of(lora):
                    cause = f"this calibration is for another LoRA, which was named {about['lora']}"
                    raise LoraError(cause, code="needs_calibration")
                # The copies let go of the file, so that it can be replaced.
                tensors = {key: file.get_tensor(key).clone() for key in file.keys()}  # noqa: SIM118
            runs = [_observation(str(i), x, tensors) for i, x in enumerate(about["runs"])]
        except LoraError:
            raise
        except (SafetensorError, ValueError, TypeError, LookupError, AttributeError) as error:
            raise LoraError("it is damaged, or it is no calibration") from error
    return replace(lora, calibration=tuple(runs))


def _observation(number: str, run: dict, tensors: dict[str, torch.Tensor]) -> Observation:
    layers = {
        name: LayerSample(tensors[f"{number}/rows/{name}"].bfloat16(), float(sensitivity))
        for name, sensitivity in run["layers"].items()
    }
    rows, plain = [x.rows for x in layers.values()], float(run["plain"])
    in_range = all(0 <= x < math.inf for x in (plain, *(x.sensitivity for x in layers.values())))
    if not (in_range and all(x.ndim == 2 for x in rows) and all_finite(rows)):
        raise ValueError(number)
    return Observation(layers, plain, noise=tensors.get(f"{number}/noise"))


def _is_calibration(path: Path) -> bool:
    try:
        with safe_open(path, "pt") as file:
            return bool(json_object((file.metadata() or {}).get(_FIELD)))
    except (SafetensorError, OSError):
        return False
