"""What each tensor of a LoRA file is, worked out from keys and shapes alone.

The ending of a key gives the tensor's role, such as "up" or "alpha". All tensors with one stem
form a module. `load` turns the modules into layers, and `check` shows them to each loader.
"""

import math
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import NamedTuple

from ..core.errors import LoraError
from ..core.layers import Dense, Layer
from ..core.notes import Note, note
from ..core.spelling import B_A, EMBEDDING, UP_DOWN, BaseModel, Endings, Manifest, Style
from ..families import names
from ..families.encoders import is_text_encoder
from ..families.family import Control, Family, control_of, families, flat
from ..families.model import Model
from ..families.names import PEFT_PREFIX, Naming
from . import kinds, limits
from .kinds import TensorRef
from .metadata import RECIPE_FIELD
from .peft_folder import CONFIG, WEIGHTS, PeftSettings

FACTORS = {"up", "down", "mid", "diff", "hada_t1", "hada_t2", "lokr_w1", "lokr_w2", "lokr_t2"}
FACTORS |= {f"{kind}_w{n}_{side}" for kind in ("hada", "lokr") for n in "12" for side in "ab"}
# The roles of changes that are not matrices, each with the last part of such a vector's name.
VECTORS = {"diff": "weight", "w_norm": "weight", "diff_m": "diff_m"}
VECTORS |= dict.fromkeys(("diff_b", "b_norm", "up_bias"), "bias")
# These roles pass through unchanged. A layer's own scalar does not: it goes into its scale.
CARRIED = ("set_weight", "reshape_weight", "scalar")

_NAMED_ROLES = {*FACTORS, *VECTORS, *CARRIED, "alpha"} - {"up", "down", "mid", "up_bias"}
_COMMON = {"lora_up": "up", "lora_down": "down", "lora_B": "up", "lora_A": "down"}
_ADAPTER = r"(?:\.[\w-]+)?"  # PEFT's name for the adapter, which some files still have
_SIDE = r"(?:\.lora_|[._]lora\.|\.lora_linear_layer\.|(?<=_lora\d)\.)"
_ENDING = re.compile(
    rf"(?:(?P<up>{_SIDE}up\.weight|\.lora_B(?:{_ADAPTER}\.weight)?|\.lora_embedding_A{_ADAPTER})"
    rf"|(?P<down>{_SIDE}down\.weight|\.lora_A(?:{_ADAPTER}\.weight)?|\.lora_embedding_B{_ADAPTER})"
    r"|(?P<mid>\.lora_mid\.weight)"
    rf"|(?P<up_bias>\.lora_(?:up|B{_ADAPTER})\.bias)"
    rf"|(?P<magnitude>\.dora_scale|\.magnitude|\.lora_magnitude_vector{_ADAPTER}(?:\.weight)?))\Z"
)
_PAIRS = [UP_DOWN, B_A, Endings(".lora_B", ".lora_A")]
_PAIRS += [Endings(".lora_B.default.weight", ".lora_A.default.weight")]
_PAIRS += [
    Endings(f"{x}.up.weight", f"{x}.down.weight") for x in ("_lora", ".lora", ".lora_linear_layer")
]
COMFYUI_PAIRS = {pair.up: pair for pair in _PAIRS}  # the endings that ComfyUI loads
_REFUSED = {
    r"\.boft_[Rs]\b": "it is BOFT ({}), which is no additive change to the weight",
    r"\.oft_(blocks|diag|[rR])\b": "it is OFT or BOFT ({}), which is no additive change",
    r"\.[ab][12]\.weight$": "it is GLoRA ({}), which is no additive change to the weight",
    r"\.(ia3_l|on_input)\b": "it is IA³ ({}), which is no additive change to the weight",
    r"\.vera_lambda_": "it is VeRA ({}), which is no additive change to the weight",
    r"\.weight\.lora_[ab]$": "it is an adapter for llama.cpp ({}), which cannot be read",
    r"\.lora_[ab]$": "it is an adapter of mlx-lm ({}), which cannot be read",
    r"^(?=\w+:\d+:(up|down)$)": "it is cloneofsimo's format ({}), whose layers have no names",
    r"\.(lora|hada|lokr|dora)[._]": "{} is a part of an adapter that cannot be read",
}
_FOR_PARAMETERS = "it is a PEFT adapter with target_parameters, which cannot be read"
# Paths that the language models of transformers have.
_LANGUAGE_MODEL = re.compile(r"\.(model\.layers|language_model|h|(en|de)coder\.(layers?|block))\.")


class Module(NamedTuple):
    """All the tensors whose keys have one stem."""

    stem: str
    roles: dict[str, str]  # its keys, by role
    layer: Layer | None = None  # Its factors are `TensorRef`s, and its own scale is 1.
    vectors: Sequence[str] = ()  # the roles of its biases and norms
    scale: float = 1.0
    name: str = ""  # of the layer that it changes
    loads: bool | None = None  # whether ComfyUI loads the stem; None if that is not known

    @property
    def keys(self) -> list[str]:
        return list(self.roles.values())

    @property
    def prefix(self) -> str:
        return names.split_prefix(self.stem)[0]

    @property
    def in_encoder(self) -> bool:
        return is_text_encoder(self.name)

    def ending(self, role: str) -> str:
        """The ending of the key with this role; "" if there is none."""
        return self.roles.get(role, "")[len(self.stem) :]


