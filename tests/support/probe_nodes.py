"""A node pack for tests: tiny models, stand-ins for other packs, and views into the server."""

import gc
import json
import runpy
import sys
import time
from contextlib import ExitStack, nullcontext
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import comfy.lora
import comfy.memory_management
import comfy.model_management
import comfy.sd
import comfy.supported_models
import folder_paths
import psutil
import torch
from safetensors.torch import load_file, save_file

NODE_CLASS_MAPPINGS = {}


def node(returns=None, builds=False, **inputs):
    """Makes a function a node. With no return type, its result goes to the history as `answer`."""

    def register(function):
        def run(self, **values):
            # With dynamic VRAM, a model that is not loaded from a file would have no weights.
            with (
                patch.object(comfy.memory_management, "aimdo_enabled", False)
                if builds
                else nullcontext()
            ):
                value = function(**values)
            return (value,) if returns else {"ui": {"answer": [value]}}

        NODE_CLASS_MAPPINGS[f"probe_{function.__name__}"] = type(
            function.__name__,
            (),
            {
                "INPUT_TYPES": lambda: {"required": {k: (v, {}) for k, v in inputs.items()}},
                "RETURN_TYPES": (returns,) if returns else (),
                "OUTPUT_NODE": not returns,
                "FUNCTION": "run",
                "run": run,
            },
        )
        return function

    return register


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


@node(builds=True, path="STRING")
def write_flux(path):
    """A Flux of a million random parameters."""
    from comfy.ldm.flux.model import Flux

    sizes = {"in_channels": 16, "out_channels": 16, "vec_in_dim": 16, "context_in_dim": 32}
    sizes |= {"hidden_size": 128, "mlp_ratio": 4.0, "num_heads": 1, "axes_dim": [16, 56, 56]}
    sizes |= {"depth": 1, "depth_single_blocks": 1, "theta": 10000, "patch_size": 2}
    options = {"qkv_bias": True, "guidance_embed": True, "txt_ids_dims": []}
    flux = Flux(**sizes, **options, operations=comfy.ops.disable_weight_init, dtype=torch.float32)
    weights = enumerate(flux.state_dict().items())
    save_file({key: noise(*w.shape, seed=seed) * 0.05 for seed, (key, w) in weights}, path)


@node("MODEL", path="STRING")
def bf16_model(path):
    return comfy.sd.load_diffusion_model(path, model_options={"dtype": torch.bfloat16})


@node("MODEL", model="MODEL")
def tea_cache(model):
    """It leaves in a model's options what that pack's node does."""
    model = model.clone()
    model.model_options["transformer_options"]["enable_teacache"] = True
    return model


@node(model="MODEL", names="STRING", path="STRING")
def write_matrices(model, names, path):
    """What these linear modules really multiply by, whatever their weights are stored as."""
    comfy.model_management.load_models_gpu([model])
    found = {}
    for name in names.split():
        module = model.model.diffusion_model.get_submodule(name)
        inputs = torch.eye(module.in_features + 1, module.in_features, device=model.load_device)
        outputs = module(inputs).cpu()
        found[f"diffusion_model.{name}"] = (outputs[:-1] - outputs[-1]).T.contiguous()
    save_file(found, path)


def sample(model, steps):
    import nodes

    text, empty = conditioning(), {"samples": torch.zeros(1, 16, 8, 8)}
    arguments = 1, steps, 1.0, "euler", "simple", text, text, empty
    return nodes.KSampler().sample(model, *arguments)[0]["samples"]


@node(model="MODEL", names="STRING", path="STRING")
def write_layers(model, names, path):
    """While it samples: each of these modules' input, its output, and its output without hooks."""
    seen = {}

    def note(name, module, inputs, output):
        parts = {"input": inputs[0], "output": output, "bare": module.forward(inputs[0])}
        seen.update({f"{name} {k}": x.flatten(0, -2).cpu().clone() for k, x in parts.items()})

    with ExitStack() as undo:
        for name in names.split():
            module = model.model.diffusion_model.get_submodule(name)
            undo.enter_context(module.register_forward_hook(partial(note, name)))
        sample(model, 1)
    save_file(seen, path)


