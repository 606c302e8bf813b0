"""From layer names to keys: the same LoRA in another trainer's spelling.

`respell` writes keys that ComfyUI loads. `in_dialect`, which `save` uses, also keeps a file
loading in diffusers. It reads the limits of diffusers from the family's data file.
"""

import re
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import replace
from itertools import product
from typing import get_args

from ..core.accounting import all_names
from ..core.layers import Dense, Layer, LowRank
from ..core.notes import note, warning
from ..core.spelling import B_A, COMFY, DOTTED, KOHYA, PROCESSOR, UP_DOWN, Key, PathKind, Style
from ..core.value import Lora
from . import encoders, names, rows
from .encoders import is_text_encoder
from .family import Family, KeyFormat, Pipeline, control_of, family_of, flat
from .names import NATIVE_PREFIXES, comfyui_stems

_COMFYUI_ENDINGS = {"weight": ".diff", "bias": ".diff_b"}  # by the last part of a vector's name
_DIFFUSERS_ENDINGS = {"": "", "bias": ".lora_B.bias", "set_weight": ".weight"}
_BLOCK = re.compile(r"(.*?\.)(\d+)\.")


def in_dialect(lora: Lora, dialect: str | None) -> Lora:
    """The LoRA with a key for everything: in one of `DIALECTS`, or else with its own keys.

    ComfyUI loads the result wherever that is possible. If diffusers loaded the input but would not
    load the result, the keys get another format that both load, or there is a warning.
    """
    pipeline = family_of(lora).diffusers
    if pipeline and dialect is None and lora.spelling.loader == "diffusers":
        return in_diffusers_format(lora, pipeline)
    result = respell(lora, dialect)
    problem = _diffusers_problem(result, pipeline) if pipeline and _all_plain(lora) else ""
    if not pipeline or not problem:
        return result
    if dialect == "diffusers":
        return _in_shared_format(lora, pipeline) or _for_one_of_both(lora, result, pipeline)
    loaded = not _diffusers_problem(lora, pipeline, as_read=True)
    stems = (key.stem for key in lora.spelling.keys.values())
    was_for_diffusers = loaded or any(stem.startswith(pipeline.own.prefix) for stem in stems)
    # Keys that the user chose stay. So does the fusion, which a size limit may have counted on.
    other = was_for_diffusers and not dialect and lora.source and _in_shared_format(lora, pipeline)
    if other and other.layers.keys() == result.layers.keys():
        text = f"Its keys now start with {other.spelling.style.prefix}, so that diffusers loads it."
        return other.with_notes(note("new_prefix", text))
    if loaded and result.spelling.style.prefix not in pipeline.untested:
        text = f"It loads worse in diffusers than its input did: {problem}."
        return result.with_notes(warning("other_loader", text))
    return result


