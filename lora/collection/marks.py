"""The two metadata fields that mark a file as the result of resizing a folder.

A later run reads the mark to tell whether it would only make the same file again.
"""

import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from ..core.errors import LoraError
from ..core.recipe import earlier_error
from ..core.value import Lora
from ..files.header import read_header
from ..files.metadata import RECIPE_FIELD, read_recipe

_ORIGINAL_FIELD = "lora_spectra_original_sha256"  # Model managers look a file up by this hash.
_RUN_FIELD = "lora_spectra_run"  # It holds "settings:source", as `Mark` describes them.
HASH_DIGITS = 16


class Mark(NamedTuple):
    settings: str  # The start of a hash of the run's settings.
    source: str  # The start of the content hash of its input.
    size_mb: float | None  # Its size limit, or its share of a total.
    error: float  # Against its input.
    total_error: float  # A bound on the error against the first original, if it was resized twice.


def marked(lora: Lora, settings: str, sha256: str, content: str) -> Lora:
    """The LoRA with a mark for a run's settings, and for the two hashes of its own files."""
    run = f"{settings[:HASH_DIGITS]}:{content[:HASH_DIGITS]}"
    # If it was resized before, the hash of the first original stays.
    return replace(lora, metadata={_ORIGINAL_FIELD: sha256, **lora.metadata, _RUN_FIELD: run})


def read_mark(path: Path) -> Mark | None:
    """The mark of a complete file, unless its weights were changed in another way afterwards."""
    with suppress(LoraError, OSError, LookupError, TypeError, ValueError):
        if os.path.isfile(path) and (header := read_header(path)):
            settings, source = header.metadata[_RUN_FIELD].split(":")
            recipe = read_recipe(header.metadata[RECIPE_FIELD]) or ()
            step: Any = [step for step in recipe if step["command"] != "save"][-1]
            if step["command"] in ("resize", "dora_to_lora"):
                error = float(step["error"])
                total_error = max(error, earlier_error(recipe))
                return Mark(settings, source, step.get("size_mb"), error, total_error)
    return None
