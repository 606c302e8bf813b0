"""The `lora-spectra` command. Nothing here imports torch until there is work for it."""

import io
import json
import logging
import os
import sys
from collections.abc import Sequence

from ..lora.core.errors import LoraError
from .arguments import parse
from .terminal import complain


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns 0, or 1 for bad input. A wrong call exits with 2."""
    args = parse(arguments)
    logging.basicConfig(format="%(message)s")
    logging.getLogger(__name__.rpartition(".")[0]).setLevel(logging.INFO)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        from .verbs import perform

        outcome = perform(args)
        print(
            json.dumps(outcome.report, allow_nan=False) if args.json else outcome.text, flush=True
        )
    except BrokenPipeError:  # as in `| head`; the interpreter would complain again when it exits
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (LoraError, OSError) as error:
        complain(error)
        return 1
    except KeyboardInterrupt:
        return 130
    return 1 if outcome.report.get("failed") else 0
