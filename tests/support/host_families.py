"""Runs inside ComfyUI: holds our families to the key map of each of its model classes.

Every tensor has its real shape but takes no memory, since only names and shapes are compared.
"""

import math
import re
from collections import defaultdict

import host_models
import torch

from lora_spectra import LoraError
from lora_spectra.lora.families import DIALECTS, common_form
from lora_spectra.lora.families.dialects import respell
from lora_spectra.lora.families.family import family_of
from lora_spectra.lora.families.names import comfyui_stems, read_stems, split_prefix
from lora_spectra.lora.families.shapes import Weight
from lora_spectra.lora.files.loading import from_state_dict
from lora_spectra.lora.operations.check import check
from lora_spectra.lora.operations.convert import planned_manifest

ONE = torch.ones(())
NUMBER = re.compile(r"\d+")
# A UNet's blocks all differ, so each has a few layers in the file.
IN_A_UNET = re.compile(r"put_blocks.*(attn1.to_q|attn2.to_k|proj_in|in_layers|conv|op)\.")


def _targets(key_map, shapes):
    """Each stem's (weight, rows, swapped) and shape. A few map to rows that are not there."""
    found = {}
    for stem, target in key_map.items():
        key, rows, *swap = (target, None) if isinstance(target, str) else target
        out, *inputs = shapes[key] or [1]
        if not key.endswith(".bias") and (not rows or rows[1] + rows[2] <= out):
            found[stem] = (key, rows, bool(swap)), (rows[2] if rows else out, math.prod(inputs))
    return found


def _lora(stems, targets):
    tensors = {}
    for stem in stems:
        out, inputs = targets[stem][1]
        tensors[f"{stem}.lora_up.weight"] = ONE.expand(out, 1)
        tensors[f"{stem}.lora_down.weight"] = ONE.expand(1, inputs)
    return from_state_dict(tensors)


def _files(targets):
    """A LoRA on the matrices for each prefix of the map, with each other name in a file of its own.

    Of a stack of like blocks, it has the first and the last.
    """
    stems = [
        x for x, (to, shape) in targets.items() if to[0].endswith(".weight") and min(shape) > 1
    ]
    last = defaultdict(int)
    places = {}
    for stem in stems:
        number = NUMBER.search(targets[stem][0][0].rpartition(".transformer.")[2])
        places[stem] = (number.string[: number.start()], int(number[0])) if number else ("", 0)
        last[places[stem][0]] = max(last[places[stem][0]], places[stem][1])
    files = defaultdict(dict)
    for stem in stems:
        key, rows, _ = targets[stem][0]
        if places[stem][1] in (0, last[places[stem][0]]) or IN_A_UNET.search(key):
            prefix = (
                split_prefix(stem)[0] if key.startswith("diffusion_model.") else "diffusion_model."
            )
            count = 0
            while _overlaps(files[prefix, count].get(key, []), rows):
                count += 1
            files[prefix, count].setdefault(key, []).append((stem, rows))
    return [[stem for found in file.values() for stem, _ in found] for file in files.values()]


def _overlaps(taken, rows):
    return any(
        not (rows and other) or (rows[1] < other[1] + other[2] and other[1] < rows[1] + rows[2])
        for _, other in taken
    )


def _rows(stems, targets):
    """The rows of each weight that these stems change."""
    rows = defaultdict(int)
    for stem in stems:
        rows[targets[stem][0][0]] += targets[stem][1][0]
    return rows


