import math

import pytest
import tiny_loras
from tiny_loras import distance


@pytest.mark.parametrize(
    ("limit", "value", "max_rank", "top_rank"),
    [("rank", 3.0, 0, 3), ("rank", 5.0, 2, 2), ("energy", 0.999, 4, 4), ("max_error", 0.3, 4, 4)],
)
def test_resize_reports_its_true_error(run, load, loras, deltas, limit, value, max_rank, top_rank):
    out = run("Resize", lora=load("a"), limit=limit, value=value, max_rank=max_rank)
    error = distance(deltas(out.lora), tiny_loras.deltas(loras / "a.safetensors"))
    assert out.report["error"] == pytest.approx(error, abs=1e-5)
    assert max(layer.rank for layer in out.lora.layers.values()) == top_rank
    assert f"{error:.1%} error" in out.panel["title"]


@pytest.mark.parametrize("dtype", ["keep", "fp16"])
def test_every_point_that_can_be_dragged_to_is_what_the_next_run_gives(run, load, dtype):
    lora = load("a")
    curves = run("Resize", lora=lora, value=8.0, dtype=dtype).panel["views"][0]
    assert len(curves["size_curve"]) > 20
    whole = run("Analyse", lora=lora).report
    norm, spectra = whole["norm"], {x["name"]: x["singular_values"] for x in whole["layers"]}
    cuts = [(point, "size_mb", point["bytes"] / 1e6) for point in curves["size_curve"]]
    for point, limit, value in cuts + [(p, "rank", p["rank"]) for p in curves["rank_curve"]]:
        out = run("Resize", lora=lora, limit=limit, value=value, dtype=dtype)
        chosen = out.panel["views"][0]["chosen"]
        assert chosen == {"bytes": point["bytes"], "error": out.report["error"]}
        # Only the rounding, of 0.03% in fp16, differs from one cut to the next.
        kept = {x["name"]: x["rank"] for x in out.report["layers"]}
        lost = math.hypot(*(s for name, values in spectra.items() for s in values[kept[name] :]))
        wanted = math.hypot(lost / norm, curves["rounding"] * math.sqrt(1 - (lost / norm) ** 2))
        assert point["error"] == pytest.approx(wanted, abs=1e-6)
        assert chosen["error"] == pytest.approx(
            point["error"], abs=1e-6 if dtype == "keep" else 1e-4
        )
        assert run("Save", lora=out.lora).report["bytes"] <= point["bytes"]


def test_resize_counts_its_saving_from_the_file_as_it_came(run, load, loras):
    size = (loras / "a.safetensors").stat().st_size
    panel = run("Resize", lora=load("a"), value=8.0, dtype="fp16").panel
    assert panel["title"].startswith(f"a.safetensors: {size / 1e6:.2f} MB → ")
    assert panel["views"][0]["chosen"]["bytes"] < 0.6 * size
    assert panel["views"][0]["bytes"] == pytest.approx(size, rel=0.02)


@pytest.mark.parametrize(("limit", "value"), [("rank", 8.0), ("max_error", 0.1)])
def test_resize_counts_the_rounding_of_an_8_bit_file(run, load, loras, limit, value):
    out = run("Resize", lora=load("a"), limit=limit, value=value, dtype="fp8")
    saved = tiny_loras.deltas(run("Save", lora=out.lora).report["output"])
    error = distance(saved, tiny_loras.deltas(loras / "a.safetensors"))
    assert 0.01 < error <= 0.1
    assert out.report["error"] == pytest.approx(error, rel=1e-3)
    assert out.panel["title"].endswith(f"{error:.1%} error")


def test_resize_draws_its_curves_with_the_rounding(run, load):
    lora = load("a")
    for point in run("Resize", lora=lora, value=4.0, dtype="fp8").panel["views"][0]["rank_curve"]:
        report = run("Resize", lora=lora, value=point["rank"], dtype="fp8").report
        assert point["error"] == pytest.approx(report["error"], rel=0.1)


def test_resize_says_when_a_lokr_stays_as_it_is(run):
    lora = run("FromLoraModel", lora_model=tiny_loras.lokr()).lora
    panel = run("Resize", lora=lora, value=16.0).panel
    assert panel["title"].endswith(" 0.0% error") and "stay as they are" in panel["notes"][-1]
    assert run("Resize", lora=lora, limit="max_error", value=0.1).panel["title"].endswith("error")
