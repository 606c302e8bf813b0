import os
import subprocess
import sys
from dataclasses import replace

import planted
import pytest
import torch
from planted import gap
from safetensors.torch import load_file, save_file

from lora_spectra import load

A, B = planted.lora(1), planted.lora(2)
MAIN = "from lora_spectra.cli import main; raise SystemExit(main())"


def test_inspect_prints_a_table_by_block_and_a_size(run, here):
    text = run("inspect a.safetensors --html page.html")
    rows = [line.split()[:3] for line in text.splitlines()[3:6]]
    assert rows == [["blocks.0", "2", "6"], ["blocks.1", "2", "9"], ["all", "4", "9"]]
    assert "Suggested size" in text
    assert "a.safetensors" in (here / "page.html").read_text()
    assert "--force" in run("inspect a.safetensors --html page.html", status=1)
    run("inspect a.safetensors --html new/page.html")
    assert (here / "new" / "page.html").read_text() == (here / "page.html").read_text()


@pytest.mark.parametrize("dtype", ["fp32", "bf16", "fp8"])
@pytest.mark.parametrize(
    ("command", "want"),
    [
        ("resize a.safetensors --rank 5", A),
        ("resize a.safetensors --rank 99 --strength-model 0.5", planted.weighted_sum([A], [0.5])),
        ("align a.safetensors --to b.safetensors", A),
        (
            "merge a.safetensors b.safetensors --weights 1 -5e-1 --energy 0.99",
            planted.weighted_sum([A, B], [1, -0.5]),
        ),
        ("convert a.safetensors", A),
    ],
)
def test_the_reported_error_is_that_of_the_file(run, here, command, want, dtype):
    report = run(f"{command} -o out.safetensors --dtype {dtype} --json")
    saved, want = load("out.safetensors"), want if isinstance(want, dict) else planted.deltas(want)
    assert report["error"] == pytest.approx(gap(saved, want), rel=0.01, abs=2e-6)
    for entry in report["layers"]:
        layer = saved.layers[entry["name"]]
        error = gap({0: planted.dense(layer)}, {0: want[entry["name"]]})
        assert entry["error"] == pytest.approx(error, rel=0.01, abs=2e-6)
        assert entry["rank"] == layer.rank
    assert (report["dtype"], report["bytes"]) == (dtype, (here / "out.safetensors").stat().st_size)


def test_the_output_keeps_the_first_dtype_and_the_same_call_gives_the_same_bytes(run, here, write):
    write("half.safetensors", A, torch.float16)
    for out in ("one", "two"):
        run(f"merge half.safetensors b.safetensors --method tsv --rank 4 -o {out}.safetensors")
    assert {x.dtype for x in load_file("one.safetensors").values()} == {torch.float16}
    assert (here / "one.safetensors").read_bytes() == (here / "two.safetensors").read_bytes()


@pytest.mark.parametrize("out", ["out.safetensors", "peft-folder", "peft-v1.5/"])
def test_a_size_holds_for_a_file_and_a_folder(run, here, data, out):
    report = run(f"resize -o {out} --size-mb 1 --json", str(data / "real" / "sd15-a.safetensors"))
    files = [here / out] if out.endswith(".safetensors") else (here / out).iterdir()
    assert 0.98e6 <= report["bytes"] <= sum(file.stat().st_size for file in files) <= 1e6


def test_a_folder_resized_in_place_is_cut_once(run, data):
    run("convert -o out", str(data / "real" / "sd15-a.safetensors"))
    before = load("out")
    report = run("resize out -o out --size-mb 1 --force --json")
    assert report["error"] == pytest.approx(gap(load("out"), before), rel=1e-4)


def test_a_size_beyond_any_file_keeps_all(run):
    run("resize a.safetensors -o out.safetensors --size-mb 1e305")
    assert gap(load("out.safetensors"), A) < 3e-6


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


def test_compare_ends_with_advice(run):
    assert "sum" in run("compare a.safetensors b.safetensors").splitlines()[-1]
    assert "near copies" in run("compare a.safetensors b.safetensors a.safetensors")