def _faults(denoiser, encoders):
    targets = _targets(denoiser[0] | encoders[0], denoiser[1] | encoders[1])
    files = _files(targets)
    own = [x for x, (to, _) in targets.items() if to[0] in (f"{x}.weight", f"{x[14:]}.weight")]
    whole = _lora(sorted({x for stems in files for x in stems} & {*own}), targets)
    if not (family := family_of(whole)):
        return None, [f"no family: {whole.base.candidates}"]
    faults = []

    # The family has the shape of every weight, and knows which have a bias.
    shapes = {k.removeprefix("diffusion_model."): x for k, x in denoiser[1].items()}
    weights = {
        name: Weight((shape[0] if shape else 1, math.prod(shape[1:])), f"{name}.bias" in shapes)
        for key, shape in shapes.items()
        if (name := key.removesuffix(".weight")) in family.paths
    }
    by_size = (
        [
            name
            for name, x in weights.items()
            if x not in size.weights(name) or not size.has_block(name)
        ]
        for size in family.shapes
    )
    faults += [f"{name} is {weights[name]}" for name in min(by_size, key=len)]

    # One name for the stems that ComfyUI maps to the same rows, and for no others.
    naming = read_stems({x: shape for x, (_, shape) in targets.items()}, family)
    by_target, by_name = defaultdict(set), defaultdict(set)
    for stem, (target, shape) in targets.items():
        layer = naming.names[stem]
        if target[0] in denoiser[1]:  # a text encoder's may meet only in a merge, as below
            by_target[target].add(layer)
        by_name[layer].add(target)
        if ":" in layer and target[1]:
            spans = family.slice(layer).rows(shape[1])
            faults += [f"{stem} has other rows"] * (spans != [(target[1][1], sum(target[1][1:]))])
        if naming.loads[stem] is False or (naming.loads[stem] is None and target[0] in denoiser[1]):
            faults.append(f"{stem} loads, but we say {naming.loads[stem]}")
    faults += [f"{sorted(x)} are one weight" for x in by_target.values() if len(x) > 1]
    faults += [f"{layer} is {len(x)} weights" for layer, x in by_name.items() if len(x) > 1]

    # Nothing that we would write for a weight of this model is unknown to ComfyUI.
    prefixes = {split_prefix(stem)[0] for stem in targets} | {"transformer.", "", "lycoris_"}
    for prefix in prefixes | {"base_model.model.", "lora_transformer_"}:
        for kind in ("native", "diffusers", "alias"):
            for layer, stem in comfyui_stems(family, prefix, kind).items():
                present = f"diffusion_model.{layer.partition(':')[0]}.weight" in denoiser[1]
                faults += [f"{stem} does not load"] * (present and stem not in denoiser[0])

    # Alone, a text encoder's keys do not show the model.
    beside = [x for x in own if x.startswith("diffusion_model.") and x[16:] in whole.layers]
    files = [x if targets[x[0]][0][0] in denoiser[1] else x + beside for x in files]

    # Each spelling is recognised, meets the native one, and loads whole in every dialect.
    for stems in files:
        try:
            lora = _lora(stems, targets)
            if check(lora, "comfyui")["loaders"]["comfyui"]["loads"] is False:
                faults.append(f"check refuses {stems[0]} and the like")
            first, second = common_form([lora, whole], fuse=True)
            met = {family.slice(x).weight for x in second.layers}
            faults += [f"{x} meets nothing" for x in first.layers if x.partition(":")[0] not in met]
            for dialect in (None, *DIALECTS):
                written = planned_manifest(respell(lora, dialect)).shapes
                found = {
                    x.rsplit(".", 2)[0]
                    for x in written
                    if x.endswith("lora_up.weight") or x.endswith("lora_B.weight")
                }
                found |= {
                    x[: -len(".lora.up.weight")] for x in written if x.endswith("lora.up.weight")
                }
                if lost := found - targets.keys():
                    faults.append(f"{stems[0]} as {dialect} has {min(lost)}")
                elif _rows(found, targets).keys() != _rows(stems, targets).keys():
                    faults.append(f"{stems[0]} as {dialect} changes other weights")
        except LoraError as error:
            faults.append(f"{stems[0]}: {error}")
    return family.name, faults


def run(names=None):
    """For each class, its family and the first of our faults."""
    results, seen = {}, {}
    for name in names or host_models.NAMES:
        model = host_models.denoiser(name), host_models.text_encoders(name)
        if (same := repr([*model[0][1].items(), *model[0][0], *model[1][0]])) not in seen:
            seen[same] = _faults(*model)
        family, faults = seen[same]
        results[name] = (
            family,
            len(faults),
            list({NUMBER.sub("#", x): x for x in faults}.values())[:5],
        )
    return results
