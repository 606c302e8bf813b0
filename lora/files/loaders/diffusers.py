"""diffusers' `load_lora_weights`.

Every pipeline loads diffusers' own format: one prefix, diffusers' paths, `lora_A` and `lora_B`.
Some first convert other formats. A family's data file lists those, each as a `KeyFormat`.
"""

import statistics
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ...core.layers import Hadamard, Kronecker, LowRank
from ...core.spelling import B_A, DOTTED, PROCESSOR
from ...core.value import Lora
from ...families import names
from ...families.dialects import in_dialect, in_diffusers_format, incomplete_blocks
from ...families.encoders import shortest_path, split_name
from ...families.family import Family, KeyFormat, Pipeline, family_of, flat
from ..inventory import FACTORS, VECTORS, Inventory, Module
from ..peft_folder import HEADER_FIELD, header_configs, split_component
from .findings import Findings, Opens, fits_model

TITLE = "diffusers"
OPENS = Opens()
_ENDING = "diffusers reads no key with that ending in this format"


def version(file: Inventory) -> str:
    return "0.44"


def is_relevant(file: Inventory) -> bool:
    is_unknown = not file.family and not file.is_for_language_model
    return is_unknown or bool(file.family.diffusers)


def conversions(lora: Lora) -> Iterator[Lora]:
    yield in_dialect(lora, "diffusers")
    if pipeline := family_of(lora).diffusers:
        yield in_diffusers_format(lora, pipeline)


def supports(module: Module, file: Inventory) -> bool:
    if not (pipeline := file.family.diffusers):
        return False
    if module.in_encoder:
        has_path = bool(_encoder_prefixes(module, pipeline.own, file.family, own=True))
    else:
        family, name, layer = file.family, module.name, module.layer
        slices = family.split(name, layer.shape) if layer else family.slices_of(name)
        has_path = bool(slices or family.paths.get(name) or family.joined(name))
    roles = {*FACTORS, "alpha", "scalar"} if module.layer else set()
    roles |= {role for role in module.vectors if VECTORS[role] == "bias"}
    roles |= {"set_weight", "reshape_weight"} if pipeline.replaces else set()
    return has_path and roles.issuperset(module.roles)


def judge(file: Inventory, findings: Findings, *, reads_header: bool = True) -> None:
    """`reads_header` is False for a program that passes only the tensors to diffusers."""
    if file.manifest.container == "safetensors" and file.manifest.suffix != ".safetensors":
        findings.doubt(
            "with this extension, it opens the file by its path but not as a weight_name"
        )
    lohas = (key for x in file.modules if isinstance(x.layer, Hadamard) for key in x.keys)
    findings.ignore(lohas, "diffusers reads no LoHa", fatal=True)
    if not (pipeline := file.family.diffusers):
        model = file.family.name or "this model"
        return findings.doubt(f"we do not know how diffusers loads {model}")
    if not (key_format := _format_of(file, pipeline)):
        return findings.doubt("it converts such keys by rules that we have not tested")
    findings.ignore(file.others, "they are no part of a layer", fatal=True)
    has_header = reads_header and HEADER_FIELD in file.manifest.metadata
    _Judge(file, pipeline, key_format, key_format is pipeline.own, findings).run(has_header)


def _format_of(file: Inventory, pipeline: Pipeline) -> KeyFormat | None:
    """The format in which the pipeline reads the file; None if that is not known."""
    if file.control or any(isinstance(x.layer, Kronecker) for x in file.modules):
        return None
    for form in pipeline.reads:
        modules = [x for x in file.denoiser if x.prefix == form.prefix]
        modules = [x for x in modules if x.ending("up") in form.up_endings]
        # A format without a prefix is recognised by its alphas.
        is_marked = form.prefix or any("alpha" in x.roles for x in modules)
        if modules and is_marked and any(form.trigger in key for key in file.manifest.shapes):
            return form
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


def _encoder_prefixes(module: Module, form: KeyFormat, family: Family, own: bool) -> list[str]:
    """The prefixes under which diffusers loads this text encoder. Its own ones end in a dot."""
    prefixes = family.encoders.get(split_name(module.name)[0], [])
    is_loaded = form.encoders and any(prefix.endswith(".") for prefix in prefixes)
    return [prefix for prefix in prefixes if is_loaded and prefix.endswith(".") == own]


