"""diffusers' `load_lora_weights`, as of 0.43.

Every pipeline loads diffusers' own format: one prefix, diffusers' paths, `lora_A` and `lora_B`.
Some first convert other formats. A family's data file lists those, each as a `KeyFormat`.
"""

from collections import Counter
from collections.abc import Iterator

from ...core.layers import Hadamard, Kronecker, LowRank
from ...core.spelling import B_A, DOTTED, PROCESSOR
from ...core.value import Lora
from ...families import names
from ...families.dialects import in_dialect, in_diffusers_format, incomplete_blocks
from ...families.encoders import shortest_path, split_name
from ...families.family import Family, KeyFormat, Pipeline, family_of, flat
from ..inventory import VECTORS, Inventory, Module
from ..peft_folder import HEADER_FIELD, header_configs, split_component
from .findings import Findings, fits_model

TITLE = "diffusers"
_ENDING = "diffusers reads no key with that ending in this format"


def conversions(lora: Lora) -> Iterator[Lora]:
    yield in_dialect(lora, "diffusers")
    if pipeline := family_of(lora).diffusers:
        yield in_diffusers_format(lora, pipeline)


def supports(module: Module, file: Inventory) -> bool:
    if not (pipeline := file.family.diffusers) or isinstance(module.layer, Kronecker):
        return not isinstance(module.layer, Hadamard)
    if module.in_encoder:
        has_path = bool(_encoder_prefixes(module, pipeline.own, file.family, own=True))
    else:
        slices = module.layer and file.family.split(module.name, module.layer.shape)
        has_path = bool(slices or file.family.paths.get(module.name))
    roles = {"up", "down", "alpha"} if module.layer else set()
    roles |= {role for role in module.vectors if VECTORS[role] == "bias"}
    roles |= {"set_weight", "reshape_weight"} if pipeline.replaces else set()
    return has_path and roles.issuperset(module.roles)


def judge(file: Inventory, found: Findings, *, reads_header: bool = True) -> None:
    """`reads_header` is False for a program that passes only the tensors to diffusers."""
    if file.manifest.padding:
        found.refuse("the safetensors library allows no bytes after the last tensor")
    lohas = (key for x in file.modules if isinstance(x.layer, Hadamard) for key in x.keys)
    found.ignore(lohas, "diffusers reads no LoHa; resizing makes it plain", fatal=True)
    if not (pipeline := file.family.diffusers):
        return found.doubt(f"we do not know how diffusers loads {file.family.name or 'this model'}")
    if not (key_format := _format_of(file, pipeline)):
        return found.doubt("it converts such keys by rules that we have not tested")
    found.ignore(file.others, "they are no part of a layer", fatal=True)
    has_header = reads_header and HEADER_FIELD in file.manifest.metadata
    for module in file.modules:
        is_found = _is_found(module, key_format, pipeline, file.family, found)
        if is_found and fits_model(module, file, found, fatal=True):
            _judge_keys(module, key_format, pipeline, file.family, found)
            scale = module.layer.scale if module.layer else 1
            if scale != 1 and "alpha" not in module.roles and not has_header:
                cause = f"PEFT's settings give a strength of {scale:.3g}, which it does not read"
                found.misapply(cause, module.stem)
    _judge_layers_together(file, key_format, key_format is pipeline.own, found)
    if has_header:
        _judge_header(file, key_format is pipeline.own, found)


def _format_of(file: Inventory, pipeline: Pipeline) -> KeyFormat | None:
    """The format in which the pipeline reads the file; None if that is not known."""
    if file.control or any(isinstance(x.layer, Kronecker) for x in file.modules):
        return None
    for found in pipeline.reads:
        modules = [x for x in file.denoiser if x.prefix == found.prefix]
        modules = [x for x in modules if x.ending("up") in found.up_endings]
        # A format without a prefix is recognised by its alphas.
        is_marked = found.prefix or any("alpha" in x.roles for x in modules)
        if modules and is_marked and any(found.trigger in key for key in file.manifest.shapes):
            return found
    own, untested = pipeline.own, tuple(filter(None, pipeline.untested))
    if any(x.prefix in pipeline.untested or x.stem.startswith(untested) for x in file.denoiser):
        return None
    # A pipeline that reads alphas converts any file with kohya's endings, whatever its prefix.
    endings = {x.ending("up") for x in file.denoiser if x.prefix == own.prefix}
    if own.alpha != "refused" and endings - {"", B_A.up}:
        return None
    if own.alpha == "unknown" and any("alpha" in x.roles for x in file.modules):
        return None
    return own if file.denoiser or not file.modules else None


