"""The parser of the whole command.

A verb is a module. Its docstring is its summary, `GROUPS` are the shared flags that it takes,
`add_flags` declares its own, and `run` does the work. Only `run` may import torch.
"""

import re
from argparse import ArgumentParser
from typing import NoReturn

from .. import __version__
from ..lora.presentation.text import plain
from . import (
    align,
    bake,
    check,
    compare,
    convert,
    demo,
    extract,
    history,
    inspect,
    merge,
    resize,
    restore,
    scan,
    similar,
)
from .convert import DIALECTS
from .flags import BACKENDS, DTYPES, add_running
from .merge import METHODS

__all__ = ["BACKENDS", "DIALECTS", "DTYPES", "METHODS", "build_parser"]

_VERBS = (
    inspect,
    check,
    resize,
    align,
    merge,
    compare,
    convert,
    extract,
    bake,
    scan,
    restore,
    similar,
    history,
    demo,
)


class _Parser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(plain(message))  # it may quote a file's name


def build_parser() -> ArgumentParser:
    parser = _Parser(
        prog="lora-spectra",
        description="Inspect, shrink, align and merge LoRAs, with the exact error of every step.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=__version__)
    verbs = parser.add_subparsers(dest="verb", required=True, metavar="VERB")
    for verb in _VERBS:
        name, summary = verb.__name__.rpartition(".")[2], verb.__doc__
        sub = verbs.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        sub.set_defaults(parser=sub, run=verb.run)
        sub._negative_number_matcher = re.compile(r"-\.?\d")  # or -1e-3 would be taken for a flag
        for add in (*verb.GROUPS, add_running, verb.add_flags):
            add(sub)
    return parser
