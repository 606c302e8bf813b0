import itertools
from pathlib import Path

import planted
import pytest
from planted import gap
from safetensors.torch import load_file, save_file

from lora_spectra import load

A, B = planted.lora(1), planted.lora(2)


def test_inspect_prints_a_table_by_block_and_a_size(run, here):
    text = run("inspect a.safetensors --html page.html")
    rows = [line.split()[:3] for line in text.splitlines()[3:6]]
    assert rows == [["blocks.0", "2", "6"], ["blocks.1", "2", "9"], ["all", "4", "9"]]
    assert "Suggested size" in text
    assert "a.safetensors" in (here / "page.html").read_text()
    assert "--force" in run("inspect a.safetensors --html page.html", status=1)
    run("inspect a.safetensors --html new/page.html")
    assert (here / "new" / "page.html").read_text() == (here / "page.html").read_text()


def test_align_writes_the_reference_too(run):
    text = run(
        "align a.safetensors --to b.safetensors -o x.safetensors --reference-out y.safetensors"
    )
    assert "Agreement" in text
    assert gap(load("y.safetensors"), B) < 3e-6


def test_convert_applies_block_weights(run):
    run("convert a.safetensors -o out.safetensors --blocks blocks.0=0,k=2")
    want = planted.deltas(A)
    want = {
        planted.name(2): want[planted.name(2)],
        **{key: 2 * want[key] for key in map(planted.name, (1, 3))},
    }
    assert gap(load("out.safetensors"), want) < 1e-6


def checkpoint(path, change=None):
    weights = {key: planted.randn(i, *x.shape) for i, (key, x) in enumerate(A.layers.items())}
    tuned = {key: x + change[key].float() if change else x for key, x in weights.items()}
    save_file({f"{key}.weight": x for key, x in tuned.items()}, path)
    return weights


def test_extract(run):
    checkpoint("base.safetensors")
    checkpoint("tuned.safetensors", planted.deltas(A))
    report = run(
        "extract base.safetensors tuned.safetensors -o out.safetensors --rank 4 --dtype fp32 --json"
    )
    assert report["error"] == pytest.approx(gap(load("out.safetensors"), A), rel=1e-3)
    assert "Wrote" in run(
        "extract base.safetensors tuned.safetensors -o out.safetensors --max-error 0.1 --force"
    )


def test_bake_says_what_survived_and_never_replaces_an_input(run):
    weights = checkpoint("base.safetensors")
    text = run("bake base.safetensors a.safetensors -o out.safetensors --weights 0.5")
    assert "100.0% of the change survived" in text
    baked = load_file("out.safetensors")
    for name, delta in planted.deltas(A).items():
        assert (baked[f"{name}.weight"] - weights[name] - 0.5 * delta).abs().max() < 1e-5
    for name in ("a.safetensors", "base.safetensors"):
        before = Path(name).read_bytes()
        run(f"bake base.safetensors a.safetensors -o {name} --force", status=1)
        assert Path(name).read_bytes() == before


def test_bake_gives_each_layer_of_a_dora_its_own_strength(run):
    weights, tensors = checkpoint("base.safetensors"), load_file("a.safetensors")
    strengths, want = dict(zip(A.layers, itertools.cycle([0.5, 0, -2, 1]))), {}
    for key, delta in planted.deltas(A).items():
        magnitude = 1.1 * weights[key].norm(dim=0, keepdim=True)
        tensors[f"diffusion_model.{key}.dora_scale"] = magnitude
        moved = weights[key] + delta
        want[key] = 0.8 * strengths[key] * (moved * magnitude / moved.norm(dim=0) - weights[key])
    save_file(tensors, "dora.safetensors")
    rules = ",".join(f"{key}={strength}" for key, strength in strengths.items())
    run(f"bake base.safetensors dora.safetensors -o out.safetensors --weights 0.8 --blocks {rules}")
    baked = load_file("out.safetensors")
    for key, change in want.items():
        assert (baked[f"{key}.weight"] - weights[key] - change).abs().max() < 1e-5, key


