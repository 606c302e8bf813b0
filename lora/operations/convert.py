"""Converting a LoRA to another trainer's spelling, or to the one that a loader needs."""

from collections.abc import Iterator
from dataclasses import replace

from ..core.accounting import all_names, is_setting, leave_out
from ..core.arguments import check_lora
from ..core.errors import LoraError, in_file
from ..core.layers import LowRank
from ..core.notes import note
from ..core.spelling import Manifest
from ..core.value import Lora
from ..families import is_text_encoder, rows
from ..families.dialects import in_dialect
from ..families.family import family_of
from ..families.model import Model, match
from ..families.names import module_of
from ..files.checkpoints import Checkpoint, read_model
from ..files.encoding import encode
from ..files.inventory import CARRIED, VECTORS, Inventory
from ..files.loaders import LOADERS, check_loader, judge, readings
from ..files.loaders.findings import Findings
from ..files.loading import manifest_of
from ..files.metadata import true_metadata
from ..files.peft_folder import as_peft

_BY_PEFT = ("diffusers", "peft", "nunchaku")  # These loaders take only plain layers.


def convert(
    lora: Lora,
    dialect: str | None = None,
    *,
    loader: str | None = None,
    model: Checkpoint | Model | None = None,
    partial: bool = False,
) -> Lora:
    """Return the LoRA as it is written in a dialect, or for a loader. `save` keeps those keys.

    Every change to a weight stays as it was. q, k and v are fused or split to suit the keys. Every
    layer keeps its kind, unless the loader needs plain layers.

    Args:
        lora: The LoRA to convert.
        dialect: "kohya", "diffusers" or "comfy". With None, each key that ComfyUI loads stays.
        loader: In place of a dialect, a loader of `check`. It is an error unless we know that this
            loader applies every layer. The result for "peft" is saved as a folder.
        model: A checkpoint of the model, of which only the header is read. The LoRA gets its
            names, so that it loads and merges even if its family is not known.
        partial: Leave out what the model has no weight for, and what the loader cannot apply.
            The report of `save` lists it, and counts it in its error.
    """
    check_lora(lora)
    if dialect and loader:
        raise LoraError("give a dialect or a loader, not both")
    target = None if model is None else read_model(model)
    lora = matched_to(lora, target) if target else lora
    with in_file(lora.name):
        if loader:
            lora = _folded(lora, check_loader(loader))
        if target and (loader or partial):
            lora = within(lora, target, partial)
        if loader:
            return _for_loader(lora, loader, target, partial)
        return lora if lora.spelling.loader == "peft" and not dialect else in_dialect(lora, dialect)


def matched_to(lora: Lora, model: Model) -> Lora:
    """The LoRA under the model's names. It is an error if the model has none of its layers."""
    with in_file(lora.name):
        lora = match(lora, model)
        names = [name for name in lora.layers if not is_text_encoder(name)]
        if names and not any(map(model.find, names)):
            raise LoraError(f"none of its layers is in {model.name}: it was made for another model")
    return lora


def planned_manifest(lora: Lora) -> Manifest:
    """The manifest of the file that a LoRA from `convert` is saved as."""
    lora, config = as_peft(lora) if lora.spelling.loader == "peft" else (lora, None)
    return manifest_of(encode(lora), true_metadata(lora, folder=bool(config)), config)


def within(lora: Lora, model: Model, partial: bool) -> Lora:
    """A matched LoRA without what the model lacks, which is an error unless `partial`."""
    causes: dict[str, str] = {}
    for name in all_names(lora):
        module = module_of(lora, name)
        layer = None if f"{name}.reshape_weight" in lora.carried else lora.layers.get(name)
        if name not in lora.spelling.keys and name in lora.carried:
            continue  # It belongs to no layer.
        if is_text_encoder(name) and not model.has_encoders:
            continue
        is_there = module not in causes and model.find(module)
        if name in lora.vectors and name.endswith(tuple(family_of(lora).synonyms)):
            is_there = model.vector_parts(name, lora.vectors[name])[0][2]
        if not is_there:
            causes[name] = f"{model.name} has no such weight"
        elif layer and not model.fits(name, layer.shape):
            causes[name] = f"the weight has another shape in {model.name}"
    return leave_out(lora, causes, partial)


