"""What the cosine between two LoRAs' changes says about them, and about how to merge them."""

from collections.abc import Sequence
from itertools import combinations

import numpy as np

from ..core.limits import Floats

# LoRAs of different concepts measure under 0.01, and runs of one concept 0.2 to 0.4.
RELATED = 0.1
_NEAR_COPIES = 0.95

_ADVICE = {
    "near copies": "are near copies{}: keep one. Their sum would only be a stronger version.",
    "one concept": "look like runs of one concept{}: merge them with procrustes.",
    "opposed": "pull against each other{}: in a sum, they partly cancel.",
    "unrelated": "are unrelated{}: merge them with sum, or with tsv for less interference.",
}
_FIT_ADVICE = "If each has its own trigger and one is wanted at a time, merge them with fit."


def cosines(inner: Floats) -> Floats:
    """The cosines from a matrix of inner products. They are 0 for a LoRA that changes nothing."""
    lengths = np.sqrt(np.outer(inner.diagonal(), inner.diagonal()))
    return np.clip(inner / np.where(lengths > 0, lengths, np.inf), -1, 1)


def relation(cosine: float) -> str:
    if cosine >= _NEAR_COPIES:
        return "near copies"
    if cosine >= RELATED:
        return "one concept"
    return "opposed" if cosine <= -RELATED else "unrelated"


def advice(
    names: Sequence[str], cosine: Sequence[Sequence[float]], calibrated: bool = False
) -> list[str]:
    """A sentence for each pair of LoRAs. If several pairs are unrelated, they share one sentence.

    If all LoRAs are `calibrated`, the advice also offers the method `fit`.
    """
    pairs = [(names[i], names[j], cosine[i][j]) for i, j in combinations(range(len(names)), 2)]
    named = [pair for pair in pairs if relation(pair[2]) != "unrelated"]
    if len(pairs) - len(named) < 2:
        named = pairs
    texts = _ADVICE | ({"unrelated": f"{_ADVICE['unrelated']} {_FIT_ADVICE}"} if calibrated else {})
    lines = [f"{a} and {b} " + texts[relation(c)].format(f" (cosine {c:.3f})") for a, b, c in named]
    if len(named) < len(pairs):
        lines.append(f"All {'other ' if named else ''}pairs " + texts["unrelated"].format(""))
    return lines
