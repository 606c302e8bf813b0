"""The `lora-spectra` command. Nothing here imports torch until there is work for it."""

import gc
import io
import json
import logging
import sys
from collections.abc import Sequence

from ..lora.core.errors import explain
from ..lora.presentation.verdicts import any_fails
from .arguments import build_parser
from .terminal import complain, progress_bar, show, write


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns 0, or 1 for bad input or a failed check. A wrong call exits with 2."""
    args = build_parser().parse_args(arguments)
    # At Python's default, the collector walks through all of torch's objects again and again.
    gc.set_threshold(100_000)
    logging.basicConfig(format="%(message)s")
    logging.getLogger(__name__.rpartition(".")[0]).setLevel(logging.INFO)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with progress_bar(args.verb) as args.progress:
            report, lines = args.run(args)
        if args.json:
            write(json.dumps(report, allow_nan=False), sys.stdout)
        else:
            show(report, lines)
    except Exception as error:
        complain(explain(error))
        return 1
    except KeyboardInterrupt:
        return 130
    return 1 if report.get("failed") or any_fails(report) else 0
