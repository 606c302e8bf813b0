"""Keeping a stack's factors on the GPU between runs, as a model that ComfyUI may unload."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from ...lora.attachment.branches import Branches
from ...lora.attachment.placement import Term


class StackFactors(nn.Module):
    """ComfyUI counts this among its loaded models, and logs the name of the class."""

    def __init__(self) -> None:
        super().__init__()
        self.branches = Branches([])
        self.is_in_use = False  # A model is sampling with the factors.
        self.unload_requested = False  # ComfyUI wants their memory back.

    def release_if_unwanted(self) -> None:
        """Frees the factors if ComfyUI has asked for that, but never during sampling."""
        if self.unload_requested and not self.is_in_use:
            self.branches.release()


class HeldFactors:
    """The factors of one Stack node's last run. The next run sends only those that are new."""

    def __init__(self) -> None:
        self._patcher: Any = None

    @contextmanager
    def loaded(
        self, terms: Sequence[Term], device: torch.device, dtype: torch.dtype
    ) -> Iterator[Branches]:
        """The branches of these terms, with their factors on the device."""
        import comfy.model_management
        from comfy.model_patcher import ModelPatcher
        from comfy.patcher_extension import CallbacksMP

        if self._patcher is None or self._patcher.load_device != device:
            self._patcher = ModelPatcher(StackFactors(), device, torch.device("cpu"))
            self._patcher.add_callback(CallbacksMP.ON_DETACH, _on_unload)
        factors, branches = self._patcher.model, Branches(terms)
        size = self._patcher.size = max(1, branches.numel() * dtype.itemsize)
        try:
            # ComfyUI makes room for the difference between the size and what is loaded.
            comfy.model_management.load_models_gpu([self._patcher], force_full_load=True)
            factors.is_in_use, factors.unload_requested = True, False
            earlier, factors.branches = factors.branches, branches
            branches.move_to(device, dtype, earlier)
            del earlier  # It may be the last to hold a LoRA that is no longer in the stack.
            factors.model_loaded_weight_memory = size
            yield branches
        except BaseException:
            self._patcher = None  # A cancelled or failed run leaves nothing behind.
            factors.unload_requested = True
            raise
        finally:
            factors.is_in_use = False
            factors.release_if_unwanted()


def _on_unload(patcher: Any, with_weights: bool) -> None:
    """ComfyUI also calls this, without `with_weights`, for a model that it keeps in memory."""
    patcher.model.unload_requested |= with_weights
    patcher.model.release_if_unwanted()
