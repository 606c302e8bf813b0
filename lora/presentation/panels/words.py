"""Figures as text, written as `web/maths/scales.js` writes them."""


def percent(share: float) -> str:
    return f"{round(100 * share, 1) + 0:.1f}%"  # adding 0 turns −0 into 0


def megabytes(size: int) -> str:
    return f"{size / 1e6:.2f} MB"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
