"""Saving a LoRA: as a file, as a PEFT folder, or as the tensors that ComfyUI's loader takes."""

import filecmp
import json
import os
import shutil
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from ..core.accounting import energy_of, error_with_omissions
from ..core.arguments import check_lora
from ..core.errors import LoraError, in_file
from ..core.notes import Note, first_few, note, warning
from ..core.recipe import new_step, own_steps, size_limit
from ..core.reports import SaveReport, with_notes
from ..core.value import Lora
from ..families.dialects import in_dialect, respell
from ..families.names import dialect_of
from ..files.encoding import encode
from ..files.metadata import true_metadata
from ..files.outputs import OutputFiles, OutputPlan
from ..files.peft_folder import as_peft
from ..files.safetensors import check_finite, file_size, write_safetensors
from ..files.transaction import Transaction
from ..runtime.devices import Device
from ..runtime.dtypes import dtype_name
from ..runtime.job import Progress, Run
from ..spectral.rounding import Loss, Rounded, round_lora

_STEPS = 1000  # Progress counts to this. Rounding is the first half, and writing the second.


def save(
    lora: Lora,
    path: str | os.PathLike[str],
    *,
    dtype: torch.dtype | None = None,
    dialect: str | None = None,
    force: bool = False,
    device: Device = None,
    backend: str = "auto",
    progress: Progress = None,
) -> SaveReport:
    """Write a safetensors file, or a PEFT folder if `path` has no extension.

    The file appears completely or not at all, and replaces another only with `force`. By default
    it has the `dtype` of the LoRA's own file, and its `dialect` if ComfyUI loads those keys. The
    rounding runs on `device`, or where the tensors are. Returns the file's size and what it lost.
    """
    check_lora(lora)
    target = OutputPlan(force).add_lora(path)
    with Transaction(force) as transaction:
        return stage(lora, target, transaction, dtype, dialect, Run(device, backend, progress))


