import sys
from pathlib import Path

import pytest
import tiny_loras
from planted import randn
from safetensors.torch import load_file, save_file

from lora_spectra.nodes.bake import Bake

NAME = "diffusion_models/base.safetensors"


@pytest.fixture
def base(tmp_path):
    path = tmp_path / "models" / NAME
    path.parent.mkdir(parents=True)
    save_file({f"{k}.weight": randn(0, *x) for k, x in tiny_loras.LAYERS.items()}, path)
    return path


@pytest.fixture
def bake(run, base):
    fixed = {"checkpoint": NAME, "weights": "", "filename_prefix": "x", "dtype": "keep"}
    return lambda **inputs: Path(run("Bake", **fixed | inputs).report["output"])


def test_sockets_and_a_stack_are_baked_at_their_weights(bake, base, load, loras):
    path = bake(lora_2=load("a"), weights="lora_2=0.5", lora_stack=[("b.safetensors", -2.0, -2.0)])
    assert path.parts[-3:] == ("output", "diffusion_models", "x_00001_.safetensors")
    before, after = load_file(base), load_file(path)
    gained = {x: after[f"{x}.weight"] - before[f"{x}.weight"] for x in tiny_loras.LAYERS}
    parts = (loras / "a.safetensors", 0.5), (loras / "b.safetensors", -2)
    assert tiny_loras.distance(gained, tiny_loras.weighted_sum(*parts)) < 1e-5


def test_a_model_is_written_again_only_if_it_is_gone_or_an_input_has_changed(bake, load, loras):
    inputs = {"lora_1": load("a"), "lora_stack": [("b.safetensors", 1.0, 1.0)]}
    kept, other = bake(**inputs), bake(**inputs, weights="2")
    mark = Bake.IS_CHANGED(checkpoint=NAME)
    other.unlink()
    assert Bake.IS_CHANGED(checkpoint=NAME) != mark
    assert bake(**inputs) == kept and [*kept.parent.iterdir()] == [kept]
    assert bake(**inputs, weights="2").exists()
    tiny_loras.write(loras / "b.safetensors", 7)
    assert bake(**inputs).read_bytes() != kept.read_bytes()


def test_a_model_is_quantised_into_the_file_that_its_type_needs(run, base, load):
    pytest.importorskip("gguf")
    fixed = {"checkpoint": NAME, "weights": "", "filename_prefix": "x", "lora_1": load("a")}
    for dtype, name in (("q8_0", "x_00001_.gguf"), ("nvfp4", "x_00002_.safetensors")):
        report = run("Bake", **fixed, dtype=dtype, architecture="flux").report
        assert Path(report["output"]).parts[-2:] == ("diffusion_models", name)
        assert {x["dtype"].lower() for x in report["layers"]} == {dtype}


def test_gguf_files_are_listed_where_a_pack_has_registered_them(base, monkeypatch):
    def listed():
        return Bake.INPUT_TYPES()["required"]["checkpoint"][0]

    (folder := base.parents[1] / "unet_gguf").mkdir()
    (folder / "q8.gguf").touch()
    assert listed() == [NAME]
    monkeypatch.setitem(sys.modules["folder_paths"].folder_names_and_paths, "unet_gguf", None)
    assert listed() == [NAME, "unet_gguf/q8.gguf"]
