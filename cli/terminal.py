"""Writing to a terminal: reports, complaints and a progress bar."""

import shutil
import sys
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ..lora.core.reports import Json
from ..lora.presentation.text import plain, remarks

Outcome = tuple[Json, list[str]]  # what a verb prints with --json, and without


def show(report: Json, lines: list[str]) -> None:
    print("\n".join(map(plain, [*lines, *remarks(report)])), flush=True)


def complain(message: object) -> None:
    print(f"lora-spectra: {plain(message)}", file=sys.stderr)


def listener(args: Namespace, describe: Callable[[Json], list[str]]) -> Callable[[Json], None]:
    """For a job on many files: tells of each one as soon as it is done, or has failed."""
    from tqdm import tqdm

    def tell(entry: Json) -> None:
        with tqdm.external_write_mode():  # the bar makes way
            if "message" in entry:
                complain(entry["message"])
            elif not args.json:
                show(entry, describe(entry))

    return tell


@contextmanager
def progress_bar(label: str) -> Iterator[Callable[[int, int], None]]:
    """On standard error, if that is a terminal."""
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
