"""Whether a LoRA file loads, judged from its header alone.

A safetensors file needs no torch, which takes seconds to import. Everything that does need it is
imported inside the functions.
"""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from ..core.arguments import check_lora
from ..core.errors import LoraError, in_file
from ..core.notes import Note, command_line, note, warning
from ..core.reports import CheckedLoader, CheckReport, Verdict, build_report
from ..core.spelling import Manifest
from ..core.value import Lora
from ..families.family import UNKNOWN
from ..families.model import Model
from ..files import peft_folder
from ..files.header import read_header
from ..files.inventory import Inventory
from ..files.loaders import LOADERS, PROGRAMS, check_loader, judge, obstacles, readings
from ..files.metadata import is_as_read

if TYPE_CHECKING:
    from ..files.checkpoints import Checkpoint

_NOT_A_FOLDER = "PEFT loads folders, so a single file is checked for it only on request."


def check(
    lora: str | os.PathLike[str] | Lora,
    loaders: Sequence[str] | None = None,
    *,
    model: Checkpoint | Model | None = None,
) -> CheckReport:
    """Say which model a LoRA is for, and what each loader does with it.

    Args:
        lora: A file or a PEFT folder, of which only the header is read. A `Lora` is judged as the
            file that it was read from or, once it is changed, as the file that `save` would write.
        loaders: Any of "comfyui", "diffusers", "peft", "nunchaku", "a1111", "forge" and
            "invokeai"; by default all.
        model: A checkpoint, of which only the header is read. Names and shapes must fit it.

    Returns:
        A report with the `family`. For each loader it says whether the file `loads` completely and
        at the right strength (None if that is not known) in which `version`, the `ignored` keys,
        the `problems`, and as `mend` a command that fixes them.
    """
    if not isinstance(lora, str | os.PathLike):
        check_lora(lora)
    asked = [check_loader(x) for x in ([loaders] if isinstance(loaders, str) else loaders or ())]
    if model is not None:
        from ..files.checkpoints import read_model

        model = read_model(model)
    path = lora.name if isinstance(lora, Lora) else os.fspath(lora)
    with in_file(name := lora.name if isinstance(lora, Lora) else peft_folder.name_of(Path(lora))):
        if isinstance(lora, Lora) and not is_as_read(lora):
            from .convert import convert, planned_manifest

            files = readings(planned_manifest(convert(lora)), model, lora.base)
        else:
            manifest = lora.source if isinstance(lora, Lora) else None
            files = readings(manifest or read_manifest(Path(path)), model)
    file = files[0]

    family = (file.family if len(files) == 1 else UNKNOWN).name or None
    notes = _other_model(file, file.model) if file.model else _other_families(file, family)

    def checked(loader: str) -> CheckedLoader:
        verdict: Verdict = {"loads": None, "ignored": [], "problems": [_NOT_A_FOLDER]}
        command, program = None, LOADERS[loader]
        if loader != "peft" or asked or file.manifest.config is not None:
            verdict = (findings := judge(files, loader)).verdict()
            # Where we cannot tell what ComfyUI does with a key, we may know one that it loads.
            is_fixable = findings.loads is False or (findings.doubts and loader == "comfyui")
            if is_fixable and len(files) == 1 and not (file.model and notes):
                command = _convert_command(path, loader, file)
        is_relevant = bool(asked) or any(map(program.is_relevant, files))
        return {
            **verdict,
            "mend": command,
            "version": " and ".join(sorted({program.version(x) for x in files})),
            "relevant": is_relevant,
            "required": bool(asked) or (is_relevant and loader not in PROGRAMS),
        }

    return {
        **build_report("check", [name], notes),
        "family": file.base.family if file.model and notes else family,
        "families": list(file.base.candidates),
        "loaders": {loader: checked(loader) for loader in asked or LOADERS},
    }


def read_manifest(path: Path) -> Manifest:
    """The manifest of a LoRA file or a PEFT folder. No factor is read."""
    weights, config_file = peft_folder.files_read(Path(os.path.abspath(path)))
    config = peft_folder.read_config(config_file)
    if header := read_header(weights):
        manifest = header.manifest(config)._replace(alphas=header.read_alphas())
    else:
        from ..files.loading import torch_manifest
        from ..files.pickles import read_pickle

        manifest = torch_manifest(read_pickle(weights, mapped=True), weights, config)
    if not manifest.shapes:
        raise LoraError("it holds no tensors")
    return manifest


def _other_families(file: Inventory, family: str | None) -> list[Note]:
    """A note if only the real model could settle which family the file is for."""
    if not (candidates := file.base.candidates):
        return [note("needs_model", "Loading was not checked: the model is of no known family.")]
    others = " and ".join(name for name in candidates if name != family)
    text = f"It was checked for {family}, and fits {others} too."
    return [note("needs_model", text)] if family and others else []


def _other_model(file: Inventory, model: Model) -> list[Note]:
    """A warning if most layers have no weight of their shape in the model."""
    # If we know neither of the two, a layer that we do not find may be there in another format.
    knows_one = model.family or model.stems or file.base.candidates or file.is_for_language_model
    fit = []
    for module in file.denoiser:
        if module.layer and model.find(module.name):
            fit.append(model.fits(module.name, module.layer.shape))
        elif module.layer and knows_one:
            fit.append(file.is_mapped(module) or bool(file.family.joined(module.name)))
    text = f"It is for another model: {sum(fit):,} of its {len(fit):,} layers fit {model.name}."
    text += f" It looks made for {file.base.candidates[0]}." if file.base.candidates else ""
    return [warning("other_model", text)] if 2 * sum(fit) < len(fit) else []


def _convert_command(path: str, loader: str, file: Inventory) -> str | None:
    """The command that writes a file which loads, if there is one."""
    lacking, is_fixable = obstacles(file, loader)
    if not is_fixable or len(lacking) == len(file.modules):
        return None
    given, ending = Path(path), "/" if loader == "peft" else ".safetensors"
    out = f"{given.parent / (given.stem or 'lora')}-{loader}{ending}"
    flags = ["--model", file.model.path] if file.model and file.model.path else []
    flags += ["--partial"] if lacking else []
    return command_line("convert", path, "-o", out, "--for", loader, *flags)