@dataclass(frozen=True)
class Inventory:
    """Each key of a file is in one of `modules`, `faults` and `others`."""

    manifest: Manifest
    modules: list[Module]
    faults: list[tuple[Module, str]]  # the modules that cannot be read, each with the cause
    others: list[str]  # the keys that belong to no module
    control: Control | None
    base: BaseModel  # what the names and shapes alone say about the model
    family: Family  # the family that the modules are named for
    style: Style
    notes: tuple[Note, ...] = ()
    model: Model | None = None  # a real model to check the file against

    @cached_property
    def denoiser(self) -> list[Module]:
        """The modules that are not in a text encoder."""
        return [module for module in self.modules if not module.in_encoder]

    @cached_property
    def widened(self) -> str | None:
        """The layer to which this file adds inputs, if it is a control LoRA in any spelling."""
        replaces = any("set_weight" in module.roles for module in self.modules)
        control = (replaces and self.family.control) or self.control
        return control.widens if control else None

    @cached_property
    def is_for_language_model(self) -> bool:
        """Whether this is PEFT's adapter for a model of transformers."""
        stems = [module.stem for module in self.modules]
        if self.family or self.base.candidates or not all(x.startswith(PEFT_PREFIX) for x in stems):
            return False
        has_task = bool((self.manifest.config or {}).get("task_type"))
        return has_task or any(map(_LANGUAGE_MODEL.search, stems))

    def is_mapped(self, module: Module) -> bool:
        """Whether the running ComfyUI has a weight for the module's stem."""
        return bool(self.model and module.stem in self.model.stems)

    def for_family(self, family: Family) -> "Inventory":
        """The file with its layers named for this family."""
        modules = _named(self.modules, names.read_stems(_shapes(self.modules), family))
        return replace(self, modules=modules, family=family)

    def refuse_faults(self) -> None:
        for module, cause in self.faults:
            raise LoraError(cause, layer=module.stem)


def take_inventory(manifest: Manifest) -> Inventory:
    """Sort a file's tensors and recognise its family. `with_scales` then adds the scales."""
    control = control_of(manifest.shapes)
    roles, others = _sort_keys(manifest.shapes, control)
    # Such factors hold many experts' layers side by side, in an order that only the model tells.
    is_nested = any(stem.endswith(".base_layer") for stem in roles if "up" in roles[stem])
    if is_nested or (manifest.config or {}).get("target_parameters"):
        raise LoraError(_FOR_PARAMETERS)
    modules, faults = [], []
    for stem in sorted(roles):
        try:
            modules.append(_read_module(stem, roles[stem], manifest.shapes))
        except LoraError as error:
            faults.append((Module(stem, roles[stem]), error.cause))
    naming = names.recognise(_shapes(modules))
    named = _named(modules, naming)
    return Inventory(
        manifest, named, faults, others, control, naming.base, naming.family, naming.style
    )


def _shapes(modules: list[Module]) -> dict[str, tuple[int, int] | None]:
    return {module.stem: module.layer.shape if module.layer else None for module in modules}


def _named(modules: list[Module], naming: Naming) -> list[Module]:
    return [Module(*x[:5], naming.names[x.stem], naming.loads[x.stem]) for x in modules]


def _sort_keys(
    keys: Collection[str], control: Control | None
) -> tuple[dict[str, dict[str, str]], list[str]]:
    """The keys by stem and role, and the other keys. Refuses a file that we would misread."""
    if len(longest := max(keys, key=len, default="")) > limits.KEY_LENGTH:
        cause = f"the key {longest[:40]}… is over the limit of {limits.KEY_LENGTH:,} characters"
        raise LoraError(cause)
    if "lora_controlnet" in keys:  # An empty tensor marks such a file.
        raise LoraError("it is a ControlNet in Control-LoRA form: load it as a ControlNet")
    modules: dict[str, dict[str, str]] = {}
    others, has_change = [], False
    for key in keys:
        stem, role = _split_key(key, control)
        if not role:
            others.append(key)
        elif (earlier := modules.setdefault(stem, {}).setdefault(role, key)) != key:
            raise LoraError(f"{earlier} and {key} are the same part of it", layer=stem)
        has_change |= role in FACTORS or role in VECTORS or role == "set_weight"
    # diffusers' converter to kohya's keys leaves a dot in the stem of a DoRA's magnitudes.
    for stem in [stem for stem, roles in modules.items() if roles.keys() == {"magnitude"}]:
        if flat(stem) != stem and "magnitude" not in modules.get(flat(stem), ["magnitude"]):
            modules[flat(stem)] |= modules.pop(stem)
    for key in others:
        for pattern, cause in _REFUSED.items():
            if match := re.search(pattern, key):
                raise LoraError(cause.format(key), layer=key[: match.start()] or None)
    if keys and not has_change:
        weights = sum(key.endswith((".weight", ".bias")) for key in keys)
        what = "a full checkpoint: extract a LoRA from it" if 2 * weights > len(keys) else "no LoRA"
        raise LoraError(f"it is {what} (no key is a LoRA's; the first is {next(iter(keys))})")
    # In diffusers' format, a control LoRA has the whole weights of some norms, like a checkpoint.
    for key in (key for key in others if key.endswith(_replaced_norms())):
        modules.setdefault(key.removesuffix(".weight"), {})["set_weight"] = key
    return modules, [key for key in others if not key.endswith(_replaced_norms())]