def stage(
    lora: Lora,
    target: OutputFiles,
    transaction: Transaction,
    dtype: torch.dtype | None,
    dialect: str | None,
    run: Run,
) -> SaveReport:
    """`save` as one part of a transaction, to a target that an `OutputPlan` gave."""

    def half(first: int) -> Progress:
        report = run.progress
        return report and (lambda done, total: report(first + _STEPS // 2 * done // total, _STEPS))

    with in_file(target.path.name):
        dtype_name(dtype or lora.dtype)  # This refuses a dtype that no file can have.
        rounded = round_lora(lora, dtype, replace(run, progress=half(0)))
        stored, error = _with_error(rounded)
        stored, config = _with_keys(stored, dialect, folder=bool(target.config))
        tensors, metadata = encode(stored), true_metadata(stored, folder=bool(config))
        # The weights get their name first. Their header also has the scale, so they are read
        # correctly even while the old configuration is still beside them.
        with transaction.create(target.weights) as file:
            size = write_safetensors(file, tensors, metadata, half(_STEPS // 2))
        if target.config:
            with transaction.create(target.config) as file:
                file.write(config)
            stored = stored.with_notes(*_copy_companions(lora, target.path, transaction))
    errors = {name: loss.error for name, loss in rounded.losses.items()}
    return {
        **with_notes(rounded.report, [*stored.messages, *_notes(stored, size)]),
        "output": str(target.path),
        "bytes": size,
        "dtype": dtype_name(stored.dtype),
        "dialect": "diffusers" if config else dialect or dialect_of(stored.spelling.style),
        "error": error,
        "layers": [
            {"name": name, "shape": [*x.shape], "rank": x.rank, "error": errors.get(name, 0.0)}
            for name, x in lora.layers.items()
        ],
    }


def _copy_companions(lora: Lora, folder: Path, transaction: Transaction) -> list[Note]:
    """Copies the other files of the LoRA's PEFT folder. None replaces a file, even with `force`."""
    missed = []
    for source in lora.spelling.companions:
        target = folder / source.name
        if source.is_file() and not os.path.lexists(target):
            with source.open("rb") as old, transaction.create(target) as new:
                shutil.copyfileobj(old, new)
        elif not (source.is_file() and target.is_file() and filecmp.cmp(source, target, False)):
            missed.append(source.name)
    text = (
        f"These files of its folder were not copied, because they are gone or the new folder has "
        f"others of their names: {first_few(missed)}."
    )
    return [warning("not_copied", text)] if missed else []


def folder_size(lora: Lora) -> int:
    """The bytes of the two files of the PEFT folder that `save` would write."""
    stored, config = _with_keys(_with_error(round_lora(lora, None))[0], None, folder=True)
    return file_size(encode(stored), true_metadata(stored, folder=True)) + len(config)


def to_state_dict(
    lora: Lora, *, dialect: str | None = None, dtype: torch.dtype | None = None
) -> dict[str, Tensor]:
    """The LoRA's tensors by key, at a scale of 1. Some may be the LoRA's own: do not change them.

    The keys are those of `dialect`. By default they are those that `convert` chose for a loader, or
    else the LoRA's own if ComfyUI loads them. `dtype` is by default that of the LoRA's file.
    """
    check_lora(lora)
    with in_file(lora.name):
        dtype_name(dtype or lora.dtype)
        lora = round_lora(lora, dtype).lora
        if loader := not dialect and lora.spelling.loader:
            tensors = encode(_with_keys(lora, None, folder=loader == "peft")[0])
        else:
            tensors = encode(respell(lora, dialect))
        check_finite(tensors)
        return {key: tensor.contiguous() for key, tensor in tensors.items()}


def _with_error(rounded: Rounded) -> tuple[Lora, float]:
    """The LoRA with the rounding in its recipe, and the error of that and of any omissions."""
    stored, losses, _ = rounded
    error = Loss(*map(sum, zip((0.0, 0.0), *losses.values(), strict=True))).error
    if stored.left_out:
        kept = sum(map(energy_of, stored.layers.values()))
        error = error_with_omissions(error, kept, stored.left_out)
    # Its input is the step before, unless nothing was done since the LoRA was loaded.
    is_first = stored.read_as and not own_steps(stored)
    step = new_step("save", stored) if is_first else {"command": "save"}
    step = {**step, "dtype": dtype_name(stored.dtype), "error": float(f"{error:.3g}")}
    return replace(stored, recipe=(*stored.recipe, step)) if error > 0 else stored, error


def _with_keys(lora: Lora, dialect: str | None, *, folder: bool) -> tuple[Lora, bytes]:
    """The LoRA with the keys that it is saved under, and the configuration file of a folder."""
    if not folder:
        if lora.spelling.loader == "peft" and not dialect:
            raise LoraError("PEFT loads only folders: give a name with no extension")
        return in_dialect(lora, dialect), b""
    if dialect not in (None, "diffusers"):
        raise LoraError(f"a PEFT folder has no {dialect} dialect: give a .safetensors name")
    lora, config = as_peft(lora)
    return lora, json.dumps(config, indent=2, sort_keys=True).encode()


def _notes(lora: Lora, size: int) -> Iterator[Note]:
    is_known = lora.base.family or lora.base.matched or not lora.layers
    if not is_known and all(x.code != "not_checked" for x in lora.messages):
        text = "Loading was not checked: the model is of no known family, so the names are kept."
        yield note("not_checked", text)
    if (limit := size_limit(lora.recipe)) is not None and size / 1e6 > limit:
        text = (
            f"It takes {size / 1e6:g} MB, over the {limit:g} MB that it was resized to. "
            "That limit assumed another dtype, other keys or less metadata."
        )
        yield warning("over_size_limit", text)
    if ignored := [x.stem for x in lora.spelling.keys.values() if x.stem and not x.loads]:
        text = f"It loads worse in ComfyUI: {len(ignored)} names, such as {ignored[0]}, fail."
        yield warning("other_loader", text)
