"""Writing to a terminal: reports, errors and a progress bar."""

import errno
import os
import shutil
import sys
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TextIO

from ..lora.core.reports import Json
from ..lora.presentation.text import plain, remarks

Outcome = tuple[Json, list[str]]  # what a verb prints with --json, and without


def show(report: Json, lines: list[str]) -> None:
    """Prints these lines, followed by the report's notes and warnings."""
    write("\n".join(map(plain, [*lines, *remarks(report)])), sys.stdout)


def complain(message: object) -> None:
    write(f"lora-spectra: {plain(message)}", sys.stderr)


def write(text: str, stream: TextIO) -> None:
    """Prints a line. If the reader has gone, as after `| head`, the job goes on without output."""
    try:
        print(text, file=stream, flush=True)
    except OSError as error:
        if error.errno not in (errno.EPIPE, errno.EINVAL):  # Windows raises the second.
            raise
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def listener(args: Namespace, describe: Callable[[Json], list[str]]) -> Callable[[Json], None]:
    """A callback for a job on many files, which prints each file's report or error at once."""
    from tqdm import tqdm

    def tell(entry: Json) -> None:
        with tqdm.external_write_mode():  # This hides the progress bar for a moment.
            if "message" in entry:
                complain(entry["message"])
            elif not args.json:
                show(entry, describe(entry))

    return tell


@contextmanager
def progress_bar(label: str) -> Iterator[Callable[[int, int], None]]:
    """Gives a progress callback, which draws a bar if standard error is a terminal."""
    from tqdm import tqdm

    layout = "{l_bar}{bar}| {elapsed}<{remaining}"
    columns, rows = shutil.get_terminal_size()  # tqdm draws nothing where the size is unset
    with tqdm(
        desc=label, disable=None, leave=False, bar_format=layout, ncols=columns - 1, nrows=rows
    ) as bar:

        def advance(done: int, total: int) -> None:
            if done < bar.n or total != bar.total:  # the next step of the job has begun
                bar.reset(total)
            bar.update(done - bar.n)

        yield advance
