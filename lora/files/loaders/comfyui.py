"""ComfyUI's LoRA loader: `comfy/lora.py` and `comfy/weight_adapter/`.

It looks up a fixed set of stems for each weight of the model, and only logs every other key.
"""

from collections.abc import Iterator

from ...core.accounting import is_setting
from ...core.layers import Kronecker, LowRank, Tucker
from ...core.spelling import COMFY, KOHYA, UP_DOWN
from ...core.value import Lora
from ...families.dialects import respell
from ...families.family import family_of, flat
from ...families.model import LayerPart
from ...families.names import NATIVE_PREFIXES, renamed
from ..inventory import COMFYUI_PAIRS, VECTORS, Inventory, Module
from .findings import Findings, Opens, fits_model, is_in_model

TITLE = "ComfyUI"
# It has a reader of its own, which allows padding, but uses that only with some GPUs.
OPENS = Opens((".safetensors", ".sft"), (".pt", ".pth", ".pt2", ".bin", ".ckpt", ".pkl"), None)
_VERSIONS = "0.30 to 0.33"  # Their key maps are the same. A newer family states its own version.
_ENDING = "ComfyUI reads no key with that ending"


def version(file: Inventory) -> str:
    return (file.model and file.model.comfyui) or file.family.comfyui or _VERSIONS


def is_relevant(file: Inventory) -> bool:
    return not file.is_for_language_model


def conversions(lora: Lora) -> Iterator[Lora]:
    yield respell(lora)
    # Some trainers have a special ending for a parameter that ComfyUI knows by its path.
    new: dict[str, str] = {}
    for ending, parameter in family_of(lora).synonyms.items():
        names = (name for name in lora.vectors if name.endswith(f".{ending}"))
        new |= {name: f"{name.removesuffix(ending)}{parameter}.weight" for name in names}
    yield respell(renamed(lora, lambda name: new.get(name, name)), "comfy")


def supports(module: Module, file: Inventory) -> bool:
    family, model = file.family, file.model
    has_stem = module.name in family.paths or bool(family.joined(module.name))
    has_stem |= not family.synonyms.keys().isdisjoint(module.roles)
    has_stem |= module.in_encoder and module.loads is not None
    has_stem |= bool(_in_key_map(module, file) or (model and model.find(module.name)))
    unread = {"diff_m"} - family.synonyms.keys()
    return has_stem and unread.isdisjoint(module.roles) and not _lacks_bias(module, file)


def judge(file: Inventory, findings: Findings) -> None:
    findings.ignore(
        (key for key in file.others if not is_setting(key)), "they are no part of a layer"
    )
    applied: dict[tuple[str, str], Module] = {}
    # If two stems are for one weight, the later one in ComfyUI's key map replaces the other.
    order = {KOHYA.prefix: 0, COMFY.prefix: 1}
    for module in sorted(file.modules, key=lambda x: order.get(x.prefix, 2)):
        if not _is_found(module, file, findings):
            continue
        _judge_keys(module, file, findings)
        for tensor in {VECTORS.get(role, "weight") for role in module.roles}:
            if earlier := applied.get((module.name, tensor)):
                findings.ignore(earlier.keys, "another key changes the same weight and replaces it")
            applied[module.name, tensor] = module


def _is_found(module: Module, file: Inventory, findings: Findings) -> bool:
    """Whether ComfyUI may find the module's factors, and a weight of the right shape for them."""
    pair, family = COMFYUI_PAIRS.get(module.ending("up")), file.family
    has_pair = pair is not None and pair.down == module.ending("down")
    if "up" in module.roles and not has_pair and not _is_renamed(module, file):
        findings.ignore(module.keys, _ENDING)
        return False
    if not _has_weight(module, file, findings):
        return False
    if (mapped := _in_key_map(module, file)) is None:
        cause = f"{family.name} has no such layer that we know of"
        if family.has_two_forms(module.name):
            cause = "it loads only if the checkpoint has this weight fused or split in the same way"
        findings.doubt(cause if family else "the model is of no known family", module.stem)
    elif not mapped:
        findings.ignore(
            module.keys, f"ComfyUI loads no such name for {family.name or 'this model'}"
        )
    return mapped is not False