def respell(lora: Lora, dialect: str | Style | None = None) -> Lora:
    """The LoRA with keys that ComfyUI loads, and with q, k and v fused or split to suit them.

    Without a dialect, each key stays as it was read if ComfyUI loads it.
    """
    family, (style, kept) = family_of(lora), target_keys(lora, dialect)
    layers = {name: layer for name, layer in lora.layers.items() if layer.rank}
    # A slice and its whole weight may both be present, so all layers of a weight move together.
    weights = {family.slice(name).weight for name in layers if name not in kept}
    moving = {k: x for k, x in layers.items() if weights and family.slice(k).weight in weights}
    # Only slices load into both forms of a weight that has two.
    apart = {
        k: x for k, x in moving.items() if style.paths == "diffusers" or family.has_two_forms(k)
    }
    together = {name: x for name, x in moving.items() if name not in apart}
    moved = rows.split(apart, family) | rows.fuse(together, family)
    if moved.keys() != moving.keys():
        layers = {name: x for name, x in layers.items() if name not in moving} | moved
        layers = dict(sorted(layers.items()))
    else:
        layers |= moved
    vectors = rows.fuse_biases(lora.vectors, family) if lora.spelling.loader else lora.vectors
    lora = replace(lora, layers=layers, vectors=vectors, source=None)
    keys = {name: kept.get(name) or new_key(lora, name, style) for name in all_names(lora)}
    may_be_unet = family.processors or (not family and style.prefix == KOHYA.prefix)
    if may_be_unet and _has_several_alphas(layers, keys):
        # diffusers gives all attention layers of a UNet one alpha. Our alpha equals the
        # rank, and every loader assumes just that if there is none.
        keys = {name: key._replace(alpha=False) for name, key in keys.items()}
    for name in lora.carried:
        # ComfyUI looks for this only under the stem of its layer.
        module, _, role = name.rpartition(".")
        if role == "reshape_weight" and module in layers and keys[name].stem:
            keys[name] = keys[name]._replace(stem=keys[module].stem)
    control = lora.spelling.control and bool(kept)
    spelling = replace(lora.spelling, style=style, keys=keys, control=control, loader=None)
    lora = replace(lora, spelling=spelling)

    if stuck := [name for name in moved if _is_stuck(name, style, family)]:
        text = (
            f"{len(stuck)} layers, such as {stuck[0]}, cannot be fused or split as this dialect "
            "has them. They have other names, which ComfyUI loads."
        )
        lora = lora.with_notes(note("not_regrouped", text, stuck))
    unknown = [keys[x].stem for x in layers if x not in family.paths and not is_text_encoder(x)]
    if isinstance(dialect, str) and (old := [x for x in unknown if not x.startswith(style.prefix)]):
        text = (
            f"{len(old)} layers, such as {old[0]}, keep their names: they are of no known model, "
            f"so their {dialect} names are not known."
        )
        lora = lora.with_notes(note("not_renamed", text))
    return lora


def target_keys(lora: Lora, dialect: str | Style | None) -> tuple[Style, Mapping[str, Key]]:
    """The style in which `respell` writes new keys, and the keys that it keeps."""
    spelling, family = lora.spelling, family_of(lora)
    if dialect is not None:
        return dialect if isinstance(dialect, Style) else names.dialect_style(dialect, family), {}
    if spelling.loader or (spelling.control and not _is_still_control(lora)):
        return COMFY, {}
    return spelling.style, {name: key for name, key in spelling.keys.items() if key.loads}


def new_key(lora: Lora, name: str, style: Style) -> Key:
    """The key of a layer or single tensor in this style, or in the nearest that ComfyUI loads."""
    if name in lora.carried and name not in lora.spelling.keys:
        return Key(name)
    old = None if lora.spelling.control else lora.spelling.keys.get(name)
    if name in lora.vectors or name in lora.carried:
        module, _, role = name.rpartition(".")
        key = write_key(module, old, style, family_of(lora), is_weight=False)
        return key._replace(ending=_COMFYUI_ENDINGS.get(role, f".{role}"))
    is_weight = not isinstance(lora.layers.get(name), Dense)
    return write_key(name, old, style, family_of(lora), is_weight)


def write_key(name: str, old: Key | None, style: Style, family: Family, is_weight: bool) -> Key:
    """`is_weight` is False if it may be another parameter: ComfyUI has no flat stem for those."""
    pair, loads = style.pair, True
    if old and names.unwrapped(old.stem) != old.stem:
        old = old._replace(stem=names.unwrapped(old.stem), loads=True)
    if is_text_encoder(name):
        stem = encoders.write(name, old.stem if old and old.loads else None, style, family)
        pair = B_A if pair in (PROCESSOR, DOTTED) else pair
    elif name in family.paths:
        stem, loads = _nearest_stem(name, style, family)
        if family.processors and style.paths == "diffusers" and pair in (B_A, PROCESSOR, DOTTED):
            # For such a model, these are the only endings that both ComfyUI and diffusers load.
            pair = PROCESSOR if ".processor." in stem else DOTTED
    elif old and not names.split_prefix(old.stem)[0].endswith((*NATIVE_PREFIXES, "lora_unet__")):
        stem = old.stem  # We do not know its native path.
    elif style.prefix == KOHYA.prefix and is_weight:
        stem = KOHYA.prefix + flat(name)
    else:
        stem = old.stem if old and "." not in old.stem else COMFY.prefix + name
    return Key(stem, pair if "." in stem else UP_DOWN, style.alpha, loads=loads)


