"""Each of ComfyUI's model classes has a family, which names its weights as its key map does."""

import host
import pytest
from layouts import NAMES
from needs import ROOT

from lora_spectra.lora.families.family import families

# The model of each layout, by the start of its name.
MODELS = {"sd15": "SD15", "sdxl": "SDXL", "flux": "Flux", "flux2": "Flux2", "wan": "WAN21_I2V"}
MODELS |= {"qwen": "QwenImage", "z": "ZImage", "krea2": "Krea2", "h3": "MiniMaxH3"}
TO_SPOIL = ["sd15-kohya", "flux-diffusers", "flux-kohya-te1", "flux2-klein-kohya", "wan-kohya"]
TO_SPOIL += ["qwen-image-bare", "z-image-aitoolkit", "krea2-kohya"]


@pytest.fixture(scope="module")
def everything(data):
    layouts = {name: MODELS[name.partition("-")[0]] for name in NAMES}
    script = ROOT / "tests" / "support" / "host_verdicts.py"
    return host.call(script, "with_classes", data, layouts, TO_SPOIL)


@pytest.fixture
def results(everything):
    return everything["classes"]


def test_check_lists_the_keys_that_comfyui_ignores(everything):
    files = everything["files"]
    assert {name: x for name, x in files.items() if x[0] or x[1] != x[2]} == {}
    assert {loads for _, loads, _ in files.values()} == {True, False}


def test_check_never_says_the_opposite_of_comfyui_about_a_spoiled_file(everything):
    files = everything["spoiled"]
    assert {name: x for name, x in files.items() if (not x[1]) in x[0]} == {}
    answers = [ours for (ours, _), _ in files.values()]
    assert min(map(answers.count, (True, False))) > len(files) // 16


def test_spellings_meet_where_comfyui_has_one_weight_and_all_that_we_write_loads(results):
    assert len(results) >= 98
    assert {name: faults for name, (_, count, faults) in results.items() if count} == {}


def test_every_family_is_that_of_some_class(results):
    """A family that states its version of ComfyUI may be newer than this one."""
    missing = families().keys() - {family for family, *_ in results.values()}
    assert {name for name in missing if not families()[name].comfyui} == set()