def _has_weight(module: Module, file: Inventory, findings: Findings) -> bool:
    """`fits_model`. In a graph, the running ComfyUI says which weight a stem is for."""
    if not (model := file.model) or not is_in_model(module, file):
        return fits_model(module, file, findings)
    if not (target := model.stems.get(module.stem)):
        is_unknown = not (model.stems or model.family or file.base.candidates or module.in_encoder)
        if is_unknown and not model.find(module.name):
            findings.doubt(f"{model.name} has no such weight, but ComfyUI may map it", module.stem)
            return False
        return fits_model(module, file, findings)
    if not target.rows:
        return fits_model(module._replace(name=target.path), file, findings)
    shape = module.layer and module.layer.shape
    if shape and not LayerPart("", [(0, shape[0])], target).fits(model.shapes[target.path], shape):
        findings.ignore(module.keys, f"the weight has another shape in {model.name}")
        return False
    return True


def _is_renamed(module: Module, file: Inventory) -> bool:
    """Whether ComfyUI recognises the file by some keys, and then renames this module's keys."""
    marks = file.family.renamed.get(module.prefix)
    return marks is not None and all(key in file.manifest.shapes for key in marks)


def _in_key_map(module: Module, file: Inventory) -> bool | None:
    """Whether ComfyUI looks this stem up; None if that is not known."""
    model, family = file.model, file.family
    if file.control:
        return not (module.prefix or module.in_encoder)  # ComfyUI adds its prefix to every key.
    if _is_renamed(module, file):
        return True
    if model and model.stems and (model.has_encoders or not module.in_encoder):
        return module.stem in model.stems
    if module.loads is not None:
        return module.loads
    if model and (path := model.find(module.name)):
        own = (path,) if module.in_encoder else (COMFY.prefix + path, KOHYA.prefix + flat(path))
        # For a model that we do not know, ComfyUI may have more prefixes than its own two.
        return module.stem in own or (False if family else None)
    # A layer that the family does not list can only load under one of the family's prefixes.
    prefixes = (*NATIVE_PREFIXES, *family.native_prefixes, *family.prefixes)
    return False if family and not module.in_encoder and module.prefix not in prefixes else None


def _judge_keys(module: Module, file: Inventory, findings: Findings) -> None:
    """Record the keys that ComfyUI does not apply, in a module that it has found."""
    roles, layer = module.roles, module.layer
    is_read = {
        "scalar": False,
        "diff_m": False,
        "up_bias": bool(file.control),
        "b_norm": "w_norm" in roles,
        "reshape_weight": "up" in roles,
        "mid": module.ending("up") == UP_DOWN.up,
        "magnitude": module.ending("magnitude") == ".dora_scale",
        "set_weight": module.ending("set_weight") == ".set_weight" or bool(file.control),
    }
    findings.ignore((key for role, key in roles.items() if not is_read.get(role, True)), _ENDING)
    target = file.model.stems.get(module.stem) if file.model else None
    if "diff_b" in roles and (file.family.slice(module.name).part or (target and target.rows)):
        findings.ignore([roles["diff_b"]], "ComfyUI loads no bias for a slice of a fused weight")
    elif _lacks_bias(module, file):
        biases = (roles[role] for role in roles.keys() & {"diff_b", "b_norm"})
        findings.ignore(biases, "the model has no such bias")
    if is_read["magnitude"] and len(file.manifest.shapes[roles["magnitude"]]) == 1:
        findings.misapply("ComfyUI needs a DoRA's magnitudes as a column", module.stem)
    if module.scale != 1 and "alpha" not in roles:
        cause = f"the strength should be {module.scale:.3g} by PEFT's settings, and ComfyUI uses 1"
        findings.misapply(cause, module.stem)
    if isinstance(layer, LowRank) and layer.rank == 0 and "alpha" in roles:
        findings.ignore(module.keys, "ComfyUI divides its alpha by a rank of 0")
    if isinstance(layer, Kronecker) and isinstance(layer.inner, Tucker):
        findings.doubt("ComfyUI fails on some LoKrs that have a core", module.stem)


def _lacks_bias(module: Module, file: Inventory) -> bool:
    if module.in_encoder or all(VECTORS[role] != "bias" for role in module.vectors):
        return False
    family, model = file.family, file.model
    if model:
        target = model.stems.get(module.stem)
        return not model.find(f"{target.path if target else family.slice(module.name).weight}.bias")
    known = [x for size in family.shapes for x in family.weights(module.name, size)]
    known = [x for x in known if not module.layer or x.shape == module.layer.shape]
    return module.name in family.paths and bool(known) and not any(x.has_bias for x in known)