def _nearest_stem(name: str, style: Style, family: Family) -> tuple[str, bool]:
    """The stem nearest to this style that ComfyUI loads, and whether there is one."""
    kinds: list[PathKind] = [style.paths, "native"]
    for kind in kinds if style.paths == "diffusers" else (*kinds, "alias"):
        if stem := comfyui_stems(family, style.prefix, kind).get(name):
            return stem, True
    # A slice that could not be fused has no native stem, so it needs one of the other prefixes.
    prefixes = [*NATIVE_PREFIXES, *family.prefixes]
    prefixes += [prefix for alias in family.aliases for prefix in alias.prefixes]
    prefixes.sort(key=lambda prefix: prefix.endswith("_") != style.flat)
    for prefix, kind in product(prefixes, get_args(PathKind)):
        if stem := comfyui_stems(family, prefix, kind).get(name):
            return stem, True
    return "transformer." + (family.paths[name] or name.replace(":", "_")), False


def _has_several_alphas(layers: Mapping[str, Layer], keys: Mapping[str, Key]) -> bool:
    plain = all(isinstance(layer, LowRank) for layer in layers.values())
    return plain and len({x.rank for name, x in layers.items() if keys[name].alpha}) > 1


def _is_stuck(name: str, style: Style, family: Family) -> bool:
    """Whether a layer is fused where the style has slices, or a slice where it has them fused."""
    if style.paths == "diffusers" or family.has_two_forms(name):
        return family.paths.get(name) == ""
    return bool(family.slice(name).part)


def _is_still_control(lora: Lora) -> bool:
    """Whether it has only a control LoRA's keys, and those by which ComfyUI recognises one."""
    keys = [lora.spelling.keys.get(name) for name in all_names(lora)]
    written = {key.stem + (key.ending or key.pair.down) for key in keys if key}
    return all(keys) and control_of(written) is not None


def in_diffusers_format(lora: Lora, pipeline: Pipeline) -> Lora:
    """The LoRA with diffusers' own keys, even if ComfyUI does not load them."""
    family, prefix, lora = family_of(lora), pipeline.own.prefix, respell(lora, "diffusers")
    layers = rows.split(lora.layers, family)
    vectors = rows.split_biases(lora.vectors, family, layers)
    if any(f"{name}.bias" in vectors for name in layers):
        # PEFT gives a bias to every layer or to none.
        zeros = next(iter(vectors.values())).new_zeros
        own = [name for name in layers if not is_text_encoder(name)]
        vectors = {f"{name}.bias": zeros(layers[name].shape[0]) for name in own} | vectors
    keys = {}
    for name in (*layers, *vectors, *lora.carried):
        module, _, role = (name, "", "") if name in layers else name.rpartition(".")
        if role == "reshape_weight" and pipeline.replaces:
            keys[name] = Key("")  # It is not written: such a pipeline widens the layer by itself.
        elif (path := family.paths.get(module)) and role in _DIFFUSERS_ENDINGS:
            loads = not role and prefix + path in names.loaded_stems(family, prefix)
            keys[name] = Key(prefix + path, B_A, False, _DIFFUSERS_ENDINGS[role], loads)
        else:
            new = Key(prefix + module, B_A, False, role and f".{role}", loads=False)
            keys[name] = lora.spelling.keys.get(name, new)
    spelling = replace(lora.spelling, style=pipeline.own.style, keys=keys, loader="diffusers")
    notes = tuple(x for x in lora.messages if x.code != "not_regrouped")
    return replace(lora, layers=layers, vectors=vectors, spelling=spelling, messages=notes)


