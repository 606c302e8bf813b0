"""Keeping a stack's factors on the GPU between runs, as a model that ComfyUI may unload."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from ...lora.attachment.branches import Branches, Term


class StackFactors(nn.Module):
    """ComfyUI counts this among its loaded models, and logs the name of the class."""

    def __init__(self, terms: Sequence[Term]) -> None:
        super().__init__()
        self.terms, self.branches = list(terms), Branches(terms)
        self.is_in_use = self.is_unloaded = False

    def release_if_unwanted(self) -> None:
        """While the model samples, its factors stay. ComfyUI then plans with what is left."""
        if self.is_unloaded and not self.is_in_use:
            self.branches.release()


class HeldFactors:
    """The factors of one Stack node's last run. A new strength needs no new transfer."""

    def __init__(self) -> None:
        self._key: object = None
        self._patcher: Any = None

    @contextmanager
    def loaded(
        self, terms: Sequence[Term], key: object, device: torch.device, dtype: torch.dtype
    ) -> Iterator[StackFactors]:
        """The factors of these terms on the device. An equal `key` means that they are the same."""
        import comfy.model_management
        from comfy.model_patcher import ModelPatcher
        from comfy.patcher_extension import CallbacksMP

        if self._key != (key, device, dtype):
            factors = StackFactors(terms)
            size = max(1, factors.branches.values() * dtype.itemsize)
            self._patcher = ModelPatcher(factors, device, torch.device("cpu"), size)
            self._patcher.add_callback(CallbacksMP.ON_DETACH, _unloaded)
            self._key = key, device, dtype
        factors = self._patcher.model
        try:
            comfy.model_management.load_models_gpu([self._patcher], force_full_load=True)
            factors.is_in_use, factors.is_unloaded = True, False
            factors.branches.move_to(device, dtype)
            yield factors
        except BaseException:
            self._key = self._patcher = None  # A cancelled or failed run leaves nothing behind.
            factors.is_unloaded = True
            raise
        finally:
            factors.is_in_use = False
            factors.release_if_unwanted()


def _unloaded(patcher: Any, with_weights: bool) -> None:
    patcher.model.is_unloaded |= with_weights
    patcher.model.release_if_unwanted()
