"""The back ends of one job, so that its report can say which of them ran."""

from collections.abc import Iterable

import torch

from ... import __version__
from ...kernels.backend import Backend, select_backend
from ..core.errors import LoraError
from ..core.reports import Report


class Backends:
    """Called with a width, it gives the back end for that. One that cannot run is a LoraError."""

    def __init__(self, device: torch.device, request: str = "auto") -> None:
        self.device, self._request = device, request
        self._used: dict[int, Backend] = {}
        if request != "auto":  # refused even where there is no work for it
            self._select(1)

    def __call__(self, width: int) -> Backend:
        if width not in self._used:
            self._used[width] = self._select(width)
        return self._used[width]

    def report(
        self, command: str, inputs: Iterable[str], notes: Iterable[str], warnings: Iterable[str]
    ) -> Report:
        used = {backend.name for backend in self._used.values()} or {"torch"}
        return {
            "version": __version__,
            "command": command,
            "inputs": list(inputs),
            "backend": "+".join(sorted(used, reverse=True)),
            "device": str(self.device),
            "notes": list(notes),
            "warnings": list(warnings),
        }

    def _select(self, width: int) -> Backend:
        try:
            return select_backend(self.device, self._request, width)
        except (RuntimeError, ValueError) as error:
            if "out of memory" in str(error):
                raise
            raise LoraError(str(error)) from error
