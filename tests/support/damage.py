"""Seeded damage to a file's bytes, and a cap on the time and memory that reading it may take."""

import random
import re
import signal
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest


def damaged(data, seed):
    """The bytes with one flipped bit, an overwritten run, a missing run or a missing end."""
    rng, data = random.Random(seed), bytearray(data)
    at, length = rng.randrange(len(data)), rng.choice([1, 4, 8, 64])
    kind = rng.choice(["bit", "bit", "bit", "run", "gap", "end"])
    if kind == "bit":
        data[at] ^= 1 << rng.randrange(8)
    elif kind == "run":
        data[at : at + length] = rng.choice(
            [bytes(length), b"\xff" * length, rng.randbytes(length)]
        )
    else:
        del data[at : at + length if kind == "gap" else None]
    return bytes(data)


@contextmanager
def capped(cpu_seconds=30, megabytes=500):
    """Turns a hang or a huge allocation into a failure. Other systems than Linux have no cap."""
    if sys.platform != "linux":
        yield
        return
    import resource

    used = int(re.search(r"VmData:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024
    limit = resource.getrlimit(resource.RLIMIT_DATA)
    handler = signal.signal(signal.SIGPROF, lambda *_: pytest.fail("it does not end"))
    signal.setitimer(signal.ITIMER_PROF, cpu_seconds)
    resource.setrlimit(resource.RLIMIT_DATA, (used + megabytes * 2**20, limit[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, limit)
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, handler)
