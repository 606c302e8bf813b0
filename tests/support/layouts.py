"""State dicts in real key layouts, and their dense changes worked out apart from the product."""

import gzip
import json
import re

import torch

SHRINK = 32  # every width of a model is divided by this, which keeps all their ratios
RANK = 3
NAMES = [
    *("sd15-kohya", "sdxl-kohya", "sdxl-lycoris-loha", "flux-kohya", "flux-kohya-te1"),
    *("flux-diffusers", "flux-diffusers-all-linear", "flux-aitoolkit", "flux-onetrainer-dora"),
    *("flux-control", "flux-xlabs", "flux2-klein-kohya", "wan-kohya", "wan-peft"),
    *("wan-simpletuner-lokr", "qwen-image-bare", "qwen-image-loha-dora", "z-image-aitoolkit"),
    *("krea2-kohya", "krea2-lokr", "h3-peft-default"),
]
_UP = re.compile(r"(lora_up\.weight|lora_B(\.default)?\.weight|\.up\.weight|_w\d_a)$")
_DOWN = re.compile(r"(lora_down\.weight|lora_A(\.default)?\.weight|\.down\.weight|_w\d_b)$")
_STACK = re.compile(
    r"^(.*(?:(?<!put_)(?<!up_)(?<!down_)blocks|(?<!_)layers|r_layers|r.block))[._](\d+)"
)


