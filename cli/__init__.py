"""The `lora-spectra` command. Nothing here imports torch until there is work for it."""

import gc
import io
import json
import logging
import sys
from argparse import Namespace
from collections.abc import Sequence
from contextlib import suppress

from ..lora.core.errors import LoraError, explain
from ..lora.presentation.verdicts import any_fails
from .arguments import WrongCall, build_parser
from .terminal import complain, progress_bar, show, write


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns 0, or 1 for bad input or a failed check. A wrong call exits with 2."""
    arguments = sys.argv[1:] if arguments is None else arguments
    try:
        return _run(build_parser().parse_args(arguments))
    except WrongCall as wrong:
        if "--json" in arguments:
            _print_failure(wrong.verb, LoraError(wrong.message, code="wrong_call"))
        raise


def _run(args: Namespace) -> int:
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
        if args.json:
            _print_failure(args.verb, error)
        return 1
    except KeyboardInterrupt:
        return 130
    return 1 if report.get("failed") or any_fails(report) else 0


def _print_failure(verb: str, error: Exception) -> None:
    """Prints an object with `failed`, as a job on a folder has it for a file that fails."""
    failure = {field: getattr(error, field, None) for field in ("file", "layer", "code")}
    report = {"command": verb or None, "failed": [{**failure, "message": explain(error)}]}
    with suppress(OSError):  # The failure may be that the output cannot be written.
        write(json.dumps(report), sys.stdout)
