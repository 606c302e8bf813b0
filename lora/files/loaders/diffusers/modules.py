"""What diffusers does with one module of a file: with its name, and then with each of its keys."""

from ....core.layers import Hadamard, LowRank
from ....core.spelling import DOTTED, PROCESSOR
from ....families.encoders import split_name
from ....families.family import NATIVE, Family, flat
from ....families.stems import unwrapped
from ..findings import Findings
from ..listing import Module
from .forms import Form, Pipeline

_ENDING = "diffusers reads no key with that ending in this form"


def finds_layer(module: Module, form: Form, pipeline: Pipeline, found: Findings) -> bool:
    """Whether the module's stem leads diffusers to a layer. If not, `found` gets the cause."""
    if module.in_encoder:
        return _finds_encoder(module, form, pipeline.family, found)
    return _is_converted(module, form, pipeline, found) and _is_named(module, form, pipeline, found)


def judge_keys(module: Module, form: Form, pipeline: Pipeline, found: Findings) -> None:
    """Enter the keys that diffusers does not read, of a module whose layer it finds."""
    roles, layer, ups = dict(module.roles), module.layer, form.ups
    if form.own and module.in_encoder:
        ups.append(".lora_linear_layer.up.weight")
    elif form.own and pipeline.family.processors:
        ups += [PROCESSOR.up, DOTTED.up]
    if isinstance(layer, Hadamard):
        return  # it has made diffusers refuse the file, whatever the family
    if layer and not isinstance(layer, LowRank):
        found.ignore(module.keys, "it is no plain layer; resizing makes it one")
        return
    if layer and module.ending("up") not in ups:
        found.ignore(module.keys, _ENDING, fatal=True)
        return

    alpha = form.alpha if module.name.startswith(form.alpha_only) else "refused"
    if layer and alpha == "required" and "alpha" not in roles:
        found.ignore(module.keys, "diffusers needs an alpha in this form", fatal=True)
    read = {"up", "down"} if alpha == "refused" else {"up", "down", "alpha"}
    if layer and (form.own or form.biases):
        read.add("up_bias" if form.own else "diff_b")
    if form.own and pipeline.replaces and module.ending("set_weight") == ".weight":
        read.add("set_weight")
    if module.ending("magnitude") == ".dora_scale":
        found.ignore([roles.pop("magnitude")], "diffusers drops a DoRA's magnitudes")
    elif roles.pop("magnitude", None):
        found.doubt("it is a DoRA in PEFT's form", module.stem)
    unread = {role: key for role, key in roles.items() if role not in read}
    strict = form.norms == form.others == "refused"
    found.ignore(unread.values(), _ENDING, fatal=strict or "alpha" in unread)


def _finds_encoder(module: Module, form: Form, family: Family, found: Findings) -> bool:
    # diffusers' own prefixes end in a dot, and it loads only the encoders that have one.
    prefixes = family.encoders.get(split_name(module.name)[0], [])
    loaded = form.encoders and any(prefix.endswith(".") for prefix in prefixes)
    wanted = tuple(x for x in prefixes if x.endswith(".") == form.own)
    if not (loaded and module.stem.startswith(wanted)):
        found.ignore(module.keys, "diffusers takes no such text encoder's key beside these")
        return False
    if not module.taken or not module.layer:
        found.doubt("it is no usual layer of a text encoder", module.stem)
    return True


def _is_converted(module: Module, form: Form, pipeline: Pipeline, found: Findings) -> bool:
    """Whether the module has the form's prefix, and is among those that the form may have."""
    if module.prefix != form.prefix and module.prefix in NATIVE and pipeline.mixes and not form.own:
        found.doubt("diffusers converts some mixtures of prefixes", module.stem)
    elif module.prefix != form.prefix or not module.stem.startswith(form.prefix):
        cause = f"in this file diffusers reads only layers with the prefix {form.prefix!r}"
        found.ignore(module.keys, cause, fatal=not form.own)
    elif module.name.startswith(form.only):
        return True
    elif form.others == "unknown":
        found.doubt("we do not know whether diffusers converts such a layer", module.stem)
    else:
        fatal = form.others == "refused" and isinstance(module.layer, LowRank)
        found.ignore(module.keys, "diffusers converts no such layer from this form", fatal=fatal)
    return False


def _is_named(module: Module, form: Form, pipeline: Pipeline, found: Findings) -> bool:
    """Whether diffusers' model has the layer, and the module has the form's path for it."""
    name, family = module.name, pipeline.family
    if not any(map(family.paths.get, (name, *(f"{name}:{tag}" for tag in family.pieces)))):
        if module.layer:
            found.doubt("we know of no such layer in diffusers' model", module.stem)
        else:
            found.ignore(module.keys, "diffusers takes no change to such a tensor", fatal=form.own)
        return False
    if not _has_path(module, form, family):
        if form.own or not pipeline.converts_own_prefix:
            cause = "diffusers' model has no layer of that name"
            found.ignore(module.keys, cause, fatal=not form.own)
        else:
            found.doubt("we do not know whether diffusers converts such a name", module.stem)
        return False
    if name.startswith(form.wrong):
        found.misapply(module.stem, "diffusers does not swap its halves in converting this form")
    return True


def _has_path(module: Module, form: Form, family: Family) -> bool:
    name, spelled = module.name, flat if form.prefix.endswith("_") else str
    by_kind = {
        "native": module.path == spelled(name),
        "diffusers": module.path == spelled(family.paths[name]),
        "original": module.stem == family.stems(module.prefix, "original").get(name),
    }
    return unwrapped(module.stem) == module.stem and any(map(by_kind.get, form.paths))