def _encoder_prefixes(module: Module, found: KeyFormat, family: Family, own: bool) -> list[str]:
    """The prefixes under which diffusers loads this text encoder. Its own ones end in a dot."""
    prefixes = family.encoders.get(split_name(module.name)[0], [])
    is_loaded = found.encoders and any(prefix.endswith(".") for prefix in prefixes)
    return [prefix for prefix in prefixes if is_loaded and prefix.endswith(".") == own]


def _is_found(
    module: Module, key_format: KeyFormat, pipeline: Pipeline, family: Family, found: Findings
) -> bool:
    """Whether the module's stem leads diffusers to a layer. If not, `found` gets the cause."""
    stem, name, prefix, own = module.stem, module.name, module.prefix, key_format is pipeline.own
    if module.in_encoder:
        if not stem.startswith(tuple(_encoder_prefixes(module, key_format, family, own))):
            found.ignore(module.keys, "diffusers loads no such text encoder's key beside these")
            return False
        if not module.loads or not module.layer:
            found.doubt("it is no usual layer of a text encoder", stem)
        return True
    if (
        prefix != key_format.prefix
        and prefix in names.NATIVE_PREFIXES
        and pipeline.mixes
        and not own
    ):
        found.doubt("diffusers converts some mixtures of prefixes", stem)
    elif prefix != key_format.prefix or not stem.startswith(prefix):
        cause = f"in this file diffusers reads only layers with the prefix {key_format.prefix!r}"
        found.ignore(module.keys, cause, fatal=not own)
    elif not name.startswith(key_format.only) and key_format.others == "unknown":
        found.doubt("we do not know whether diffusers converts such a layer", stem)
    elif not name.startswith(key_format.only):
        fatal = key_format.others == "refused" and isinstance(module.layer, LowRank)
        found.ignore(module.keys, "diffusers converts no such layer from this format", fatal=fatal)
    elif not any(map(family.paths.get, (name, *(x.name for x in family.slices_of(name))))):
        if module.layer:
            found.doubt("we know of no such layer in diffusers' model", stem)
        else:
            found.ignore(module.keys, "diffusers loads no change to such a tensor", fatal=own)
    elif _has_path(module, key_format, family):
        if name.startswith(key_format.wrong):
            found.misapply("diffusers does not swap its halves when it converts this format", stem)
        return True
    elif own or pipeline.own.alpha == "refused":
        found.ignore(module.keys, "diffusers' model has no layer of that name", fatal=not own)
    else:
        found.doubt("we do not know whether diffusers converts such a name", stem)
    return False


def _has_path(module: Module, key_format: KeyFormat, family: Family) -> bool:
    """Whether the module's path is of a kind that this format uses."""
    prefix, path = names.split_prefix(module.stem)
    spelled = flat if prefix.endswith("_") else str
    paths = {"native": spelled(module.name), "diffusers": spelled(family.paths[module.name])}
    paths["alias"] = names.comfyui_stems(family, prefix, "alias").get(module.name, "")[
        len(prefix) :
    ]
    return names.unwrapped(module.stem) == module.stem and path in map(paths.get, key_format.paths)