@dataclass
class _Judge:
    """Records what the pipeline does with a file that it reads in this format."""

    file: Inventory
    pipeline: Pipeline
    format: KeyFormat
    is_own: bool
    findings: Findings

    def run(self, has_header: bool) -> None:
        for module in self.file.modules:
            finds = self._finds_encoder if module.in_encoder else self._finds_layer
            if finds(module) and fits_model(module, self.file, self.findings, fatal=True):
                self._judge_keys(module)
                if module.scale != 1 and "alpha" not in module.roles and not has_header:
                    cause = (
                        f"it does not read PEFT's settings, whose strength is {module.scale:.3g}"
                    )
                    self.findings.misapply(cause, module.stem)
        self._judge_layers_together([x for x in self.file.denoiser if x.layer])
        if has_header:
            self._judge_header(header_configs(self.file.manifest.metadata[HEADER_FIELD]))

    def _finds_encoder(self, module: Module) -> bool:
        prefixes = _encoder_prefixes(module, self.format, self.file.family, self.is_own)
        if not module.stem.startswith(tuple(prefixes)):
            self.findings.ignore(
                module.keys, "diffusers loads no such text encoder's key beside these"
            )
            return False
        if not module.loads or not module.layer:
            self.findings.doubt("it is no usual layer of a text encoder", module.stem)
        return True

    def _finds_layer(self, module: Module) -> bool:
        """Whether the module's stem leads diffusers to a layer. If not, it records the cause."""
        stem, name, prefix, family = module.stem, module.name, module.prefix, self.file.family
        form, own, findings = self.format, self.is_own, self.findings
        may_mix = self.pipeline.mixes and not own and prefix in names.NATIVE_PREFIXES
        if prefix != form.prefix and may_mix:
            findings.doubt("diffusers converts some mixtures of prefixes", stem)
        elif prefix != form.prefix or not stem.startswith(prefix):
            cause = f"in this file diffusers reads only layers with the prefix {form.prefix!r}"
            findings.ignore(module.keys, cause, fatal=not own)
        elif not name.startswith(form.only) and form.others == "unknown":
            findings.doubt("we do not know whether diffusers converts such a layer", stem)
        elif not name.startswith(form.only):
            fatal = form.others == "refused" and isinstance(module.layer, LowRank)
            findings.ignore(module.keys, "diffusers does not convert such a layer", fatal=fatal)
        elif not any(map(family.paths.get, (name, *(x.name for x in family.slices_of(name))))):
            if module.layer:
                findings.doubt("we know of no such layer in diffusers' model", stem)
            else:
                findings.ignore(
                    module.keys, "diffusers loads no change to such a tensor", fatal=own
                )
        elif self._has_path(module):
            if name.startswith(form.wrong):
                findings.doubt("diffusers before 0.44 does not swap its halves", stem)
            return True
        elif own or self.pipeline.own.alpha == "refused":
            findings.ignore(
                module.keys, "diffusers' model has no layer of that name", fatal=not own
            )
        else:
            findings.doubt("we do not know whether diffusers converts such a name", stem)
        return False

    def _has_path(self, module: Module) -> bool:
        """Whether the module's path is of a kind that this format uses."""
        family, name = self.file.family, module.name
        prefix, path = names.split_prefix(module.stem)
        spelled = flat if prefix.endswith("_") else str
        has = {"native": path == spelled(name), "diffusers": path == spelled(family.paths[name])}
        has["alias"] = module.stem == names.comfyui_stems(family, prefix, "alias").get(name)
        return names.unwrapped(module.stem) == module.stem and any(map(has.get, self.format.paths))

    def _judge_keys(self, module: Module) -> None:
        """Record the keys that diffusers does not apply, in a module that it has found."""
        layer, form, findings = module.layer, self.format, self.findings
        ups = [*form.up_endings]
        if self.is_own and module.in_encoder:
            ups.append(".lora_linear_layer.up.weight")
        elif self.is_own and self.file.family.processors:
            ups += [PROCESSOR.up, DOTTED.up]
        if layer and not isinstance(layer, LowRank):
            return findings.ignore(module.keys, "it is no plain layer")
        if layer and module.ending("up") not in ups:
            return findings.ignore(module.keys, _ENDING, fatal=True)
        alpha = form.alpha if module.name.startswith(form.alpha_only) else "refused"
        if layer and alpha == "required" and "alpha" not in module.roles:
            findings.ignore(module.keys, "diffusers needs an alpha in this format", fatal=True)
        if module.ending("magnitude") == ".dora_scale":
            findings.ignore([module.roles["magnitude"]], "diffusers drops a DoRA's magnitudes")
        elif "magnitude" in module.roles:
            findings.doubt("it is a DoRA in PEFT's format", module.stem)
        read = {"up", "down", "magnitude"} | (set() if alpha == "refused" else {"alpha"})
        if layer and (self.is_own or form.biases):
            read.add("up_bias" if self.is_own else "diff_b")
        if self.is_own and self.pipeline.replaces and module.ending("set_weight") == ".weight":
            read.add("set_weight")
        unread = module.roles.keys() - read
        fatal = form.norms == form.others == "refused" or "alpha" in unread
        findings.ignore((module.roles[role] for role in unread), _ENDING, fatal=fatal)

    def _judge_layers_together(self, layers: list[Module]) -> None:
        """diffusers decides some things once for all layers."""
        findings, one_alpha = self.findings, self.format.alpha == "commonest"
        if not self.is_own and len({x.ending("up") for x in layers if "up" in x.roles}) > 1:
            findings.refuse("it mixes lora_up with lora_B, and diffusers converts only one of them")
        if len({bool(x.roles.keys() & {"up_bias", "diff_b"}) for x in layers}) > 1:
            findings.doubt("only some layers have a bias, and PEFT makes one for all")
        if (self.is_own or one_alpha) and len({"alpha" in x.roles for x in layers}) > 1:
            findings.doubt("only some layers have an alpha, and diffusers guesses the others")
        in_blocks = (x for x in layers if "block" in x.name and len(self.format.paths) > 1)
        if len({names.split_prefix(x.stem)[1] == flat(x.name) for x in in_blocks}) > 1:
            findings.refuse("it mixes two namings of the blocks, and diffusers drops one of them")
        if cause := incomplete_blocks(self.format, [x.name for x in layers], self.file.family):
            findings.refuse(cause)
        alphas = {x.stem: self.file.manifest.alphas[x.stem] for x in layers if "alpha" in x.roles}
        usual = statistics.mode(alphas.values()) if alphas and one_alpha else None
        for module in layers if usual is not None else ():
            if ".to_" in module.name and alphas.get(module.stem, usual) != usual:
                findings.misapply(
                    "diffusers gives all attention the most common alpha", module.stem
                )

    def _judge_header(self, configs: dict[str, dict[str, Any]]) -> None:
        """If the header has PEFT's settings, diffusers uses those."""
        file, findings = self.file, self.findings
        components = {module.stem: split_component(module.stem)[0] for module in file.modules}
        if not self.is_own and any(components[module.stem] for module in file.denoiser):
            return findings.refuse(f"its {HEADER_FIELD} has the names from before converting")
        if not self.is_own or file.manifest.alphas:
            findings.doubt(f"its {HEADER_FIELD} may not fit its keys once diffusers converts them")
        for module in (x for x in file.modules if self.is_own and "up_bias" in x.roles):
            if not configs.get(components[module.stem], {}).get("lora_bias"):
                findings.ignore([module.roles["up_bias"]], f"its {HEADER_FIELD} lacks lora_bias")
        for component in sorted(set(components.values()) - {""}):
            targets = configs.get(component, {}).get("target_modules")
            if self.is_own and component not in configs:
                findings.refuse(f"its {HEADER_FIELD} has no settings for {component}")
            elif isinstance(targets, list) and any(shortest_path(str(x)) != x for x in targets):
                findings.doubt("its text encoder's settings fit only some versions of transformers")
