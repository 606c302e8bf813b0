"""A kernel launch that is prepared once and repeated cheaply."""

import logging
import os
import time
from functools import cache
from typing import Any

import torch
from torch import Tensor

from .compiler import sound_compiler

# Pipelined loads assume that a pointer is a multiple of this many bytes, or assume nothing.
_POINTER_ALIGNMENT = 16
_NOTICED_SECONDS = 0.2


class Launch:
    """A kernel with its grid and every argument but the tensors, which lead its signature.

    Triton's own dispatch takes longer than a small kernel runs, so repeats go straight to the
    compiled kernel. Every call must pass the same dtypes, on the same device.
    """

    def __init__(self, kernel: Any, programs: int, **arguments: Any) -> None:
        self.kernel, self.grid = kernel, (programs, 1, 1)
        self.arguments = {**arguments, "enable_fp_fusion": True}
        self._rest = [arguments[name] for name in kernel.arg_names if name in arguments]
        self._runner: Any = None

    def __call__(self, *tensors: Tensor) -> None:
        addresses = [tensor.data_ptr() for tensor in tensors]
        aligned = not any(address % _POINTER_ALIGNMENT for address in addresses)
        with torch.cuda.device(tensors[0].get_device()):
            if aligned and self._runner is not None:
                self._runner(*addresses, *self._rest)
                return
            started = time.time()
            compiled = self.dispatch(tensors)
            if compiled is None:  # the interpreter compiles nothing
                return
            if aligned:
                self._runner = compiled[self.grid]
        files = compiled.metadata_group.values()  # older than this call if they were cached
        if time.time() - started > _NOTICED_SECONDS and max(map(os.path.getmtime, files)) > started:
            _announce_compiling()

    def dispatch(self, tensors: tuple[Tensor, ...], *, only_compile: bool = False) -> Any:
        """The launch as Triton makes it, compiling if need be. Returns the compiled kernel."""
        with sound_compiler():
            return self.kernel.run(*tensors, grid=self.grid, warmup=only_compile, **self.arguments)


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
