"""diffusers' `load_lora_weights`, as of 0.43.

Every pipeline takes diffusers' own form: one prefix, diffusers' paths, `lora_A` and `lora_B`. Some
convert other forms first, each with limits of its own, which a family's `diffusers` field lists:

    prefix      of its own form
    encoders    whether it loads a text encoder's layers too
    alpha       what it does with an alpha: "applied", "unknown", or by default "refused"
    replaces    the norms whose whole weight a file may hold
    untested    the starts of keys that it converts by rules that we have not followed
    mixes       whether it takes some mixtures of ComfyUI's two prefixes
    reads       the forms that it converts

A form has a `prefix` and `encoders` of its own, and:

    pairs       the endings that it takes, "lora_B" or "lora_up"
    paths       the kinds of path that it takes; by default "native"
    alpha       also "required", or "commonest" if attention gets the file's commonest one
    trigger     text that some key must have, or the file is not converted
    only        the starts of the names that it converts; `others` are "ignored", "unknown" or fatal
    alpha_only  the starts of the names that may have an alpha
    complete    the layers that every block must have
    biases      whether it takes `diff_b` beside a layer; `norms` if it passes over changed norms
    wrong       the starts of the names that it converts wrongly
"""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from ...core.layers import Hadamard, Kronecker, LowRank
from ...core.spelling import B_A, DOTTED, PROCESSOR, UP_DOWN, Key, Style
from ...core.value import Lora
from ...families import encoders, fusion
from ...families.dialects import respell
from ...families.family import NATIVE, Family, flat
from ...families.rules import expand
from ...families.stems import family_of, unwrapped
from .. import peft
from .findings import Findings, fits_model
from .listing import Listing, Module

TITLE = "diffusers"
Rules = Mapping[str, Any]  # a family's `diffusers` field, or one of the forms that it `reads`
_PAIRS = {"lora_B": B_A, "lora_up": UP_DOWN}
_BLOCK = re.compile(r"(.*?\.)(\d+)\.")


def rules_of(family: Family | None) -> Rules:
    """What is known of how diffusers loads this family's LoRAs; nothing for most rare ones."""
    return (family.fields.get("diffusers") if family else None) or {}


def spellings(lora: Lora) -> Iterator[Lora]:
    """The ways to write a LoRA for this loader. All but the last load in ComfyUI too."""
    yield respell(lora, "diffusers")
    family = family_of(lora.spelling)
    if family and (rules := rules_of(family)):
        yield from converted_spellings(lora)
        yield own_form(lora, family, rules)


def converted_spellings(lora: Lora) -> Iterator[Lora]:
    """The LoRA in each form that its pipeline converts."""
    for form in rules_of(family_of(lora.spelling)).get("reads", ()):
        kind, pair = form.get("paths", ["native"])[0], _PAIRS[form["pairs"][0]]
        alpha = form["alpha"] != "refused" and pair == UP_DOWN
        yield respell(
            lora, Style(form["prefix"], kind == "diffusers", pair, alpha, kind == "original")
        )


def own_form(lora: Lora, family: Family, rules: Rules, loader: str = "diffusers") -> Lora:
    """The LoRA in diffusers' own form, whether or not ComfyUI takes that."""
    lora = respell(lora, "diffusers")
    layers, keys = fusion.split(lora.layers, family), dict(lora.spelling.keys)
    vectors = fusion.split_vectors(lora.vectors, family)
    if any(f"{name}.bias" in vectors for name in layers):
        # PEFT gives a bias to every layer or to none.
        some = next(iter(vectors.values()))
        own = (name for name in layers if not encoders.is_text_encoder(name))
        vectors = {f"{x}.bias": some.new_zeros(layers[x].shape[0]) for x in own} | vectors
    endings = {"bias": ".lora_B.bias", "set_weight": ".weight"}
    for name in (*layers, *vectors, *lora.carried):
        module, _, role = (name, "", "") if name in layers else name.rpartition(".")
        path = family.paths.get(module)
        if role == "reshape_weight" and "replaces" in rules:
            keys[name] = Key("", loads=False)  # such a pipeline widens the layer by itself
        elif path and (not role or role in endings):
            keys[name] = Key(rules["prefix"] + path, B_A, False, endings.get(role, ""), loads=False)
        elif name not in keys:
            keys[name] = Key(rules["prefix"] + module, B_A, False, f".{role}" * bool(role), False)
    style = Style(rules["prefix"], True, B_A, False)
    spelling = replace(lora.spelling, style=style, keys=keys, loader=loader)
    notes = tuple(x for x in lora.notes if "cannot be fused or split" not in x)
    return replace(lora, layers=layers, vectors=vectors, spelling=spelling, notes=notes)


