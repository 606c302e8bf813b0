"""Sharing one size among the files of a library, so that the worst file's error is least.

A file's size falls as its error rises. So all get one error: the least at which their sizes fit.
"""

from collections.abc import Callable, Sequence

import numpy as np

from ..core.limits import Floats, Limits
from ..spectral.rank_allocation import allocate
from .forecast import Forecast

_HALVINGS = 40
# The curves hold the best cuts at each price for a byte. In a file of few layers, a cut between two
# of them can be better. Only planning finds it, which is affordable for this many files.
_MOST_PLANNED = 50
_PLANNED_HALVINGS = 12


def allot(forecast: Callable[[int], Forecast], sizes: Sequence[int], room: int) -> list[int]:
    """Each file's bytes, within `room` if that is possible at all, and else the least.

    `forecast(i)` is that of the file that has `sizes[i]` now. One that gets its own size is best
    left as it is.
    """
    now = np.array(sizes, float)
    from_curves = _curves([_points(forecast(i), size) for i, size in enumerate(sizes)], now)
    error, best = _least_error(from_curves, room, 1.0, from_curves(np.inf), _HALVINGS)
    if len(sizes) <= _MOST_PLANNED and best.sum() <= room:

        def planned(error: float) -> Floats:
            limits = Limits(max_error=error)
            plans = (allocate(forecast(i).budget, limits) for i in range(len(sizes)))
            return np.minimum(
                [x.bytes if x.feasible else np.inf for x in plans], from_curves(error)
            )

        _, best = _least_error(planned, room, error, best, _PLANNED_HALVINGS)
    return best.astype(np.int64).tolist()


def _least_error(
    sizes_at: Callable[[float], Floats], room: int, high: float, best: Floats, halvings: int
) -> tuple[float, Floats]:
    """The least error up to `high` whose sizes fit, and those; `best` are the sizes to beat."""
    low = 0.0
    for _ in range(halvings):
        middle = (low + high) / 2
        sizes = sizes_at(middle)
        if sizes.sum() <= room:
            high, best = middle, sizes
        else:
            low = middle
    return high, best


def _points(forecast: Forecast, size: int) -> tuple[Floats, float]:
    """Its curve, and the most bytes by which a layer's choice can differ from its next."""
    steps = np.abs(np.diff(forecast.budget.bytes[:, :-1])).max(initial=0)
    jump = max(steps, forecast.budget.bytes[:, -1].max(initial=0))
    return forecast.curve if len(forecast.curve) else np.array([[size, 0.0]]), jump


def _curves(files: Sequence[tuple[Floats, float]], now: Floats) -> Callable[[float], Floats]:
    """A function from an error to the bytes that each file needs to stay within it."""
    longest, rows = max((len(curve) for curve, _ in files), default=1), np.arange(len(files))
    padded = [curve[np.minimum(np.arange(longest), len(curve) - 1)] for curve, _ in files]
    sizes, errors = np.reshape(padded, (len(files), longest, 2)).transpose(2, 0, 1)
    energies, jumps = errors**2, np.array([jump for _, jump in files])

    def sizes_at(error: float) -> Floats:
        within = errors <= error
        after = rows, within.argmax(1)
        before = rows, np.maximum(after[1] - 1, 0)
        # The cuts between two points lie under the line that joins them, at most a jump apart.
        drop = np.maximum(energies[before] - energies[after], 1e-300)
        share = np.minimum(min(error, 1) ** 2 - energies[after], drop) / drop
        between = np.ceil(sizes[after] - share * (sizes[after] - sizes[before]) + jumps)
        return np.minimum(np.where(within.any(1), np.minimum(sizes[after], between), np.inf), now)

    return sizes_at
