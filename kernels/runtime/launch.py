"""A kernel launch that is prepared once and repeated cheaply, and compiling several at a time."""

import logging
import os
import time
from collections.abc import Callable, Hashable
from contextlib import suppress
from contextvars import ContextVar
from functools import cache, reduce
from operator import or_
from typing import Any, TypeVar

import torch
import triton
from torch import Tensor

from .building import KernelFailure, build, built
from .compiler import settle_key, sound_compiler

Result = TypeVar("Result")

# Pipelined loads assume that a pointer is a multiple of this many bytes, or assume nothing.
_POINTER_ALIGNMENT = 16
_NOTICED_SECONDS = 0.2

# Within `compiled_together`: the launches that were put off, by their place in `built`.
_put_off: ContextVar[dict[Hashable, Callable[[], Any]] | None] = ContextVar("put_off", default=None)


class Launch:
    """A kernel with its grid and every argument but the tensors, which lead its signature.

    Triton's own dispatch takes longer than a small kernel runs, so repeats go straight to the
    compiled kernel. Every call must be on the same device. An argument `TILING` also gives the
    numbers of warps and stages.
    """

    def __init__(self, kernel: Any, programs: int, **arguments: Any) -> None:
        self.kernel, self.grid = kernel, (programs, 1, 1)
        self.arguments = {**arguments, "enable_fp_fusion": True}
        if tiling := arguments.get("TILING"):
            self.arguments.update(num_warps=tiling.warps, num_stages=tiling.stages)
        self._rest = [arguments[name] for name in kernel.arg_names if name in arguments]
        self._runners: dict[tuple[torch.dtype, ...], Any] = {}  # for aligned tensors

    def __call__(self, *tensors: Tensor) -> None:
        if not isinstance(self.kernel, triton.JITFunction):  # the interpreter compiles nothing
            self.dispatch(tensors)
            return
        device = tensors[0].get_device()
        if device != torch.cuda.current_device():
            with torch.cuda.device(device):
                self(*tensors)
            return
        addresses = [tensor.data_ptr() for tensor in tensors]
        aligned, put_off = not reduce(or_, addresses) % _POINTER_ALIGNMENT, _put_off.get()
        dtypes = tuple([tensor.dtype for tensor in tensors])
        runner = self._runners.get(dtypes) if aligned else None
        if runner is None and (key := self._variant(tensors)) not in built:
            if put_off is not None:
                put_off[key] = self._builder(tensors)
                return
            build({key: self._builder(tensors)})
        try:
            if runner is None:
                runner = built[key][self.grid]
                if aligned:
                    self._runners[dtypes] = runner
            if not put_off:
                stream = triton.runtime.driver.active.get_current_stream(device)
                runner(*addresses, *self._rest, stream=stream)
        except (RuntimeError, triton.TritonError) as error:
            raise KernelFailure.of(error) from error

    def dispatch(self, tensors: tuple[Any, ...], *, only_compile: bool = False) -> Any:
        """The launch as Triton makes it, compiling if need be. Returns the compiled kernel."""
        settle_key(self.kernel)
        with sound_compiler():
            return self.kernel.run(*tensors, grid=self.grid, warmup=only_compile, **self.arguments)

    def _variant(self, tensors: tuple[Tensor, ...]) -> Hashable:
        """All that the compiled code depends on."""
        free = self.kernel.do_not_specialize
        return (
            self.kernel.fn,
            tensors[0].device,
            *[(t.dtype, t.data_ptr() % _POINTER_ALIGNMENT) for t in tensors],
            *[(name, x >= 1 << 31 if name in free else x) for name, x in self.arguments.items()],
        )

    def _builder(self, tensors: tuple[Tensor, ...]) -> Callable[[], Any]:
        """A job for any thread. It holds stand-ins, so that the tensors can be freed."""
        device, stand_ins = tensors[0].device, tuple(map(_Pointer, tensors))

        def build_it() -> Any:
            started = time.time()
            with torch.cuda.device(device):
                compiled = self.dispatch(stand_ins, only_compile=True)
                # This compiles its launcher, in C, and loads it. The card may only be full just
                # now, so a failure is left for the launch to meet.
                with suppress(RuntimeError, triton.TritonError):
                    compiled[self.grid]
            files = compiled.metadata_group.values()  # older than this call if they were cached
            slow = time.time() - started > _NOTICED_SECONDS
            if slow and max(map(os.path.getmtime, files)) > started:
                _announce_compiling()
            return compiled

        return build_it


class _Pointer:
    """What Triton asks of a tensor in order to compile for it."""

    def __init__(self, tensor: Tensor) -> None:
        self.dtype, self._address = tensor.dtype, tensor.data_ptr()

    def data_ptr(self) -> int:
        return self._address


def compiled_together(job: Callable[[], Result]) -> Result:
    """`job()`, with the kernels that it lacks compiled side by side instead of one by one.

    From the first such kernel on, the job is only rehearsed: nothing is launched. Then it is run
    again. So it must leave its inputs alone, and not trip over tensors that were never written.
    """
    if _put_off.get() is not None:
        return job()
    put_off: dict[Hashable, Callable[[], Any]] = {}
    token = _put_off.set(put_off)
    try:
        result = job()
    finally:
        _put_off.reset(token)
    if not put_off:
        return result
    del result
    build(put_off)
    return compiled_together(job)


def may_be_rehearsed() -> bool:
    """Whether this is within `compiled_together`, where a launch may not take place."""
    return _put_off.get() is not None


@cache
def _announce_compiling() -> None:
    logging.getLogger("lora_spectra").warning(
        "LoRA Spectra is compiling kernels for this GPU. That takes some seconds, once."
    )


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def power_of_two(n: int, least: int = 1, most: int = 1 << 62) -> int:
    """The first power of two that is at least n, kept between two others."""
    return min(most, max(least, 1 << max(0, n - 1).bit_length()))