def _judge_keys(
    module: Module, key_format: KeyFormat, pipeline: Pipeline, family: Family, found: Findings
) -> None:
    """Record the keys that diffusers does not apply, in a module that it has found."""
    layer, own, ups = module.layer, key_format is pipeline.own, key_format.up_endings
    if own and module.in_encoder:
        ups.append(".lora_linear_layer.up.weight")
    elif own and family.processors:
        ups += [PROCESSOR.up, DOTTED.up]
    if layer and not isinstance(layer, LowRank):
        return found.ignore(module.keys, "it is no plain layer; resizing makes it one")
    if layer and module.ending("up") not in ups:
        return found.ignore(module.keys, _ENDING, fatal=True)
    alpha = key_format.alpha if module.name.startswith(key_format.alpha_only) else "refused"
    if layer and alpha == "required" and "alpha" not in module.roles:
        found.ignore(module.keys, "diffusers needs an alpha in this format", fatal=True)
    if module.ending("magnitude") == ".dora_scale":
        found.ignore([module.roles["magnitude"]], "diffusers drops a DoRA's magnitudes")
    elif "magnitude" in module.roles:
        found.doubt("it is a DoRA in PEFT's format", module.stem)
    is_read = dict.fromkeys(("up", "down", "magnitude"), True) | {
        "alpha": alpha != "refused",
        "up_bias": bool(layer) and own,
        "diff_b": bool(layer) and key_format.biases,
        "set_weight": own and bool(pipeline.replaces) and module.ending("set_weight") == ".weight",
    }
    unread = {role: key for role, key in module.roles.items() if not is_read.get(role)}
    strict = key_format.norms == key_format.others == "refused"
    found.ignore(unread.values(), _ENDING, fatal=strict or "alpha" in unread)


def _judge_layers_together(
    file: Inventory, key_format: KeyFormat, own: bool, found: Findings
) -> None:
    """diffusers decides some things once for all layers."""
    layers, one_alpha = [x for x in file.denoiser if x.layer], key_format.alpha == "commonest"
    if not own and len({x.ending("up") for x in layers if "up" in x.roles}) > 1:
        found.refuse("it mixes lora_up with lora_B, and diffusers converts only one of them")
    if len({bool(x.roles.keys() & {"up_bias", "diff_b"}) for x in layers}) > 1:
        found.doubt("only some layers have a bias, and PEFT makes one for all")
    if (own or one_alpha) and len({"alpha" in x.roles for x in layers}) > 1:
        found.doubt("only some layers have an alpha, and diffusers guesses the others")
    in_blocks = (x for x in layers if "block" in x.name and len(key_format.paths) > 1)
    if len({names.split_prefix(x.stem)[1] == flat(x.name) for x in in_blocks}) > 1:
        found.refuse("it mixes two namings of the blocks, and diffusers drops one of them")
    if cause := incomplete_blocks(key_format, [x.name for x in layers], file.family):
        found.refuse(cause)
    alphas = {x.stem: file.manifest.alphas[x.stem] for x in layers if "alpha" in x.roles}
    for usual, _ in Counter(alphas.values()).most_common(1) if one_alpha else ():
        if odd := [
            x.stem for x in layers if ".to_" in x.name and alphas.get(x.stem, usual) != usual
        ]:
            found.misapply("diffusers gives all attention the file's most common alpha", *odd)


def _judge_header(file: Inventory, own: bool, found: Findings) -> None:
    """If the header has PEFT's settings, diffusers uses those."""
    if not own and any(split_component(module.stem)[0] for module in file.denoiser):
        return found.refuse(f"its {HEADER_FIELD} names the layers as they are before converting")
    if not own or file.manifest.alphas:
        found.doubt(f"its {HEADER_FIELD} may not fit its keys once diffusers converts them")
    configs = header_configs(file.manifest.metadata[HEADER_FIELD])
    components = {module.stem: split_component(module.stem)[0] for module in file.modules}
    for module in (x for x in file.modules if own and "up_bias" in x.roles):
        if not configs.get(components[module.stem], {}).get("lora_bias"):
            found.ignore([module.roles["up_bias"]], f"its {HEADER_FIELD} lacks lora_bias")
    for component in sorted(set(components.values()) - {""}):
        targets = configs.get(component, {}).get("target_modules")
        if own and component not in configs:
            found.refuse(f"its {HEADER_FIELD} has no settings for {component}")
        elif isinstance(targets, list) and any(shortest_path(str(x)) != x for x in targets):
            found.doubt("whether its text encoder's settings fit depends on transformers' version")
