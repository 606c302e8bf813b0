"""Ways round two faults of Triton 3.6, which later versions have mended.

LLVM may pair two unrelated 32-bit operations into one on a vector, of which only one lane is used.
The other may then overflow in spite of the operation's no-overflow flags. That is harmless until
Triton 3.6 packs both lanes into a 64-bit register, trusts the flags, and lets the overflow run into
the lane that holds, say, a tile's address. Without the flags the code is right.

And a kernel's key in the cache on disk depends on whether the functions that it calls have been
hashed already. So a process that met its kernels in another order would compile them all again.
"""

import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import triton

_AFFECTED = triton.__version__.startswith("3.6.")
_FLAGS = re.compile(r"(?:nuw |nsw )+(?=<\d+ x i32>)")
_lock = threading.Lock()
_open_guards = 0
_displaced_hook: Any = None


def _without_flags(backend: Any, stages: dict[str, Any], *rest: Any) -> None:
    if _displaced_hook:
        _displaced_hook(backend, stages, *rest)
    make_ptx = stages["ptx"]
    stages["ptx"] = lambda code, metadata: make_ptx(_FLAGS.sub("", code), metadata)


@contextmanager
def sound_compiler() -> Iterator[None]:
    """Kernels that are compiled within this have no such flags on vectors. Threads may overlap."""
    global _open_guards, _displaced_hook
    if not _AFFECTED:
        yield
        return
    knobs = triton.knobs.runtime
    with _lock:
        if not _open_guards:
            _displaced_hook = knobs.add_stages_inspection_hook
        knobs.add_stages_inspection_hook = _without_flags
        _open_guards += 1
    try:
        yield
    finally:
        with _lock:
            _open_guards -= 1
            if not _open_guards:
                knobs.add_stages_inspection_hook = _displaced_hook


def settle_key(function: Any) -> None:
    """Hash a kernel, after all that it calls."""
    if isinstance(function, triton.JITFunction):
        if function.hash is None:
            for name in re.findall(r"(?<!def )(?<![.\w])\w+(?=\()", function.src):
                settle_key(function.__globals__.get(name))
        _ = function.cache_key  # waits, if another thread is at it
