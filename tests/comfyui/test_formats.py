"""Every quantised format that this ComfyUI knows, written and read by its own code."""

from pathlib import Path

import host
import pytest


@pytest.fixture(scope="module")
def results():
    return host.call(Path(host.__file__).with_name("host_formats.py"), "every_format")


def assert_true(name, result):
    for figure in ("survived", "error"):
        measured, stated = result[figure]
        assert stated == pytest.approx(measured, rel=2e-3), name
    assert result["survived"][0] == pytest.approx(1, abs=0.04) and not result["warnings"], name


def test_a_weight_keeps_its_format_and_extraction_stops_at_its_noise(results):
    assert {"nvfp4", "mxfp8", "int8_tensorwise", "convrot_w4a4"} <= results["kept"].keys()
    for name, found in results["kept"].items():
        small, middle, _ = found["bakes"]
        for result in found["bakes"]:
            assert_true(name, result)
        assert small["over_comfyui"] < 0.9 and middle["over_comfyui"] < 1.5, name
        assert middle["noise_over_format"] == pytest.approx(middle["over_comfyui"], rel=0.1), name
        # Extraction from the files, and from the models that ComfyUI loads from them.
        assert found["ranks"] == [[2, 2]] * 2, name
        assert found["noise"][1] == pytest.approx(found["noise"][0], rel=1e-3), name


def test_a_float_model_is_quantised_as_well_as_comfy_kitchen_does_it(results):
    for name, result in results["made"].items():
        assert_true(name, result)
        assert result["over_comfyui"] < 1.05, name


def test_only_layers_that_can_be_quantised_are_and_comfyui_still_knows_the_model():
    models = {"SD15": "sd1", "SDXL": "sdxl", "Flux": "flux", "WAN22_T2V": "wan", "LTXV": "ltxv"}
    models |= {"HiDream": "hidream", "QwenImage": "qwen_image", "Anima": "cosmos"}
    models |= dict.fromkeys(["Stable_Cascade_B", "StableAudio3", "CogVideoX_T2V", "Krea2"])
    plans = host.call(Path(host.__file__).with_name("host_conversions.py"), "plans", [*models])
    for name, architecture in models.items():
        if not architecture:
            assert plans[name].pop("q8_0") == {"refused": "needs_architecture"}
        for dtype, plan in plans[name].items():
            assert plan["is_detected"] and not plan["unable"] and not plan["missing"], name
            assert plan["architecture"] == (architecture if dtype == "q8_0" else None), name
            # ComfyUI's formats are only for linear layers, and SD 1 has more convolutions.
            assert plan["share"] > (0.25 if (name, dtype) == ("SD15", "nvfp4") else 0.85), name
