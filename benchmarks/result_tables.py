"""Markdown tables of results, for the benchmarks beside this file."""

from collections.abc import Sequence


def print_row(cells: Sequence[object]) -> None:
    print("| " + " | ".join(map(_text, cells)) + " |", flush=True)


def print_head(*names: str) -> None:
    print()
    print_row(names)
    print("|" + "---|" * len(names))


def verdict(ratio: float, target: float | None) -> str:
    figure = f"{ratio:.{2 if ratio < 2 else 1 if ratio < 100 else 0}f}×"
    if target is None:
        return figure
    return f"{figure} ({'≥' if ratio >= target else 'MISSED'} {target:g})"


def _text(cell: object) -> str:
    if isinstance(cell, float):
        return f"{cell:.3g}" if abs(cell) < 100 else f"{cell:.0f}"
    return str(cell)
