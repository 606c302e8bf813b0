"""Running ComfyUI's own sampler and decoder, and reaching the module inside a MODEL."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from itertools import chain, product
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from ...lora.core.errors import LoraError

T = TypeVar("T")

_WRAPPER = "lora_spectra"
_OWN_CACHES = "easycache", "lazycache"  # ComfyUI's, by the keys of their wrappers
# Other packs have such caches too, and these are their words in a model's options.
_OTHER_CACHES = re.compile(
    r"(tea|mag|fb|first_?block_?|taylor\w*?|deep|easy)_?cache", re.IGNORECASE
)


def sampler_choices() -> tuple[list[str], list[str]]:
    """The names of the samplers and of the schedulers."""
    import comfy.samplers

    return comfy.samplers.KSampler.SAMPLERS, comfy.samplers.KSampler.SCHEDULERS


def without_step_cache(model: Any) -> Any:
    """A clone of the MODEL that computes every step.

    A cache such as EasyCache answers some calls from earlier ones, so a call cannot be repeated.
    """
    model = model.clone()
    model.model_options.get("transformer_options", {}).pop("easycache", None)
    for kind, key in product([*model.wrappers], _OWN_CACHES):
        model.remove_wrappers_with_key(kind, key)
    options = model.model_options
    functions = options.get("model_function_wrapper"), *model.object_patches.values()
    names = [f"{getattr(x, '__module__', '')} {getattr(x, '__qualname__', '')}" for x in functions]
    names += [*options.get("transformer_options", {}), *chain(*model.wrappers.values())]
    if cache := _OTHER_CACHES.search(" ".join(map(str, names))):
        raise LoraError(f"this node must see every step: take the {cache[0]} node out of its model")
    return model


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

    pending, results = [around], []  # Recorded calls keep the wrapper alive, so we empty both.

    def wrapper(executor: Any, guider: Any, *arguments: Any, **keywords: Any) -> Any:
        samples = []

        def run() -> None:
            samples.append(executor(guider, *arguments, **keywords))

        results.append(pending.pop()(guider.inner_model.diffusion_model, run))
        return samples[0]

    watched = model.clone()
    watched.add_wrapper_with_key(WrappersMP.SAMPLER_SAMPLE, _WRAPPER, wrapper)
    latent = sample(watched, **settings)
    if not results:
        raise LoraError("the sampler took no step, so there was nothing to watch: raise denoise")
    return latent, results.pop()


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
    _free_bypass_factors(model.model)
    before, management.in_training = getattr(management, "in_training", False), True
    model.pre_run()
    try:
        yield model.model.diffusion_model, model.load_device
    finally:
        model.cleanup()
        management.in_training = before


@torch.inference_mode(False)
def _free_bypass_factors(model: nn.Module) -> None:
    """A backward pass cannot read tensors from inference mode, so bypass LoRAs get equal copies.

    ComfyUI's bypass loader replaces a module's `forward` by a method of its hook.
    """
    for module in model.modules():
        hook: Any = getattr(module.forward, "__self__", module)
        while hook is not module and hasattr(getattr(hook, "adapter", None), "weights"):
            hook.adapter.weights = tree_map_only(Tensor, Tensor.clone, hook.adapter.weights)
            hook = getattr(hook.original_forward, "__self__", module)