def randn(seed, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def shrunk(shape, by=SHRINK):
    return [n // by if n % by == 0 else n for n in shape]


def filled(data, name, seed=0, by=SHRINK, rank=RANK):
    """A layout with random values."""
    shapes = json.loads(gzip.decompress((data / "layouts" / f"{name}.json.gz").read_bytes()))
    generator, tensors = torch.Generator().manual_seed(seed), {}
    for key, shape in shapes["tensors"].items():
        shape = shape if key.endswith("lokr_w1") else shrunk(shape, by)
        if _UP.search(key):
            shape[1] = rank
        elif _DOWN.search(key):
            shape[0] = rank
        tensor = 0.3 * torch.randn(shape, generator=generator)
        tensors[key] = 1 + tensor.abs() if key.endswith(("alpha", "dora_scale")) else tensor
    return tensors


def thinned(tensors):
    """With the first and the last block of each stack of like blocks, and every tenth."""
    places = {key: _STACK.search(key) for key in tensors}
    last = {}
    for match in filter(None, places.values()):
        last[match[1]] = max(last.get(match[1], 0), int(match[2]))
    return {
        key: tensors[key]
        for key, match in places.items()
        if not match or int(match[2]) % 10 == 0 or int(match[2]) == last[match[1]]
    }


def pair(stem, shape=(12, 8), rank=2, seed=0, alpha=None, endings=("lora_up", "lora_down")):
    """The tensors of one plain layer."""
    out, *inputs = shape
    tensors = {
        f"{stem}.{endings[0]}.weight": randn(2 * seed, out, rank, *[1] * (len(inputs) - 1)),
        f"{stem}.{endings[1]}.weight": randn(2 * seed + 1, rank, *inputs),
    }
    return tensors if alpha is None else tensors | {f"{stem}.alpha": torch.tensor(float(alpha))}


def peft_pair(stem, shape=(12, 8), rank=2, seed=0):
    return pair(stem, shape, rank, seed, endings=("lora_B", "lora_A"))


def deltas(tensors):
    """Each layer's change in float64 by the stem of its keys, by the rules of ComfyUI's loader."""
    found = {}
    for key in tensors:
        ending = r"(\.lora_up\.weight|\.lora_B(\.default)?\.weight|(.lora)?\.up\.weight)$"
        if match := re.search(rf"{ending}|\.(hada_w1_a|lokr_w1(_a)?|diff)$", key):
            stem = key[: match.start()]
            if not key.endswith(".diff") or tensors[key].ndim > 1:
                found[stem] = _delta(tensors, stem, match[0]).flatten(1)
    return found


def keys_load(verdict):
    """A verdict's `loads`, given that a model has the shapes of this small file."""
    is_only_small = all("we know no size of" in problem for problem in verdict["problems"])
    return True if is_only_small else verdict["loads"]


def only_delta(tensors):
    (delta,) = deltas(tensors).values()
    return delta


def error(found, expected):
    return float((found.double() - expected).norm() / expected.norm())


def _delta(tensors, stem, ending):
    def get(end):
        return tensors[stem + end].double() if stem + end in tensors else None

    def scale(rank):
        return 1.0 if get(".alpha") is None or rank is None else get(".alpha").item() / rank

    def lycoris(kind, n):
        a, b, core = get(f".{kind}_w{n}_a"), get(f".{kind}_w{n}_b"), get(f".{kind}_t{n}")
        if a is None:
            return get(f".{kind}_w{n}"), None
        return (a @ b if core is None else torch.einsum("ijkl,ip,jr->prkl", core, a, b)), len(b)

    if ending == ".diff":
        return get(ending)
    if "hada" in ending:
        (first, rank), (second, _) = lycoris("hada", 1), lycoris("hada", 2)
        return first * second * scale(rank)
    if "lokr" in ending:
        (outer, one), (inner, two) = lycoris("lokr", 1), lycoris("lokr", 2)
        outer = outer[:, :, None, None] if inner.ndim == 4 else outer
        return torch.kron(outer.contiguous(), inner.contiguous()) * scale(two or one)
    up, down = get(ending).flatten(1), get(ending.replace("up", "down").replace("_B", "_A"))
    if (core := get(".lora_mid.weight")) is not None:
        return torch.einsum("oi,ijkl,jc->ockl", up, core, down.flatten(1)) * scale(len(down))
    return up @ down.flatten(1) * scale(len(down))


def every_kind():
    """One layer of each kind and each variant, for a model that is not known."""
    shapes = {
        "plain": {"lora_up.weight": (12, 3), "lora_down.weight": (3, 8)},
        "conv": {"lora_up.weight": (12, 3, 1, 1), "lora_down.weight": (3, 4, 3, 3)},
        "video": {"lora_up.weight": (12, 3, 1, 1, 1), "lora_down.weight": (3, 4, 1, 2, 2)},
        "mid": {
            "lora_up.weight": (12, 3, 1, 1),
            "lora_mid.weight": (3, 3, 3, 3),
            "lora_down.weight": (3, 4, 1, 1),
        },
        "loha": {"hada_w1_a": (12, 3), "hada_w1_b": (3, 16), "hada_w2_a": (12, 3)},
        "loha_core": {"hada_w1_a": (3, 12), "hada_w1_b": (3, 4), "hada_w2_a": (3, 12)},
        "lokr_full": {"lokr_w1": (3, 2), "lokr_w2": (4, 5)},
        "lokr_conv": {"lokr_w1": (3, 2), "lokr_w2": (4, 2, 3, 3)},
        "lokr_inner": {"lokr_w1": (3, 2), "lokr_w2_a": (6, 2), "lokr_w2_b": (2, 5)},
        "lokr_outer": {"lokr_w1_a": (6, 3), "lokr_w1_b": (3, 5), "lokr_w2": (3, 2)},
        "lokr_both": {"lokr_w1_a": (6, 3), "lokr_w1_b": (3, 5), "lokr_w2_a": (4, 2)},
        "lokr_core": {"lokr_w1": (3, 2), "lokr_w2_a": (2, 4), "lokr_w2_b": (2, 5)},
    }
    shapes["loha"] |= {"hada_w2_b": (3, 16)}
    shapes["loha_core"] |= {"hada_w2_b": (3, 4), "hada_t1": (3, 3, 3, 3), "hada_t2": (3, 3, 3, 3)}
    shapes["lokr_both"] |= {"lokr_w2_b": (2, 3)}
    shapes["lokr_core"] |= {"lokr_t2": (2, 2, 3, 3)}
    tensors = {}
    for kind, parts in shapes.items():
        tensors[f"diffusion_model.{kind}.alpha"] = torch.tensor(1.25)
        for ending, shape in parts.items():
            tensors[f"diffusion_model.{kind}.{ending}"] = randn(len(tensors), *shape)
    return tensors | {"diffusion_model.dense.diff": randn(99, 6, 2, 3, 3)}
