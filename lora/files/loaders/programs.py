"""A1111, Forge and InvokeAI. We read their source, but never ran them.

Each has a file in families/data/programs/ with the keys that it is known to load for a family.
All that is not listed there is not known, unless the file says that other prefixes are ignored.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from ...core.layers import LowRank
from ...core.spelling import B_A, DOTTED, PROCESSOR, UP_DOWN, PathKind
from ...core.value import Lora
from ...families import names
from ...families.dialects import respell
from ...families.encoders import PREFIX
from ...families.rules import DATA, read_data
from ..inventory import Inventory, Module
from .findings import Findings, Opens, fits_model

_BUNDLE = "bundle_emb."  # the start of the keys of an embedding that is stored in a LoRA
_UNREAD = {"scalar", "diff_m", "up_bias", "reshape_weight"}
_UNTESTED = {"magnitude", "set_weight", "lokr_t2"}


class _Rules(NamedTuple):
    """What a program loads for one family."""

    reads: Mapping[str, list[PathKind]]  # the kinds of path after each prefix
    encoders: Sequence[str]  # the starts of the text encoders' stems
    unsure: Sequence[str] = ()  # We do not know about stems that contain one of these texts.
    needs: Sequence[str] = ("",)  # It recognises the model only by a stem with such a text.
    ignores_others: bool = False  # whether a stem with any other prefix is known to fail


class Program:
    def __init__(self, name: str) -> None:
        data = read_data(DATA / "programs" / f"{name}.json")
        self.TITLE: str = data["title"]
        self.OPENS = Opens(data["safetensors"], data["torch"])
        self._version: str = data["version"]
        self._bundles: bool = data.get("bundles", False)
        self._ups = [x.up for x in (B_A, PROCESSOR, DOTTED) if data.get("dotted")] + [UP_DOWN.up]
        self._rules = {family: _Rules(**rules) for family, rules in data["families"].items()}

    def version(self, file: Inventory) -> str:
        return self._version

    def is_relevant(self, file: Inventory) -> bool:
        return file.family.name in self._rules

    def conversions(self, lora: Lora) -> Iterator[Lora]:
        yield respell(lora, "kohya")

    def supports(self, module: Module, file: Inventory) -> bool:
        if not (rules := self._rules.get(file.family.name)) or not module.layer or module.vectors:
            return False
        weight = file.family.slice(module.name).weight
        is_known = module.loads if module.in_encoder else weight in file.family.paths
        is_sure = not any(text in weight.replace(".", "_") for text in rules.unsure)
        roles = module.roles.keys() - {"scalar"}
        return bool(is_known and is_sure and roles.isdisjoint(_UNREAD | _UNTESTED))

    def judge(self, file: Inventory, findings: Findings) -> None:
        if not (rules := self._rules.get(file.family.name)) or file.control:
            model = file.family.name or "this model"
            return findings.doubt(f"we do not know how {self.TITLE} loads such a file for {model}")
        others = (key for key in file.others if not (self._bundles and key.startswith(_BUNDLE)))
        findings.ignore(others, "they are no part of a layer")
        kinds = [self._path_kinds(module, file, rules, findings) for module in file.modules]
        for module, kind in zip(file.modules, kinds, strict=True):
            if kind and fits_model(module, file, findings):
                self._judge_keys(module, findings)
        if findings.loads is not False:
            if not set.intersection({"native", "diffusers"}, *filter(None, kinds)):
                findings.doubt("it mixes two namings of the blocks")
            if len({module.name for module in file.modules}) < len(file.modules):
                findings.doubt("it has two keys for one weight")
            if not any(text in module.stem for module in file.modules for text in rules.needs):
                findings.doubt(f"{self.TITLE} may not recognise the model from these layers")

    def _path_kinds(
        self, module: Module, file: Inventory, rules: _Rules, findings: Findings
    ) -> set[str]:
        """The kinds of path under which the program finds the stem. If none, records the cause."""
        stem, kinds = module.stem, set[str]()
        if module.in_encoder:
            is_other = stem.startswith(PREFIX)
            if module.loads and stem.startswith(tuple(rules.encoders)):
                kinds = {"native", "diffusers"}
        else:
            is_other = module.prefix not in rules.reads
            for kind in rules.reads.get(module.prefix, ()):
                if names.comfyui_stems(file.family, module.prefix, kind).get(module.name) == stem:
                    kinds.add(kind)
        if is_other and rules.ignores_others:
            findings.ignore(module.keys, f"{self.TITLE} loads no name with that prefix")
        elif not kinds or any(text in stem for text in rules.unsure):
            findings.doubt(f"we do not know whether {self.TITLE} finds such a layer", stem)
        return kinds

    def _judge_keys(self, module: Module, findings: Findings) -> None:
        roles, layer = module.roles, module.layer
        unread = (roles[role] for role in roles.keys() & _UNREAD)
        findings.ignore(unread, f"{self.TITLE} reads no key with that ending")
        is_pair = "up" not in roles or module.ending("up") in self._ups
        is_empty = isinstance(layer, LowRank) and layer.rank == 0
        if not is_pair or is_empty or roles.keys() & _UNTESTED or module.vectors:
            findings.doubt(f"we do not know how {self.TITLE} applies such a layer", module.stem)
        if module.scale != 1 and "alpha" not in roles:
            cause = f"it does not read PEFT's settings, whose strength is {module.scale:.3g}"
            findings.misapply(cause, module.stem)


PROGRAMS = {name: Program(name) for name in ("a1111", "forge", "invokeai")}
