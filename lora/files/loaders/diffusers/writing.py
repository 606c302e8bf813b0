"""The ways to write a LoRA for diffusers."""

from collections.abc import Iterator
from dataclasses import replace

from ....core.spelling import B_A, UP_DOWN, Key, Style
from ....core.value import Lora
from ....families import fusion
from ....families.dialects import respell
from ....families.encoders import is_text_encoder
from ....families.stems import family_of
from .forms import PAIRS, Pipeline, pipeline_of

_ENDINGS = {"bias": ".lora_B.bias", "set_weight": ".weight"}  # in its own form, by role


def spellings(lora: Lora) -> Iterator[Lora]:
    """The ways to write a LoRA for this loader: those that load in ComfyUI too, then its own."""
    yield from shared_spellings(lora)
    if pipeline := pipeline_of(family_of(lora.spelling)):
        yield own_form(lora, pipeline)


def shared_spellings(lora: Lora) -> Iterator[Lora]:
    """The spellings that ComfyUI takes and that diffusers may."""
    yield respell(lora, "diffusers")
    yield from converted_spellings(lora)


def converted_spellings(lora: Lora) -> Iterator[Lora]:
    """The LoRA in each form that its pipeline converts."""
    pipeline = pipeline_of(family_of(lora.spelling))
    for form in pipeline.reads if pipeline else ():
        kind, pair = form.paths[0], PAIRS[form.pairs[0]]
        alpha = form.alpha != "refused" and pair == UP_DOWN
        style = Style(form.prefix, kind == "diffusers", pair, alpha, kind == "original")
        yield respell(lora, style)


def own_form(lora: Lora, pipeline: Pipeline, loader: str = "diffusers") -> Lora:
    """The LoRA in diffusers' own form, whether or not ComfyUI takes that."""
    lora, family, prefix = respell(lora, "diffusers"), pipeline.family, pipeline.own.prefix
    layers, keys = fusion.split(lora.layers, family), dict(lora.spelling.keys)
    vectors = fusion.split_vectors(lora.vectors, family)
    if any(f"{name}.bias" in vectors for name in layers):
        # PEFT gives a bias to every layer or to none.
        some = next(iter(vectors.values()))
        own = (name for name in layers if not is_text_encoder(name))
        vectors = {f"{x}.bias": some.new_zeros(layers[x].shape[0]) for x in own} | vectors
    for name in (*layers, *vectors, *lora.carried):
        module, _, role = (name, "", "") if name in layers else name.rpartition(".")
        path = family.paths.get(module)
        if role == "reshape_weight" and pipeline.replaces:
            keys[name] = Key("", loads=False)  # such a pipeline widens the layer by itself
        elif path and (not role or role in _ENDINGS):
            keys[name] = Key(prefix + path, B_A, False, _ENDINGS.get(role, ""), loads=False)
        elif name not in keys:
            keys[name] = Key(prefix + module, B_A, False, role and f".{role}", loads=False)
    style = Style(prefix, True, B_A, False)
    spelling = replace(lora.spelling, style=style, keys=keys, loader=loader)
    notes = tuple(x for x in lora.messages if x.code != "cannot_regroup")
    return replace(lora, layers=layers, vectors=vectors, spelling=spelling, messages=notes)
