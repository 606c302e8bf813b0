"""What diffusers does with a whole file."""

import re
from collections import Counter

from ....core.layers import Hadamard
from ....families.encoders import shortest_path
from ....families.family import Family, flat
from ...peft import HEADER_FIELD, header_configs, split_component
from ..findings import Findings
from ..listing import Listing, Module
from ..shapes import fits_model
from .forms import Form, form_of, pipeline_of
from .modules import finds_layer, judge_keys

_BLOCK = re.compile(r"(.*?\.)(\d+)\.")


def judge(listing: Listing, found: Findings, *, reads_header: bool = True) -> None:
    """Enter what the loader does with each key. `reads_header` is False where it gets tensors."""
    manifest, family = listing.manifest, listing.family
    if manifest.padding:
        found.refuse("the safetensors library takes no bytes after the last tensor")
    lohas = (key for x in listing.modules if isinstance(x.layer, Hadamard) for key in x.keys)
    found.ignore(lohas, "diffusers reads no LoHa; resizing makes it plain", fatal=True)
    if not (pipeline := pipeline_of(family)):
        found.doubt(f"we do not know how diffusers loads {family.name if family else 'this model'}")
        return
    if not (form := form_of(listing, pipeline)):
        found.doubt("it converts such keys by rules that we have not followed")
        return
    found.ignore(listing.keys.others, "they are no part of a layer", fatal=True)
    has_header = reads_header and HEADER_FIELD in manifest.metadata
    for module in listing.modules:
        named = finds_layer(module, form, pipeline, found)
        if not named or not fits_model(module, listing, found, fatal=True):
            continue
        judge_keys(module, form, pipeline, found)
        scale = module.layer.scale if module.layer else 1
        if scale != 1 and "alpha" not in module.roles and not has_header:
            cause = f"the strength should be {scale:.3g} by PEFT's settings"
            found.misapply(module.stem, f"{cause}, which this loader does not read")
    layers = [module for module in listing.denoiser if module.layer]
    _judge_mixtures(layers, form, found)
    if form.complete:
        _judge_complete({x.name for x in layers}, form, pipeline.family, found)
    if form.alpha == "commonest":
        _judge_one_alpha(layers, listing, found)
    if has_header:
        _judge_header(listing, form, found)


def _judge_mixtures(layers: list[Module], form: Form, found: Findings) -> None:
    """diffusers decides some things once, for all layers."""
    if not form.own and len({x.ending("up") for x in layers if "up" in x.roles}) > 1:
        found.refuse("it mixes lora_up with lora_B, and diffusers converts only one of them")
    if len({bool(x.roles.keys() & {"up_bias", "diff_b"}) for x in layers}) > 1:
        found.doubt("only some layers have a bias, and PEFT makes one for all")
    if (form.own or form.alpha == "commonest") and len({"alpha" in x.roles for x in layers}) > 1:
        found.doubt("only some layers have an alpha, and diffusers guesses the others'")
    namings = {x.path == flat(x.name) for x in layers if "block" in x.name}
    if len(form.paths) > 1 and len(namings) > 1:
        found.refuse("it mixes two namings of the blocks, and diffusers drops one of them")


def _judge_one_alpha(layers: list[Module], listing: Listing, found: Findings) -> None:
    alphas = {x.stem: listing.manifest.alphas[x.stem] for x in layers if "alpha" in x.roles}
    for usual, _ in Counter(alphas[stem] for stem in sorted(alphas)).most_common(1):
        for module in layers:
            if ".to_" in module.name and alphas.get(module.stem, usual) != usual:
                cause = "diffusers gives all attention the file's commonest alpha"
                found.misapply(module.stem, cause)


def _judge_complete(names: set[str], form: Form, family: Family, found: Findings) -> None:
    """Some converters take every usual layer of every block up to the last, without looking."""
    last: dict[str, int] = {}
    for match in filter(None, map(_BLOCK.match, names & family.paths.keys())):
        last[match[1]] = max(last.get(match[1], 0), int(match[2]))
    blocks = [f"{stack}{n}." for stack, top in last.items() for n in range(top + 1)]
    wanted = {block + leaf for block in blocks for leaf in form.complete} & family.paths.keys()
    if missing := wanted - names:
        found.refuse(
            f"in this form diffusers needs every layer of every block, such as {min(missing)}"
        )
    elif len({sum(x.startswith(block) for x in names) for block in blocks}) > len(last):
        found.refuse("in this form diffusers needs the same layers in every block")


def _judge_header(listing: Listing, form: Form, found: Findings) -> None:
    """diffusers takes its settings from the header's field, where there is one."""
    configs = header_configs(listing.manifest.metadata[HEADER_FIELD])
    if not form.own and any(split_component(module.stem)[0] for module in listing.denoiser):
        found.refuse(f"its {HEADER_FIELD} names the layers as they are before converting")
    elif not form.own or listing.manifest.alphas:
        found.doubt(f"its {HEADER_FIELD} may not fit its keys once diffusers converts them")
    for module in listing.modules if form.own else ():
        config = configs.get(split_component(module.stem)[0], {})
        if "up_bias" in module.roles and not config.get("lora_bias"):
            found.ignore([module.roles["up_bias"]], f"its {HEADER_FIELD} lacks lora_bias")
    for component in {split_component(module.stem)[0] for module in listing.modules} - {""}:
        targets = configs.get(component, {}).get("target_modules")
        if form.own and component not in configs:
            found.refuse(f"its {HEADER_FIELD} has no settings for {component}")
        elif isinstance(targets, list) and any(shortest_path(str(x)) != x for x in targets):
            found.doubt("whether its text encoder's settings fit depends on transformers' version")