def test_demo_checks_itself_and_leaves_nothing(run, here):
    last = run("demo").splitlines()[-1]
    assert float(last.split()[-1].rstrip(".")) < 1e-5
    steps = run("demo --json")["steps"]
    assert [x["command"] for x in steps] == ["inspect", "compare", "resize", "align", "merge"]
    assert len(list(here.iterdir())) == 2


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("inspect missing.safetensors", "missing.safetensors"),
        ("inspect lroas/a.safetensors", f"lroas{os.sep}a.safetensors"),
        ("resize a.safetensors -o . --rank 1 --force", "ends in .safetensors"),
        ("inspect a.safetensors --html a.safetensors --force", "page.html"),
        ("inspect a.safetensors --device cuda:99", "cuda:99"),
        ("resize a.safetensors -o b.safetensors --rank 1", "--force"),
        ("resize a.safetensors -o a.safetensors --rank 1", "--force"),
        ("resize a.safetensors -o out.safetensors --size-mb 0.0001", "least possible"),
        ("resize a.safetensors -o out.safetensors --rank 1 --blocks mlp=0", "blocks.0, blocks.1"),
        (
            "align a.safetensors --to b.safetensors -o out --reference-out b.safetensors",
            "--force",
        ),
        ("merge a.safetensors b.safetensors -o out.safetensors --weights 1 nan", "not finite"),
        ("merge a.safetensors b.safetensors -o out.safetensors --weights 1 -1 --method tsv", "sum"),
    ],
)
def test_bad_input_is_one_line_and_status_1(run, here, command, message):
    before = {path: path.read_bytes() for path in here.iterdir()}
    text = run(command, status=1)
    assert message in text and text.count("\n") == 1
    assert {path: path.read_bytes() for path in here.iterdir()} == before


@pytest.mark.parametrize(
    "command",
    [
        "shrink a.safetensors",
        "resize a.safetensors -o out.safetensors",
        "resize a.safetensors -o out.safetensors --rank 0",
        "resize a.safetensors -o out.safetensors --energy 90",
        "resize a.safetensors -o out.safetensors --energy 0.9 --size-mb 1",
        "merge a.safetensors -o out.safetensors",
        "merge a.safetensors b.safetensors -o out.safetensors --weights 1",
        "merge a.safetensors b.safetensors -o out.safetensors --density 0.5",
        "align a.safetensors --to b.safetensors -o x.safetensors --reference-out ./x.safetensors",
        "compare a.safetensors",
    ],
)
def test_a_wrong_call_is_status_2(run, command):
    assert "usage" in run(command, status=2)


@pytest.mark.parametrize(
    ("flag", "advice"),
    [("--max-error 5%", "0.05"), ("--rank 2.5", "whole"), ("--weights 0.7,0.3", "0.7 0.3")],
)
def test_a_mistyped_number_is_told_its_form(run, flag, advice):
    text = run(f"merge a.safetensors b.safetensors -o out.safetensors {flag}", status=2)
    assert advice in text.splitlines()[-1]


def test_a_forgotten_extension_is_pointed_out(run):
    assert "PEFT folder" in run("resize a.safetensors -o small --rank 2")
    assert f"small{os.sep}adapter_model" in run("resize a.safetensors -o small --rank 2", status=1)
    assert "PEFT" not in run("resize a.safetensors -o small.safetensors --rank 2")


def test_saving_runs_on_the_back_end_that_was_asked_for(run):
    pytest.importorskip("triton")
    command = "convert a.safetensors -o out.safetensors --dtype fp16 --force --json --backend"
    assert [run(command, name)["backend"] for name in ("triton", "torch")] == ["triton", "torch"]


@pytest.mark.parametrize("command", ["convert peft", "align peft --to b.safetensors"])
def test_a_scale_from_a_peft_folder_is_noted_once_and_never_again(run, here, command):
    tensors = load_file("a.safetensors")
    (here / "peft").mkdir()
    save_file(
        {key.replace("diffusion_model", "base_model.model"): x for key, x in tensors.items()},
        "peft/adapter_model.safetensors",
    )
    (here / "peft" / "adapter_config.json").write_text('{"lora_alpha": 32}')
    assert run(f"{command} -o out.safetensors").count("Note:") == 1
    assert "Note:" not in run("inspect out.safetensors")


def test_names_cannot_steer_the_terminal(run, write):
    write("odd.safetensors", replace(A, layers={"x\x1b[2J.0.q": A.layers[planted.name(0)]}))
    for text in (run("inspect odd.safetensors"), run("inspect", "no\x1b[2J", status=1)):
        assert "\x1b" not in text and r"\x1b[2J" in text


def test_a_terminal_gets_a_progress_bar_and_any_encoding_does(here, write):
    write("墨 ink.SAFETENSORS", A)
    ours, theirs = os.openpty()
    done = subprocess.run(
        [sys.executable, "-c", MAIN, "inspect", "墨 ink.SAFETENSORS"],
        stdout=subprocess.PIPE,
        stderr=theirs,
        env={**os.environ, "PYTHONIOENCODING": "ascii"},
        check=True,
    )
    os.close(theirs)
    with open(ours, "rb", buffering=0) as terminal:
        shown = terminal.read(10_000)
    assert b"inspect:" in shown
    assert done.stdout.startswith(rb"\u58a8 ink")


def test_help_imports_no_torch(here):
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-c", MAIN, "--help"], capture_output=True, text=True
    )
    modules = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "merge" in done.stdout and "argparse" in modules
    assert not modules & {"torch", "numpy", "triton"}
