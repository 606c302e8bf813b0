"""What one loader does with one file, gathered by cause."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from ...core.reports import Verdict

# How well a file loads, from worst to best.
FAILS, PARTLY, WHOLE = range(3)


@dataclass
class Findings:
    """Each table has the keys or stems that a cause applies to."""

    ignored: dict[str, list[str]] = field(default_factory=dict)
    misapplied: dict[str, list[str]] = field(default_factory=dict)  # loaded, but not as meant
    doubts: dict[str, list[str]] = field(default_factory=dict)
    fatal: bool = False  # the loader raises, and applies nothing
    void: bool = False  # it does not raise, but ignores every layer

    def ignore(self, keys: Iterable[str], cause: str, *, fatal: bool = False) -> None:
        """These keys have no effect; with `fatal`, they make the loader refuse the file."""
        if keys := list(keys):
            self.ignored.setdefault(cause, []).extend(keys)
            self.fatal |= fatal

    def misapply(self, stem: str, cause: str) -> None:
        self.misapplied.setdefault(cause, []).append(stem)

    def refuse(self, cause: str) -> None:
        """The loader refuses the file for a cause that no single key has."""
        self.misapplied.setdefault(cause, [])
        self.fatal = True

    def doubt(self, cause: str, stem: str | None = None) -> None:
        """We cannot tell what the loader does with this stem, or with the whole file."""
        self.doubts.setdefault(cause, []).extend([stem] if stem else [])

    @property
    def grade(self) -> int | None:
        """`FAILS`, `PARTLY` or `WHOLE`; None if nothing is known to be wrong, but some may be."""
        if self.ignored or self.misapplied:
            return FAILS if self.fatal or self.void else PARTLY
        return None if self.doubts else WHOLE

    def first_fault(self) -> tuple[str, str | None]:
        """A cause for which it does not load whole, and a key or stem that has that cause."""
        cause, found = next(iter((self.ignored | self.misapplied).items()))
        return cause, min(found, default=None)

    def verdict(self) -> Verdict:
        problems = ["The loader refuses the whole file."] if self.fatal else []
        for table, noun, fate in (
            (self.ignored, "key", "Not applied"),
            (self.misapplied, "layer", "Applied wrongly"),
            (self.doubts, "layer", "Not checked"),
        ):
            problems += [_sentence(fate, found, noun, cause) for cause, found in table.items()]
        return {
            "loads": None if self.grade is None else self.grade == WHOLE,
            "ignored": sorted({key for keys in self.ignored.values() for key in keys}),
            "problems": problems,
        }


def _sentence(fate: str, found: list[str], noun: str, cause: str) -> str:
    if not found:
        return f"{cause[0].upper()}{cause[1:]}."
    which = found[0] if len(found) == 1 else f"{len(found):,} {noun}s, such as {min(found)}"
    return f"{fate}: {which}: {cause}."