def _in_shared_format(lora: Lora, pipeline: Pipeline) -> Lora | None:
    """The LoRA in the first format that ComfyUI loads and that diffusers converts, if any."""
    results = (respell(lora, key_format.style) for key_format in pipeline.reads)
    return next((x for x in results if not _diffusers_problem(x, pipeline)), None)


def _for_one_of_both(lora: Lora, for_comfyui: Lora, pipeline: Pipeline) -> Lora:
    """We only give ComfyUI up if diffusers would refuse the file, or would drop its biases."""
    refuses = pipeline.reads and all(x.others == "refused" for x in pipeline.reads)
    own = in_diffusers_format(lora, pipeline)
    stems = (key.stem for name, key in own.spelling.keys.items() if not is_text_encoder(name))
    if (refuses or lora.vectors) and all(x.startswith(pipeline.own.prefix) for x in stems if x):
        return own
    text = "No form of it loads completely in both ComfyUI and diffusers. This one is for ComfyUI."
    return for_comfyui.with_notes(note("other_loader", text))


def _all_plain(lora: Lora) -> bool:
    return all(isinstance(x, LowRank) and x.magnitude is None for x in lora.layers.values())


def _diffusers_problem(lora: Lora, pipeline: Pipeline, as_read: bool = False) -> str:
    """Why diffusers cannot load the LoRA's keys, or "". `as_read` includes dropped layers."""
    family, keys = family_of(lora), lora.spelling.keys
    layers = {name: key for name, key in keys.items() if name in family.paths}
    biases = {key.ending for name, key in keys.items() if name.endswith(".bias")}
    paths = {name: names.split_prefix(key.stem) for name, key in layers.items()}
    if all(path == (pipeline.own.prefix, family.paths[name]) for name, path in paths.items()):
        return "" if biases <= {".lora_B.bias"} else "diffusers does not read its biases"
    prefixes, ups = {prefix for prefix, _ in paths.values()}, {x.pair.up for x in layers.values()}
    for form in pipeline.reads:
        if prefixes != {form.prefix} or not ups <= set(form.up_endings):
            continue
        only = ("",) if form.others == "unknown" else form.only
        if bad := [x for x in layers if not x.startswith(only) or x.startswith(form.wrong)]:
            return f"diffusers does not convert {bad[0]} in this format"
        if biases and not (form.biases and biases == {".diff_b"}):
            return "diffusers does not read its biases"
        # For several ranks we write PEFT's settings, with names that diffusers then converts.
        several_ranks = not as_read and len({x.rank for x in lora.layers.values()}) > 1
        has_trigger = any(form.trigger in key.stem for key in layers.values())
        if has_trigger and not (several_ranks and form.prefix == pipeline.own.prefix):
            return incomplete_blocks(form, layers, family)
    return "diffusers does not read these keys"


def incomplete_blocks(key_format: KeyFormat, layers: Collection[str], family: Family) -> str:
    """Some converters of diffusers expect every layer in every block. Says what is missing."""
    matches = [x for x in map(_BLOCK.match, layers) if x] if key_format.complete else []
    last = {x[1]: int(x[2]) for x in sorted(matches, key=lambda x: int(x[2]))}
    blocks = [f"{stack}{n}." for stack, top in last.items() for n in range(top + 1)]
    wanted = {block + layer for block in blocks for layer in key_format.complete}
    if missing := (wanted & family.paths.keys()) - set(layers):
        return f"in this format diffusers needs every layer of every block, such as {min(missing)}"
    sizes = Counter(x[0] for x in matches)
    if len({sizes[block] for block in blocks}) > len(last):
        return "in this format diffusers needs the same layers in every block"
    return ""