@node(model="MODEL", steps="INT", trouble="STRING")
def sampled(model, steps, trouble):
    """The tiny Flux's latent, and how its weights were patched meanwhile.

    `change` has, for each step, how much hooks have changed one layer for an input of ones.
    """
    # Dynamic VRAM cannot be compiled, so ComfyUI's TorchCompileModel loads the model again.
    anew = trouble == "compiled"
    model, seen = model.clone(disable_dynamic=anew, force_deepcopy=anew), {"change": []}
    block = model.model.diffusion_model.double_blocks[0]
    layer = block.img_mlp[0]

    def step(apply_model, inputs):
        if trouble == "cancel" and seen["change"]:
            comfy.model_management.interrupt_current_processing()
        keys = model.model.current_patcher.patches
        seen["patched"] = sorted(key.removeprefix("diffusion_model.") for key in keys)
        seen["weights"] = str(model.model.current_weight_patches_uuid)
        if trouble == "low memory":
            model.model.current_patcher.partially_unload(model.offload_device, 2**40)
        seen["partly loaded"] = model.model.model_loaded_weight_memory < model.model_size() / 2
        output = apply_model(inputs["input"], inputs["timestep"], **inputs["c"])
        ones = output.new_ones(1, layer.in_features)
        seen["change"].append(float((layer(ones) - layer.forward(ones)).norm()))
        return output

    model.set_model_unet_function_wrapper(step)
    with ExitStack() as undo:
        if trouble == "direct":  # as models do that multiply by a weight themselves
            proj = block.img_attn.proj
            undo.callback(setattr, proj, "__class__", type(proj))
            proj.__class__ = type("Direct", (type(proj),), {"__call__": type(proj).forward})
        if trouble == "compiled":
            from comfy_api.torch_helpers import set_torch_compile_wrapper

            set_torch_compile_wrapper(model, "eager", keys=["diffusion_model.final_layer"])
        latent = sample(model, steps).flatten().tolist()
    return seen | {"latent": latent, "hooks left": hooks(model, ""), "factors": held_factors("")}


@node(nonce="STRING")
def held_factors(nonce):
    """For each stack's factors: their address, and how many bytes ComfyUI counts for them."""
    gc.collect()
    loaded = {
        x.model.model: x.model_loaded_memory() for x in comfy.model_management.current_loaded_models
    }
    stacks = (x for x in gc.get_objects() if type(x).__name__ == "StackFactors")
    joined = ((x.branches.all[0].joined, loaded.get(x)) for x in stacks)
    return [[x.down.data_ptr(), size] for x, size in joined if x]


@node("MODEL", builds=True, path="STRING")
def cifar(path):
    return runpy.run_path(str(Path(__file__).resolve().with_name("cifar_model.py")))["load"](path)


@node("CONDITIONING")
def cifar_prompt():
    return [[torch.zeros(1, 1, 512), {}]]


@node("LATENT")
def cifar_latent():
    return {"samples": torch.zeros(1, 3, 32, 32)}


@node(model="MODEL", nonce="STRING")
def hooks(model, nonce):
    """How many hooks are on its modules."""
    return sum(len(x._forward_hooks) + len(x._forward_pre_hooks) for x in model.model.modules())


@node(pictures="IMAGE")
def pixels(pictures):
    return pictures.tolist()


@node(model="MODEL")
def attached(model):
    return model.get_attachment("lora_metadata")


@node("CLIP", builds=True)
def clip():
    """Stable Diffusion 1.5's text encoder, with every weight 0.25."""
    made = comfy.sd.CLIP(comfy.supported_models.SD15({}).clip_target())
    for weight in made.cond_stage_model.parameters():
        weight.data.fill_(0.25)
    return made


@node("CONDITIONING")
def conditioning():
    return [[noise(1, 4, 32), {"pooled_output": noise(1, 16)}]]


@node("CONDITIONING", seed="INT")
def prompt(seed):
    return [[3 * noise(1, 4, 32, seed=seed), {"pooled_output": 3 * noise(1, 16, seed=seed)}]]


@node("VAE")
def first_channels():
    """Stands for the tiny Flux's VAE."""
    return SimpleNamespace(decode=lambda latent: latent[:, :3].movedim(1, -1) / 8 + 0.5)


@node("LORA_STACK", entries="STRING")
def stack(entries):
    return json.loads(entries)


@node("LORA_MODEL", name="STRING")
def lora_model(name):
    return load_file(folder_paths.get_full_path_or_raise("loras", name))