def judge(listing: Listing, found: Findings, *, reads_header: bool = True) -> None:
    """Enter what the loader does with each key. `reads_header` is False where it gets tensors."""
    manifest, family = listing.manifest, listing.family
    if manifest.padding:
        found.refuse("the safetensors library takes no bytes after the last tensor")
    for module in listing.modules:
        if isinstance(module.layer, Hadamard):
            found.ignore(
                module.keys, "diffusers reads no LoHa; resizing makes it plain", fatal=True
            )
    rules = rules_of(family)
    if not family or not rules:
        found.doubt(f"we do not know how diffusers loads {family.name if family else 'this model'}")
        return
    form = _form(listing, rules)
    if form is None:
        found.doubt("it converts such keys by rules that we have not followed")
        return
    found.ignore(listing.keys.others, "they are no part of a layer", fatal=True)
    has_header = reads_header and peft.HEADER_FIELD in manifest.metadata
    for module in listing.modules:
        named = _judge_encoder if module.in_encoder else _judge_name
        if named(module, family, form, rules, found) and fits_model(
            module, listing, found, fatal=True
        ):
            _judge_parts(module, family, form, rules, found)
            if (
                module.layer
                and module.layer.scale != 1
                and not ("alpha" in module.roles or has_header)
            ):
                cause = f"the strength should be {module.layer.scale:.3g} by PEFT's settings"
                found.misapply(module.stem, f"{cause}, which this loader does not read")
    _judge_whole(listing, form, found)
    if has_header:
        _judge_header(listing, form is rules, found)


def _form(listing: Listing, rules: Rules) -> Rules | None:
    """The form as which the pipeline reads the file: `rules` for its own; None if not known."""
    denoiser, keys = listing.denoiser, listing.manifest.shapes
    if listing.keys.control or any(isinstance(x.layer, Kronecker) for x in listing.modules):
        return None
    for form in rules.get("reads", ()):
        pairs = {_PAIRS[name].up for name in form["pairs"]}
        ours = [x for x in denoiser if x.prefix == form["prefix"] and x.ending("up") in pairs]
        has_alphas = form["prefix"] or any("alpha" in x.roles for x in ours)
        if ours and has_alphas and any(form.get("trigger", "") in key for key in keys):
            return form
    untested = rules.get("untested", ())
    if any(x.prefix in untested or x.stem.startswith((*filter(None, untested),)) for x in denoiser):
        return None
    # A pipeline that looks for alphas or for kohya's endings then converts even its own prefix.
    plain = all(x.ending("up") in ("", B_A.up) for x in denoiser if x.prefix == rules["prefix"])
    has_alphas = any("alpha" in x.roles for x in listing.modules)
    if ("alpha" in rules and not plain) or (rules.get("alpha") == "unknown" and has_alphas):
        return None
    return rules if denoiser or not listing.modules else None


def _judge_encoder(
    module: Module, family: Family, form: Rules, rules: Rules, found: Findings
) -> bool:
    encoder = encoders.split_name(module.name)[0]
    prefixes = family.encoders.get(encoder, [])
    wanted = [x for x in prefixes if x.endswith(".") == (form is rules)]
    is_clip = any(prefix.endswith(".") for prefix in prefixes)
    if not (form.get("encoders") and is_clip and module.stem.startswith((*wanted,))):
        found.ignore(module.keys, "diffusers takes no such text encoder's key beside these")
        return False
    if not module.taken or not module.layer:
        found.doubt("it is no usual layer of a text encoder", module.stem)
    return True