def _split_key(key: str, control: Control | None) -> tuple[str, str]:
    """A key's stem and role. The role is "" for a key that belongs to no module."""
    stem, _, last = key.rpartition(".")
    module, _, side = stem.rpartition(".")
    # The most common endings come first, because the full pattern takes ten times as long.
    if last == "weight" and side in _COMMON and module:
        return module, _COMMON[side]
    if last in _NAMED_ROLES and stem:
        return stem, last
    if match := _ENDING.search(key, max(1, key.rfind(".", 0, -40))):
        return key[: match.start()], match.lastgroup or ""
    return stem, "set_weight" if control and key.endswith(control.replaces) else ""


@cache
def _replaced_norms() -> tuple[str, ...]:
    pipelines = (family.diffusers for family in families().values() if family.diffusers)
    return tuple({f".{norm}.weight" for pipeline in pipelines for norm in pipeline.replaces})


def _read_module(stem: str, roles: dict[str, str], shapes: Mapping[str, tuple[int, ...]]) -> Module:
    """Raises if the module's tensors do not fit together."""
    parts, vectors = {}, []
    for role, key in roles.items():
        if role in VECTORS and not (role == "diff" and kinds.is_matrix(shapes[key])):
            vectors.append(role)
        elif role in FACTORS:
            parts[role] = TensorRef(key, shapes[key])
    if not parts:
        if "magnitude" in roles or ("alpha" in roles and not vectors):
            raise LoraError(f"it has {', '.join(roles.values())} but no factors")
        return Module(stem, roles, None, vectors)
    if "diff" in vectors or "w_norm" in vectors:
        raise LoraError("it has a dense difference beside a whole layer: only one would apply")
    if roles.get("up", "").startswith(stem + EMBEDDING.up):
        parts = {role: part.transpose() for role, part in parts.items()}
    layer = kinds.read_layer(parts)
    if magnitude := roles.get("magnitude"):
        layer = kinds.with_magnitude(layer, TensorRef(magnitude, shapes[magnitude]))
    return Module(stem, roles, layer, vectors)


def with_scales(file: Inventory, alphas: Mapping[str, float]) -> Inventory:
    """The file with each layer's scale: from its alpha, or else from PEFT's settings, or else 1.

    `alphas` has the values of the `.alpha` tensors, by stem.
    """
    manifest = file.manifest._replace(alphas=alphas)
    settings = PeftSettings(manifest)
    modules, faults, notes = [], list(file.faults), set(settings.notes)
    for module in file.modules:
        try:
            scale = _scale(module, manifest, settings, notes)
            modules.append(module if scale == 1 else module._replace(scale=scale))
        except LoraError as error:
            faults.append((module, error.cause))
    return replace(file, manifest=manifest, modules=modules, faults=faults, notes=(*sorted(notes),))


def _scale(module: Module, manifest: Manifest, peft: PeftSettings, notes: set[Note]) -> float:
    alpha = manifest.alphas.get(module.stem)
    if "alpha" in module.roles and alpha is None:
        raise LoraError("its alpha is not one number")
    if not module.layer or isinstance(module.layer, Dense):
        return 1.0
    if (rank := kinds.alpha_rank(module.layer)) == 0:
        return 1.0
    if alpha is not None:
        # Trainers do store an infinite alpha beside two full LoKr factors, which ignore it.
        if rank and not math.isfinite(alpha):
            raise LoraError(f"its alpha is {alpha}")
        return alpha / rank if rank else 1.0
    if peft.configs or not rank:
        return peft.scale(module.stem, rank, notes)
    stated = manifest.metadata.get("ss_network_alpha")
    if stated not in (None, "None", "Dynamic", str(rank), str(float(rank))):
        text = "It has no alpha tensors; ss_network_alpha is not applied, as in ComfyUI."
        notes.add(note("alpha_ignored", text))
    elif module.stem.startswith(PEFT_PREFIX) and RECIPE_FIELD not in manifest.metadata:
        text = (
            f"It has PEFT's keys but is not the {WEIGHTS} beside an {CONFIG}, which holds the "
            "scale: 1 is assumed, as in ComfyUI."
        )
        notes.add(note("scale_assumed", text))
    return 1.0