@node(samples="LATENT")
def latent(samples):
    return samples["samples"].flatten().tolist()


@node(clip="CLIP", key="STRING")
def clip_row(clip, key):
    (weight, _), *patches = clip.get_key_patches()[key]
    return comfy.lora.calculate_weight(patches, weight.float(), key)[0].tolist()


@node(model="MODEL")
def patch_bytes(model):
    adapters = (entry[1] for own in model.patches.values() for entry in own)
    return sum(x.nbytes for adapter in adapters for x in adapter.weights if torch.is_tensor(x))


@node(model="MODEL", other="MODEL")
def patch_distance(model, other):
    """How far the patches of two MODELs are from each other, as ComfyUI applies them."""
    weights = model.model.state_dict()

    def change(patcher, key):
        zeros = torch.zeros(weights[key].shape)
        return comfy.lora.calculate_weight(patcher.patches.get(key, []), zeros, key).flatten()

    keys = [*model.patches.keys() | other.patches.keys()]
    got, wanted = (torch.cat([change(x, key) for key in keys]) for x in (model, other))
    return float((got - wanted).norm() / wanted.norm())


@node("CONDITIONING", text="CONDITIONING", hooks="HOOKS")
def hooked(text, hooks):
    return [[tensor, options | {"hooks": hooks}] for tensor, options in text]


@node(builds=True, name="STRING", inputs="STRING")
def sd15_patches(name, inputs):
    """How ComfyUI's loader reads a LoRA for SD 1.5, against a weighted sum of other files."""
    layout = {"use_checkpoint": False, "image_size": 32, "in_channels": 4, "out_channels": 4}
    layout |= {"use_spatial_transformer": True, "legacy": False, "channel_mult": [1, 2, 4, 4]}
    layout |= {"num_res_blocks": [2] * 4, "transformer_depth": [1] * 6 + [0] * 2}
    layout |= {"transformer_depth_middle": 1, "transformer_depth_output": [1] * 9 + [0] * 3}
    config = comfy.supported_models.SD15(comfy.supported_models.SD15.unet_config | layout)
    config.set_inference_dtype(torch.float32, None)
    model = config.get_model({}, device=torch.device("meta"))
    key_map, shapes = comfy.lora.model_lora_keys_unet(model, {}), model.state_dict()

    def patches(file):
        path = folder_paths.get_full_path_or_raise("loras", file)
        return comfy.lora.load_lora(comfy.utils.load_torch_file(path, safe_load=True), key_map)

    def delta(key, *weighted):
        applied = [(weight, patch[key], 1.0, None, None) for patch, weight in weighted]
        return comfy.lora.calculate_weight(applied, torch.zeros(shapes[key].shape), key)

    merged, parts = patches(name), [(patches(file), w) for file, w in json.loads(inputs).items()]
    assert all(part.keys() == merged.keys() for part, _ in parts)
    pairs = ((delta(key, (merged, 1.0)), delta(key, *parts)) for key in merged)
    return [float((got - wanted).norm() / wanted.norm()) for got, wanted in pairs]


@node(path="STRING", nonce="STRING")
def wait(path, nonce):
    """Holds up the queue until this file exists."""
    deadline = time.monotonic() + 60
    while not Path(path).exists() and time.monotonic() < deadline:
        time.sleep(0.02)


_forgotten = {}


@node(forget="BOOLEAN", nonce="FLOAT")
def families(forget, nonce):
    """Makes the pack forget all its families, or know them again."""
    (module,) = (x for name, x in sys.modules.items() if name.endswith(".lora.families.family"))
    module.any_family()  # It keeps the rules that also apply to unknown models.
    known = module.families()
    source, target = (known, _forgotten) if forget else (_forgotten, known)
    target.update(source)
    source.clear()
    return len(known)


@node()
def host_answers():
    return runpy.run_path(str(Path(__file__).resolve().with_name("host_answers.py")))["answers"]()


@node(nonce="INT")
def process(nonce):
    gc.collect()
    me = psutil.Process()
    return {
        "resident": me.memory_info().rss,
        "files": me.num_fds(),
        "threads": me.num_threads(),
        "tensors": sum(type(thing) is torch.Tensor for thing in gc.get_objects()),
    }
