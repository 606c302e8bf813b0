"""Which tensors are quantised when a whole model gets a new format, and which stay wide.

The rules cover what two converters keep wide: ComfyUI-GGUF's, and Comfy-Org's comfy-quants.
"""

import math
import re
from dataclasses import dataclass

import torch

from ...core.accounting import is_setting
from ...core.errors import LoraError
from ...core.notes import Note, first_few, note, warning
from ...core.spelling import COMFY
from ...families import is_text_encoder
from ...files.checkpoints import Weights
from ...files.checkpoints.formats.format import Format, Shape
from ...files.checkpoints.formats.gguf_blocks import BlockFormat
from ...files.checkpoints.gguf_container import PLAIN_TYPES, ROW, GgufContainer
from ...files.checkpoints.quantised import NEEDS_FLOATS

Kind = torch.dtype | Format  # what a tensor is stored as

# Only the repeated blocks are quantised. The layers before and after them are small and sensitive.
_IN_A_BLOCK = re.compile(r"(blocks?|layers)\.(block)?\d+\..*weight$")
_ROUTER = r"(\.(ff_i|moe)\.gate|router)\.weight$"  # It chooses among experts.
_ALWAYS_WIDE = re.compile(
    rf"embed|refiner|llm_adapter\.|img_emb\.|relative_attention_bias|{_ROUTER}"
)
_MOST_IMAGE_CHANNELS = 16  # A convolution with so few inputs is the model's first layer.
# ComfyUI-GGUF converts only the weights of layers on use. It needs all else in fp32.
_FP32_IN_GGUF = re.compile(rf"(?<!\.weight)$|pos_embedder|{_ROUTER}")
_MOST_SMALL = 1024  # values
_TRAINING_STATE = re.compile(r"_extra_state|accum_")
_RESHAPED = ("sd1", "sdxl")  # Their rows are short, so ComfyUI-GGUF stores them in rows of 256.
_MUCH_UNFIT = 0.25  # of the values that should be quantised


@dataclass(frozen=True)
class Conversion:
    base: Weights
    target: Format
    names: dict[str, str]  # by stored key, the names of the diffusion model's tensors
    architecture: str | None  # of a new GGUF file; None for any other result

    @classmethod
    def of(cls, base: Weights, target: Format, architecture: str | None) -> "Conversion":
        base.quantisation.check_readable()
        is_gguf, wants_gguf = in_gguf(base), isinstance(target, BlockFormat)
        if is_gguf and not wants_gguf:
            cause = f"a GGUF file cannot hold {target.name}"
            raise LoraError(cause, code=NEEDS_FLOATS)
        if base.containers[0].prefix:
            raise LoraError("it is a pipeline: quantise the model's single file for ComfyUI")
        own = [
            x.key
            for k, x in base.places.items()
            if not is_text_encoder(k) and k not in base.outside
        ]
        start = COMFY.prefix if base.native else base.wrapper
        names = {key: key.partition(start)[2] if start else key for key in own}
        if wants_gguf and not is_gguf:
            if not (architecture := architecture or base.family.gguf):
                cause = "a GGUF file states its architecture, and this model's is not known"
                raise LoraError(cause, code="needs_architecture")
            names = {
                k: x for k, x in names.items() if not (is_setting(x) or _TRAINING_STATE.search(x))
            }
        self = cls(base, target, names, architecture if wants_gguf and not is_gguf else None)
        self._check_layers()
        return self

    def kind_of(self, key: str, shape: Shape, own: Kind) -> Kind:
        """The new type of a tensor that is stored as `own`, and that will have this shape."""
        if self._is_wanted(key, shape) and (fitting := self._fitting(key, shape)):
            return own if isinstance(own, Format) and own.name == fitting.name else fitting
        if not self.architecture:
            return own
        if isinstance(own, torch.dtype) and not own.is_floating_point:
            if own not in PLAIN_TYPES.values():
                raise LoraError(f"a GGUF file cannot hold {own}", layer=key)
            return own
        is_small = not 1 < len(shape) < 5 or math.prod(shape) <= _MOST_SMALL
        if is_small or _FP32_IN_GGUF.search(key):
            return torch.float32
        return own if own in PLAIN_TYPES.values() else torch.float16

    def notes(self) -> list[Note]:
        notes, wanted = [], self._wanted()
        sizes = {key: math.prod(shape) for key, shape in wanted.items()}
        if unfit := [key for key, shape in wanted.items() if not self._fitting(key, shape)]:
            share = sum(sizes[key] for key in unfit) / sum(sizes.values())
            text = (
                f"{len(unfit)} layers, with {share:.0%} of the blocks' values, are not quantised: "
                f"their shapes do not suit {self.target.name}."
            )
            if share > _MUCH_UNFIT:
                notes.append(warning("unfit_shapes", f"{text} q8_0 and int8 suit more.", unfit))
            else:
                notes.append(note("unfit_shapes", text, unfit))
        others = [key for key in self.base.quantisation.weight_keys() if key not in self.names]
        if self.architecture and others:
            text = (
                f"A GGUF file holds only the diffusion model, so {len(others)} other tensors are "
                f"not in it: {first_few(others, 3)}. Load any text encoder and VAE separately."
            )
            notes.append(note("only_the_model", text, others))
        return notes

    def _wanted(self) -> dict[str, Shape]:
        shapes = {key: self.base.quantisation.shape_of(key) for key in self.names}
        return {key: shape for key, shape in shapes.items() if self._is_wanted(key, shape)}

    def _is_wanted(self, key: str, shape: Shape) -> bool:
        name = self.names.get(key, "")
        if not _IN_A_BLOCK.search(name) or _ALWAYS_WIDE.search(name):
            return False
        if math.prod(shape) <= _MOST_SMALL:
            return False
        if isinstance(self.target, BlockFormat):
            is_packed = in_gguf(self.base) and isinstance(self.base.slots[key].kind, str)
            takes_any = is_packed or self.architecture in _RESHAPED
            is_convolution = 2 < len(shape) < 5 and shape[1] > _MOST_IMAGE_CHANNELS
            return len(shape) == 2 or (takes_any and is_convolution)
        is_exempt = any(f".{part}." in f".{name}" for part in self.base.family.unquantised)
        return len(shape) == 2 and not is_exempt

    def _fitting(self, key: str, shape: Shape) -> Format | None:
        if isinstance(file := self.base.file_of(key), GgufContainer):
            shape = (file.widths[key],)
        elif self.architecture in _RESHAPED and not math.prod(shape) % ROW:
            shape = (ROW,)
        return self.target.for_shape(shape)

    def _check_layers(self) -> None:
        wanted, family = self._wanted(), self.base.family
        if not any(self._fitting(key, shape) for key, shape in wanted.items()):
            cause = f"it has no block of a diffusion model whose layers suit {self.target.name}"
            raise LoraError(cause + ": q8_0 and int8 suit more shapes" * bool(wanted))
        for key, shape in wanted.items():
            path = self.names[key].removesuffix(".weight")
            if family.name_of(path, (shape[0], math.prod(shape[1:]))) not in (None, path):
                cause = "it has diffusers' names, under which ComfyUI loads no quantised model"
                raise LoraError(f"{cause}: use the model's single file for ComfyUI", layer=key)


def in_gguf(base: Weights) -> bool:
    return isinstance(base.containers[0], GgufContainer)
