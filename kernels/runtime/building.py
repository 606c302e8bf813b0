"""Compiling kernels in other threads, for a caller who waits for them and for one who does not."""

import os
from collections.abc import Callable, Hashable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

# Each kernel that is ready to launch. The key is everything that its code depends on.
built: dict[Hashable, Any] = {}

# Every build that was started. One that failed stays here, so it fails at once the next time.
_started: dict[Hashable, Future[Any]] = {}
_side_by_side = ThreadPoolExecutor(os.cpu_count(), "lora-spectra-build")
# A build often holds Python's lock, so several at once would slow down a caller who has gone on.
_one_at_a_time = ThreadPoolExecutor(1, "lora-spectra-background-build")
_waits: ContextVar[bool] = ContextVar("waits", default=True)


class StillBuilding(Exception):
    """Raised only inside `without_waiting`. The build goes on in the background."""


class KernelFailure(RuntimeError):
    """A kernel cannot be built or launched on this card."""

    @classmethod
    def of(cls, error: BaseException) -> "KernelFailure":
        cause = str(error).strip().partition("\n")[0]
        return cls(f"a Triton kernel cannot run here ({type(error).__name__}: {cause})")


@contextmanager
def without_waiting() -> Iterator[None]:
    """Inside this, a kernel that is not ready raises `StillBuilding`."""
    token = _waits.set(False)
    try:
        yield
    finally:
        _waits.reset(token)


def build(builders: Mapping[Hashable, Callable[[], Any]]) -> None:
    """Puts each builder's kernel into `built`. No build is started twice."""
    threads = _side_by_side if _waits.get() else _one_at_a_time
    for key, builder in builders.items():
        if key not in _started:
            _started[key] = threads.submit(builder)
    for key in builders:
        if not (_waits.get() or _started[key].done()):
            raise StillBuilding
        if error := _started[key].exception():
            raise KernelFailure.of(error) from error
        built[key] = _started[key].result()
