"""What a folder's resize writes into each result, so that a later run knows the file."""

import hashlib
import json
import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from ..core.errors import LoraError
from ..core.recipe import Step
from ..core.value import Lora
from ..files.metadata import RECIPE_FIELD, read_recipe
from ..files.reader import open_file

ORIGINAL_FIELD, RUN_FIELD = "lora_spectra_original_sha256", "lora_spectra_run"
_DIGITS = 16


class Mark(NamedTuple):
    settings: str  # the `digest` of the run's settings
    source: str  # the start of its input's content hash
    step: Step  # the cut, as its recipe has it

    def is_from(self, content: str) -> bool:
        return self.source == content[:_DIGITS]


def digest(settings: object) -> str:
    text = json.dumps(settings, sort_keys=True, default=str)
    return hashlib.sha256(text.encode()).hexdigest()[:_DIGITS]


def marked(lora: Lora, settings: str, sha256: str, content: str) -> Lora:
    """For the LoRA of a file with these hashes. An earlier run's original stays the original."""
    run = f"{settings[:_DIGITS]}:{content[:_DIGITS]}"
    return replace(lora, metadata={ORIGINAL_FIELD: sha256, **lora.metadata, RUN_FIELD: run})


def read_mark(path: Path) -> Mark | None:
    """None unless this is a whole file, and the cut of a folder's resize was its last step."""
    if not os.path.isfile(path):
        return None
    with suppress(LoraError, OSError):
        _, header = open_file(path)
        metadata = header.metadata if header else {}
        settings, _, source = metadata.get(RUN_FIELD, "").partition(":")
        recipe = read_recipe(metadata.get(RECIPE_FIELD, ""))
        if source and recipe and recipe[-1].get("command") in ("resize", "dora_to_lora"):
            return Mark(settings, source, recipe[-1])
    return None
