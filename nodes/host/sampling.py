"""Running ComfyUI's own sampler and decoder, and reaching the module inside a MODEL."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from ...lora.core.errors import LoraError

T = TypeVar("T")

_WRAPPER = "lora_spectra"


def sampler_choices() -> tuple[list[str], list[str]]:
    """The names of the samplers and of the schedulers."""
    import comfy.samplers

    return comfy.samplers.KSampler.SAMPLERS, comfy.samplers.KSampler.SCHEDULERS


def sample(model: Any, **settings: Any) -> Any:
    """The LATENT that the KSampler node gives."""
    return import_module("nodes").KSampler().sample(model, **settings)[0]


def decode(vae: Any, latent: Any) -> Tensor:
    """The IMAGE that the VAE Decode node gives."""
    return import_module("nodes").VAEDecode().decode(vae, latent)[0]


def sample_within(
    model: Any, around: Callable[[nn.Module, Callable[[], None]], T], **settings: Any
) -> tuple[Any, T]:
    """`sample`, and what `around(module, run)` returns. That must call `run`, which samples.

    For as long as `around` takes, the model stays loaded and ready to be called.
    """
    from comfy.patcher_extension import WrappersMP

    pending, found = [around], []  # recorded calls hold the wrapper, so it must hold nothing

    def wrapper(executor: Any, guider: Any, *arguments: Any, **keywords: Any) -> Any:
        samples = []

        def run() -> None:
            samples.append(executor(guider, *arguments, **keywords))

        found.append(pending.pop()(guider.inner_model.diffusion_model, run))
        return samples[0]

    watched = model.clone()
    watched.add_wrapper_with_key(WrappersMP.SAMPLER_SAMPLE, _WRAPPER, wrapper)
    latent = sample(watched, **settings)
    if not found:
        raise LoraError("the sampler took no step, so there was nothing to watch: raise denoise")
    return latent, found.pop()


@contextmanager
def for_training(model: Any) -> Iterator[tuple[nn.Module, torch.device]]:
    """A MODEL's module, loaded without other clones' patches, and where it runs."""
    import comfy.model_management as management

    management.unload_all_models()  # gradients need all the memory that can be had
    if getattr(model, "cached_patcher_init", None) and model.is_dynamic():
        # Weights that ComfyUI pages in and out of the GPU would be copied for every backward pass.
        model = model.clone(disable_dynamic=True)
        model.set_model_compute_dtype(model.model.get_dtype_inference())  # they have the file's
    management.load_models_gpu([model])
    before, management.in_training = getattr(management, "in_training", False), True
    model.pre_run()
    try:
        yield model.model.diffusion_model, model.load_device
    finally:
        model.cleanup()
        management.in_training = before