def _judge_name(module: Module, family: Family, form: Rules, rules: Rules, found: Findings) -> bool:
    own, name = form is rules, module.name
    if not own and "mixes" in rules and module.prefix != form["prefix"] and module.prefix in NATIVE:
        found.doubt("diffusers converts some mixtures of prefixes", module.stem)
        return False
    if module.prefix != form["prefix"] or not module.stem.startswith(form["prefix"]):
        cause = f"in this file diffusers reads only layers with the prefix {form['prefix']!r}"
        found.ignore(module.keys, cause, fatal=not own)
        return False
    if "only" in form and not name.startswith(expand(form["only"])):
        others, cause = form.get("others"), "diffusers converts no such layer from this form"
        if others == "unknown":
            found.doubt("we do not know whether diffusers converts such a layer", module.stem)
        else:
            found.ignore(module.keys, cause, fatal=not others and isinstance(module.layer, LowRank))
        return False
    in_pieces = any(family.paths.get(f"{name}:{tag}") for tag in family.pieces)
    if not family.paths.get(name) and not in_pieces:
        if module.layer:
            found.doubt("we know of no such layer in diffusers' model", module.stem)
        else:
            found.ignore(module.keys, "diffusers takes no change to such a tensor", fatal=own)
        return False
    spelled = flat if form["prefix"].endswith("_") else str
    paths = {"native": [name], "diffusers": [family.paths[name]]}
    kinds = ["diffusers"] if own else form.get("paths", ["native"])
    right = [spelled(path) for kind in kinds for path in paths.get(kind, ())]
    aliased = "original" in kinds and module.stem == family.stems(module.prefix, "original").get(
        name
    )
    if (module.path not in right and not aliased) or unwrapped(module.stem) != module.stem:
        if own or "alpha" not in rules:
            found.ignore(module.keys, "diffusers' model has no layer of that name", fatal=not own)
        else:
            found.doubt("we do not know whether diffusers converts such a name", module.stem)
        return False
    if name.startswith((*form.get("wrong", ()),)):
        found.misapply(module.stem, "diffusers does not swap its halves in converting this form")
    return True


def _judge_parts(
    module: Module, family: Family, form: Rules, rules: Rules, found: Findings
) -> None:
    own, roles, layer = form is rules, dict(module.roles), module.layer
    pairs = [_PAIRS[name].up for name in form.get("pairs", ["lora_B"])]
    if own and module.in_encoder:
        pairs.append(".lora_linear_layer.up.weight")
    elif own and family.processors:
        pairs += [PROCESSOR.up, DOTTED.up]
    if isinstance(layer, Hadamard):
        return
    if layer and not (isinstance(layer, LowRank) and module.ending("up") in pairs):
        cause = "diffusers reads no key with that ending in this form"
        plain = isinstance(layer, LowRank)
        found.ignore(
            module.keys,
            cause if plain else "it is no plain layer; resizing makes it one",
            fatal=plain,
        )
        return
    alpha = form.get("alpha", "refused")
    if "alpha_only" in form and not module.name.startswith((*form["alpha_only"],)):
        alpha = "refused"
    if layer and alpha == "required" and "alpha" not in roles:
        found.ignore(module.keys, "diffusers needs an alpha in this form", fatal=True)
    read = {"up", "down"} | (set() if alpha == "refused" else {"alpha"})
    if layer and (own or form.get("biases")):
        read.add("up_bias" if own else "diff_b")
    if own and module.ending("set_weight") == ".weight" and "replaces" in rules:
        read.add("set_weight")
    if module.ending("magnitude") == ".dora_scale":
        found.ignore([roles.pop("magnitude")], "diffusers drops a DoRA's magnitudes")
    elif roles.pop("magnitude", None):
        found.doubt("it is a DoRA in PEFT's form", module.stem)
    unread = [key for role, key in roles.items() if role not in read]
    tolerant = "alpha" not in roles.keys() - read and ("norms" in form or "others" in form)
    found.ignore(unread, "diffusers reads no key with that ending in this form", fatal=not tolerant)


