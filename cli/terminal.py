"""Writing to a terminal: messages, tables and a progress bar."""

import shutil
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager


def plain(text: object) -> str:
    """Names come from files, so their control characters are shown and not obeyed."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))


def complain(message: object) -> None:
    print(f"lora-spectra: {plain(message)}", file=sys.stderr)


def table(rows: Sequence[Sequence[object]]) -> list[str]:
    """The first column to the left, the others to the right."""
    cells = [[plain(cell) for cell in row] for row in rows]
    first, *widths = (max(map(len, column)) for column in zip(*cells, strict=True))
    return ["  ".join([name.ljust(first), *map(str.rjust, rest, widths)]) for name, *rest in cells]


@contextmanager
def progress_bar(label: str) -> Iterator[Callable[[int, int], None]]:
    """On standard error, if that is a terminal."""
    from tqdm import tqdm

    layout = "{l_bar}{bar}| {elapsed}<{remaining}"
    columns, rows = shutil.get_terminal_size()  # tqdm draws nothing where the size is unset
    with tqdm(
        desc=label, disable=None, leave=False, bar_format=layout, ncols=columns - 1, nrows=rows
    ) as bar:

        def show(done: int, total: int) -> None:
            bar.total = total
            bar.update(done - bar.n)

        yield show
