"""How far one LoRA's images are from another's."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from ..attachment.attachment import attached, gpus_of
from ..attachment.placement import locate
from ..core.arguments import check_lora, check_run, refuse_dora
from ..core.calibration import is_repeat
from ..core.errors import LoraError
from ..core.notes import Note
from ..core.reports import MeasureReport, build_report
from ..core.value import Lora
from ..runtime.job import Progress


@torch.no_grad()
def measure(
    model: nn.Module,
    lora: Lora,
    *,
    reference: Lora,
    run: Callable[[], Tensor],
    progress: Progress = None,
) -> MeasureReport:
    """Generate the same images with no LoRA, with `reference` and with `lora`, and compare them.

    Args:
        model: The model without any of them. It is left as it was.
        lora: The candidate, such as a resized version of the reference.
        reference: The LoRA whose images are wanted.
        run: Generates images with the model, and returns them as one tensor with an image in each
            row. It is called three times, each from the same state of torch's own generators.
        progress: Called with (done, total). An exception from it cancels the job.

    Returns:
        A report with `picture_error`: 0 for the reference's images, 1 as far off as no LoRA.
    """
    for argument, x in (("lora", lora), ("reference", reference)):
        check_lora(x, argument)
        refuse_dora(x, "run beside a model")
    check_run(run)
    loras = Lora({}), reference, lora
    placements = [locate(model, x) for x in loras]
    images: list[Tensor] = []
    starts: list[Tensor] = []
    warnings = []
    for each, placement in zip(loras, placements, strict=True):
        if progress:
            progress(len(images), len(loras))
        with (
            torch.random.fork_rng(gpus_of(model)),
            attached(model, placement.terms) as attachment,
            _noting_first_input(model, starts),
        ):
            made = run()
            warnings += attachment.warnings(each, placement)
        # The next run may write its images into the same tensor.
        images.append(made.clone() if isinstance(made, Tensor) else made)
        _check_same_start(starts)
    if progress:
        progress(len(loras), len(loras))
    return image_report(images, lora, reference, warnings)


@contextmanager
def _noting_first_input(model: nn.Module, starts: list[Tensor]) -> Iterator[None]:
    """Appends the first float tensor of the model's first call, which no LoRA has yet changed."""

    def note(_: nn.Module, args: Any, kwargs: Any) -> None:
        hook.remove()
        leaves = tree_leaves((args, kwargs))
        floats = [x for x in leaves if isinstance(x, Tensor) and x.is_floating_point()]
        starts.extend(x.to("cpu", torch.float32, copy=True) for x in floats[:1])

    with model.register_forward_pre_hook(note, with_kwargs=True) as hook:
        yield


def _check_same_start(starts: list[Tensor]) -> None:
    """Images from other noise would give an error near 1, whatever the LoRAs are."""
    if not all(is_repeat(x, starts[0]) for x in starts[1:]):
        raise LoraError(
            "run must start from the same noise each time: make and seed any generator inside it"
        )


def image_report(
    images: Sequence[Tensor], lora: Lora, reference: Lora, warnings: list[Note]
) -> MeasureReport:
    """From the images of no LoRA, of the reference and of the candidate."""
    if not all(isinstance(x, Tensor) and x.ndim and x.numel() for x in images):
        raise LoraError(f"run must return images as a tensor, not {images[0]!r:.60}")
    if len(shapes := {tuple(x.shape) for x in images}) > 1:
        raise LoraError(f"run must return one shape each time, not {sorted(shapes)}")
    bare, wanted, got = (x.cpu().reshape(len(x), -1).float() for x in images)
    for name, x in (("the model without a LoRA", bare), (reference.name, wanted), (lora.name, got)):
        if not x.isfinite().all():
            raise LoraError("its images hold NaN or infinity", file=name)
    effect = float((bare - wanted).norm(dim=1).mean())
    if not effect:
        cause = (
            "it does not change the images, so there is nothing to measure against. "
            "Are they made by this model?"
        )
        raise LoraError(cause, file=reference.name)
    errors = (got - wanted).norm(dim=1) / effect
    return {
        **build_report("measure", [lora, reference], warnings, device=str(images[0].device)),
        "picture_error": float(errors.mean()),
        "picture_errors": errors.tolist(),
    }