def _judge_whole(listing: Listing, form: Rules, found: Findings) -> None:
    """What depends on all layers together."""
    layers = [module for module in listing.denoiser if module.layer]
    if "pairs" in form and len({x.ending("up") for x in layers if "up" in x.roles}) > 1:
        found.refuse("it mixes lora_up with lora_B, and diffusers converts only one of them")
    if len({bool(x.roles.keys() & {"up_bias", "diff_b"}) for x in layers}) > 1:
        found.doubt("only some layers have a bias, and PEFT makes one for all")
    if len({"alpha" in x.roles for x in layers}) > 1 and (
        form.get("alpha") == "commonest" or "pairs" not in form
    ):
        found.doubt("only some layers have an alpha, and diffusers guesses the others'")
    if listing.family and len(form.get("paths", ())) > 1:
        kinds = {x.path == flat(x.name) for x in layers if "block" in x.name}
        if len(kinds) > 1:
            found.refuse("it mixes two namings of the blocks, and diffusers drops one of them")
    if "complete" in form and listing.family:
        _judge_complete({x.name for x in layers}, expand(form["complete"]), listing.family, found)
    if form.get("alpha") == "commonest":
        alphas = {x.stem: listing.manifest.alphas[x.stem] for x in layers if "alpha" in x.roles}
        usual = Counter(alphas[stem] for stem in sorted(alphas)).most_common(1)
        for module in layers:
            if ".to_" in module.name and alphas.get(module.stem, 0) not in (
                0,
                usual and usual[0][0],
            ):
                found.misapply(
                    module.stem, "diffusers gives all attention the file's commonest alpha"
                )


def _judge_complete(
    names: set[str], needed: tuple[str, ...], family: Family, found: Findings
) -> None:
    """Some converters take every usual layer of every block up to the last, without looking."""
    last: dict[str, int] = {}
    for match in filter(None, map(_BLOCK.match, names)):
        last[match[1]] = max(last.get(match[1], 0), int(match[2]))
    blocks = [f"{stack}{n}." for stack, top in last.items() for n in range(top + 1)]
    wanted = {block + leaf for block in blocks for leaf in needed} & family.paths.keys()
    if missing := wanted - names:
        found.refuse(
            f"in this form diffusers needs every layer of every block, such as {min(missing)}"
        )
    elif len({sum(x.startswith(block) for x in names) for block in blocks}) > len(last):
        found.refuse("in this form diffusers needs the same layers in every block")


def _judge_header(listing: Listing, own: bool, found: Findings) -> None:
    """diffusers takes its settings from the header's field, where there is one."""
    configs = peft.header_configs(listing.manifest.metadata[peft.HEADER_FIELD])
    if not own and any(peft.split_component(module.stem)[0] for module in listing.denoiser):
        found.refuse(f"its {peft.HEADER_FIELD} names the layers as they are before converting")
    elif not own or listing.manifest.alphas:
        found.doubt(f"its {peft.HEADER_FIELD} may not fit its keys once diffusers converts them")
    for module in listing.modules if own else ():
        config = configs.get(peft.split_component(module.stem)[0], {})
        if "up_bias" in module.roles and not config.get("lora_bias"):
            found.ignore([module.roles["up_bias"]], f"its {peft.HEADER_FIELD} lacks lora_bias")
    for component in {peft.split_component(module.stem)[0] for module in listing.modules} - {""}:
        targets = configs.get(component, {}).get("target_modules")
        if own and component not in configs:
            found.refuse(f"its {peft.HEADER_FIELD} has no settings for {component}")
        elif isinstance(targets, list) and any(
            encoders.shortest_path(str(x)) != x for x in targets
        ):
            found.doubt("whether its text encoder's settings fit depends on transformers' version")