def _folded(lora: Lora, loader: str) -> Lora:
    """The same change without the parts that no loader reads, such as joined q, k and v."""
    carried = {k: x for k, x in lora.carried.items() if loader == "comfyui" or not is_setting(k)}
    # PEFT's format gives every layer a bias, which is zero where the model has none.
    vectors = {name: x for name, x in lora.vectors.items() if loader in _BY_PEFT or x.float().any()}
    layers = rows.unjoined(lora.layers, family_of(lora), any_kind=True)
    return replace(lora, layers=layers, vectors=vectors, carried=carried)


def _attempts(lora: Lora, loader: str) -> Iterator[Lora]:
    """The loader's conversions, and then those of the LoRA with only plain layers."""
    if not (others := [name for name, x in lora.layers.items() if not isinstance(x, LowRank)]):
        yield from LOADERS[loader].conversions(lora)
        return
    if loader not in _BY_PEFT:
        yield from LOADERS[loader].conversions(lora)
    text = (
        f"{len(others)} layers, such as {others[0]}, were expanded to plain LoRA layers for "
        f"{LOADERS[loader].TITLE}. That is exact but larger; resizing makes it smaller again."
    )
    plain = replace(lora, layers={name: layer.low_rank() for name, layer in lora.layers.items()})
    yield from LOADERS[loader].conversions(plain.with_notes(note("expanded", text, others)))


def _for_loader(lora: Lora, loader: str, model: Model | None, partial: bool) -> Lora:
    """The first conversion that the loader is known to apply completely."""
    title, tried = LOADERS[loader].TITLE, []
    # Its keys are those of the real model that it was matched to, which we no longer have.
    is_matched = lora.base.matched and loader == "comfyui" and not model
    for result in _attempts(lora, loader):
        files = readings(planned_manifest(result), model, result.base)
        if (findings := judge(files, loader)).loads:
            return result
        if findings.loads is None and (is_matched or not findings.doubts):
            cause = next(iter(findings.doubts | findings.assumptions))
            text = f"Loading in {title} was not checked: {cause}."
            return result.with_notes(note("not_checked", text))
        tried.append((findings, files[0]))
    findings, file = min(tried, key=lambda x: (len(_by_name(*x)), x[0].loads is False))
    causes = {name: f"{title} cannot apply it: {x}" for name, x in _by_name(findings, file).items()}
    known = {x: causes[y] for x in all_names(lora) for y in _spellings(lora, x) if y in causes}
    if findings.loads is False and 0 < len(known) < len(all_names(lora)):
        return _for_loader(leave_out(lora, known, partial), loader, model, partial)
    cause, keys = next(iter((findings.ignored | findings.misapplied or findings.doubts).items()))
    key = min(keys, default=None)
    layer = next((x.name for x in file.modules if key in (x.stem, *x.keys)), key)
    if findings.loads is False:
        raise LoraError(f"{title} cannot apply it completely: {cause}", layer=layer)
    code = "needs_model" if loader == "comfyui" and not model else "unsure_loader"
    raise LoraError(f"we cannot tell whether {title} loads it: {cause}", layer=layer, code=code)


def _by_name(findings: Findings, file: Inventory) -> dict[str, str]:
    """Why the loader ignores each layer or single tensor, by the name that it has in a `Lora`."""
    names = {key: module.name for module in file.modules for key in module.keys}
    for module in file.modules:
        names |= {module.roles[role]: f"{module.name}.{VECTORS[role]}" for role in module.vectors}
        names |= {module.roles[x]: f"{module.name}.{x}" for x in CARRIED if x in module.roles}
    return {names.get(key, key): cause for cause, keys in findings.ignored.items() for key in keys}


def _spellings(lora: Lora, name: str) -> list[str]:
    """The names that a layer can have once it is converted, which may fuse or split it."""
    family = family_of(lora)
    weight = family.slice(name).weight
    return [name, weight, *(part.name for part in family.slices_of(name))]
