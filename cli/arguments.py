"""The parser of the whole command.

A verb is a module. Its docstring is its summary, `GROUPS` are the shared flags that it takes,
`add_flags` declares its own, and `run` does the work. Only `run` may import torch.
"""

import re
from argparse import ArgumentParser
from contextlib import suppress
from importlib import import_module
from typing import NoReturn

from .. import __version__
from ..lora.presentation.text import plain
from .flags import add_running

# The modules of this folder, in the order of the help text.
_VERBS = ["inspect", "check", "resize", "align", "merge", "compare", "convert", "extract", "bake"]
_VERBS += ["scan", "restore", "similar", "history", "demo"]


class WrongCall(SystemExit):
    """The exit after a wrong call, whose message has been printed."""

    def __init__(self, verb: str, message: str) -> None:
        super().__init__(2)
        self.verb, self.message = verb, message


class _Parser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        with suppress(SystemExit):
            super().error(plain(message))  # The message may quote a file's name.
        raise WrongCall(self.prog.partition(" ")[2], message)


def build_parser() -> ArgumentParser:
    parser = _Parser(
        prog="lora-spectra",
        description="Inspect, shrink, align and merge LoRAs, with the exact error of every step.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=__version__)
    verbs = parser.add_subparsers(dest="verb", required=True, metavar="VERB")
    for name in _VERBS:
        verb = import_module(f".{name}", __package__)
        summary = verb.__doc__
        sub = verbs.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        sub.set_defaults(parser=sub, run=verb.run)
        sub._negative_number_matcher = re.compile(r"-\.?\d")  # Otherwise -1e-3 counts as a flag.
        for add in (*verb.GROUPS, add_running, verb.add_flags):
            add(sub)
    return parser