def test_a_dora_merges_once_its_base_is_given(run):
    weights, tensors, want = checkpoint("base.safetensors"), load_file("a.safetensors"), {}
    for key, delta in planted.deltas(A).items():
        magnitude = 1.1 * weights[key].norm(dim=0, keepdim=True)
        tensors[f"diffusion_model.{key}.dora_scale"] = magnitude
        moved = weights[key] + delta
        want[key] = (
            moved * magnitude / moved.norm(dim=0) - weights[key] + planted.dense(B.layers[key])
        )
    save_file(tensors, "dora.safetensors")
    command = "merge dora.safetensors b.safetensors -o out.safetensors"
    assert "--base" in run(command, status=1)
    assert "made plain" in run(command, "--base", "base.safetensors")
    assert gap(load("out.safetensors"), want) < 1e-3


@pytest.fixture
def dora(here):
    """Writes dora.sft and base.safetensors, wider than the default rank; returns the changes."""
    base, tensors, changes = {}, {}, {}
    for i, (name, gain) in enumerate({"blocks.0.q": 1.1, "blocks.1.q": 1, "blocks.2.q": 2}.items()):
        weight = base[f"{name}.weight"] = planted.randn(i, 200, 160)
        up, down = planted.randn(i + 3, 200, 4) / 20, planted.randn(i + 6, 4, 160)
        magnitude = gain * weight.norm(dim=0, keepdim=True)
        parts = {"lora_up.weight": up, "lora_down.weight": down, "dora_scale": magnitude}
        tensors |= {f"diffusion_model.{name}.{end}": x for end, x in parts.items()}
        moved = weight.double() + up.double() @ down.double()
        changes[name] = moved * magnitude / moved.norm(dim=0) - weight
    save_file(base, "base.safetensors")
    save_file(tensors, "dora.sft")
    return changes


@pytest.mark.parametrize(("limit", "most"), [("--max-error 0.05", 0.05), ("--rank 200", 1e-5)])
def test_a_dora_is_resized_against_its_own_change(run, dora, limit, most):
    report = run(f"resize dora.sft --base base.safetensors -o out.safetensors {limit} --json")
    error = gap(load("out.safetensors"), dora)
    assert error <= most
    assert report["error"] == pytest.approx(error, abs=1e-5)


def test_a_weighted_dora_reports_the_layers_and_the_error_of_its_file(run, dora):
    command = "convert dora.sft --base base.safetensors -o out.safetensors --dtype fp16 --json"
    report = run(command, "--blocks", "blocks.1=-3, blocks.2=0")
    want = {"blocks.0.q": dora["blocks.0.q"], "blocks.1.q": -3 * dora["blocks.1.q"]}
    saved = load("out.safetensors")
    assert [x["name"] for x in report["layers"]] == list(want)
    assert report["error"] == pytest.approx(gap(saved, want), rel=1e-3)
    assert [step["command"] for step in saved.recipe] == ["dora_to_lora", "reweight", "save"]


@pytest.mark.parametrize(
    "job",
    [
        "resize dora.sft --rank 200 --strength-model 2",
        "merge dora.sft dora.sft --weights 2 0",
        "merge dora.sft dora.sft --weights 2 0 --match-strengths",
    ],
)
def test_the_error_includes_what_making_a_dora_plain_has_lost(run, dora, job):
    report = run(f"{job} --base base.safetensors -o out.safetensors --json")
    error = gap(load("out.safetensors"), {name: 2 * x for name, x in dora.items()})
    assert error > 0.02 and report["error"] == pytest.approx(error, rel=1e-3)
    assert not report["left_out"] and not report["warnings"]


def test_compare_ends_with_advice(run):
    assert "sum" in run("compare a.safetensors b.safetensors").splitlines()[-1]
    assert "near copies" in run("compare a.safetensors b.safetensors a.safetensors")


def test_demo_checks_itself_and_leaves_nothing(run, here):
    last = run("demo").splitlines()[-1]
    assert float(last.split()[-1].rstrip(".")) < 1e-5
    steps = run("demo --json")["steps"]
    assert [x["command"] for x in steps] == ["inspect", "compare", "resize", "align", "merge"]
    assert len(list(here.iterdir())) == 2
