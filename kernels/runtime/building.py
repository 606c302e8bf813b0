"""Building kernels side by side in other threads, for a caller who may not wait for them."""

import os
import time
from collections.abc import Callable, Hashable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

# Each kernel that is ready to launch, by all that its code depends on.
built: dict[Hashable, Any] = {}

# A build that failed stays here, so that it fails at once the next time.
_begun: dict[Hashable, Future[Any]] = {}
_threads = ThreadPoolExecutor(os.cpu_count(), "lora-spectra-build")
_seconds_left: ContextVar[float | None] = ContextVar("seconds_left", default=None)


class StillBuilding(Exception):
    """The caller's time to wait is used up. The build that is under way goes on."""


class KernelFailure(RuntimeError):
    """A kernel cannot be built or launched on this card."""

    @classmethod
    def of(cls, error: BaseException) -> "KernelFailure":
        cause = str(error).strip().partition("\n")[0]
        return cls(f"a Triton kernel cannot run here ({type(error).__name__}: {cause})")


@contextmanager
def waiting_at_most(seconds: float | None) -> Iterator[None]:
    """Within this, all waiting for builds adds up to at most this long. None is no limit."""
    token = _seconds_left.set(seconds)
    try:
        yield
    finally:
        _seconds_left.reset(token)


def build(builders: Mapping[Hashable, Callable[[], Any]]) -> None:
    """Enters each builder's kernel in `built`. One that has been begun is not begun again.

    A caller with a limit gets them one at a time. A build often holds Python's lock, so several
    would hold up whatever that caller goes on to do.
    """
    keys = [*builders]
    for group in [keys] if _seconds_left.get() is None else ([key] for key in keys):
        for key in set(group) - _begun.keys():
            _begun[key] = _threads.submit(builders[key])
        _await([_begun[key] for key in group])
        for key in group:
            if error := _begun[key].exception():
                raise KernelFailure.of(error) from error
            built[key] = _begun[key].result()


def _await(builds: list[Future[Any]]) -> None:
    left, started = _seconds_left.get(), time.monotonic()
    if wait(builds, left).not_done:
        raise StillBuilding
    if left is not None:
        _seconds_left.set(left - (time.monotonic() - started))
