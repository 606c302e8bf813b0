"""Every real key layout opens, and keeps its changes and its other tensors through a round trip."""

import layouts
import pytest
import torch
from layouts import deltas, error, filled, thinned
from safetensors.torch import load_file, save_file

from lora_spectra.lora.core.layers import LowRank
from lora_spectra.lora.families import DIALECTS, common_form
from lora_spectra.lora.files.loading import from_state_dict, load
from lora_spectra.lora.files.sizes import size_model
from lora_spectra.lora.operations.convert import convert
from lora_spectra.lora.operations.resize import resize
from lora_spectra.lora.operations.save import save, to_state_dict

NOT_LOADED = ("flux-xlabs", "wan-simpletuner-lokr", "qwen-image-loha-dora", "h3-peft-default")
FAMILIES = {
    **{"sd15": "SD 1 or 2", "sdxl": "SDXL", "flux": "Flux", "flux2": "Flux.2", "wan": "Wan"},
    **{"qwen": "Qwen-Image", "z": "Z-Image", "krea2": "Krea 2", "h3": "MiniMax H3"},
}
each_layout = pytest.mark.parametrize("name", layouts.NAMES)


def assert_same(found, expected):
    expected, found = common_form([expected, found])
    assert found.layers.keys() == expected.layers.keys()
    for name, layer in expected.layers.items():
        other = found.layers[name]
        assert error(other.dense(), layer.dense().double()) < 2e-5, name
        assert (layer.magnitude is None) == (other.magnitude is None)
        assert layer.magnitude is None or torch.equal(layer.magnitude, other.magnitude)
    for ours, theirs in ((found.vectors, expected.vectors), (found.carried, expected.carried)):
        assert ours.keys() == theirs.keys()
        assert all(torch.equal(ours[name], theirs[name]) for name in ours)


def test_the_list_is_the_folders(data):
    assert sorted(layouts.NAMES) == sorted(x.name[:-8] for x in (data / "layouts").iterdir())


@each_layout
def test_it_is_read_as_comfyui_means_it(data, name):
    tensors = filled(data, name)
    lora, expected = from_state_dict(tensors), deltas(tensors)
    assert lora.base.family == FAMILIES[name.partition("-")[0]]
    assert len(lora.layers) == len(expected)
    for layer_name, layer in lora.layers.items():
        stem = lora.spelling.keys[layer_name].stem
        scalar = tensors.get(f"{stem}.scalar", 1)  # ComfyUI ignores it, and its trainer does not.
        assert error(layer.dense(), scalar * expected[stem]) < 1e-6


@each_layout
def test_a_full_rank_resize_keeps_every_key_change_and_tensor(data, name, tmp_path):
    tensors = filled(data, name)
    save_file(tensors, tmp_path / "in.safetensors")
    lora = load(tmp_path / "in.safetensors")
    save(resize(lora, rank=4096)[0], tmp_path / "out.safetensors")
    assert_same(load(tmp_path / "out.safetensors"), lora)
    if name not in NOT_LOADED:
        written = load_file(tmp_path / "out.safetensors")
        before, after = deltas(tensors), deltas(written)
        assert after.keys() == before.keys()
        assert max(error(after[stem], before[stem]) for stem in before) < 2e-5
        others = [key for key in tensors if key.endswith(("scale", "bias"))]
        assert all(torch.equal(written[key], tensors[key]) for key in others)


@each_layout
@pytest.mark.parametrize("dialect", DIALECTS)
def test_converting_keeps_every_change_kind_and_tensor(data, name, dialect, tmp_path):
    lora = from_state_dict(thinned(filled(data, name)))
    saved = save(lora, tmp_path / "out.safetensors", dialect=dialect)
    converted = load(saved["output"])
    assert_same(converted, lora)
    assert set(map(type, converted.layers.values())) == set(map(type, lora.layers.values()))

    lora = convert(lora, dialect)
    model = size_model(lora)
    predicted = model.fixed + sum(
        model.overhead[key] + x.rank * model.per_component[key]
        if isinstance(x, LowRank)
        else model.as_it_is[key]
        for key, x in lora.layers.items()
    )
    assert saved["bytes"] == (tmp_path / "out.safetensors").stat().st_size <= predicted


def test_a_resized_loha_has_its_convolutions_windows(data):
    lora = from_state_dict(thinned(filled(data, "sdxl-lycoris-loha")))
    tensors = to_state_dict(resize(lora, rank=2)[0])
    assert tensors["lora_unet_input_blocks_1_0_in_layers_2.lora_down.weight"].shape == (2, 10, 3, 3)
    assert tensors["lora_unet_input_blocks_1_0_in_layers_2.lora_up.weight"].shape == (10, 2, 1, 1)


def test_splitting_and_fusing_again_gives_the_same_keys_and_ranks(data):
    tensors = filled(data, "flux-kohya-te1")
    apart = to_state_dict(from_state_dict(tensors), dialect="diffusers")
    assert "transformer.single_transformer_blocks.7.proj_mlp.lora_A.weight" in apart
    again = to_state_dict(from_state_dict(apart), dialect="kohya")
    assert {k: x.shape for k, x in again.items()} == {k: x.shape for k, x in tensors.items()}


def test_fusing_and_splitting_again_gives_the_same_keys_and_ranks(data):
    tensors = filled(data, "flux-diffusers-all-linear")
    fused = to_state_dict(from_state_dict(tensors), dialect="kohya")
    again = to_state_dict(from_state_dict(fused), dialect="diffusers")
    assert again.keys() == tensors.keys()
    assert all(torch.equal(again[key], tensors[key]) for key in tensors)
