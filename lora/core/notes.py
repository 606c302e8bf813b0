"""What a job tells its user besides the result, and what the user can do about it.

The text of a note or an error says what happened, in words that suit every front end. The remedy
differs between them: a flag on the command line, a node in ComfyUI, an argument in Python. So each
front end looks it up in `REMEDIES`, by the code of the note or the error.
"""

import os
import re
import shlex
from collections.abc import Iterable
from typing import Literal, NamedTuple

Level = Literal["note", "warning"]
FrontEnd = Literal["python", "cli", "node"]


class Note(NamedTuple):
    code: str  # A short, fixed name. Code branches on this, and never on the text.
    level: Level  # A warning is a note that the user should act on.
    text: str
    layers: tuple[str, ...] = ()  # The layers or tensors that it is about, if not the whole file.


def note(code: str, text: str, layers: Iterable[str] = ()) -> Note:
    return Note(code, "note", text, tuple(layers))


def warning(code: str, text: str, layers: Iterable[str] = ()) -> Note:
    return Note(code, "warning", text, tuple(layers))


class Remedy(NamedTuple):
    """One sentence for the users of each front end. It is empty where they can do nothing."""

    python: str
    cli: str
    node: str


REMEDIES = {
    "coarse_format": Remedy(
        python='Bake into the float model, or pass a wider dtype, such as "bf16".',
        cli="Bake into the float model, or give a wider --dtype, such as bf16.",
        node="Bake into the float model, or choose a wider dtype, such as bf16.",
    ),
    "dora_not_chosen": Remedy(
        python='Pass dora="comfyui" for ComfyUI\'s result, or dora="trainer" for this one.',
        cli="Add --dora comfyui for ComfyUI's result, or --dora trainer for this one.",
        node="",
    ),
    "exists": Remedy(
        python="Pass force=True to replace it.",
        cli="Add --force to replace it.",
        node="",
    ),
    "needs_architecture": Remedy(
        python='Pass one that your loader accepts, as in architecture="flux".',
        cli="Give one that your loader accepts, as in --architecture flux.",
        node="Type one that your loader accepts into architecture, such as flux.",
    ),
    "needs_base": Remedy(
        python="Make it a plain LoRA first, with dora_to_lora.",
        cli="Give the base model with --base.",
        node="Make it a plain LoRA first, with the node DoRA to LoRA.",
    ),
    "needs_replaced_weight": Remedy(
        python="Pass the base model to merge as base=.",
        cli="Give the base model with --base.",
        node="Give it a weight of 0 or 1, or apply the LoRAs and use Extract LoRA from Models.",
    ),
    "needs_calibration": Remedy(
        python="Call calibrate(model, lora, run) first.",
        cli="Run Calibrate LoRA in ComfyUI with keep switched on, and then add --calibrated.",
        node="Connect the LoRA through Calibrate LoRA first.",
    ),
    "needs_float_model": Remedy(
        python='Use the float model. bake can quantise it, as with dtype="q4_k" or "nvfp4".',
        cli="Use the float model. bake can quantise it, as with --dtype q4_k or nvfp4.",
        node="Use the float model. Bake LoRAs can quantise it, as with the dtype q4_k or nvfp4.",
    ),
    "needs_no_clip": Remedy(
        python="Leave the text encoders out with reweight(lora, strength_clip=0).",
        cli="Leave the text encoders out with --strength-clip 0.",
        node="Leave the text encoders out: set strength_clip to 0 in LoRA Block Weights.",
    ),
    "needs_model": Remedy(
        python="Pass the model's checkpoint as model=.",
        cli="Give the model's checkpoint with --model.",
        node="Connect the MODEL to Check LoRA.",
    ),
    "needs_partial": Remedy(
        python="Pass partial=True to go on without them.",
        cli="Add --partial to go on without them.",
        node="Switch on partial to go on without them.",
    ),
    "unsure_loader": Remedy(
        python="Pass a dialect in place of the loader to write it unchecked.",
        cli="Use --dialect in place of --for to write it unchecked.",
        node="Choose a dialect in place of the loader to write it unchecked.",
    ),
    "other_loader": Remedy(
        python="For that loader, call convert(lora, loader=...).",
        cli="For that loader, use convert --for.",
        node="For that loader, choose it as the loader of Save LoRA.",
    ),
    "rounded_twice": Remedy(
        python='For less noise, bake into the float model with a dtype such as "q4_k".',
        cli="For less noise, bake into the float model with a --dtype such as q4_k.",
        node="For less noise, bake into the float model with a dtype such as q4_k.",
    ),
}


def with_remedy(text: str, code: str | None, front_end: FrontEnd) -> str:
    """The text of a note or an error, followed by this front end's remedy if there is one."""
    remedy = getattr(REMEDIES[code], front_end) if code in REMEDIES else ""
    return f"{text.removesuffix('.')}. {remedy}" if remedy else text


def command_line(*arguments: str) -> str:
    """A call of our command, to paste into this system's shell. Windows' cmd knows no `'`."""
    if os.name != "nt":
        return shlex.join(["lora-spectra", *arguments])
    quoted = (f'"{x}"' if re.search(r"[^\w./\\:-]", x) else x for x in arguments)
    return " ".join(["lora-spectra", *quoted])


def first_few(names: Iterable[str], most: int = 5) -> str:
    """The first names between commas, and how many more there are."""
    names = list(names)
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if names[most:] else "")
